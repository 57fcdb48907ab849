"""LoRA on quantized experts. PEFT wraps them as it would float ones, and their updates go to our own forward pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.convert.fused_experts import ExpertsForm, experts_form
from dqgemm.experts.adapted import Update
from dqgemm.nn.experts import RoutedExperts, stack_prefixes


def extend_wrapper(wrapper_class: Any) -> None:
    """For PEFT's ParamWrapper, which would add its update to a float parameter."""
    get_float_parameter, activate = wrapper_class.get_param, wrapper_class._activate_lora

    @wraps(get_float_parameter)
    def get_param(wrapper: Any) -> Any:
        experts = wrapper.get_base_layer()
        if isinstance(experts, RoutedExperts):
            return _stand_in(experts, wrapper.parameter_name)
        return get_float_parameter(wrapper)

    @wraps(activate)
    def _activate_lora(wrapper: Any, active_adapters: list[str]) -> Any:
        experts = wrapper.get_base_layer()
        if isinstance(experts, RoutedExperts):
            return _updated(experts, updates_of(wrapper, active_adapters))
        return activate(wrapper, active_adapters)

    wrapper_class.get_param, wrapper_class._activate_lora = get_param, _activate_lora


def updates_of(wrapper: Any, adapters: Iterable[str]) -> list[Update]:
    """PEFT's factors multiply to the float parameter's layout, which may be transposed or have alternating rows."""
    form: ExpertsForm = wrapper.get_base_layer().float_form
    prefix, updates = wrapper.parameter_name.removesuffix("proj"), []
    for adapter in adapters:
        if adapter in wrapper.lora_A:
            first, second = _factors(wrapper, adapter)
            left, right = (second, first) if form.is_transposed else (first, second)
            stack = form.prefixes.index(prefix)
            updates.append(Update(stack, form.gate_first(prefix, left), form.by_rows(right) * wrapper.scaling[adapter]))
    return updates


def _factors(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """One pair for each expert. PEFT's own `get_delta_factors` is new in 0.21, and rounds to the model's dtype."""
    a = wrapper.lora_A[adapter].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    return (b, a) if getattr(wrapper, "_did_swap_in_out_features", False) else (a.mT, b.mT)  # 0.18 never swaps


def float_stacks(experts: RoutedExperts) -> list[str]:
    """The names of the weights of the float module that these experts replaced."""
    return [f"{prefix}proj" for prefix in stack_prefixes(experts.activation)]


def note_float_form(experts: Any, original: nn.Module | None) -> None:
    """Tell the experts how an adapter for their float module is laid out. Without such a module, as they are."""
    sizes = experts.num_experts, experts.hidden_size, experts.intermediate_size
    own = ExpertsForm(*sizes, experts.activation, experts.gate, False, experts.weights_on_input, False, False)
    form = original and experts_form(original)
    experts.float_form = (
        own._replace(is_transposed=form.is_transposed, is_interleaved=form.is_interleaved) if form else own
    )
    experts.is_transposed = getattr(original, "is_transposed", False)  # PEFT reads it, and Llama 4's experts lack it
    # PEFT nests its wrappers in the parameters' order, and a saved adapter's names show the nesting.
    order = [name for name in original._parameters if name in float_stacks(experts)] if original and form else None
    experts.float_order = order or float_stacks(experts)


@contextmanager
def looking_like_float(all_experts: Iterable[Any]) -> Iterator[None]:
    """PEFT looks for the float parameters, so these stand in for them. It must not find single experts' layers."""
    hidden = {}
    try:
        for experts in all_experts:
            names = getattr(experts, "float_order", float_stacks(experts))
            stand_ins = {name: nn.Parameter(_stand_in(experts, name), requires_grad=False) for name in names}
            singles = {name: experts._modules.pop(name) for name in list(experts._modules) if name.isdigit()}
            hidden[experts] = experts._parameters, singles
            experts._parameters = stand_ins | experts._parameters
        yield
    finally:
        for experts, (parameters, singles) in hidden.items():
            experts._parameters, experts._modules = parameters, singles | experts._modules


def _stand_in(experts: Any, name: str) -> Tensor:
    """A tensor of one element, with the shape, dtype and device of the float parameter."""
    if (known := experts._parameters.get(name)) is not None:
        return known
    hidden, intermediate = experts.hidden_size, experts.intermediate_size
    shape = (hidden, intermediate) if name == "down_proj" else ((1 + (name == "gate_up_proj")) * intermediate, hidden)
    dtype, device = experts.dtype_and_device
    stack = torch.empty((), dtype=dtype, device=device).expand(experts.num_experts, *shape)
    return experts.float_form.by_rows(stack) if hasattr(experts, "float_form") else stack


@contextmanager
def _updated(experts: RoutedExperts, updates: list[Update]) -> Iterator[None]:
    outer = experts.updates
    experts.updates = (*outer, *updates)
    try:
        yield
    finally:
        experts.updates = outer
