"""Finds, from a model's modules alone, what would keep it from running on our attention.

Only what is sure to fail counts. Whatever depends on the inputs, or is not known here, raises in the forward pass.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.modeling_utils import PreTrainedModel

from dqgemm.attention.checks import MAX_WIDE_FEATURES, has_kernels
from dqgemm.integrations.transformers.attention_errors import READS_ITS_MASK
from dqgemm.warmup import head_sizes

NAME = "dqgemm"
INTERFACE = "ALL_ATTENTION_FUNCTIONS"
MASK_MAKERS = {"create_causal_mask", "create_bidirectional_mask"}
BIAS, SPARSE = "a bias on the scores", "sparse attention"
OWN_ATTENTION = "a model that computes attention itself, without transformers' attention interface"

# The attributes by which transformers' modules give these features away, each with a family that has it.
TELLING_ATTRIBUTES = {
    "compressor": "compressed keys",  # DeepSeek-V4
    "indexer": SPARSE,  # DeepSeek-V3.2
    "has_relative_attention_bias": BIAS,  # T5
    "relative_position_bias": BIAS,  # Swin
    "shared_position_bias": BIAS,  # BEiT
    "relative_k_proj": BIAS,  # Parakeet
    "rel_logits_proj": BIAS,  # Inkling
    "linear_pos": BIAS,  # Wav2Vec2-Conformer
    "distance_embedding": BIAS,  # Wav2Vec2-BERT
    "use_alibi": BIAS,  # Falcon
}
MASK_READERS = {"DogeAttention", "LasrEncoderConvolutionModule", "LightGlueTransformerLayer", "T5Gemma2Decoder"}


def model_obstacle(model: PreTrainedModel) -> str | None:
    """The first feature that we lack and that the model's forward pass needs."""
    for module in _our_modules(model, model.config, skip_towers=_takes_text(model)):
        if obstacle := _module_obstacle(module):
            return f"{obstacle}, as in {type(module).__name__}"
    return None


def usable_part(model: nn.Module) -> str | None:
    """The name of a model within this one that runs by itself, such as an image encoder beside a text encoder."""
    for name, child in model.named_children():
        config = getattr(child, "config", None)
        is_model = isinstance(child, PreTrainedModel) or _is_sub_config(config, model)
        if is_model and not any(map(_module_obstacle, _our_modules(child, config, skip_towers=False))):
            return name
        if inner := usable_part(child):
            return f"{name}.{inner}"
    return None


def head_obstacle(key_features: int, value_features: int) -> str | None:
    if has_kernels(key_features, value_features, latent=True):
        return None
    if key_features == value_features:
        return f"a head size of {key_features}, which is above {MAX_WIDE_FEATURES}"
    return f"keys of {key_features} features with values of {value_features}"


def _our_modules(module: nn.Module, config: Any, skip_towers: bool) -> Iterator[nn.Module]:
    """Those that are set to our attention. A model that takes text also runs without its image or audio towers."""
    if hasattr(own := getattr(module, "config", None), "_attn_implementation"):
        config = own
    if config._attn_implementation == NAME:
        yield module
    for child in module.children():
        if not (skip_towers and _is_tower(child)):
            yield from _our_modules(child, config, skip_towers)


def _module_obstacle(module: nn.Module) -> str | None:
    if type(module).__name__ in MASK_READERS:
        return READS_ITS_MASK
    if _masks_its_own_attention(module):
        return OWN_ATTENTION
    for name, feature in TELLING_ATTRIBUTES.items():
        value = getattr(module, name, None)
        if value is not None and value is not False and _reaches_interface(module):
            return feature
    keys, values = head_sizes(module)
    return head_obstacle(keys, values) if keys and INTERFACE in _names_in_forward(module) else None


def _masks_its_own_attention(module: nn.Module) -> bool:
    """Whether it asks transformers for a mask, and so gets ours, but attends by itself and cannot apply it."""
    if MASK_MAKERS.isdisjoint(_names_in_forward(module)) or INTERFACE in _forward(module).__globals__:
        return False
    makes_none = getattr(module, "attention_type", None) == "block_sparse"  # BigBird, for long inputs
    return not makes_none and not _reaches_interface(module)


def _reaches_interface(module: nn.Module) -> bool:
    return any(INTERFACE in _names_in_forward(part) for part in module.modules())


def _is_sub_config(config: Any, parent: nn.Module) -> bool:
    whole = getattr(parent, "config", None)
    parts = (getattr(whole, name, None) for name in getattr(whole, "sub_configs", ()))
    return config is not None and any(config is part for part in parts)


def _is_tower(module: nn.Module) -> bool:
    models = (part for part in module.modules() if isinstance(part, PreTrainedModel))
    return isinstance(module, PreTrainedModel) and not any(map(_takes_text, models))


def _takes_text(model: nn.Module) -> bool:
    return "input_ids" in inspect.signature(_forward(model)).parameters


def _names_in_forward(module: nn.Module) -> tuple[str, ...]:
    forward = _forward(module)
    return forward.__code__.co_names if inspect.isfunction(forward) else ()


def _forward(module: nn.Module) -> Any:
    return inspect.unwrap(inspect.getattr_static(type(module), "forward"))
