"""PEFT on a quantized model: an adapter applies in full or is refused, and QLoRA's usual recipe trains."""

import copy

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

import dqgemm
from dqgemm import _autoregister
from tests.checkpoints import writers as w
from tests.checkpoints.writers import IDS, assert_same_logits, quantized_checkpoint
from tests.integrations.mixtures import tiny_mixture
from tests.integrations.twins import TRAINED_FAMILIES, quantized_with_twin
from tests.layers import assert_same_state, snapshot

peft = pytest.importorskip("peft", "0.20")  # 0.19 fails on float mixtures too
ATTENTION = ["q_proj", "v_proj"]


def adapted(model, folder, **targets):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets)).eval()
    model.save_pretrained(folder)
    return model


def gradients(model):
    model.zero_grad()
    model(IDS.to(model.device), labels=IDS.to(model.device)).loss.backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return {name: torch.zeros(p.shape) if p.grad is None else p.grad.cpu() for name, p in trained.items()}


def assert_same_training(model, twin):
    assert_same_logits(model, twin)
    ours, theirs = gradients(model), gradients(twin)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
    assert all(gradient.any() for name, gradient in ours.items() if "experts" in name)


@pytest.mark.parametrize(
    ("kind", "shuffled", "targets"),
    [
        ("qwen3_moe", False, {"target_modules": ATTENTION, "target_parameters": ["1.mlp.experts.down_proj"]}),
        ("qwen3_moe", False, {"target_modules": "all-linear"}),
        ("qwen3_moe", True, {"target_modules": "all-linear"}),
        ("qwen3_moe", False, {"target_modules": [*ATTENTION, "gate_proj", "up_proj"], "use_rslora": True}),
        ("qwen3_moe", False, {"target_modules": r".*\.(q|down)_proj"}),
        ("qwen3_moe", False, {"target_modules": ATTENTION, "modules_to_save": ["experts"]}),
        ("mixtral", False, {"target_modules": [*ATTENTION, "w2"]}),
    ],
)
def test_an_adapter_on_experts_applies_by_every_route(tmp_path, kind, shuffled, targets):
    folder, adapter = tmp_path / "model", tmp_path / "adapter"
    twin = adapted(quantized_checkpoint(folder, kind=kind, scheme=lambda _: {"shuffled": shuffled}), adapter, **targets)
    model = dqgemm.from_pretrained(folder)
    loaded, added = copy.deepcopy(model), copy.deepcopy(model)
    assert_same_training(peft.PeftModel.from_pretrained(copy.deepcopy(model), adapter, is_trainable=True), twin)
    loaded.load_adapter(str(adapter))
    assert_same_logits(loaded, twin)

    new = adapted(model, tmp_path / "new", **targets)
    added.add_adapter(peft.LoraConfig(r=2, **targets))
    assert new.get_nb_trainable_parameters() == twin.get_nb_trainable_parameters()
    assert added.num_parameters(only_trainable=True) == twin.get_nb_trainable_parameters()[0]
    twin = type(model).from_pretrained(tmp_path / "model-twin")
    assert_same_logits(new, peft.PeftModel.from_pretrained(twin, tmp_path / "new"))


@pytest.mark.parametrize("family", TRAINED_FAMILIES)
def test_every_family_s_experts_train_and_merge(tmp_path, family):
    model, twin = quantized_with_twin(family, bits=8, group_size=32)
    stacks = ["experts.up_proj" if family == "nemotron-h" else "experts.gate_up_proj", "experts.down_proj"]
    twin = adapted(twin, tmp_path, target_modules=["o_b_proj", *ATTENTION], target_parameters=stacks)
    model = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True)
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    assert_same_training(model.train(), twin.train())

    exact = dqgemm.dequantize_model(copy.deepcopy(model)).merge_and_unload().state_dict()
    torch.testing.assert_close(exact, twin.merge_and_unload().state_dict())
    with pytest.warns(UserWarning, match=r"rounded the merged weights again.* noise of 0\.\d%"):
        merged = model.merge_and_unload()
    for name, weight in dqgemm.dequantize_model(merged).state_dict().items():
        assert (weight - exact[name]).abs().max() <= exact[name].abs().max() / 200, name  # half a step is 1/255


def test_an_adapter_for_each_single_expert_loads(tmp_path):
    """As transformers 4 had them, with a linear layer for each projection."""
    folder, adapter = tmp_path / "model", tmp_path / "adapter"
    twin, tensors = quantized_checkpoint(folder, kind="qwen3_moe"), {}
    peft.LoraConfig(r=2, lora_alpha=2, target_modules=["gate_proj", "up_proj", "down_proj"]).save_pretrained(adapter)
    for number, layer in enumerate(twin.model.layers):
        for expert, (gate_up, down) in enumerate(zip(*layer.mlp.experts.parameters(), strict=True)):
            for name, weight in zip(("gate", "up", "down"), (*gate_up.data.chunk(2), down.data), strict=True):
                a, b = torch.randn(2, weight.size(1)) / 4, torch.randn(len(weight), 2) / 4
                weight += b @ a
                key = f"base_model.model.model.layers.{number}.mlp.experts.{expert}.{name}_proj"
                tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
    w.save_tensors(adapter / "adapter_model.safetensors", tensors)
    for model in both_loaders(folder, adapter):
        assert_same_logits(model, twin)


def test_several_adapters_on_experts_are_switched_and_unloaded(tmp_path):
    plain, twin = quantized_with_twin("gpt-oss")
    for name in ("a", "b"):
        adapted(copy.deepcopy(twin), tmp_path / name, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model, twin = (peft.PeftModel.from_pretrained(copy.deepcopy(each), tmp_path / "a", "a") for each in (plain, twin))
    for each in (model, twin):
        each.load_adapter(tmp_path / "b", "b")
    for active in ("a", "b", ["a", "b"]):
        for each in (model, twin):
            each.base_model.set_adapter(active)
        assert_same_logits(model, twin)
    with model.disable_adapter():
        assert_same_logits(model, plain, tolerance=0)
    assert_same_state(model.unload().state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("targets", "named"),
    [
        ({"target_parameters": ["k_proj.weight", "experts.down_proj"]}, r"k_proj\.weight"),
        ({"target_parameters": ["experts.down_proj_bias"]}, "down_proj_bias"),
        ({"bias": "all"}, "gate_up_proj_bias"),
    ],
)
def test_what_cannot_be_adapted_is_refused_before_any_change(tmp_path, targets, named):
    model = dqgemm.quantize_model(tiny_mixture("gpt-oss"))
    before, config = snapshot(model), peft.LoraConfig(target_modules=ATTENTION, **targets)
    config.save_pretrained(tmp_path)
    saved = {f"model.layers.0.{name}.lora_A.weight": torch.ones(1) for name in ("mlp.experts", "self_attn.k_proj")}
    w.save_tensors(tmp_path / "adapter_model.safetensors", saved)
    for apply in (
        lambda: peft.get_peft_model(model, config),
        lambda: peft.PeftModel.from_pretrained(model, tmp_path),
        lambda: model.load_adapter(str(tmp_path)),
        lambda: model.add_adapter(config),
    ):
        with pytest.raises(ValueError, match=rf"the adapter targets \S*\.{named}\b"):
            apply()
        assert_same_state(model.state_dict(), before)
        assert all(parameter.requires_grad for parameter in model.parameters())
    model.save_pretrained(tmp_path / "saved")
    assert_same_state(dqgemm.from_pretrained(tmp_path / "saved").state_dict(), before)


def test_offloaded_experts_take_no_adapter(tmp_path):
    folder = w.float_checkpoint(tmp_path / "model", "qwen3_moe")
    offload = {"device_map": {"model": "disk", "lm_head": "cpu"}, "offload_folder": tmp_path, "offload_buffers": True}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=dqgemm.DqgemmConfig(), **offload
    )
    with pytest.raises(ValueError, match="experts is offloaded"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def test_peft_s_own_refusal_leaves_the_model_as_it_was():
    model = dqgemm.quantize_model(w.tiny_model("qwen3_moe"))
    before = snapshot(model)
    with pytest.raises(ValueError, match="lora_dropout"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1))
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_trains_the_experts_adapter(tmp_path, device, reentrant):
    folder = w.float_checkpoint(tmp_path / "model", "qwen3_moe", torch.bfloat16)
    model = peft.prepare_model_for_kbit_training(dqgemm.from_pretrained(folder))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    options = {"max_steps": 6, "learning_rate": 0.02, "logging_steps": 1, "bf16": True, "use_cpu": device == "cpu"}
    options |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    arguments = transformers.TrainingArguments(tmp_path / "run", report_to=[], disable_tqdm=True, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS])
    trainer.train()
    first, *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert last < 0.8 * first
    saved = load_file(tmp_path / "run" / "checkpoint-6" / "adapter_model.safetensors")
    assert [bool(tensor.any()) for key, tensor in saved.items() if "experts" in key] == [True] * 8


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
        wrapped.add_adapter("second", peft.LoraConfig(target_parameters=["k_proj.weight"]))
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
    by_transformers, by_peft = both_loaders(folder, adapter)
    assert_same_logits(by_peft, twin)
    if Version(transformers.__version__) >= Version("5.27"):  # 5.17 loads no modules_to_save, even into a float model
        assert_same_logits(by_transformers, twin)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_lin"], task_type="SEQ_CLS"),
        peft.LoraConfig(target_modules=["q_lin"], modules_to_save=["classifier"]),  # some releases match any ending
        peft.PromptTuningConfig(
            num_virtual_tokens=2, task_type="SEQ_CLS", num_layers=1, num_attention_heads=2, token_dim=64
        ),
    ],
)
def test_a_classifier_trains_as_in_the_float_model(config):
    sizes = transformers.DistilBertConfig(vocab_size=64, dim=64, hidden_dim=64, n_layers=1, n_heads=2)
    model = dqgemm.quantize_model(transformers.DistilBertForSequenceClassification(sizes))
    assert isinstance(model.pre_classifier, dqgemm.QuantLinear)
    ours, theirs = (
        {name for name, p in peft.get_peft_model(each, copy.deepcopy(config)).named_parameters() if p.requires_grad}
        for each in (model, dqgemm.dequantize_model(copy.deepcopy(model)))
    )
    assert ours == theirs


def test_adapted_experts_are_not_replicated():
    config = peft.LoraConfig(target_modules="all-linear", layer_replication=[(0, 2), (1, 2)])
    with pytest.raises(ValueError, match="cannot replicate layers"):
        peft.get_peft_model(dqgemm.quantize_model(w.tiny_model("qwen3_moe")), config)


def test_a_peft_without_a_class_that_we_extend_only_gets_a_warning(monkeypatch):
    monkeypatch.delattr(peft.tuners.lora.layer, "ParamWrapper")
    with pytest.warns(UserWarning, match="not registered with peft.*ParamWrapper"):
        _autoregister._join(peft.peft_model)


def test_an_adapter_that_holds_packed_layers_keeps_them(tmp_path):
    """Release 0.1 saved modules_to_save as they were."""
    folder, adapter = tmp_path / "model", tmp_path / "adapter"
    twin = adapted(quantized_checkpoint(folder), adapter, target_modules=ATTENTION, modules_to_save=["down_proj"])
    file, state = adapter / "adapter_model.safetensors", dqgemm.from_pretrained(folder).state_dict()
    packed = {f"base_model.model.{key}": tensor for key, tensor in state.items() if "down_proj" in key}
    w.save_tensors(file, {key: tensor for key, tensor in load_file(file).items() if "lora" in key} | packed)
    assert_same_logits(peft.PeftModel.from_pretrained(dqgemm.from_pretrained(folder), adapter), twin)


def test_modules_to_save_get_their_conv1d_back(tmp_path):
    folder, adapter = tmp_path / "model", tmp_path / "adapter"
    twin = quantized_checkpoint(folder, kind="gpt2")
    twin = adapted(twin, adapter, target_modules=["c_attn"], modules_to_save=["attn.c_proj"], fan_in_fan_out=True)
    with pytest.warns(UserWarning, match="fan_in_fan_out"):
        assert_same_training(
            peft.PeftModel.from_pretrained(dqgemm.from_pretrained(folder), adapter, is_trainable=True), twin
        )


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
