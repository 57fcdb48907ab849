"""One rank's share of a weight, packed. No weight's value changes."""

import math
from dataclasses import replace

from torch import Tensor

from dqgemm.quant import PackedWeight, QuantizedWeight, prepack, slice_columns
from dqgemm.quant.groups import SMALLEST_GROUP
from dqgemm.runtime import ceil_div


def take_rows(weight: QuantizedWeight, rows: Tensor) -> QuantizedWeight:
    """A row of -1 is padding, and becomes zeros."""
    rows = rows.to(weight.codes.device)
    taken, is_padding = weight.rows(rows), rows[:, None] < 0
    if weight.weight_type == "int":
        return replace(taken, scales=taken.scales.masked_fill(is_padding, 0))
    return replace(taken, codes=taken.codes.masked_fill(is_padding, 0))  # MXFP4 has no scale of 0


def pack_columns(weight: QuantizedWeight, start: int, stop: int) -> PackedWeight:
    if stop - start == weight.codes.shape[1]:
        return prepack(weight)
    return slice_columns(prepack(_with_group_boundary(weight, start)), start, stop)


def share_of(size: int, rank: int, ranks: int) -> slice:
    """Nearly equal shares of the experts' hidden columns. Each starts where a group can, to need no gather."""
    unit = SMALLEST_GROUP if size >= ranks * SMALLEST_GROUP else 1
    units = ceil_div(size, unit)
    return slice(rank * units // ranks * unit, min((rank + 1) * units // ranks * unit, size))


def _with_group_boundary(weight: QuantizedWeight, column: int) -> QuantizedWeight:
    """Divide the groups so that one starts at `column`, if they can be. That spares the shard act-order's gather."""
    size = math.gcd(weight.group_size, column)
    if weight.g_idx is not None or weight.group_size in (-1, size) or size % SMALLEST_GROUP:
        return weight
    return weight.in_groups_of(size)
