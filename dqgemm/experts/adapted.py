"""Experts whose weights have low-rank updates, as LoRA makes them.

An update of gate_up comes before the activation, which the fused kernels apply themselves. So these experts run as
separate products, which autograd follows. No dequantized weight is kept for the backward pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm.experts.mixture import Mixture
from dqgemm.experts.tiles import Tiles, batches, expert_matrices, with_zero_row
from dqgemm.gemm.activations import activate
from dqgemm.gemm.autocast import compute_dtype, without_autocast
from dqgemm.quant.header import decode_format, flatten_weight, unflatten_weight


class Update(NamedTuple):
    """Adds `left @ right` to every expert's matrix in one stack."""

    stack: int  # 0 for gate_up, 1 for down
    left: Tensor  # [E, out_features, rank], with the gate's rows first
    right: Tensor  # [E, rank, in_features]


def run(x: Tensor, mixture: Mixture, index: Tensor, weights: Tensor, updates: Sequence[Update]) -> Tensor:
    """Each token's weighted sum of its experts. The caller has checked the arguments."""
    tiles, dtype = Tiles.of(index, mixture.num_experts), compute_dtype(x)

    def each_tile(tensor: Tensor) -> Tensor:
        return F.embedding(tiles.experts, tensor.flatten(1)).unflatten(1, tensor.shape[1:]).to(dtype)

    def project(rows: Tensor, stack: int, parts: int, width: int) -> Tensor:
        packed, bias = (mixture.gate_up, mixture.down)[stack], mixture.biases[stack]
        y = _product(rows, tiles.experts, *flatten_weight(packed), parts, width, False)
        for update in updates:
            if update.stack == stack:
                y = torch.baddbmm(y, torch.bmm(rows, each_tile(update.right).mT), each_tile(update.left).mT)
        return y if bias is None else y + each_tile(bias)[:, None]

    with without_autocast(x):
        rows, shares = _gather(x.to(dtype), tiles.pairs // index.size(1)), _gather(weights.reshape(-1, 1), tiles.pairs)
        if mixture.weights_on_input:
            rows = (rows * shares).to(dtype)
        y = project(rows, 0, mixture.halves, mixture.intermediate_size)
        outputs = project(activate(y, mixture.activation, mixture.gate), 1, 1, mixture.hidden_size)
        if not mixture.weights_on_input:
            outputs = (outputs * shares).to(dtype)
        terms = outputs.new_zeros(index.numel() + 1, mixture.hidden_size).index_put_((tiles.pairs,), outputs)
        return terms[:-1].unflatten(0, index.shape).sum(1).to(x.dtype)


def _gather(table: Tensor, rows: Tensor) -> Tensor:
    """Unlike that of indexing, an embedding's gradient skips the padding, which may be half of all rows."""
    return F.embedding(rows, with_zero_row(table), padding_idx=-1)


@torch.library.custom_op("dqgemm::experts_product", mutates_args=())
def _product(
    x: Tensor, experts: Tensor, format: list[int], weight: list[Tensor], parts: int, rows: int, is_backward: bool
) -> Tensor:
    """Each tile of x times the transpose of its expert's matrix, or for a gradient times the matrix itself."""
    stack, out = unflatten_weight(format, weight), _empty_product(x, experts, format, weight, parts, rows, is_backward)
    for batch in batches(experts, parts * rows * stack.format.in_features):
        matrices = expert_matrices(stack, experts[batch], parts, rows, x.dtype)
        torch.bmm(x[batch], matrices if is_backward else matrices.mT, out=out[batch])
        del matrices  # before the next ones are made
    return out


def _empty_product(
    x: Tensor, experts: Tensor, format: list[int], weight: list[Tensor], parts: int, rows: int, is_backward: bool
) -> Tensor:
    return x.new_empty(*x.shape[:2], decode_format(format).in_features if is_backward else parts * rows)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, experts, *ctx.stack, ctx.is_backward = inputs
    ctx.save_for_backward(experts)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (experts,), (format, weight, parts, rows) = ctx.saved_tensors, ctx.stack
    grad_x = _product(grad, experts, format, weight, parts, rows, not ctx.is_backward)
    return grad_x, None, None, [None] * len(weight), None, None, None


_product.register_fake(_empty_product)
_product.register_autograd(_backward, setup_context=_save)
