"""A mixture of experts on the CPU: two GEMMs for each expert that has tokens."""

import torch
from torch import Tensor

from dqgemm.gemm import cpu
from dqgemm.quant import PackedWeight, check_packed


def run(
    x: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    experts: int,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    activation: str,
) -> Tensor:
    check_packed(gate_up)
    check_packed(down)
    (tokens, top_k), hidden_size = top_k_index.shape, x.size(1)
    gate_up_rows = gate_up.format.out_features // experts

    routes = top_k_index.flatten().long()
    (routed,) = torch.where((routes >= 0) & (routes < experts))
    sorted_experts, order = routes[routed].sort()
    routed = routed[order]
    used, counts = sorted_experts.unique_consecutive(return_counts=True)

    inputs = x[routed // top_k]
    hidden = x.new_empty(len(routed), gate_up_rows // 2)
    outputs = x.new_empty(len(routed), hidden_size, dtype=torch.float32)
    parts = (tensor.split(counts.tolist()) for tensor in (inputs, hidden, outputs))
    for expert, x_part, h, y in zip(used.tolist(), *parts, strict=True):
        cpu.run(x_part, _expert(gate_up, expert, experts, gate_up_rows), None, activation, None, h)
        cpu.run(h[:, : down.format.in_features], _expert(down, expert, experts, hidden_size), None, None, None, y)

    terms = outputs.new_zeros(tokens * top_k, hidden_size)
    terms[routed] = outputs.mul_(top_k_weights.flatten()[routed, None].float())
    total = outputs.new_zeros(tokens, hidden_size)
    for term in terms.view(tokens, top_k, hidden_size).unbind(1):  # torch.sum's order would depend on the shape
        total += term
    return total.to(x.dtype)


def _expert(stacked: PackedWeight, expert: int, experts: int, rows: int) -> PackedWeight:
    """A view of one expert's first rows. Each expert starts a new panel."""
    count = stacked.format.panels // experts
    panels = slice(expert * count, (expert + 1) * count)
    form = stacked.format._replace(out_features=rows)
    return stacked._replace(format=form, words=stacked.words[panels], records=stacked.records[panels])
