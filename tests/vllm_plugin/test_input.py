"""Choosing the plugin, and what it refuses."""

import json

import pytest
import torch

from tests.checkpoints import writers
from tests.checkpoints.writers import GPTQ, compressed, compressed_config, edit_config, edit_tensors, gptq
from tests.vllm_plugin.models import assert_serves, checkpoint


@pytest.fixture
def folder(tmp_path):
    checkpoint(tmp_path / "model")
    return tmp_path / "model"


def refusal(ranks, folder):
    with pytest.raises(ValueError) as caught:
        ranks.call("load", folder, dtype="float16")
    return str(caught.value)


def test_only_the_flag_claims_a_checkpoint(one_rank, tmp_path):
    config = compressed_config({"symmetric": True})
    checkpoint(tmp_path / "model", compressed, config, scheme=lambda name: {"symmetric": True})
    assert one_rank.call("configure", tmp_path / "model", dtype="float16") == ["dqgemm"]
    assert one_rank.call("configure", tmp_path / "model", dtype="float16", flags=()) == ["compressed-tensors"]


def test_the_choice_is_logged(ranks, folder):
    ranks.call("load", folder, dtype="float16")
    assert "Using dqgemm's CPU kernels for int4 linear layers" in ranks.call("messages")[0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GPTQ | {"bits": 3}, "config.json: bits must be 4 or 8, not 3"),
        ({"quant_method": "hqq"}, "quant_method 'hqq' is not supported"),
        (None, "qweight is quantized, but no quantization config describes that format"),
        (GPTQ | {"group_size": 64}, "mlp.down_proj: qzeros has shape [7, 16], not [4, 16]"),
    ],
)
def test_a_wrong_config(config, message, one_rank, folder):
    edit_config(folder, quantization_config=config)
    assert message in refusal(one_rank, folder)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("0.self_attn.k_proj.scales", "0.self_attn.qkv_proj, shard k: scales is missing"),
        ("0.self_attn.k_proj", "0.self_attn.qkv_proj: the checkpoint lacks some of its weights"),
        ("1.mlp.down_proj", "1.mlp.down_proj: the checkpoint lacks its weights"),
    ],
)
def test_missing_tensors(lost, message, one_rank, folder):
    edit_tensors(folder, lambda tensors: [tensors.pop(key) for key in list(tensors) if lost in key])
    assert message in refusal(one_rank, folder)


def test_vllm_s_own_check_finds_a_missing_float_tensor(one_rank, folder):
    """vLLM turns that check off for every quantized model, unless it is asked for."""
    flags = ("--quantization", "dqgemm", "--model-loader-extra-config", '{"enable_weights_track": true}')
    assert one_rank.call("load", folder, dtype="float16", flags=flags) == [torch.float16]
    edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(ValueError, match=r"not initialized.*model\.norm\.weight"):
        one_rank.call("load", folder, dtype="float16", flags=flags)


def test_float_weights_under_a_quantized_config(one_rank, tmp_path):
    checkpoint(tmp_path / "model", scheme=lambda name: None)
    assert "its config says quantized, but no layer has qweight" in refusal(one_rank, tmp_path / "model")


def leave_modelopts_file(folder, algorithm="NVFP4"):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
    writers.write_json(folder / "hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": settings})


@pytest.mark.parametrize("place", ["quantization_config", "compression_config", "quantize_config.json"])
def test_a_stray_modelopt_file_beside_quantized_weights(place, one_rank, tmp_path):
    twin = checkpoint(folder := tmp_path / "model")
    if place.endswith(".json"):
        edit_config(folder, quantization_config=None)
        writers.write_json(folder / place, GPTQ)
    else:
        edit_config(folder, **{"quantization_config": None, place: GPTQ})
    leave_modelopts_file(folder)
    assert_serves(one_rank, folder, twin)
    assert one_rank.call("cache_dtype") == ["auto"]


def test_a_stray_modelopt_file_does_not_hide_settings_from_the_command_line(one_rank, tmp_path):
    twin = checkpoint(folder := tmp_path / "model")
    edit_config(folder, quantization_config=None)
    leave_modelopts_file(folder)
    flags = ("--quantization", "dqgemm", "--hf-overrides", json.dumps({"quantization_config": GPTQ}))
    assert_serves(one_rank, folder, twin, flags=flags)


@pytest.mark.parametrize("algorithm", ["NVFP4", None])
def test_a_stray_modelopt_file_beside_float_weights(algorithm, one_rank, tmp_path):
    checkpoint(folder := tmp_path / "model", scheme=lambda name: None)
    edit_config(folder, quantization_config=None)
    one_rank.call("load", folder, dtype="float16")
    (expected,) = one_rank.call("logits", writers.IDS)
    leave_modelopts_file(folder, algorithm)
    one_rank.call("load", folder, dtype="float16")
    assert torch.equal(one_rank.call("logits", writers.IDS)[0], expected)
    assert one_rank.call("cache_dtype") == ["auto"]


def test_a_quantized_embedding(one_rank, tmp_path):
    checkpoint(tmp_path / "model", compressed, compressed_config(), also=["model.embed_tokens"])
    assert "embed_tokens: quantized embeddings are not supported" in refusal(one_rank, tmp_path / "model")


def test_awq_activation_scales(one_rank, tmp_path):
    checkpoint(tmp_path / "model", writers.awq, writers.AWQ)
    edit_tensors(tmp_path / "model", lambda tensors: tensors.update({"model.layers.0.mlp.act.scales": torch.ones(208)}))
    assert "mlp.act.scales: AWQ's activation scales are not supported" in refusal(one_rank, tmp_path / "model")


def test_a_model_whose_loader_would_scramble_the_weights(one_rank, tmp_path, monkeypatch):
    monkeypatch.setitem(writers.MODELS, "bloom", {})
    checkpoint(tmp_path / "model", gptq, GPTQ, "bloom")
    assert "cannot load a quantized bloom" in refusal(one_rank, tmp_path / "model")


def test_reloading_is_refused(one_rank, folder):
    one_rank.call("load", folder, dtype="float16")
    with pytest.raises(RuntimeError, match="down_proj: dqgemm cannot reload"):
        one_rank.call("load_again", "model.layers.0.mlp.down_proj.scales", torch.ones(7, 128).half())
