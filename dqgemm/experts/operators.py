"""Runs routed tokens through a mixture's experts, and registers that as an operator for tracers and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dqgemm.experts import adapted, backward, cpu, cuda
from dqgemm.experts.adapted import Update
from dqgemm.experts.mixture import Mixture
from dqgemm.gemm.activations import PLAIN_GATE, Gate
from dqgemm.gemm.autocast import autocast, without_autocast
from dqgemm.gemm.checks import check_bias, check_input, check_routing
from dqgemm.quant.header import flatten_weight, unflatten_weight
from dqgemm.runtime.tracing import needs_operator, refuse_forward_mode


def run_experts(
    x: Tensor, mixture: Mixture, top_k_index: Tensor, top_k_weights: Tensor, updates: Sequence[Update] = ()
) -> Tensor:
    """For each token of x, the sum of its experts' outputs, weighted by top_k_weights."""
    if torch._C._is_any_autocast_enabled():
        x = autocast(x)
    check_input(x, mixture.hidden_size, mixture.gate_up.words.device)
    check_routing(x, top_k_index, top_k_weights)
    if x.dim() != 2:
        rows, index, weights = (torch.atleast_2d(t).flatten(0, -2) for t in (x, top_k_index, top_k_weights))
        return run_experts(rows, mixture, index, weights, updates).view(x.shape)
    inputs = [x, top_k_weights, *_checked_biases(mixture, x.device)]
    if updates and top_k_index.numel():
        refuse_forward_mode()
        return adapted.run(x, mixture, top_k_index, top_k_weights, updates)
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if needs_grad or needs_operator(*inputs, top_k_index):
        refuse_forward_mode()
        return _experts_op(x, top_k_index, top_k_weights, *_flatten(mixture))
    return _run(x, mixture, top_k_index, top_k_weights)


def _checked_biases(mixture: Mixture, device: torch.device) -> list[Tensor]:
    present = []
    for bias, shape in zip(mixture.biases, mixture.bias_shapes, strict=True):
        if bias is not None:
            check_bias(bias, shape, device)
            present.append(bias)
    return present


def _run(x: Tensor, mixture: Mixture, index: Tensor, weights: Tensor) -> Tensor:
    if index.numel() == 0:
        return x.new_zeros(x.shape)
    return (cuda if x.is_cuda else cpu).run(x, mixture, index.contiguous(), weights.contiguous())


_ARGUMENTS = (
    "Tensor x, Tensor index, Tensor weights, int[] gate_up_format, Tensor[] gate_up, int[] down_format, Tensor[] down,"
    " str activation, float[]? gate=None, Tensor? gate_up_bias=None, Tensor? down_bias=None,"
    " bool weights_on_input=False, int input_bits=16"
)


def _flatten(mixture: Mixture) -> tuple[Any, ...]:
    gate_up, down, activation, gate, *rest = mixture
    numbers = None if gate == PLAIN_GATE else [float(number) for number in gate]
    return *flatten_weight(gate_up), *flatten_weight(down), activation, numbers, *rest


def _unflatten(
    gate_up_format: list[int],
    gate_up: list[Tensor],
    down_format: list[int],
    down: list[Tensor],
    activation: str,
    gate: list[float] | None = None,
    *rest: Any,
) -> Mixture:
    weights = unflatten_weight(gate_up_format, gate_up), unflatten_weight(down_format, down)
    return Mixture(*weights, activation, Gate(*gate or ()), *rest)


@torch.library.custom_op("dqgemm::experts", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor")
def _experts_op(x: Tensor, index: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    return _run(x, _unflatten(*rest), index, weights).contiguous()


@torch.library.custom_op(
    "dqgemm::experts_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def _backward_op(grad: Tensor, x: Tensor, index: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """An operator of its own, so that a compiled graph does not depend on the number of tiles."""
    return tuple(backward.gradients(grad, x, _unflatten(*rest), index, weights))


def _zero_gradients(grad: Tensor, x: Tensor, index: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(backward.zero_gradients(x, _unflatten(*rest), weights))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, index, weights, *ctx.rest = inputs
    ctx.save_for_backward(x, index, weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, index, weights = ctx.saved_tensors
    _, gate_up, _, down, _, _, *biases, _, _ = ctx.rest
    with without_autocast(grad):
        wide = _backward_op(grad, x, index, weights, *ctx.rest)
    grad_x, grad_weights, *grad_biases = (
        None if tensor is None else gradient.to(tensor.dtype)
        for gradient, tensor in zip(wide, (x, weights, *biases), strict=True)
    )
    packed = None, [None] * len(gate_up), None, [None] * len(down)
    grads = grad_x, None, grad_weights, *packed, None, None, *grad_biases, None, None
    return grads[: len(ctx.needs_input_grad)]  # the dispatcher drops trailing arguments that have their defaults


_experts_op.register_fake(lambda x, *_: x.new_empty(x.shape))
_experts_op.register_autograd(_backward, setup_context=_save)
_backward_op.register_fake(_zero_gradients)
