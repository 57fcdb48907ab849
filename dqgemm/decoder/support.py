"""Which transformers models a Decoder computes exactly. It refuses any other, before changing anything."""

import itertools
from typing import Any

import torch
from torch import nn

from dqgemm.attention.checks import MAX_FEATURES
from dqgemm.convert.fused_experts import gated_activation
from dqgemm.decoder.kernels import VECTOR, WIDEST
from dqgemm.experts.router import MOST_CHOICES
from dqgemm.nn import QuantExperts, QuantLinear
from dqgemm.quant.layout import FLOAT_DTYPES, HALF_DTYPES

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")


def check_model(model: Any, max_length: int) -> None:
    """Raises NotImplementedError, naming what a Decoder lacks."""
    if lacking := _other_family(model) or _other_layers(model) or _other_config(model, max_length):
        raise NotImplementedError(f"Decoder does not implement {lacking}")


def _is_stock(module: Any) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def _other_family(model: Any) -> str | None:
    if _is_stock(model) and type(model).__name__ in [f"{family}ForCausalLM" for family in FAMILIES]:
        return None
    return f"{type(model).__module__}.{type(model).__name__}, only transformers' {', '.join(FAMILIES)} for causal LM"


def _other_layers(model: Any) -> str | None:
    """Every module has to be what the Decoder takes it for, since their forward methods are not called."""
    device, dtype = (getattr(model.model.embed_tokens.weight, name) for name in ("device", "dtype"))
    if device.type not in ("cpu", "cuda") or dtype not in (HALF_DTYPES if device.type == "cuda" else FLOAT_DTYPES):
        return f"a {dtype} model on {device}"
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if tensor.device != device:
            return f"a model on several devices: {name} is on {tensor.device}, the embedding on {device}"
    for name, module in model.named_modules():
        role = name.rpartition(".")[2]
        if role.endswith("_proj") or role == "experts":
            known = type(module) in (QuantLinear, QuantExperts)
        elif role == "act_fn":
            known = not module.state_dict() and gated_activation(module) is not None
        else:
            plain = {"lm_head": (nn.Linear, QuantLinear), "embed_tokens": (nn.Embedding,), "layers": (nn.ModuleList,)}
            known = type(module) in plain[role] if role in plain else _is_stock(module)
        if not known:
            hint = ": quantize it first" if type(module) is nn.Linear else ""
            return f"{name}, which is a {type(module).__module__}.{type(module).__name__}{hint}"
        if name and "forward" in vars(module):
            return f"the replaced forward method of {name}"
        if getattr(module, "batch_invariant", False):
            return f"batch_invariant, which {name} asks for"
        if type(module) is nn.Linear and module.weight.dtype != dtype:
            return f"a {module.weight.dtype} {name} in a {dtype} model"
    return None


def _other_config(model: Any, max_length: int) -> str | None:
    config, features = model.config, model.model.layers[0].self_attn.head_dim
    if config.hidden_size % VECTOR or config.hidden_size > WIDEST:
        return f"hidden_size={config.hidden_size}, only multiples of {VECTOR} up to {WIDEST}"
    if features % 16 or features > MAX_FEATURES:
        return f"head_dim={features}, only multiples of 16 up to {MAX_FEATURES}"
    if getattr(config, "num_experts_per_tok", 0) > MOST_CHOICES:
        return f"num_experts_per_tok={config.num_experts_per_tok}, only up to {MOST_CHOICES}"
    if not getattr(config, "is_causal", True):
        return "is_causal=False"
    if config.model_type == "llama" and getattr(config, "sliding_window", None):
        return "a sliding_window in a Llama model, which transformers applies to its cache but not to its mask"
    # Past these lengths the frequencies change with the length, which no table of angles can follow.
    rope = config.rope_parameters
    limits = {"dynamic": config.max_position_embeddings, "longrope": rope.get("original_max_position_embeddings")}
    if max_length > (limits.get(rope["rope_type"]) or torch.inf):
        return f"{rope['rope_type']} rotary scaling past {limits[rope['rope_type']]} tokens: lower max_length"
    return None
