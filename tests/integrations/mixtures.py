"""Tiny mixtures of each family, and checkpoints that store their experts in each way."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.checkpoints import writers as w

# 96 fills no panel. The limits are low enough for random weights to reach them.
TEXT = w.SIZES | {"num_key_value_heads": 1, "head_dim": 32, "num_experts_per_tok": 2, "use_cache": False}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
LOCAL = TEXT | {"intermediate_size": 96, "num_local_experts": 4}
ROUTED = TEXT | {"moe_intermediate_size": 96, "n_routed_experts": 4}
MINIMAX = {"dense_intermediate_size": 64, "shared_intermediate_size": 32, "rotary_dim": 16, "swiglu_limit": 0.5}
VISION = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 2}
FAMILIES = {
    "gpt-oss": ("GptOssForCausalLM", LOCAL | {"swiglu_limit": 0.5}),
    "deepseek-v4": (
        "DeepseekV4ForCausalLM",
        ROUTED | {"swiglu_limit": 0.5, "qk_rope_head_dim": 16, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2},
    ),
    "llama-4": ("Llama4ForCausalLM", LOCAL | {"intermediate_size_mlp": 64}),
    "nemotron-h": (
        "NemotronHForCausalLM",
        ROUTED | {"layers_block_type": ["moe", "attention"], "moe_shared_expert_intermediate_size": 32},
    ),
    "minimax-m3": (
        "MiniMaxM3SparseForConditionalGeneration",
        {"text_config": LOCAL | MINIMAX, "vision_config": VISION, "projector_hidden_size": 32},
    ),
}
STEP = ROUTED | {"share_expert_dim": 32, "mlp_layer_types": ["sparse"] * 2, "swiglu_limits": [0.5, 0]}
STEP |= {"sliding_window": 4}
# These take no part in the tests of every family, only in their own.
OTHERS = {
    "ergo": (
        "ErgoForCausalLM",
        TEXT | {"moe_intermediate_size": 96, "num_experts": 4, "num_dense_blocks": 0, "shared_intermediate_size": 32},
    ),
    "muse-spark": (
        "MuseSparkTextModel",
        LOCAL | {"moe_intermediate_size": 96, "moe_hidden_size": 32, "mlp_layer_types": ["sparse"] * 2},
    ),
    "step-3.7": (
        "Step3p7ForConditionalGeneration",
        {"text_config": STEP, "vision_config": VISION | {"hidden_size": 32, "image_size": 8}},
    ),
}
TRANSPOSED, INTERLEAVED = ("gpt-oss", "llama-4", "ergo"), ("gpt-oss",)
STACK = re.compile(r"(.*\.experts)\.((?:gate_up|up|down)_proj)(_bias)?")


def tiny_mixture(family):
    name, settings = (FAMILIES | OTHERS)[family]
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**settings)).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):  # DeepSeek-V4's first layers look up their experts by token
            buffer.random_(4)
    return model


def shares(family, stack):
    """Views of each expert's matrix [out, in], or of its bias."""
    return stack.mT if family in TRANSPOSED and stack.dim() == 3 else stack


def singles(family, name, share):
    """Views of the projections in one expert's share of the stack with this name."""
    if name != "gate_up_proj":
        return {name: share}
    gate, up = (share[::2], share[1::2]) if family in INTERLEAVED else share.chunk(2)
    return {"gate_proj": gate, "up_proj": up}


# Each of these overwrites a matrix with random values of its format, and returns the tensors that stand for them.


def gptq(matrix, shuffled=False):
    integers = w.integers(matrix.shape, shuffled=shuffled)
    matrix.copy_(integers.weight())
    return w.gptq(integers)


def act_order(matrix):
    return gptq(matrix, shuffled=True)


def fp8(matrix):
    rows, columns = matrix.shape
    codes, scales = torch.randn(rows, columns).to(torch.float8_e4m3fn), torch.rand(-(-rows // 64), columns // 32) / 4
    matrix.copy_(codes.float() * scales.repeat_interleave(64, 0)[:rows].repeat_interleave(32, 1))
    return {"weight": codes, "weight_scale_inv": scales}


def _fp4(matrix, scales):
    codes = torch.randint(16, matrix.shape, dtype=torch.uint8)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])[codes.long()]
    matrix.copy_(values.double() * scales.repeat_interleave(matrix.shape[1] // scales.shape[1], 1))
    return codes[:, ::2] | codes[:, 1::2] << 4


def mxfp4(matrix):
    exponents = torch.randint(-7, -3, (len(matrix), matrix.shape[1] // 32))
    return {"weight": _fp4(matrix, 2.0**exponents), "scale": (exponents + 127).to(torch.uint8)}


def nvfp4(matrix):
    scales, overall = (
        (torch.rand(len(matrix), matrix.shape[1] // 16) * 400).to(torch.float8_e4m3fn),
        torch.rand(()) / 4e3,
    )
    return {"weight": _fp4(matrix, scales.double() * overall), "weight_scale": scales, "weight_scale_2": overall}


def mixed(matrix):
    """As recipes that keep the down projections, whose columns are the 96 hidden activations, in 8 bits."""
    if matrix.shape[1] != 96:
        return nvfp4(matrix)
    codes, scale = torch.randn(matrix.shape).to(torch.float8_e4m3fn), torch.rand(()) / 4
    matrix.copy_(codes.float() * scale)
    return {"weight": codes, "weight_scale": scale}


def in_float(matrix):
    return {"weight": matrix}


FP8 = {"quant_method": "fp8", "weight_block_size": [64, 32]}
CONFIGS = {
    gptq: w.GPTQ,
    act_order: w.GPTQ,
    fp8: FP8,
    mxfp4: FP8,
    nvfp4: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    mixed: {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"up_proj": {"quant_algo": "NVFP4"}, "down_proj": {"quant_algo": "FP8"}},
    },
    in_float: None,
}


def mixture_checkpoint(folder, family, encode, layout):
    """Writes the experts and the other MLPs in a format, and returns the same model as transformers loads it in float.

    The experts are "stacked", or stored as each expert's "shares" of the stacks, or as "singles" of each projection.
    """
    model, twin = tiny_mixture(family), folder.with_name(f"{folder.name}-twin")
    model.save_pretrained(twin, save_original_format=layout == "singles")
    floats, stored = load_file(twin / "model.safetensors"), {}

    def store(module, tensor):
        parts = {"bias": tensor} if tensor.dim() == 1 else encode(tensor)
        stored.update({f"{module}.{part}": value for part, value in parts.items()})

    for key, tensor in floats.items():
        if re.search(r"expert.*\.(w[123]|\w+_proj)\.weight$", key):
            store(key.removesuffix(".weight"), tensor)
        elif not (stack := STACK.fullmatch(key)) or (layout == "stacked" and stack[3]):
            stored[key] = tensor
        elif layout == "stacked":  # in the float model's own orientation
            experts = [encode(share) for share in shares(family, tensor)]
            for part in experts[0]:
                stored[key + part.removeprefix("weight")] = shares(
                    family, torch.stack([each[part] for each in experts])
                )
        else:
            for expert, share in enumerate(shares(family, tensor)):
                for name, view in (
                    singles(family, stack[2], share) if layout == "singles" else {stack[2]: share}
                ).items():
                    store(f"{stack[1]}.{expert}.{name}", view)
    w.save_tensors(twin / "model.safetensors", floats)
    folder.mkdir()
    w.save_tensors(folder / "model.safetensors", stored)
    w.write_json(folder / "config.json", w.read_json(twin / "config.json") | {"quantization_config": CONFIGS[encode]})
    return type(model).from_pretrained(twin)
