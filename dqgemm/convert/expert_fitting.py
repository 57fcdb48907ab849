"""Calibrating a mixture's fused experts, each on the tokens that are routed to it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm.convert.blocks import Call
from dqgemm.convert.fused_experts import ExpertsForm
from dqgemm.gemm.activations import activate
from dqgemm.quant import QuantizedWeight
from dqgemm.quant.feedback import quantize_with_feedback

ENOUGH_TOKENS_PER_COLUMN = 4  # an expert with fewer borrows the rest from the other experts
BORROWED_SHARE = 0.5  # a borrowed token's weight, where an expert's own average 1


class Routes(NamedTuple):
    tokens: Tensor  # [tokens, hidden]
    experts: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k]


def routes_of(form: ExpertsForm, call: Call, arguments: list[Tensor]) -> Routes:
    if not form.weights_on_input:
        return Routes(*map(call.rows, arguments[:3]))
    # Llama 4 gives every token to every expert, times a routing weight that is mostly zero.
    shares = torch.stack([call.rows(share) for share in arguments[0].unflatten(0, (form.num_experts, -1))])
    index, token = shares.any(-1).nonzero(as_tuple=True)
    return Routes(shares[index, token], index[:, None], shares.new_ones(len(index), 1))


def fitted_matrices(
    module: Any, form: ExpertsForm, routes: Routes, scheme: dict[str, Any]
) -> Iterator[tuple[str, int, slice, QuantizedWeight]]:
    """For each projection of each expert: its stack's prefix, the expert, its rows there, and its quantized weight.

    Only one expert's Hessians exist at a time, since all of them together can be larger than the block.
    """
    first = form.prefixes[0]
    for expert in range(form.num_experts):
        x, importance = _tokens_for(expert, routes, ENOUGH_TOKENS_PER_COLUMN * max(form.matrix_shape(first)))
        for prefix, inputs in zip(form.prefixes, (x, _activations(module, form, expert, x)), strict=True):
            weighted = inputs * importance[:, None]
            hessian, weight = weighted.T @ weighted, form.by_rows(getattr(module, f"{prefix}proj"))[expert]
            for rows in form.projections(prefix).values():
                yield prefix, expert, rows, quantize_with_feedback(weight[rows], hessian, len(x), **scheme)


def _tokens_for(expert: int, routes: Routes, enough: int) -> tuple[Tensor, Tensor]:
    """Float32 inputs, and how much each one's error counts: its routing weight."""
    shares = (routes.weights.float() * (routes.experts == expert)).sum(-1)
    (own,), (others,) = torch.where(shares != 0), torch.where(shares == 0)
    missing = min(max(enough - len(own), 0), len(others))
    borrowed = others[torch.arange(missing, device=others.device) * len(others) // max(missing, 1)]
    importance = shares[own] / shares[own].square().mean().sqrt()
    return routes.tokens[torch.cat([own, borrowed])].float(), F.pad(importance, (0, missing), value=BORROWED_SHARE)


def _activations(module: Any, form: ExpertsForm, expert: int, x: Tensor) -> Tensor:
    """The inputs of the expert's down projection."""
    prefix = form.prefixes[0]

    def own(name: str) -> Tensor:
        return form.gate_first(prefix, getattr(module, name)[expert : expert + 1])[0].float()

    sums = F.linear(x, own(f"{prefix}proj"), own(f"{prefix}proj_bias") if form.has_bias else None)
    return activate(sums, form.activation, form.gate)
