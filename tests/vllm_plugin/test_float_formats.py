"""FP8 and FP4 linear layers."""

import pytest
import torch

from tests.checkpoints import row_major_writers as r
from tests.checkpoints import writers as w
from tests.checkpoints.test_row_major import CT_FP8, CT_MXFP4, CT_NVFP4, FORMATS, by_projection, modelopt
from tests.vllm_plugin.models import DOWN, QKV, SIZES, assert_serves, prepacked, weights

SAMPLE = ["fp8-block", "fp8-ue8m0", "modelopt-tensor", "modelopt-nvfp4", "ct-channel", "ct-mxfp4", "ct-nvfp4"]
SCALES = {"input_scale": torch.ones(())}


def write(folder, name, **options):
    config, layer = FORMATS[name]
    return r.checkpoint(folder, config, lambda _: layer, **(SIZES | options))


def assert_exact(ranks, twin):
    """The ranks split a group of down_proj, and q, k and v each have scales of their own."""
    assert torch.equal(torch.cat(weights(ranks, DOWN), dim=1), twin.get_submodule(DOWN).weight)
    attention = twin.model.layers[0].self_attn
    for queries, shard in zip(attention.q_proj.weight.chunk(ranks.count), weights(ranks, QKV), strict=True):
        assert torch.equal(shard, torch.cat([queries, attention.k_proj.weight, attention.v_proj.weight]))


@pytest.mark.parametrize("name", SAMPLE)
def test_formats(name, two_ranks, tmp_path):
    twin = write(tmp_path / "model", name)
    for folder in (tmp_path / "model", prepacked(tmp_path / "model")):
        assert_serves(two_ranks, folder, twin)
        assert_exact(two_ranks, twin)
        assert all(len(pieces) == 1 for pieces in two_ranks.call("pieces", QKV))


def test_types_mixed_within_a_merged_layer(ranks, tmp_path):
    nvfp4, mxfp4 = FORMATS["ct-nvfp4"][1], FORMATS["ct-mxfp4"][1]
    config = r.compressed_config("mixed-precision", CT_FP8, CT_NVFP4, CT_MXFP4)
    twin = r.checkpoint(tmp_path / "model", config, by_projection(q=r.fp8, k=nvfp4, v=mxfp4, down=nvfp4), **SIZES)
    assert_serves(ranks, tmp_path / "model", twin)
    assert_exact(ranks, twin)
    assert [piece.format.weight_type for piece in ranks.call("pieces", QKV)[0]] == ["fp8", "nvfp4", "mxfp4"]


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_modelopt_with_only_its_own_file_and_a_quantized_cache(kind, is_mixed, one_rank, tmp_path, monkeypatch):
    monkeypatch.setitem(w.MODELS, kind, {"num_key_value_heads": 1, "head_dim": 32})
    folder, attention = tmp_path / "model", FORMATS["modelopt-tensor" if is_mixed else "modelopt-nvfp4"][1]
    twin = r.checkpoint(folder, None, lambda name: attention if "attn" in name else r.nvfp4, kind, SCALES, **SIZES)
    cache_scales = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.ones(()) for x in "kv"}
    w.edit_tensors(folder, lambda tensors: tensors.update(cache_scales))
    settings = {"quant_algo": "MIXED_PRECISION" if is_mixed else "NVFP4", "kv_cache_quant_algo": "FP8"}
    settings["quantized_layers"] = {"attention": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "NVFP4"}}
    w.write_json(folder / "hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": settings})
    assert_serves(one_rank, folder, twin)
    assert_exact(one_rank, twin)
    assert one_rank.call("cache_dtype") == ["auto"]


def test_a_quantized_head_is_padded_with_zeros(two_ranks, tmp_path):
    twin = r.checkpoint(tmp_path / "model", modelopt("MXFP4"), lambda _: r.mxfp4, also=["lm_head"], **SIZES)
    assert_serves(two_ranks, tmp_path / "model", twin)
    assert torch.equal(torch.cat(weights(two_ranks, "lm_head")), torch.cat([twin.lm_head.weight, torch.zeros(16, 128)]))


def test_a_nan_is_refused_by_layer(one_rank, tmp_path):
    write(tmp_path / "model", "ct-channel")
    w.edit_tensors(tmp_path / "model", lambda tensors: tensors[f"{DOWN}.weight_scale"][3].fill_(torch.nan))
    with pytest.raises(ValueError, match=f"{DOWN}: scales contain NaN"):
        one_rank.call("load", tmp_path / "model", dtype="float16")


@pytest.mark.parametrize("config", [w.GPTQ, modelopt("FP8")], ids=["gptq", "fp8"])
def test_a_merged_layer_that_is_partly_float(config, ranks, tmp_path):
    folder, options = tmp_path / "model", SIZES | {"attention_bias": True}
    if config is w.GPTQ:
        twin = w.quantized_checkpoint(folder, scheme=lambda name: None if "k_proj" in name else {}, **options)
    else:
        twin = r.checkpoint(folder, config, lambda name: None if "k_proj" in name else r.fp8, **options)
    for path in (folder, prepacked(folder)):
        assert_serves(ranks, path, twin)
        (*_, read), (exact, *_) = ranks.call("helpers_view", QKV)[0], weights(ranks, QKV)
        assert torch.equal(read, exact.half())
