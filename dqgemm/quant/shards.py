"""Joining and slicing packed weights. Codes, scales and zero points are only moved, never requantized."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral

import torch
from torch import Tensor

from dqgemm.quant.blocks import panels_of
from dqgemm.quant.groups import group_count, group_width
from dqgemm.quant.layout import PANEL_ROWS
from dqgemm.quant.packed import PackedWeight
from dqgemm.quant.packing import prepack, scale_exponent, unpack
from dqgemm.quant.quantized import QuantizedWeight
from dqgemm.quant.storage import check_packed


def join(parts: Iterable[PackedWeight]) -> PackedWeight:
    """Stack weights of any heights along N, as for a fused QKV projection.

    If only some parts have zero points, all get them. Scales of mixed dtypes become float32.
    """
    if isinstance(parts, PackedWeight):
        raise TypeError("join takes a sequence of packed weights, not a single one")
    parts = list(parts)
    if not parts:
        raise ValueError("join needs at least one weight")
    for index, part in enumerate(parts):
        check_packed(part)
        if difference := _difference(parts[0], part):
            raise ValueError(f"cannot join weights 0 and {index}: their {difference}")
    return prepack(_stacked([unpack(part) for part in parts]))


def slice_rows(packed: PackedWeight, start: int, stop: int) -> PackedWeight:
    """A copy of output features [start, stop), as for a column-parallel shard."""
    check_packed(packed)
    start, stop = _checked_range("rows", start, stop, packed.format.out_features)
    first_row = start - start % PANEL_ROWS
    return prepack(unpack(view_rows(packed, first_row, stop)).rows(slice(start - first_row, None)))


def view_rows(packed: PackedWeight, start: int, stop: int) -> PackedWeight:
    """Output features [start, stop) without a copy. `start` is the first row of a panel."""
    panels, format = panels_of(slice(start, stop)), packed.format._replace(out_features=stop - start)
    return packed._replace(format=format, words=packed.words[panels], records=packed.records[panels])


def padded_rows(rows: int) -> int:
    """Rounded up to whole panels."""
    return -(-rows // PANEL_ROWS) * PANEL_ROWS


def stack(parts: Sequence[PackedWeight]) -> PackedWeight:
    """Like `join`, but each part keeps its padding rows, so that it starts on a panel."""
    parts = [view_rows(part, 0, padded_rows(part.format.out_features)) for part in parts]
    if len(parts) == 1:
        return parts[0]
    return stack_panels(parts) if can_stack_panels(parts) else join(parts)


def can_stack_panels(parts: Sequence[PackedWeight]) -> bool:
    """Whether their join is simply one part's panels after another's."""
    same_format = len({part.format._replace(out_features=0) for part in parts}) == 1
    whole_panels = all(part.format.out_features % PANEL_ROWS == 0 for part in parts[:-1])
    return same_format and whole_panels and not any(_difference(parts[0], part) for part in parts[1:])


def stack_panels(
    parts: Sequence[PackedWeight], concatenate: Callable[[list[Tensor]], Tensor] = torch.cat
) -> PackedWeight:
    """The join of parts that `can_stack_panels`, without unpacking them."""
    format = parts[0].format._replace(out_features=sum(part.format.out_features for part in parts))
    words, records = concatenate([part.words for part in parts]), concatenate([part.records for part in parts])
    exponent = parts[0].exponent.clone()
    if not records.is_meta:  # the largest of the parts' exponents would be wrong if one has only zero scales
        exponent.fill_(scale_exponent(format.codec.unpack_records(records).groups))
    return parts[0]._replace(format=format, words=words, records=records, exponent=exponent)


def slice_columns(packed: PackedWeight, start: int, stop: int) -> PackedWeight:
    """A copy of input features [start, stop), as for a row-parallel shard.

    It keeps only the groups that it uses. Starting inside a group makes it a weight with a `g_idx`.
    """
    check_packed(packed)
    format = packed.format
    start, stop = _checked_range("columns", start, stop, format.in_features)
    weight = unpack(packed)
    if weight.g_idx is None and (format.group_size == -1 or start % format.group_size == 0):
        first_group = start // group_width(format.in_features, format.group_size)
        used = slice(first_group, first_group + group_count(stop - start, format.group_size))
        g_idx = None
    elif weight.codes.is_meta:
        raise ValueError("a slice that starts inside a group needs a g_idx, which the meta device cannot hold")
    else:
        used, g_idx = weight.column_groups()[start:stop].long().unique(return_inverse=True)
    codes, zeros = weight.codes[:, start:stop], None if weight.zeros is None else weight.zeros[:, used]
    return prepack(replace(weight, codes=codes, scales=weight.scales[:, used], zeros=zeros, g_idx=g_idx))


def _difference(a: PackedWeight, b: PackedWeight) -> str | None:
    for field in ("in_features", "weight_type", "bits", "group_size"):
        if getattr(a.format, field) != getattr(b.format, field):
            return f"{field} differ ({getattr(a.format, field)} and {getattr(b.format, field)})"
    if a.words.device != b.words.device:
        return f"devices differ ({a.words.device} and {b.words.device})"
    if a.g_idx is None or b.g_idx is None:
        return None if a.g_idx is b.g_idx else "g_idx differ (only one has it)"
    if not a.g_idx.is_meta and not torch.equal(a.g_idx, b.g_idx):
        return f"g_idx differ (first at column {int((a.g_idx != b.g_idx).nonzero()[0])})"
    return None


def _stacked(weights: list[QuantizedWeight]) -> QuantizedWeight:
    first = weights[0]
    codes = torch.cat([weight.codes for weight in weights])
    dtype = first.scales.dtype if len({weight.scales.dtype for weight in weights}) == 1 else torch.float32
    scales = first.scales.new_empty(len(codes), first.scales.shape[1], dtype=dtype)
    torch.cat([weight.scales.to(dtype) for weight in weights], out=scales)  # `out` keeps autocast away
    has_zeros = any(weight.zeros is not None for weight in weights)
    zeros = torch.cat([weight.zero_points() for weight in weights]) if has_zeros else None
    channels = [weight.global_scales for weight in weights if weight.global_scales is not None]
    return replace(
        first, codes=codes, scales=scales, zeros=zeros, global_scales=torch.cat(channels) if channels else None
    )


def _checked_range(name: str, start: int, stop: int, size: int) -> tuple[int, int]:
    if not (isinstance(start, Integral) and isinstance(stop, Integral) and 0 <= start < stop <= size):
        raise ValueError(f"cannot slice {name} [{start!r}, {stop!r}): need integers with 0 <= start < stop <= {size}")
    return int(start), int(stop)  # NumPy's integers must not reach a format
