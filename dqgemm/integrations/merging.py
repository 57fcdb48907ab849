"""PEFT's `merge_and_unload` on quantized layers: dequantize, add the adapter, and round again."""

import warnings
from collections.abc import Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.convert.float_model import check_has_values, float_linear
from dqgemm.convert.rollback import unchanged_on_error
from dqgemm.convert.rounding_again import rounded_like
from dqgemm.experts.adapted import Update
from dqgemm.integrations.expert_adapters import updates_of
from dqgemm.nn import QuantEmbedding, QuantExperts, QuantLinear
from dqgemm.nn.experts import RoutedExperts, stack_prefixes
from dqgemm.nn.packed_module import PackedModule
from dqgemm.nn.tied import Tied
from dqgemm.quant import PackedWeight, dequantize
from dqgemm.quant.shards import padded_rows, stack, view_rows

EXACT_WAY = "For an exact merge, call dqgemm.dequantize_model(model) first"


def extend_tuner(tuner_class: Any) -> None:
    merge_float, merge_reversibly = tuner_class.merge_and_unload, tuner_class.merge_adapter

    @wraps(merge_float)
    def merge_and_unload(
        tuner: Any, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
    ) -> Any:
        if wrappers := dict(_wrappers(tuner.model)):
            tuner._check_merge_allowed()
            with unchanged_on_error(tuner), torch.no_grad():
                _merge_and_unwrap(tuner.model, wrappers, adapter_names)
        return merge_float(tuner, progressbar, safe_merge, adapter_names)

    @wraps(merge_reversibly)
    def merge_adapter(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if any(_wrappers(tuner.model)):
            raise RuntimeError(
                f"a quantized weight is read-only, since rounding cannot be unmerged: use merge_and_unload. {EXACT_WAY}"
            )
        return merge_reversibly(tuner, *args, **kwargs)

    tuner_class.merge_and_unload, tuner_class.merge_adapter = merge_and_unload, merge_adapter


class _Rounding:
    """Rounds merged weights, and keeps the sums of their squares and of their errors' squares."""

    def __init__(self) -> None:
        self.weights = self.errors = 0.0

    def __call__(self, packed: PackedWeight, merged: Tensor) -> PackedWeight:
        if torch.equal(merged, dequantize(packed)):
            return packed
        rounded = rounded_like(packed, merged)
        self.weights += float(merged.square().sum())
        self.errors += float((dequantize(rounded) - merged).square().sum())
        return rounded


def _wrappers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """PEFT's layers around quantized ones, with the outer ones first."""
    for name, module in model.named_modules(remove_duplicate=False):
        if "base_layer" in module._modules and isinstance(module.get_base_layer(), PackedModule | RoutedExperts):
            yield name, module


def _merge_and_unwrap(model: nn.Module, wrappers: dict[str, Any], adapters: list[str] | None) -> None:
    rounding = _Rounding()
    for wrapper, name in {wrapper: name for name, wrapper in wrappers.items()}.items():
        layer = wrapper.get_base_layer()
        check_has_values(name, layer)
        try:
            if isinstance(layer, QuantEmbedding | Tied):
                raise ValueError(f"a packed embedding is not rounded again. {EXACT_WAY}")
            if isinstance(layer, QuantLinear):
                _merge_linear(wrapper, layer, adapters, rounding)
            elif updates := updates_of(wrapper, wrapper.active_adapters if adapters is None else adapters):
                merge = _merge_stack if isinstance(layer, QuantExperts) else _merge_separate_experts
                merge(layer, updates, rounding)
        except ValueError as error:
            raise ValueError(f"cannot merge the adapter into {name}, so nothing was merged: {error}") from error
    for name, wrapper in reversed(wrappers.items()):
        model.set_submodule(name, wrapper.get_base_layer())
    if rounding.errors:
        warnings.warn(
            "merge_and_unload rounded the merged weights again, each in its layer's own format. That added noise of "
            f"{(rounding.errors / rounding.weights) ** 0.5:.1%} of their size. {EXACT_WAY}",
            stacklevel=3,
        )


def _merge_linear(wrapper: Any, layer: QuantLinear, adapters: list[str] | None, rounding: _Rounding) -> None:
    """PEFT merges into a float layer, so this serves any kind of adapter."""
    linear: Any = float_linear(layer, torch.float32)
    if layer.bias is not None:
        linear.bias = nn.Parameter(layer.bias.clone(), layer.bias.requires_grad)
    wrapper.base_layer = linear
    wrapper.merge(adapter_names=adapters)
    wrapper.base_layer = layer
    layer._set_packed("", rounding(layer.packed, linear.weight.float()))
    if layer.bias is not None and not torch.equal(layer.bias, linear.bias):  # an unchanged one may be tied
        layer.bias = nn.Parameter(linear.bias.to(layer.bias.dtype), layer.bias.requires_grad)


def _merge_stack(experts: Any, updates: list[Update], rounding: _Rounding) -> None:
    """One matrix at a time, since a whole stack may not fit in float32."""
    which = updates[0].stack
    packed, rows = experts.packed[which], (experts.intermediate_size, experts.hidden_size)[which]
    parts: list[PackedWeight] = []
    for expert in range(experts.num_experts):
        for change in _change(updates, expert).split(rows):
            start = len(parts) * padded_rows(rows)
            matrix = view_rows(packed, start, start + rows)
            parts.append(rounding(matrix, dequantize(matrix) + change))
    experts._set_packed(stack_prefixes(experts.activation)[which], stack(parts))


def _merge_separate_experts(experts: Any, updates: list[Update], rounding: _Rounding) -> None:
    for expert in range(experts.num_experts):
        layers = experts.projections(expert)[updates[0].stack]
        for layer, change in zip(layers, _change(updates, expert).chunk(len(layers)), strict=True):
            if isinstance(layer, QuantLinear):
                layer._set_packed("", rounding(layer.packed, layer.dequantize() + change))
            else:
                layer.weight = nn.Parameter((layer.weight + change).to(layer.weight.dtype), layer.weight.requires_grad)


def _change(updates: list[Update], expert: int) -> Tensor:
    return torch.stack([update.left[expert].float() @ update.right[expert].float() for update in updates]).sum(0)
