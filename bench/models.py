"""Whole models with the shapes of real ones and random int4 weights, built in about a second on a GPU."""

import copy
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import dqgemm


class Shape(NamedTuple):
    kind: str
    sizes: dict[str, Any]
    period: int = 1  # blocks repeat after so many,
    leading: int = 0  # apart from the first few


def _sizes(layers: int, hidden: int, heads: int, kv_heads: int, vocabulary: int, **rest: Any) -> dict[str, Any]:
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocabulary, **attention, **rest}


_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_MOONLIGHT = {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
_MOONLIGHT |= {
    "intermediate_size": 11264,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": None,
}
SHAPES = {
    "qwen3-1.7b": Shape(
        "qwen3", _sizes(28, 2048, 16, 8, 151936, head_dim=128, intermediate_size=6144, tie_word_embeddings=True)
    ),
    "qwen3-30b-a3b": Shape("qwen3_moe", _sizes(48, 2048, 32, 4, 151936, head_dim=128, **_QWEN3_EXPERTS)),
    # These have no fused step: a dense model, a mixture and a hybrid with linear attention.
    "gemma2-9b": Shape("gemma2", _sizes(42, 3584, 16, 8, 256000, head_dim=256, intermediate_size=14336), period=2),
    "moonlight-16b-a3b": Shape("deepseek_v3", _sizes(27, 2048, 16, 16, 163840, **_MOONLIGHT), leading=1),
    "qwen3.5-9b": Shape("qwen3_5_text", _sizes(32, 4096, 16, 4, 248320, head_dim=256, intermediate_size=12288), 4),
}


def random_model(shape: Shape, device: str, **scheme: Any) -> Any:
    """Only the first blocks are made and quantized. The others are copies, each with memory of its own."""
    whole = AutoConfig.for_model(shape.kind, **shape.sizes)
    distinct = shape.leading + shape.period
    config = AutoConfig.for_model(shape.kind, **shape.sizes | {"num_hidden_layers": distinct})
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    blocks, config = dqgemm.quantize_model(model, **scheme).model.layers, model.config
    for index in range(distinct, whole.num_hidden_layers):
        blocks.append(copy.deepcopy(blocks[index - shape.period], {id(config): config}))
        for module in blocks[-1].modules():
            if hasattr(module, "layer_idx"):
                module.layer_idx = index
    config.num_hidden_layers = whole.num_hidden_layers
    if "layer_types" in vars(whole):
        config.layer_types = whole.layer_types
    return model
