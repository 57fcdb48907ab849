"""PEFT on a quantized model: an adapter applies in full or is refused, and QLoRA's usual recipe trains."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file

import dqgemm
from tests.checkpoints import writers as w
from tests.checkpoints.writers import IDS, assert_same_logits, quantized_checkpoint
from tests.integrations.mixtures import tiny_mixture
from tests.layers import assert_same_state, snapshot

ATTENTION = ["q_proj", "v_proj"]


def adapted(model, folder, **targets):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets)).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "shuffled", "targets"),
    [
        ("qwen3_moe", False, {"target_modules": ATTENTION, "target_parameters": ["experts.down_proj"]}),
        ("qwen3_moe", True, {"target_modules": ATTENTION, "target_parameters": ["experts.down_proj"]}),
        ("qwen3_moe", False, {"target_modules": "all-linear"}),
        ("qwen3_moe", False, {"target_modules": [*ATTENTION, "gate_proj", "up_proj"]}),
        ("qwen3_moe", False, {"target_modules": r".*\.(q|down)_proj"}),
        ("qwen3_moe", False, {"target_modules": ATTENTION, "modules_to_save": ["experts"]}),
        ("mixtral", False, {"target_modules": [*ATTENTION, "w2"]}),
        ("llama", False, {"target_modules": ATTENTION, "target_parameters": ["up_proj.weight"]}),
    ],
)
def test_an_adapter_on_packed_parameters_is_refused_before_any_change(tmp_path, kind, shuffled, targets):
    twin = quantized_checkpoint(tmp_path / "model", kind=kind, scheme=lambda _: {"shuffled": shuffled})
    adapted(twin, tmp_path / "adapter", **targets)
    model = dqgemm.from_pretrained(tmp_path / "model")
    before = snapshot(model)
    for apply in (
        lambda: peft.get_peft_model(model, peft.LoraConfig(**targets)),
        lambda: peft.PeftModel.from_pretrained(model, tmp_path / "adapter"),
        lambda: model.load_adapter(str(tmp_path / "adapter")),
        lambda: model.add_adapter(peft.LoraConfig(**targets)),
    ):
        with pytest.raises(ValueError, match=r"the adapter targets model\.layers\.0\.mlp\."):
            apply()
        assert_same_state(model.state_dict(), before)
        assert all(parameter.requires_grad for parameter in model.parameters())
    model.save_pretrained(tmp_path / "saved")
    assert_same_state(dqgemm.from_pretrained(tmp_path / "saved").state_dict(), before)


@pytest.mark.parametrize(
    ("family", "targets", "named"),
    [
        ("gpt-oss", {"target_parameters": ["experts.gate_up_proj"]}, "gate_up_proj"),
        ("gpt-oss", {"target_parameters": ["experts.down_proj_bias"]}, "down_proj_bias"),
        ("gpt-oss", {"bias": "all"}, "gate_up_proj_bias"),
        ("llama-4", {"target_parameters": ["experts.down_proj"]}, "down_proj"),
        ("nemotron-h", {"target_parameters": ["experts.up_proj"]}, "up_proj"),
    ],
)
def test_other_families_experts_are_refused_too(family, targets, named):
    model = dqgemm.quantize_model(tiny_mixture(family))
    with pytest.raises(ValueError, match=rf"the adapter targets \S*experts\.{named}\b"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=ATTENTION, **targets))
    assert peft.get_peft_model(model, peft.LoraConfig(target_modules=ATTENTION))(IDS).logits.requires_grad


def test_an_adapter_beside_the_experts_applies_in_full(tmp_path):
    twin = quantized_checkpoint(tmp_path / "model", kind="qwen3_moe", mlp_only_layers=[0])
    model = dqgemm.from_pretrained(tmp_path / "model")
    for options in ({}, {"only_trainable": False, "exclude_embeddings": True}):
        assert model.num_parameters(**options) == twin.num_parameters(**options)
    assert model.num_parameters(True) == sum(parameter.numel() for parameter in model.parameters())

    twin = adapted(twin, tmp_path / "adapter", target_modules=[*ATTENTION, "layers.0.mlp.down_proj"])
    wrapped = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "adapter", is_trainable=True)
    assert wrapped.get_nb_trainable_parameters() == twin.get_nb_trainable_parameters()
    with pytest.raises(ValueError, match="the adapter targets"):
        wrapped.add_adapter("second", peft.LoraConfig(target_modules="all-linear"))
    assert list(wrapped.peft_config) == ["default"]
    model.load_adapter(str(tmp_path / "adapter"))
    for loaded in (wrapped.eval(), model):
        assert_same_logits(loaded, twin)


def both_loaders(folder, adapter):
    model = dqgemm.from_pretrained(folder)
    model.load_adapter(str(adapter))
    return model, peft.PeftModel.from_pretrained(dqgemm.from_pretrained(folder), adapter)


def test_a_saved_adapter_is_judged_by_its_tensors(tmp_path):
    """Release 0.1 trained "all-linear" without the experts, and PEFT saved a config that names them."""
    folder, adapter = tmp_path / "model", tmp_path / "adapter"
    twin = adapted(quantized_checkpoint(folder, kind="qwen3_moe"), adapter, target_modules=ATTENTION)
    config = w.read_json(adapter / "adapter_config.json") | {"target_parameters": ["gate_up_proj", "down_proj"]}
    w.write_json(adapter / "adapter_config.json", config)
    for model in both_loaders(folder, adapter):
        assert_same_logits(model, twin)


@pytest.mark.parametrize("replaced", ["down_proj", "mlp"])
def test_modules_to_save_replace_quantized_layers(tmp_path, replaced):
    folder, adapter = tmp_path / "model", tmp_path / "adapter"
    twin = adapted(quantized_checkpoint(folder), adapter, target_modules=ATTENTION, modules_to_save=[replaced])
    for name, parameter in twin.named_parameters():
        if "modules_to_save" in name:
            parameter.data.normal_(std=0.1)
    twin.save_pretrained(adapter)
    for model in both_loaders(folder, adapter):
        assert_same_logits(model, twin)


def test_an_adapter_that_holds_packed_layers_keeps_them(tmp_path):
    """Release 0.1 saved modules_to_save as they were."""
    folder, adapter = tmp_path / "model", tmp_path / "adapter"
    twin = adapted(quantized_checkpoint(folder), adapter, target_modules=ATTENTION, modules_to_save=["down_proj"])
    file, state = adapter / "adapter_model.safetensors", dqgemm.from_pretrained(folder).state_dict()
    packed = {f"base_model.model.{key}": tensor for key, tensor in state.items() if "down_proj" in key}
    w.save_tensors(file, {key: tensor for key, tensor in load_file(file).items() if "lora" in key} | packed)
    assert_same_logits(peft.PeftModel.from_pretrained(dqgemm.from_pretrained(folder), adapter), twin)


def test_a_former_conv1d_is_not_replaced():
    config = peft.LoraConfig(target_modules=["c_attn"], modules_to_save=["attn.c_proj"])
    with pytest.raises(ValueError, match=r"the adapter targets \S*attn\.c_proj"):
        peft.get_peft_model(dqgemm.quantize_model(w.tiny_model("gpt2")), config)


def test_experts_that_have_an_adapter_stay_in_float(tmp_path):
    model = adapted(w.tiny_model("qwen3_moe"), tmp_path, target_modules="all-linear")
    twin = copy.deepcopy(model)
    with pytest.warns(UserWarning, match=r"stay in float.*experts"):
        dqgemm.quantize_model(model)
    for name, layer in w.quantized_layers(model).items():
        twin.get_submodule(name).weight.data = layer.dequantize()
    assert_same_logits(model, twin)


def test_an_adapter_in_the_model_s_folder_is_pointed_out(tmp_path):
    twin = adapted(quantized_checkpoint(folder := tmp_path / "model"), folder, target_modules=ATTENTION)
    with pytest.warns(UserWarning, match="adapter, which is not applied"):
        model = dqgemm.from_pretrained(folder)
    model.load_adapter(str(folder))
    assert_same_logits(model, twin)


def test_training_after_prepare_model_for_kbit_training(tmp_path, device):
    """It casts the parameters to float32. Every token takes every expert, so rounding cannot change the routing."""
    folder = w.float_checkpoint(tmp_path, "qwen3_moe", torch.bfloat16, num_experts_per_tok=3)
    gradients = []
    for place in ("cpu", device):
        model = peft.prepare_model_for_kbit_training(dqgemm.from_pretrained(folder))
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=ATTENTION)).to(place).train()
        output = model(IDS.to(place), labels=IDS.to(place))
        output.loss.backward()
        assert output.logits.dtype == torch.float32
        gradients.append(torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad]))
    exact, rounded = gradients
    assert (rounded - exact).norm() < 0.04 * exact.norm()  # bfloat16 layers on the CPU are off by 0.01


@pytest.mark.gpu
def test_a_model_that_was_never_cast_still_says_so(tmp_path):
    model = dqgemm.from_pretrained(w.float_checkpoint(tmp_path, "qwen3_moe")).cuda()
    x, block = torch.randn(1, 2, 64, device="cuda"), model.model.layers[0]
    for layer in (block.self_attn.q_proj, block.mlp):
        with pytest.raises(TypeError, match="cast the model"):
            layer(x)
