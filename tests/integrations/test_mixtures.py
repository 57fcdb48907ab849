"""Every family's experts, from float weights and from checkpoints, against transformers' own float modules."""

import copy
import math
import pickle
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dqgemm
from dqgemm import QuantExperts
from dqgemm.checkpoints import CheckpointError
from dqgemm.cli import main
from dqgemm.convert.fused_experts import experts_form
from dqgemm.integrations.modules import SeparateExperts
from tests.checkpoints import writers as w
from tests.checkpoints.writers import assert_same_logits
from tests.integrations import mixtures as m
from tests.integrations.mixtures import FAMILIES, mixture_checkpoint, tiny_mixture
from tests.layers import BF16, assert_close, assert_same_state, captured, float_twin

pytestmark = pytest.mark.filterwarnings("ignore:.*o_a_proj")  # DeepSeek-V4's block-diagonal layer stays in float
TYPES = dict(zip(FAMILIES, ["mxfp4", "fp8", "nvfp4", "int", "int"], strict=True))
TYPES |= {"ergo": "nvfp4", "muse-spark": "mxfp4"}


def experts_of(model):
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def assert_all_experts_are(kind, model):
    assert {type(module) for module in experts_of(model).values()} == {kind}


def quantized_with_twin(family, dtype=torch.float32):
    """The twin is the float model, with each of its experts' matrices rounded on its own."""
    twin = tiny_mixture(family).to(dtype)
    model = dqgemm.quantize_model(copy.deepcopy(twin), weight_type=TYPES[family])
    for key, tensor in twin.float().state_dict().items():
        if (stack := m.STACK.fullmatch(key)) and not stack[3]:
            for share in m.shares(family, tensor):
                for matrix in m.singles(family, stack[2], share).values():
                    matrix.copy_(dqgemm.dequantize(dqgemm.quantize(matrix.to(dtype), weight_type=TYPES[family])))
    return model, float_twin(twin, model)


@pytest.mark.parametrize("family", [*FAMILIES, "ergo"])
def test_float_experts_are_quantized_saved_and_loaded(tmp_path, family):
    model, twin = quantized_with_twin(family)
    assert_all_experts_are(QuantExperts, model)
    assert model.num_parameters() == twin.num_parameters()
    model.save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    for each in (model, loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(loaded))):
        assert_same_state(each.state_dict(), model.state_dict())
        assert_same_logits(each, twin)


@pytest.mark.parametrize("layout", ["stacked", "shares", "singles"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_float_checkpoint_loads_as_quantize_model_converts_it(tmp_path, family, layout):
    twin = mixture_checkpoint(tmp_path / "float", family, m.in_float, layout)
    kept = type(twin).from_pretrained(tmp_path / "float", quantization_config=dqgemm.DqgemmConfig(skip="*"))
    assert_same_state(kept.state_dict(), twin.state_dict())
    model = dqgemm.from_pretrained(tmp_path / "float", weight_type=TYPES[family])
    dqgemm.quantize_model(twin, weight_type=TYPES[family])
    assert_all_experts_are(QuantExperts, model)
    w.assert_same_model(model, twin)


@pytest.mark.parametrize(
    ("family", "encode", "layout"),
    [
        *((family, m.fp8, "stacked") for family in FAMILIES),
        ("llama-4", m.nvfp4, "stacked"),
        ("gpt-oss", m.nvfp4, "stacked"),
        ("gpt-oss", m.gptq, "shares"),
        ("gpt-oss", m.gptq, "singles"),
        ("llama-4", m.gptq, "singles"),
        ("deepseek-v4", m.mxfp4, "singles"),
        ("nemotron-h", m.nvfp4, "singles"),
        ("minimax-m3", m.nvfp4, "singles"),
        ("gpt-oss", m.mixed, "singles"),
        ("ergo", m.fp8, "stacked"),
        ("ergo", m.act_order, "shares"),
        ("gpt-oss", m.act_order, "shares"),
        ("llama-4", m.act_order, "singles"),
        ("nemotron-h", m.act_order, "singles"),
    ],
)
def test_a_quantized_checkpoint_matches_its_twin(tmp_path, family, encode, layout):
    twin = mixture_checkpoint(source := tmp_path / "source", family, encode, layout)
    assert main(["prepack", str(source), str(tmp_path / "packed")]) == 0
    (model := dqgemm.from_pretrained(source)).save_pretrained(tmp_path / "saved")
    assert_all_experts_are(SeparateExperts if encode is m.act_order else QuantExperts, model)
    assert_same_logits(model, twin)
    for name in ("packed", "saved"):
        assert_same_state((loaded := type(twin).from_pretrained(tmp_path / name)).state_dict(), model.state_dict())
        assert_same_logits(loaded, twin)


class LargestFloatResult(TorchDispatchMode):
    """The most elements of any float tensor, of 16 bits or more, for which an operator allocates memory."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point() and result.itemsize > 1
        if is_float and not result.is_meta and not func.is_view and not func._schema.is_mutable:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("encode", [m.in_float, m.fp8, m.nvfp4])
def test_loading_makes_no_float_copy_of_a_stack(tmp_path, encode):
    twin = mixture_checkpoint(source := tmp_path / "source", "gpt-oss", encode, "stacked")
    with LargestFloatResult() as largest:
        dqgemm.from_pretrained(source)
    assert 0 < largest.size < twin.model.layers[0].mlp.experts.down_proj.numel() / 2


def test_gpt_oss_s_experts_in_lists_and_under_another_head(tmp_path):
    twin = mixture_checkpoint(source := tmp_path / "source", "gpt-oss", m.gptq, "shares")

    def respell(tensors):
        for key in list(tensors):
            tensors[re.sub(r"experts\.(\d)\.(\w+)\.", r"experts.\2s.\1.", key)] = tensors.pop(key)

    w.edit_tensors(source, respell)
    assert_same_logits(model := dqgemm.from_pretrained(source), twin)
    model.save_pretrained(tmp_path / "saved")
    assert_same_state(transformers.AutoModel.from_pretrained(tmp_path / "saved").state_dict(), model.model.state_dict())


def test_a_stack_that_the_checkpoint_transposes(tmp_path):
    """Qwen3-VL's checkpoints have [experts, in, out], and transformers' module has [experts, out, in]."""
    text = m.TEXT | {"num_experts": 4, "moe_intermediate_size": 96, "intermediate_size": 64}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    twin = transformers.Qwen3VLMoeForConditionalGeneration(config).eval()
    twin.save_pretrained(tmp_path)
    stored = twin.state_dict()
    for key in [key for key in stored if m.STACK.fullmatch(key)]:
        experts = [m.fp8(share) for share in stored[key]]
        for part in experts[0]:
            stored[key + part.removeprefix("weight")] = torch.stack([each[part].T for each in experts])
    w.save_tensors(tmp_path / "model.safetensors", stored)
    w.edit_config(tmp_path, quantization_config=m.FP8)
    w.assert_same_model(model := dqgemm.from_pretrained(tmp_path), twin)
    assert_all_experts_are(QuantExperts, model)


@pytest.mark.parametrize("encode", [m.in_float, m.fp8, m.nvfp4])
def test_gate_and_up_projections_in_stacks_of_their_own(tmp_path, encode):
    """Step 3.7's checkpoints have moe.gate_proj.weight, moe.up_proj.weight and moe.down_proj.weight."""
    (model := tiny_mixture("step-3.7")).save_pretrained(tmp_path / "twin")
    model.save_pretrained(source := tmp_path / "source")
    floats = load_file(source / "model.safetensors")
    stored = dict(floats)
    for key in [key for key in floats if re.search(r"moe\.\w+_proj\.weight", key)]:
        experts = [encode(matrix) for matrix in floats[key]]
        stored |= {key.replace("weight", part): torch.stack([each[part] for each in experts]) for part in experts[0]}
    w.save_tensors(tmp_path / "twin" / "model.safetensors", floats)
    w.save_tensors(tmp_path / "quantized.safetensors", stored)
    (tmp_path / "quantized.safetensors").replace(source / "model.safetensors")
    w.edit_config(source, quantization_config=m.CONFIGS[encode])
    twin = type(model).from_pretrained(tmp_path / "twin")
    if encode is m.in_float:
        kept = type(twin).from_pretrained(source, quantization_config=dqgemm.DqgemmConfig(skip="*"))
        assert_same_state(kept.state_dict(), twin.state_dict())
        dqgemm.quantize_model(twin)
    assert main(["prepack", str(source), str(tmp_path / "packed")]) == 0
    for folder in (source, tmp_path / "packed"):
        assert_all_experts_are(QuantExperts, loaded := dqgemm.from_pretrained(folder))
        assert_same_logits(loaded, twin)


def test_each_expert_s_result_is_normalized_before_it_is_weighted():
    model, twin = quantized_with_twin("muse-spark")
    assert_all_experts_are(QuantExperts, model)
    x, weights = torch.randn(3, 32), torch.rand(3, 2)
    index = torch.tensor([[0, 3], [2, 4], [1, 0]])  # 4 names no expert
    twin.set_experts_implementation("eager")
    ours, theirs = (each.layers[0].mlp.experts(x, index, weights) for each in (model, twin))
    assert_close(ours, theirs)


@pytest.mark.parametrize("family", ["gpt-oss", "llama-4", "ergo"])
def test_an_offloaded_mixture(tmp_path, family):
    twin = mixture_checkpoint(source := tmp_path / "source", family, m.fp8, "stacked")
    options = {"offload_folder": tmp_path / "disk", "offload_buffers": True}
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = dqgemm.from_pretrained(source, device_map=places | {"model.layers": "disk"}, **options)
    assert all(experts.down_words.is_meta for experts in experts_of(model).values())
    assert_same_logits(model, twin)


EXPERTS = "model.layers.1.mlp.experts"


@pytest.mark.parametrize(
    ("layout", "key", "change", "message"),
    [
        ("stacked", "down_proj", lambda t: t[2, 5].view(torch.uint8).fill_(0x7F), r"down_proj, expert 2: codes .* NaN"),
        ("stacked", "gate_up_proj_scale_inv", lambda t: t[3].fill_(math.nan), r"gate_up_proj, expert 3: scales .* NaN"),
        ("singles", "1.up_proj.weight_scale_inv", lambda t: t.fill_(math.inf), r"1\.up_proj: scales .* infinite"),
        ("stacked", "down_proj", lambda t: t.resize_(3, *t.shape[1:]), "down_proj: it has 3 experts, not 4"),
        ("stacked", "down_proj_bias", lambda t: t.resize_(4, 63), r"down_proj_bias: it has shape \[4, 63\]"),
        ("shares", "2.gate_up_proj.bias", lambda t: t.resize_(96), r"2\.gate_up_proj\.bias: it has shape \[96\]"),
    ],
)
def test_damaged_experts_are_refused_by_name(tmp_path, layout, key, change, message):
    mixture_checkpoint(source := tmp_path / "source", "gpt-oss", m.fp8, layout)

    def damage(tensors):
        tensors[f"{EXPERTS}.{key}"] = tensors[f"{EXPERTS}.{key}"].clone()
        change(tensors[f"{EXPERTS}.{key}"])

    w.edit_tensors(source, damage)
    with pytest.raises(CheckpointError, match=rf"{EXPERTS}\.{message}"):
        dqgemm.from_pretrained(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{EXPERTS}.2.up_proj.bias"), rf"lacks {EXPERTS}\.2\.up_proj\.bias"),
        (lambda t: t.update({f"{EXPERTS}.2.up_proj.pre_quant_scale": torch.ones(64)}), "how to apply this tensor"),
        (lambda t: t.update({f"{EXPERTS}.down_proj_bias": torch.ones(4, 64)}), "it is also part of"),
    ],
)
def test_no_part_of_an_expert_is_made_up_or_passed_over(tmp_path, change, message):
    mixture_checkpoint(source := tmp_path / "source", "gpt-oss", m.fp8, "singles")
    w.edit_tensors(source, change)
    with pytest.raises(CheckpointError, match=message):
        dqgemm.from_pretrained(source)


def first_block(model):
    """The module that holds the first experts, as a function of the hidden states."""
    block = model.get_submodule(next(iter(experts_of(model))).removesuffix(".experts"))

    def run(x):
        is_hashed = getattr(block, "is_hash", False)
        y = block(x, input_ids=x.new_ones(x.shape[:2], dtype=torch.long)) if is_hashed else block(x)
        return (y[0] if isinstance(y, tuple) else y).view(x.shape)

    return run


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*FAMILIES, "ergo"])
@torch.no_grad()
def test_a_mixture_replays_in_a_graph(family):
    """In 16 bits a near tie may route a token to another expert, so only most tokens have to match the twin."""
    model, twin = quantized_with_twin(family, BF16)
    block, x = first_block(model.cuda()), torch.randn(2, 8, 64, device="cuda", dtype=BF16)
    graph, y = captured(lambda: block(x))
    for _ in range(2):
        x.normal_()
        y.fill_(math.nan)
        graph.replay()
        assert torch.equal(y, block(x))
        expected = first_block(twin)(x.cpu().float())
        errors = (y.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.quantile(0.75) < 0.02


@torch.no_grad()
def test_down_projections_in_a_format_of_their_own(tmp_path, device):
    twin = mixture_checkpoint(source := tmp_path / "source", "gpt-oss", m.mixed, "stacked")
    loaded = dqgemm.from_pretrained(source).get_submodule(EXPERTS)
    experts = QuantExperts(4, 64, 96, weight_type="nvfp4", gate=loaded.gate, bias=True, device=device)
    experts.reset_down(group_size=-1, weight_type="fp8")
    experts.load_state_dict(loaded.state_dict())
    assert "down_weight_type=fp8" in repr(experts)
    x, (weights, index) = torch.randn(5, 64).to(BF16), torch.rand(5, 4).topk(2)
    expected = twin.get_submodule(EXPERTS)(x.float(), index, weights)
    assert_close(experts(*(tensor.to(device) for tensor in (x, index, weights))), expected)


@pytest.mark.parametrize("family", ["gpt-oss", "llama-4", "nemotron-h", "ergo"])
def test_a_mixture_compiles_and_passes_gradients_on(family):
    model, twin = quantized_with_twin(family)
    x, grad = torch.randn(1, 5, 64, requires_grad=True), torch.randn(1, 5, 64)
    blocks = torch.compile(first_block(model), fullgraph=True, backend="aot_eager"), first_block(twin)
    assert_close(*(torch.autograd.grad(block(x), x, grad)[0] for block in blocks), roundings=4)


class Experts(nn.Module):
    """As transformers' decorator leaves a module."""

    is_concatenated, is_transposed = True, False

    def __init__(self, apply_gate, limit=None):
        super().__init__()
        self.gate_up_proj, self.down_proj = nn.Parameter(torch.randn(2, 8, 6)), nn.Parameter(torch.randn(2, 6, 4))
        self.limit, self._apply_gate = limit, lambda y: apply_gate(*y.chunk(2, dim=-1))


def test_a_gate_is_known_by_its_values():
    silu = nn.functional.silu
    after = Experts(lambda gate, up: silu(gate).clamp(max=5) * up.clamp(-5, 5), limit=5)
    assert experts_form(after).gate == dqgemm.Gate(output_limit=5, up_limit=5)
    assert experts_form(Experts(lambda gate, up: silu(gate.float()) * up.float(), limit=5)).gate == dqgemm.Gate()
    for unknown in (
        Experts(lambda gate, up: silu(gate) * up.clamp(max=500)),
        Experts(lambda gate, up: silu(gate.clamp(-5, 5)) * up.clamp(-5, 5), limit=5),
        Experts(lambda gate, up: silu(up) * gate),
    ):
        with pytest.warns(UserWarning, match="stay in float.*: 0$"):
            assert dqgemm.quantize_model(nn.Sequential(unknown, nn.Linear(8, 8)))[0] is unknown
