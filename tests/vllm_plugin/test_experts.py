import pytest
import torch

import dqgemm
from tests.checkpoints import row_major_writers as r
from tests.checkpoints import writers
from tests.checkpoints.test_row_major import FORMATS as FLOAT_FORMATS
from tests.checkpoints.writers import AWQ, GPTQ, awq, compressed, compressed_config, gptq
from tests.integrations import mixtures as m
from tests.vllm_plugin.models import EXPERTS, SIZES, assert_serves, checkpoint, prepacked

FORMATS = {
    "gptq": (gptq, GPTQ | {"group_size": 64}),
    "awq": (awq, AWQ | {"group_size": 64}),
    "compressed-tensors": (compressed, compressed_config({"group_size": 64})),
}


@pytest.mark.parametrize("format", FORMATS)
def test_experts(format, ranks, tmp_path):
    """Two ranks cut the 192 columns inside a group."""
    twin = checkpoint(tmp_path / "model", *FORMATS[format], scheme=lambda name: {"group_size": 64}, **EXPERTS)
    assert_serves(ranks, tmp_path / "model", twin)
    assert sum("experts" in name for name in ranks.call("layers")[0]) == 2


def test_float_experts_are_quantized(ranks, tmp_path):
    folder = writers.float_checkpoint(tmp_path, dtype=torch.float16, **SIZES, **EXPERTS)
    assert_serves(ranks, folder, dqgemm.from_pretrained(folder, dtype=torch.float32))


@pytest.mark.parametrize("flags", [[], ["--enable-expert-parallel"]])
def test_columns_that_two_ranks_cannot_share_equally(flags, two_ranks, tmp_path):
    twin = checkpoint(tmp_path / "model", **(EXPERTS | {"moe_intermediate_size": 96}))
    assert_serves(two_ranks, tmp_path / "model", twin, flags=["--quantization", "dqgemm", *flags])
    shapes = [list(down.shape) for _, down in two_ranks.call("expert_weights", "model.layers.0.mlp")]
    assert shapes == ([[2, 128, 96]] * 2 if flags else [[4, 128, 32], [4, 128, 64]])


def test_too_few_columns_for_the_ranks(two_ranks, tmp_path):
    checkpoint(tmp_path / "model", **(EXPERTS | {"moe_intermediate_size": 40}))
    with pytest.raises(ValueError, match=r"experts: 2 ranks would split its groups: use --enable-expert-parallel"):
        two_ranks.call("load", tmp_path / "model", dtype="float16")


def test_act_order_experts_are_refused(one_rank, tmp_path):
    checkpoint(tmp_path / "model", gptq, GPTQ | {"desc_act": True}, scheme=lambda name: {"shuffled": True}, **EXPERTS)
    with pytest.raises(ValueError, match=r"layers.0.mlp.experts.*act-order"):
        one_rank.call("load", tmp_path / "model", dtype="float16")


@pytest.mark.parametrize(("name", "kind"), [("fp8-block", "qwen3_moe"), ("modelopt-nvfp4", "mixtral")])
def test_fp8_and_fp4_experts_directly_and_prepacked(name, kind, two_ranks, tmp_path):
    config, layer = FLOAT_FORMATS[name]
    sizes = SIZES | (EXPERTS if kind == "qwen3_moe" else {"kind": kind})
    twin = r.checkpoint(tmp_path / "model", config, lambda _: layer, **sizes)
    for folder in (tmp_path / "model", prepacked(tmp_path / "model")):
        assert_serves(two_ranks, folder, twin)
        assert_exact(two_ranks, twin.model.layers[0].mlp.experts)


def assert_exact(ranks, experts):
    gate_ups, downs = zip(*ranks.call("expert_weights", "model.layers.0"), strict=True)
    assert torch.equal(torch.cat(downs, dim=2), experts.down_proj)
    gate_up = torch.cat([each.unflatten(1, (2, -1)) for each in gate_ups], dim=2).flatten(1, 2)
    assert torch.equal(gate_up, experts.gate_up_proj)


@pytest.fixture
def families(monkeypatch):
    """With two KV heads for two ranks. vLLM's gpt-oss always clamps at 7."""
    for family, more in {"gpt-oss": {"swiglu_limit": 7.0}, "llama-4": {}, "nemotron-h": {}}.items():
        name, settings = m.FAMILIES[family]
        monkeypatch.setitem(m.FAMILIES, family, (name, settings | {"num_key_value_heads": 2} | more))


def released_gpt_oss(folder):
    """Its experts' biases are large enough to reach the clamps."""
    twin = m.tiny_mixture("gpt-oss").requires_grad_(False)
    blocks = {}
    for name, tensor in twin.named_parameters():
        if name.endswith("gate_up_proj_bias"):
            tensor.normal_(0, 4)
        if name.endswith("_proj"):
            layers = [r.mxfp4(matrix.T.shape) for matrix in tensor]
            tensor.copy_(torch.stack([layer.weight().T for layer in layers]))
            codes, scales = (torch.stack([each.parts[part] for each in layers]) for part in ("weight", "weight_scale"))
            blocks[name] = {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}
    twin.save_pretrained(folder)
    writers.edit_tensors(folder, lambda all: [(all.pop(name), all.update(parts)) for name, parts in blocks.items()])
    writers.edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return twin


@pytest.mark.parametrize(("count", "flags"), [(1, []), (2, []), (2, ["--enable-expert-parallel"])])
def test_gpt_oss_as_it_is_released_and_prepacked(count, flags, started, families, tmp_path):
    ranks, twin = started(count), released_gpt_oss(tmp_path / "model")
    for folder in (tmp_path / "model", prepacked(tmp_path / "model")):
        assert_serves(ranks, folder, twin, flags=["--quantization", "dqgemm", *flags])
        downs = [down for _, down in ranks.call("expert_weights", "model.layers.0")]
        assert torch.equal(torch.cat(downs, dim=0 if flags else 2), twin.model.layers[0].mlp.experts.down_proj.mT)


@pytest.mark.parametrize(
    ("lost", "message"),
    [("down_proj_scales", "down_proj: scales is missing"), ("gate_up_proj_bias", "lacks expert 0's gate bias")],
)
def test_gpt_oss_without_a_tensor(lost, message, one_rank, families, tmp_path):
    released_gpt_oss(tmp_path)
    writers.edit_tensors(tmp_path, lambda tensors: tensors.pop(f"model.layers.1.mlp.experts.{lost}"))
    with pytest.raises(ValueError, match=f"layers.1.mlp.experts.*{message}"):
        one_rank.call("load", tmp_path, dtype="float16")


@pytest.mark.parametrize(
    ("family", "encode", "layout"),
    [("llama-4", m.fp8, "stacked"), ("llama-4", m.nvfp4, "singles"), ("nemotron-h", m.nvfp4, "singles")],
)
def test_routing_weights_on_the_input_and_no_gate(family, encode, layout, two_ranks, families, tmp_path):
    twin = m.mixture_checkpoint(tmp_path / "model", family, encode, layout)
    for folder in (tmp_path / "model", prepacked(tmp_path / "model")):
        assert_serves(two_ranks, folder, twin)


def test_a_float_gpt_oss_is_quantized(one_rank, families, tmp_path):
    m.tiny_mixture("gpt-oss").half().save_pretrained(tmp_path)
    assert_serves(one_rank, tmp_path, dqgemm.from_pretrained(tmp_path, dtype=torch.float32))


@pytest.mark.parametrize(
    ("name", "options"),
    [("silu", {}), ("swiglustep", {}), ("swigluoai_uninterleave", {"alpha": 1.702, "beta": 1.0})],
)
def test_clamped_gates_are_vllm_s_own(name, options, one_rank):
    ((ours, theirs),) = one_rank.call("activations", name, torch.randn(9, 64) * 3, limit=2.0, **options)
    torch.testing.assert_close(ours, theirs)


def test_an_unknown_activation_is_refused(one_rank):
    with pytest.raises(ValueError, match="does not support the experts' activation situ"):
        one_rank.call("activations", "situ", torch.ones(1, 2))


def test_a_missing_expert_is_named(one_rank, tmp_path):
    checkpoint(tmp_path / "model", **EXPERTS)
    writers.edit_tensors(tmp_path / "model", lambda all: [all.pop(key) for key in list(all) if ".2.up_proj" in key])
    with pytest.raises(ValueError, match=r"layers.0.mlp.experts: the checkpoint lacks expert 2's up projection"):
        one_rank.call("load", tmp_path / "model", dtype="float16")
