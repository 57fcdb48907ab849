"""Quantized mixtures of each family, beside float models with the same values."""

import copy

import pytest
import torch

import dqgemm
from tests.integrations import mixtures as m
from tests.layers import float_twin

EXPERTS = m.TEXT | {"num_experts": 4, "moe_intermediate_size": 96, "intermediate_size": 64}
LINEAR_ATTENTION = {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
LINEAR_ATTENTION |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
PLAIN_FAMILIES = {
    "gemma-4": (
        "Gemma4ForCausalLM",
        EXPERTS
        | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0, "global_head_dim": 32},
    ),
    "qwen-3.5": (
        "Qwen3_5MoeForCausalLM",
        EXPERTS
        | LINEAR_ATTENTION
        | {"shared_expert_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"]},
    ),
}
TRAINED_FAMILIES = ["gpt-oss", "deepseek-v4", "llama-4", "nemotron-h", "ergo", *PLAIN_FAMILIES]


def tiny(family):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(m, "OTHERS", m.OTHERS | PLAIN_FAMILIES)
        return m.tiny_mixture(family)


def skeleton_of(model):
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return type(model)(config).eval()


@torch.no_grad()
def quantized_with_twin(family, **scheme):
    twin = tiny(family)
    model = dqgemm.quantize_model(copy.deepcopy(twin), **scheme)
    for name, layer in model.named_modules():
        if isinstance(layer, dqgemm.QuantExperts):
            stacks = twin.get_submodule(name)._parameters
            for key, values in zip(
                ("gate_up_proj" if "gate_up_proj" in stacks else "up_proj", "down_proj"),
                layer.dequantize(),
                strict=True,
            ):
                for share, matrix in zip(m.shares(family, stacks[key]), values, strict=True):
                    views = m.singles(family, key, share).values()
                    for view, part in zip(views, matrix.chunk(len(views)), strict=True):
                        view.copy_(part)
    return model, float_twin(twin, model)
