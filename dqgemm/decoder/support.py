"""Which transformers models the fused step computes exactly. Any other runs its own forward method."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from dqgemm.attention.checks import MAX_FEATURES
from dqgemm.convert.fused_experts import gated_activation
from dqgemm.decoder.families import FAMILIES, Family
from dqgemm.decoder.kernels import VECTOR, WIDEST
from dqgemm.experts.router import MOST_CHOICES
from dqgemm.nn import QuantEmbedding, QuantExperts, QuantLinear
from dqgemm.nn.embedding import is_plain_embedding
from dqgemm.nn.tied import TiedLinear
from dqgemm.quant.layout import FLOAT_DTYPES, HALF_DTYPES

# The classes of modules that do not come from transformers, by their attribute's name.
_CLASSES: dict[str, tuple[type, ...]] = {
    "lm_head": (nn.Linear, QuantLinear, TiedLinear),
    "layers": (nn.ModuleList,),
    "experts": (QuantExperts,),
}
# Settings of which the fused step implements only the default.
_DEFAULTS = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}


def why_unfused(model: Any, max_length: int) -> str | None:
    """What the fused step does not implement of this model, if anything."""
    family = FAMILIES.get(type(model).__name__)
    if family is None or not _is_stock(model):
        return type(model).__name__
    return _other_layers(model, family) or _other_config(model.get_submodule(family.body), max_length)


def _is_stock(module: Any) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def _text_modules(model: Any, family: Family) -> Iterator[tuple[str, nn.Module]]:
    yield from model.get_submodule(family.body).named_modules(prefix=family.body)
    yield from model.lm_head.named_modules(prefix="lm_head")


def _other_layers(model: Any, family: Family) -> str | None:
    """Every module has to be what the fused step takes it for, since their forward methods are not called."""
    embedding = model.get_input_embeddings().weight
    device, dtype = embedding.device, embedding.dtype
    if device.type not in ("cpu", "cuda") or dtype not in (HALF_DTYPES if device.type == "cuda" else FLOAT_DTYPES):
        return f"a {dtype} model on {device}"
    for name, module in _text_modules(model, family):
        for tensor in itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False)):
            if tensor.device != device:
                return f"a model on several devices: {name} is on {tensor.device}, the embedding on {device}"
        if not _is_known(name.rpartition(".")[2], module, family):
            return f"{name}, which is a {type(module).__module__}.{type(module).__name__}"
        if "forward" in vars(module):
            return f"the replaced forward method of {name}"
        if getattr(module, "batch_invariant", False):
            return f"batch_invariant, which {name} asks for"
        if type(module) is nn.Linear and module.weight.dtype != dtype:
            return f"a {module.weight.dtype} {name} in a {dtype} model"
    return None


def _is_known(role: str, module: nn.Module, family: Family) -> bool:
    if role.endswith("_proj"):
        return type(module) is QuantLinear
    if role == family.activation:
        return not module.state_dict() and gated_activation(module) is not None
    if role == "embed_tokens":
        is_scaled = getattr(module, "embed_scale", None) is not None
        return is_scaled == family.scales_embedding and (type(module) is QuantEmbedding or is_plain_embedding(module))
    if role in _CLASSES:
        return type(module) in _CLASSES[role]
    return _is_stock(module) or type(module) is nn.Dropout


def _other_config(body: Any, max_length: int) -> str | None:
    config, features = body.config, body.layers[0].self_attn.head_dim
    if config.hidden_size % VECTOR or config.hidden_size > WIDEST:
        return f"hidden_size={config.hidden_size}, only multiples of {VECTOR} up to {WIDEST}"
    if features % 16 or features > MAX_FEATURES:
        return f"head_dim={features}, only multiples of 16 up to {MAX_FEATURES}"
    if getattr(config, "num_experts_per_tok", 0) > MOST_CHOICES:
        return f"num_experts_per_tok={config.num_experts_per_tok}, only up to {MOST_CHOICES}"
    for name, default in _DEFAULTS.items():
        if (value := getattr(config, name, None)) not in (None, default):
            return f"{name}={value}"
    if config.model_type == "llama" and getattr(config, "sliding_window", None):
        return "a sliding_window in a Llama model, which transformers applies to its cache but not to its mask"
    by_layer_type = [rope for rope in config.rope_parameters.values() if isinstance(rope, dict)]
    for rope in by_layer_type or [config.rope_parameters]:
        if (rotated := int(features * rope.get("partial_rotary_factor", 1))) % 16:
            return f"rotary embedding of {rotated} features, only of multiples of 16"
        # Past these lengths the frequencies change with the length, which no table of angles can follow.
        limits = {"dynamic": config.max_position_embeddings, "longrope": rope.get("original_max_position_embeddings")}
        if max_length > (limits.get(rope["rope_type"]) or torch.inf):
            return f"{rope['rope_type']} rotary scaling past {limits[rope['rope_type']]} tokens: lower max_length"
    return None
