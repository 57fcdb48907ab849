"""Teaching other libraries' model classes about packed weights. Models that have none behave as before."""

from copy import copy
from functools import wraps
from inspect import signature
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from dqgemm.convert.tables import check_ties
from dqgemm.gemm.activations import is_gated
from dqgemm.nn import QuantEmbedding, QuantExperts, QuantLinear
from dqgemm.nn.markers import with_markers
from dqgemm.nn.packed_module import PackedModule
from dqgemm.nn.tied import Tied
from dqgemm.quant.header import FORMAT_VERSION, METHOD


def packed_parameter_count(model: nn.Module) -> int:
    """The elements of the float weights that were packed. They are buffers now, so `parameters()` omits them."""
    total = 0
    for layer in model.modules():
        if isinstance(layer, QuantLinear | QuantEmbedding) and not isinstance(layer, Tied):
            total += layer.packed.format.out_features * layer.packed.format.in_features
        elif isinstance(layer, QuantExperts):
            matrices = 2 + is_gated(layer.activation)
            total += matrices * layer.num_experts * layer.hidden_size * layer.intermediate_size
    return total


def mark_as_quantized(model: nn.Module, scheme: dict[str, Any]) -> None:
    """Name our method in the config, so that transformers loads the saved model with our quantizer."""
    config: Any = getattr(model, "config", None)
    if hasattr(config, "save_pretrained") and not getattr(config, "quantization_config", None):
        config.quantization_config = {"quant_method": METHOD, "format_version": FORMAT_VERSION, **scheme}


def _record_input_bits(model: Any, input_bits: int) -> None:
    """The settings are replaced by a copy, because other models may have been loaded with the same object."""
    settings = copy(getattr(getattr(model, "config", None), "quantization_config", None))
    fields = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
    if fields.get("quant_method") == METHOD:
        fields["input_bits"] = input_bits
        model.config.quantization_config = settings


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
        if not saves_only_adapter:
            check_ties(model)
        if saves_only_adapter or not packed_parameter_count(model):
            return save(model, *args, **kwargs)
        # The layers may have been put in by hand, or by quantize_model on a part of the model.
        layers = [layer for layer in model.modules() if isinstance(layer, PackedModule)]
        layer = layers[len(layers) // 2]  # the first and the last may be tables, with bits of their own
        mark_as_quantized(model, {name: getattr(layer, name) for name in ("bits", "group_size", "weight_type")})
        multiplying = [layer for layer in layers if not isinstance(layer, QuantEmbedding)]
        _record_input_bits(model, max((layer.input_bits for layer in multiplying), default=16))
        if kwargs.get("state_dict") is not None:
            kwargs["state_dict"] = with_markers(kwargs["state_dict"])
        with _adding_markers(model):
            return save(model, *args, **(kwargs | overrides))

    model_class.num_parameters, model_class.save_pretrained = num_parameters, save_pretrained


def extend_hub_mixin(mixin: Any) -> None:
    """For huggingface_hub's PyTorchModelHubMixin, whose `from_pretrained` does not mind missing weights."""
    save = mixin._save_pretrained

    @wraps(save)
    def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        with _adding_markers(getattr(model, "module", model)):  # it saves what a DataParallel wraps
            return save(model, *args, **kwargs)

    mixin._save_pretrained = _save_pretrained


def _adding_markers(model: nn.Module) -> RemovableHandle:
    return model.register_state_dict_post_hook(lambda _, state, *rest: state.update(with_markers(state)))
