"""merge_and_unload rounds again, each layer in its own format, and dequantize_model gives an ordinary model back."""

import copy
import pickle
from pathlib import Path

import peft
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import dqgemm
from dqgemm.convert.rounding_again import rounded_like
from dqgemm.nn.linear import float_weight
from dqgemm.quant.formats import Mxfp4, Nvfp4
from tests.checkpoints import writers as w
from tests.checkpoints.writers import assert_same_logits, quantized_checkpoint
from tests.integrations import mixtures as m
from tests.integrations.test_adapters import adapted
from tests.integrations.twins import TRAINED_FAMILIES, quantized_with_twin
from tests.kernel_checks import F16, F32, fp4, fp8, integer, name, random_weight
from tests.layers import assert_same_state, snapshot

RELEASED = Path(__file__).parents[1] / "data" / "release-0.1"
ERRORS = {
    integer(): 0.12,
    integer(bits=8, scale_dtype=F16, has_zeros=False, span=32): 0.008,
    integer(scale_dtype=F32, span=64): 0.11,
    fp8(): 0.03,
    fp4(Mxfp4): 0.13,
    fp4(Nvfp4): 0.11,
}


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("encoding", ERRORS, ids=name)
def test_rounding_again_keeps_the_format_and_the_groups(encoding, act_order, device):
    packed = random_weight(72, 200, encoding, act_order, device)
    # Scales that differ so much between groups would ruin any other grouping.
    sizes = 4.0 ** (dqgemm.unpack(packed).column_groups() % 3)
    weight = torch.randn(72, 200, device=device) * sizes
    rounded = rounded_like(packed, weight)
    assert rounded.format == packed.format
    assert torch.equal(rounded.g_idx, packed.g_idx) if act_order else rounded.g_idx is None
    assert ((dqgemm.dequantize(rounded) - weight) / sizes).square().mean().sqrt() < ERRORS[encoding]


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("encoding", ERRORS, ids=name)
def test_a_change_far_below_a_step_survives_on_average(encoding, act_order, device):
    packed = random_weight(2048, 200, encoding, act_order, device)
    old = dqgemm.dequantize(packed)
    change = -old * ERRORS[encoding] / 8  # towards zero, so that no weight leaves its grid
    change[0] = 1  # a row that needs new scales
    rounded = rounded_like(packed, old + change)
    applied = dqgemm.dequantize(rounded) - old
    # Rounding to nearest would make these shares of the change sum to -1. They are independent, with a mean of 0.
    shares = (applied - change)[1:] * change[1:] / change[1:].square().sum()
    assert shares.sum().abs() < 4 * shares.norm() < 0.3
    assert 0.9 < applied[0].mean() < 1.1
    assert torch.equal(dqgemm.unpack(rounded).scales[1:], dqgemm.unpack(packed).scales[1:])
    assert torch.equal(rounded_like(packed, old + change).words, rounded.words)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen2", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, lora_bias=True)),
        ("qwen2", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True)),
        ("qwen2", peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False)),
        ("gpt2", peft.LoraConfig(target_modules=["c_proj"], init_lora_weights=False)),
    ],
)
def test_a_merged_layer_is_the_exact_merge_rounded(tmp_path, kind, config):
    model = peft.get_peft_model(dqgemm.quantize_model(w.tiny_model(kind), group_size=32), copy.deepcopy(config)).eval()
    before = {name: layer.packed for name, layer in w.quantized_layers(model.get_base_model()).items()}
    exact = dqgemm.dequantize_model(copy.deepcopy(model))
    assert exact.get_nb_trainable_parameters() == model.get_nb_trainable_parameters()
    exact = exact.merge_and_unload()
    assert_same_logits(exact, model)
    with pytest.warns(UserWarning, match="rounded the merged weights again"):
        merged = model.merge_and_unload()
    for key, layer in w.quantized_layers(merged).items():
        if key in before:
            assert layer.packed.words is before[key].words
        else:
            twin, scales = exact.get_submodule(key), dqgemm.unpack(layer.packed).scales
            errors = (layer.dequantize() - float_weight(twin)).unflatten(1, (-1, 32)) / scales[..., None]
            assert errors.square().mean() < 1 / 4  # in steps: the most that choosing between two neighbours can give
            torch.testing.assert_close(layer.bias, twin.bias)
    merged.save_pretrained(tmp_path)
    assert_same_state(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), merged.state_dict())


def test_act_order_experts_merge(tmp_path):
    folder, scheme = tmp_path / "model", {"shuffled": True, "bits": 8}
    twin = quantized_checkpoint(folder, config=w.GPTQ | {"bits": 8}, kind="qwen3_moe", scheme=lambda _: scheme)
    exact = adapted(twin, tmp_path / "adapter", target_modules="all-linear").merge_and_unload().state_dict()
    with pytest.warns(UserWarning, match="rounded the merged weights again"):
        merged = peft.PeftModel.from_pretrained(dqgemm.from_pretrained(folder), tmp_path / "adapter").merge_and_unload()
    assert all(layer.packed.g_idx is not None for layer in w.quantized_layers(merged).values())
    for key, weight in dqgemm.dequantize_model(merged).state_dict().items():
        assert (weight - exact[key]).abs().max() <= exact[key].abs().max() / 200, key


def test_an_adapter_that_changes_nothing_leaves_the_bits(recwarn):
    model = dqgemm.quantize_model(w.tiny_model("qwen3_moe"))
    before = snapshot(model)
    merged = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).merge_and_unload()
    assert_same_state(merged.state_dict(), before)
    assert not [warning for warning in recwarn if "rounded" in str(warning.message)]


def test_a_merge_that_fails_changes_nothing(tmp_path):
    model = adapted(dqgemm.quantize_model(w.tiny_model("qwen3_moe")), tmp_path, target_modules="all-linear")
    last = model.get_base_model().model.layers[1].mlp.experts.lora_B["default"].weight.data
    before, logits, value = snapshot(model), model(w.IDS).logits, float(last[0, 0])
    with pytest.raises(RuntimeError, match="use merge_and_unload"):
        model.merge_adapter()
    last[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts, so nothing was merged.*NaN"):
        model.merge_and_unload()
    last[0, 0] = value
    assert_same_state(model.state_dict(), before)
    assert torch.equal(model(w.IDS).logits, logits)


def assert_is_ordinary(model, twin, folder):
    assert [type(module) for module in model.modules()] == [type(module) for module in twin.modules()]
    assert_same_state(model.state_dict(), twin.state_dict())
    assert_same_logits(model, twin)
    assert all(parameter.requires_grad for parameter in model.parameters())
    for each, place in ((model, "ours"), (twin, "theirs")):
        each.save_pretrained(folder / place)
    for file in ("config.json", "model.safetensors"):
        assert (folder / "ours" / file).read_bytes() == (folder / "theirs" / file).read_bytes()


@pytest.mark.parametrize("family", TRAINED_FAMILIES)
def test_every_family_goes_back_to_float(tmp_path, family):
    model, twin = quantized_with_twin(family)
    assert dqgemm.dequantize_model(model) is model
    assert_is_ordinary(model, twin, tmp_path)
    assert b"dqgemm" not in pickle.dumps(model)


@pytest.mark.parametrize("kind", ["gpt2", "falcon", "mixtral"])
def test_a_loaded_checkpoint_goes_back_to_float(tmp_path, kind):
    twin = quantized_checkpoint(tmp_path / "model", kind=kind)
    model = dqgemm.dequantize_model(dqgemm.from_pretrained(tmp_path / "model"))
    assert_is_ordinary(model, twin, tmp_path)
    assert model.half().dtype == torch.float16  # transformers refuses this while it takes a model for quantized


def test_separate_experts_go_back_to_their_stacks(tmp_path):
    twin = m.mixture_checkpoint(tmp_path / "model", "gpt-oss", m.act_order, "singles")
    model = dqgemm.dequantize_model(dqgemm.from_pretrained(tmp_path / "model"))
    assert_same_state(model.state_dict(), twin.state_dict())


def test_awq_s_activation_scales_go_into_the_weights(tmp_path):
    model = dqgemm.from_pretrained(RELEASED / "awq", dtype=torch.float32)
    dqgemm.dequantize_model(copy.deepcopy(model)).save_pretrained(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(loaded, model)


def test_a_plain_module_goes_back_to_float(device):
    shared = nn.Linear(64, 64)
    model = dqgemm.quantize_model(nn.Sequential(shared, nn.ReLU(), shared)).to(device, torch.bfloat16)
    weight, bias = model[0].dequantize().bfloat16(), model[0].bias
    dqgemm.dequantize_model(model)
    assert type(model[0]) is nn.Linear and model[0] is model[2]
    assert torch.equal(model[0].weight, weight) and model[0].bias is bias


def test_what_cannot_go_back_to_float_raises_and_changes_nothing():
    layer = dqgemm.QuantLinear(64, 64)
    for last, message in (
        (dqgemm.QuantExperts(2, 64, 64), "1 has no float module"),
        (dqgemm.QuantLinear(64, 64, device="meta"), "1 is offloaded or on the meta device"),
    ):
        with pytest.raises(ValueError, match=message):
            dqgemm.dequantize_model(model := nn.Sequential(layer, last))
        assert list(model) == [layer, last]
    with pytest.raises(TypeError, match="lone layer"):
        dqgemm.dequantize_model(layer)
