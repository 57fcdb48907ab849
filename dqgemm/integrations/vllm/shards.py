"""One rank's share of a weight, packed. No weight's value changes."""

import math
from dataclasses import replace

from torch import Tensor

from dqgemm.quant import PackedWeight, QuantizedWeight, prepack, slice_columns
from dqgemm.quant.groups import group_count

SMALLEST_GROUP = 32


def take_rows(weight: QuantizedWeight, rows: Tensor) -> QuantizedWeight:
    """A row of -1 is padding, and becomes zeros."""
    rows = rows.to(weight.codes.device)
    scales = weight.scales[rows].masked_fill(rows[:, None] < 0, 0)
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return replace(weight, codes=weight.codes[rows], scales=scales, zeros=zeros)


def pack_columns(weight: QuantizedWeight, rank: int, width: int) -> PackedWeight:
    """The rank's `width` columns, or all of them if the weight has no more."""
    if width == weight.codes.shape[1]:
        return prepack(weight)
    start = rank * width
    return slice_columns(prepack(_with_group_boundary(weight, start)), start, start + width)


def _with_group_boundary(weight: QuantizedWeight, column: int) -> QuantizedWeight:
    """Divide the groups so that one starts at `column`, if they can be. That spares the shard act-order's gather."""
    size = math.gcd(weight.group_size, column)
    if weight.g_idx is not None or weight.group_size in (-1, size) or size % SMALLEST_GROUP:
        return weight

    def divided(table: Tensor) -> Tensor:
        repeated = table.repeat_interleave(weight.group_size // size, dim=1)
        return repeated[:, : group_count(weight.codes.shape[1], size)]

    zeros = None if weight.zeros is None else divided(weight.zeros)
    return replace(weight, scales=divided(weight.scales), zeros=zeros, group_size=size)
