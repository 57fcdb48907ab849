"""A mixture of gated MLPs: its two stacked weights, and the operator that runs routed tokens through them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm.experts import cpu, cuda
from dqgemm.gemm.activations import activate, activation_gradient
from dqgemm.gemm.autocast import autocast, without_autocast
from dqgemm.gemm.checks import check_input, check_routing
from dqgemm.quant import PackedWeight, dequantize, prepack, quantize, slice_rows
from dqgemm.quant.header import flatten_weight, unflatten_weight
from dqgemm.quant.packed import PANEL_ROWS
from dqgemm.runtime.tracing import needs_operator, refuse_forward_mode


def padded_rows(rows: int) -> int:
    """Every matrix of a stack starts on a panel, so that no tile spans two of them."""
    return -(-rows // PANEL_ROWS) * PANEL_ROWS


def pack_experts(
    gate_up: Tensor, down: Tensor, bits: int, group_size: int, symmetric: bool
) -> tuple[PackedWeight, PackedWeight]:
    """Quantize [E, 2I, H] and [E, H, I] into two tall weights."""

    def pack(name: str, matrices: Tensor) -> PackedWeight:
        rows = matrices.shape[-2]
        if rows != padded_rows(rows):
            matrices = F.pad(matrices, (0, 0, 0, padded_rows(rows) - rows))
        try:
            return prepack(quantize(matrices.flatten(0, -2), bits, group_size, symmetric))
        except ValueError as error:
            raise ValueError(f"cannot quantize {name}: {error}") from error

    return pack("gate_up", gate_up.detach().unflatten(1, (2, -1))), pack("down", down.detach())


def dequantize_expert(gate_up: PackedWeight, down: PackedWeight, expert: int) -> tuple[Tensor, Tensor]:
    """One expert's float32 weights, [2I, H] and [H, I]."""

    def unstack(stack: PackedWeight, parts: int, rows: int) -> Tensor:
        height = parts * padded_rows(rows)
        padded = dequantize(slice_rows(stack, expert * height, (expert + 1) * height))
        return padded.unflatten(0, (parts, -1))[:, :rows].flatten(0, 1)

    return unstack(gate_up, 2, down.format.in_features), unstack(down, 1, gate_up.format.in_features)


def run_experts(
    x: Tensor, gate_up: PackedWeight, down: PackedWeight, top_k_index: Tensor, top_k_weights: Tensor, activation: str
) -> Tensor:
    """For each token of x, the sum of its experts' outputs, weighted by top_k_weights."""
    if torch._C._is_any_autocast_enabled():
        x = autocast(x)
    check_input(x, gate_up.format.in_features, gate_up.words.device)
    check_routing(x, top_k_index, top_k_weights)
    if x.dim() != 2:
        x2, index, weights = (torch.atleast_2d(t).flatten(0, -2) for t in (x, top_k_index, top_k_weights))
        return run_experts(x2, gate_up, down, index, weights, activation).view(x.shape)
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or top_k_weights.requires_grad)
    if needs_grad or needs_operator(x, top_k_index, top_k_weights):
        refuse_forward_mode()
        return _experts_op(x, top_k_index, top_k_weights, *flatten_weight(gate_up), *flatten_weight(down), activation)
    return _run(x, gate_up, down, top_k_index, top_k_weights, activation)


def _count(gate_up: PackedWeight, down: PackedWeight) -> int:
    return down.format.out_features // padded_rows(gate_up.format.in_features)


def _run(
    x: Tensor, gate_up: PackedWeight, down: PackedWeight, index: Tensor, weights: Tensor, activation: str
) -> Tensor:
    if index.numel() == 0:
        return x.new_zeros(x.shape)
    backend = cuda if x.is_cuda else cpu
    return backend.run(x, gate_up, down, _count(gate_up, down), index.contiguous(), weights.contiguous(), activation)


_ARGUMENTS = (
    "Tensor x, Tensor index, Tensor weights, int[] gate_up_format, Tensor[] gate_up, int[] down_format, Tensor[] down,"
    " str activation"
)


@torch.library.custom_op("dqgemm::experts", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor")
def _experts_op(x: Tensor, index: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    gate_up, down, activation = _unflatten(*rest)
    return _run(x, gate_up, down, index, weights, activation).contiguous()


@torch.library.custom_op(
    "dqgemm::experts_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def _backward_op(grad: Tensor, x: Tensor, index: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """An operator of its own, because a tracer cannot follow a loop over the experts that the data chose."""
    gate_up, down, activation = _unflatten(*rest)
    grad_x = x.new_zeros(x.shape, dtype=torch.float32)
    grad_weights = weights.new_zeros(weights.shape)
    for expert in index.unique().tolist():
        if not 0 <= expert < _count(gate_up, down):
            continue
        tokens, slots = torch.where(index == expert)
        first, second = dequantize_expert(gate_up, down, expert)
        y = x[tokens].float() @ first.T
        grad_hidden = grad[tokens].float() @ second
        grad_weights[tokens, slots] = (grad_hidden * activate(y, activation)).sum(-1).to(weights.dtype)
        grad_y = activation_gradient(grad_hidden * weights[tokens, slots, None].float(), y, activation)
        grad_x.index_add_(0, tokens, grad_y @ first)
    return grad_x.to(x.dtype), grad_weights


def _unflatten(
    gate_up_format: list[int], gate_up: list[Tensor], down_format: list[int], down: list[Tensor], activation: str
) -> tuple[PackedWeight, PackedWeight, str]:
    return unflatten_weight(gate_up_format, gate_up), unflatten_weight(down_format, down), activation


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, index, weights, *ctx.rest = inputs
    ctx.save_for_backward(x, index, weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    with without_autocast(grad):
        grad_x, grad_weights = _backward_op(grad, *ctx.saved_tensors, *ctx.rest)
    _, gate_up, _, down, _ = ctx.rest
    return grad_x, None, grad_weights, None, [None] * len(gate_up), None, [None] * len(down), None


_experts_op.register_fake(lambda x, *_: x.new_empty(x.shape))
_experts_op.register_autograd(_backward, setup_context=_save)
_backward_op.register_fake(lambda _, x, index, weights, *rest: (x.new_empty(x.shape), weights.new_empty(weights.shape)))
