"""Where a weight's columns and groups go in the packed layout."""

from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm.quant.formats import codec_class
from dqgemm.quant.groups import contiguous_groups
from dqgemm.quant.layout import CHUNK_COLUMNS
from dqgemm.quant.packed import WeightFormat


class Placement(NamedTuple):
    """A group takes whole spans of stored columns, and its scale is stored once for each of them."""

    positions: Tensor | slice  # each input column's stored column
    span_groups: Tensor  # each span's group, up to the padding
    first_spans: Tensor  # each group's first span


def span_and_columns(in_features: int, group_size: int, g_idx: Tensor | None, weight_type: str) -> tuple[int, int]:
    """A format's `record_span` and `stored_columns`."""
    codec = codec_class(weight_type)
    if g_idx is None:
        span = 0 if group_size == -1 else next(span for span in codec.scale_spans if group_size % span == 0)
        return span * codec.scales_per_record, _whole_chunks(in_features)
    sizes = _group_sizes(g_idx)
    stored = {span: _whole_chunks(int(_span_counts(sizes, span).sum()) * span) for span in codec.scale_spans}
    span = min(stored, key=stored.__getitem__)  # the widest wins a tie
    return span * codec.scales_per_record, stored[span]


def place(format: WeightFormat, g_idx: Tensor | None, device: torch.device) -> Placement:
    """Worked out on the CPU, as it is a chain of tiny operations."""
    cpu, span = torch.device("cpu"), format.codec.scale_span
    groups = contiguous_groups(format.in_features, format.group_size, cpu) if g_idx is None else g_idx
    sizes = _group_sizes(groups)
    spans = _span_counts(sizes, span)
    first_spans = spans.cumsum(0) - spans
    positions: Tensor | slice = slice(format.in_features)
    if g_idx is not None:
        groups = groups.to(cpu, torch.int64)
        ranks = groups.argsort(stable=True).argsort()
        padding_before = first_spans * span - (sizes.cumsum(0) - sizes)
        positions = (ranks + padding_before[groups]).to(device)
    return Placement(positions, torch.repeat_interleave(spans).to(device), first_spans.to(device))


def stored_order(format: WeightFormat, g_idx: Tensor) -> Tensor:
    """`PackedWeight.columns` for an act-order weight."""
    columns = g_idx.new_full((format.stored_columns,), -1)
    inputs = torch.arange(format.in_features, dtype=torch.int32, device=g_idx.device)
    columns[place(format, g_idx, g_idx.device).positions] = inputs
    return columns


def _group_sizes(g_idx: Tensor) -> Tensor:
    if g_idx.is_meta:
        raise ValueError("an act-order layout depends on the values in g_idx, which the meta device does not hold")
    return g_idx.cpu().bincount()


def _span_counts(sizes: Tensor, span: int) -> Tensor:
    """An empty group gets a span too, so that `unpack` finds its scales."""
    return ((sizes + span - 1) // span).clamp(min=1) if span else torch.ones_like(sizes)


def _whole_chunks(columns: int) -> int:
    return -(-columns // CHUNK_COLUMNS) * CHUNK_COLUMNS
