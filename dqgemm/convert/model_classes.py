"""Teaching other libraries' model classes about packed weights. Models that have none behave as before."""

from functools import wraps
from inspect import signature
from typing import Any

from torch import nn

from dqgemm.gemm.activations import is_gated
from dqgemm.nn import QuantExperts, QuantLinear
from dqgemm.nn.markers import with_markers


def packed_parameter_count(model: nn.Module) -> int:
    """The elements of the float weights that were packed. They are buffers now, so `parameters()` omits them."""
    total = 0
    for layer in model.modules():
        if isinstance(layer, QuantLinear):
            total += layer.out_features * layer.in_features
        elif isinstance(layer, QuantExperts):
            matrices = 2 + is_gated(layer.activation)
            total += matrices * layer.num_experts * layer.hidden_size * layer.intermediate_size
    return total


def extend_model_class(model_class: Any) -> None:
    """For the base class of transformers' or diffusers' models."""
    count, save = model_class.num_parameters, model_class.save_pretrained
    # transformers would undo the renaming and merging that it did while loading, by rules for float tensors.
    overrides = {"save_original_format": False} if "save_original_format" in signature(save).parameters else {}

    @wraps(count)
    def num_parameters(model: nn.Module, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
        return count(model, only_trainable, *args, **kwargs) + (0 if only_trainable else packed_parameter_count(model))

    @wraps(save)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        saves_only_adapter = getattr(model, "_hf_peft_config_loaded", False)
        if saves_only_adapter or not packed_parameter_count(model):
            return save(model, *args, **kwargs)
        if kwargs.get("state_dict") is not None:
            kwargs["state_dict"] = with_markers(kwargs["state_dict"])
        with model.register_state_dict_post_hook(lambda _, state, *rest: state.update(with_markers(state))):
            return save(model, *args, **(kwargs | overrides))

    model_class.num_parameters, model_class.save_pretrained = num_parameters, save_pretrained
