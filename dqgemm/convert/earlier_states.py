"""Loading release 0.1's state dicts, which have some layers packed that now stay in float, and the other way round.

A hook on such a layer's parent puts back the kind of layer that the state is for. Pickled models name these hooks.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.nn.linear import QuantLinear, float_weight, linear_class
from dqgemm.nn.markers import is_marker
from dqgemm.quant.header import read_header


def accept_packed_state(model: nn.Module, name: str) -> None:
    """Let the float linear layer with this name load a packed weight."""
    parent, _, child = name.rpartition(".")
    model.get_submodule(parent).register_load_state_dict_pre_hook(partial(_pack_linear, child))


def accept_float_state(model: nn.Module, name: str) -> None:
    """Let the float experts with this name, which are about to be replaced, come back for a state that has them."""
    parent, _, child = name.rpartition(".")
    shell = _emptied(model.get_submodule(name), torch.device("meta"), None)
    model.get_submodule(parent).register_load_state_dict_pre_hook(partial(_restore_experts, child, shell))


def accept_float_table(model: nn.Module, name: str, dequantize: Callable[[nn.Module, list[str]], None]) -> None:
    """Let the embedding with this name, which is about to be packed, turn float again for a state that has it so."""
    model.register_load_state_dict_pre_hook(partial(_restore_table, name, dequantize))


def _restore_table(
    name: str, dequantize: Callable[..., None], model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    if (weight := state.get(f"{prefix}{name}.weight")) is not None and not is_marker(weight):
        dequantize(model, [name])


def _pack_linear(child: str, parent: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    layer: Any = parent._modules.get(child)
    if linear_class(layer) and (header := state.get(f"{prefix}{child}.header")) is not None:
        format, weight = read_header(header), float_weight(layer)
        options: dict[str, Any] = {name: getattr(format, name) for name in ("bits", "group_size", "weight_type")}
        packed = QuantLinear(weight.shape[1], len(weight), False, **options, device=weight.device, dtype=weight.dtype)
        packed.bias = layer.bias
        parent.set_submodule(child, packed.train(layer.training))


def _restore_experts(child: str, shell: nn.Module, parent: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    experts, stack = parent._modules.get(child), state.get(f"{prefix}{child}.down_proj")
    if hasattr(experts, "down_words") and stack is not None and not is_marker(stack):
        restored = _emptied(shell, experts.down_words.device, experts._weight_dtype)
        parent.set_submodule(child, restored.train(experts.training))
        if experts.weights_on_input:  # Llama 4's block goes back to its own forward
            del parent.forward


def _emptied(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    """A shallow copy with parameters of zeros."""
    result = copy(module)
    result._parameters = {
        name: nn.Parameter(torch.zeros_like(parameter, device=device, dtype=dtype), parameter.requires_grad)
        for name, parameter in module.named_parameters(recurse=False)
    }
    return result
