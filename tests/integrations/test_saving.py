"""A saved model loads again with dqgemm, under any head, and fails to load without it."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import dqgemm
from dqgemm.checkpoints import CheckpointError
from dqgemm.cli import main
from tests.checkpoints import writers as w
from tests.checkpoints.writers import IDS, assert_same_model, float_checkpoint, quantized_layers
from tests.integrations.mixtures import tiny_mixture
from tests.layers import assert_same_state

WITHOUT_DQGEMM = """
import sys, pytest, transformers
for folder in sys.argv[1:]:
    with pytest.raises(RuntimeError, match="mismatched"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
with pytest.raises((RuntimeError, ValueError), match="mismatched"):
    transformers.pipeline("text-generation", folder)
assert "dqgemm" not in sys.modules
"""


def test_transformers_alone_refuses_every_folder_that_we_write(tmp_path):
    out = tmp_path / "out"
    for kind in ("qwen2", "gpt2", "mixtral"):
        source = float_checkpoint(tmp_path / kind, kind)
        assert main(["prepack", str(source), str(out / f"{kind}-prepacked")]) == 0
        dqgemm.from_pretrained(source).save_pretrained(out / f"{kind}-saved", max_shard_size="30KB")
    model = dqgemm.quantize_model(AutoModelForCausalLM.from_pretrained(source), skip=["self_attn", "lm_head"])
    model.save_pretrained(out / "only-experts")
    model.save_pretrained(out / "as-trainer-does", state_dict=model.state_dict())
    subprocess.run([sys.executable, "-c", WITHOUT_DQGEMM, *out.iterdir()], check=True)


@pytest.mark.parametrize("assign", [False, True])
def test_markers_are_only_in_the_file_and_load_strictly(tmp_path, assign):
    model, other = (dqgemm.quantize_model(w.tiny_model("mixtral")) for _ in range(2))
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert len(stored.keys() - model.state_dict().keys()) == 2 * (4 + 2)
    other.load_state_dict(stored, assign=assign)
    assert_same_state(other.state_dict(), model.state_dict())
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())


def test_an_offloaded_model_is_saved(tmp_path):
    folder = float_checkpoint(tmp_path / "float")
    places = {"model": "disk", "lm_head": "cpu"}
    model = dqgemm.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "disk", offload_buffers=True)
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(dqgemm.from_pretrained(tmp_path / "saved"), dqgemm.from_pretrained(folder))


def test_diffusers_refuses_a_saved_model(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.DiTTransformer2DModel(2, 16, num_layers=1, sample_size=4, num_embeds_ada_norm=4)
    count = model.num_parameters()
    dqgemm.quantize_model(model).save_pretrained(tmp_path)
    assert model.num_parameters() == count
    with pytest.raises((ValueError, RuntimeError), match="shape"):
        type(model).from_pretrained(tmp_path)


def test_the_hub_mixin_refuses_a_saved_model(tmp_path):
    class Network(torch.nn.Module, PyTorchModelHubMixin):
        def __init__(self, is_packed=False):
            super().__init__()
            self.layer = (dqgemm.QuantLinear if is_packed else torch.nn.Linear)(64, 8)

    model = dqgemm.quantize_model(Network())
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="size mismatch"):
        Network.from_pretrained(tmp_path)
    assert_same_state(Network.from_pretrained(tmp_path, is_packed=True, strict=True).state_dict(), model.state_dict())


def test_a_model_that_was_converted_in_part_loads_again(tmp_path):
    model = w.tiny_model()
    dqgemm.quantize_model(model.model.layers, bits=8)
    model.save_pretrained(tmp_path)
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path), model)


EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "nemotron_h": w.GATED | EXPERTS | {"layers_block_type": ["moe", "attention"], "head_dim": 32, "use_cache": False},
    "deepseek_v4": EXPERTS
    | {"head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2},
    "gemma4_text": w.GATED
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"vocab_size_per_layer_input": 48, "hidden_size_per_layer_input": 32},
    "hunyuan_v1_moe": w.GATED | {"num_experts": 4, "head_dim": 32},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_converted_model_loads_again_and_its_routers_are_float(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(w.MODELS, kind, FAMILIES[kind])
    model = dqgemm.quantize_model(AutoModelForCausalLM.from_pretrained(float_checkpoint(tmp_path / "float", kind)))
    assert not [name for name in quantized_layers(model) if name.endswith(("router.proj", "gate.wg"))]
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), model)


@pytest.mark.parametrize("kind", ["gemma4_text", "hunyuan_v1_moe", "gpt-oss", "llama-4", "nemotron-h", "deepseek-v4"])
def test_a_state_with_the_layers_that_release_0_1_chose(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(w.MODELS, kind, FAMILIES.get(kind))
    source = w.tiny_model(kind) if kind in FAMILIES else tiny_mixture(kind)
    source.save_pretrained(tmp_path)
    floats = ("lm_head",) if kind in FAMILIES else ("lm_head", "router", "experts")
    old = dqgemm.quantize_model(copy.deepcopy(source), skip=lambda name, _: name.split(".")[-1] in floats)
    new = dqgemm.quantize_model(source)
    assert new.state_dict().keys() != old.state_dict().keys()
    for model in (copy.deepcopy(new), pickle.loads(pickle.dumps(new)), new, dqgemm.from_pretrained(tmp_path)):
        model.load_state_dict(old.state_dict())
        assert_same_state(model.state_dict(), old.state_dict())
        w.assert_same_logits(model, old)


@pytest.mark.parametrize("head", ["AutoModel", "AutoModelForSequenceClassification", "AutoModelForQuestionAnswering"])
@torch.no_grad()
def test_a_masked_lm_loads_under_other_heads(tmp_path, head):
    source, packed, load = tmp_path / "float", tmp_path / "packed", getattr(transformers, head).from_pretrained
    transformers.BertForMaskedLM(transformers.BertConfig(**w.SIZES, intermediate_size=96)).save_pretrained(source)
    assert main(["prepack", str(source), str(packed)]) == 0
    expected = dqgemm.from_pretrained(source).bert(IDS).last_hidden_state
    for model in (load(packed), load(source, quantization_config=dqgemm.DqgemmConfig())):
        torch.testing.assert_close(model.base_model(IDS).last_hidden_state, expected)
        assert all(parameter.isfinite().all() for parameter in model.parameters())
    w.edit_tensors(packed, lambda tensors: tensors.pop("bert.embeddings.LayerNorm.weight"))
    with pytest.raises(CheckpointError, match=r"lacks \S*LayerNorm\.weight$"):
        load(packed)
