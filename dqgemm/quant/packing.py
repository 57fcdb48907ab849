"""Packing a quantized weight for the kernels, and reading it back."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from dqgemm.quant.blocks import panels_of, row_blocks
from dqgemm.quant.formats import Scales, codec_class
from dqgemm.quant.layout import PANEL_ROWS
from dqgemm.quant.packed import PackedWeight, WeightFormat
from dqgemm.quant.placement import Placement, place, span_and_columns, stored_order
from dqgemm.quant.quantized import QuantizedWeight
from dqgemm.quant.storage import allocate, check_packed


def prepack(weight: QuantizedWeight) -> PackedWeight:
    """Lay a weight out for the kernels, on its own device. The result shares no memory with it."""
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"prepack takes a QuantizedWeight, as quantize returns, not {type(weight).__name__}")
    format, device = _format_of(weight), weight.codes.device
    packed = allocate(format, act_order=weight.g_idx is not None, device=device)
    if weight.codes.is_meta:
        return packed

    placement = place(format, weight.g_idx, device)
    for rows in row_blocks(format.out_features, format.stored_columns, device):
        codes, scales = _padded_panels(weight, rows, format, placement)
        packed.words[panels_of(rows)] = format.codec.pack_codes(codes)
        packed.records[panels_of(rows)] = format.codec.pack_records(scales)
    packed.exponent.fill_(scale_exponent(weight.scales))
    if packed.columns is not None and packed.g_idx is not None:
        packed.g_idx.copy_(weight.column_groups())
        packed.columns.copy_(stored_order(format, packed.g_idx))
    return packed


def unpack(packed: PackedWeight) -> QuantizedWeight:
    """The exact inverse of `prepack`."""
    check_packed(packed)
    format, device = packed.format, packed.words.device
    placement = place(format, packed.g_idx, device)
    codes = torch.empty(format.out_features, format.in_features, dtype=torch.uint8, device=device)
    if not codes.is_meta:
        for rows in row_blocks(format.out_features, format.stored_columns, device):
            stored = format.codec.unpack_codes(packed.words[panels_of(rows)])
            codes[rows] = stored[: rows.stop - rows.start, placement.positions]

    scales, zeros, channels = format.codec.unpack_records(packed.records)
    groups = (slice(format.out_features), placement.first_spans)
    return QuantizedWeight(
        codes,
        scales[groups],
        None if zeros is None else zeros[groups],
        format.bits,
        format.group_size,
        None if packed.g_idx is None else packed.g_idx.clone(),
        weight_type=format.weight_type,
        global_scales=None if channels is None else channels[: format.out_features],
    )


def dequantize(weight: PackedWeight | QuantizedWeight) -> Tensor:
    """float32 [out_features, in_features]: the product of each code's value and its scales, rounded once."""
    if not isinstance(weight, QuantizedWeight):
        check_packed(weight)
        if weight.words.is_meta:
            return weight.words.new_empty(weight.format.out_features, weight.format.in_features, dtype=torch.float32)
        weight = unpack(weight)
    codec, groups = codec_class(weight.weight_type), weight.column_groups().long()
    values = weight.codes.new_empty(weight.codes.shape, dtype=torch.float32)
    for rows in row_blocks(values.shape[0], values.shape[1], values.device):
        codes = weight.codes[rows]
        zeros = None if weight.zeros is None else weight.zeros[rows].gather(1, groups.expand_as(codes))
        scales = weight.scales[rows].float().gather(1, groups.expand_as(codes))
        block = codec.values(codes, zeros, weight.bits).mul_(scales)
        values[rows] = block if weight.global_scales is None else block * weight.global_scales[rows, None]
    return values


def scale_exponent(scales: Tensor) -> int:
    """`PackedWeight.exponent`."""
    return math.frexp(float(scales.abs().amax()))[1]


def _format_of(weight: QuantizedWeight) -> WeightFormat:
    out_features, in_features = weight.codes.shape
    span, stored = span_and_columns(in_features, weight.group_size, weight.g_idx, weight.weight_type)
    scheme = (weight.bits, weight.group_size, weight.scales.dtype, weight.zeros is not None)
    return WeightFormat(out_features, in_features, *scheme, span, stored, weight.weight_type)


def _padded_panels(
    weight: QuantizedWeight, rows: slice, format: WeightFormat, placement: Placement
) -> tuple[Tensor, Scales]:
    """Some rows as whole panels: codes by stored column, and scales and zero points by span."""
    height, spans = rows.stop - rows.start, len(placement.span_groups)
    padding = -height % PANEL_ROWS
    scales = weight.scales.new_zeros(height + padding, format.scales_per_row)
    scales[:height, :spans] = weight.scales[rows, placement.span_groups]
    zeros = weight.codes.new_full(scales.shape, format.codec.zero_code)
    if weight.zeros is not None:
        zeros[:height, :spans] = weight.zeros[rows, placement.span_groups]
    channels = None if weight.global_scales is None else pad(weight.global_scales[rows], (0, padding))

    # Every code starts as its zero point, so that padding decodes to zero.
    span = format.codec.scale_span or format.stored_columns
    codes = zeros[..., None].repeat(1, 1, span).flatten(1)[:, : format.stored_columns]
    codes[:height, placement.positions] = weight.codes[rows]
    return codes, Scales(scales, zeros if format.has_zeros else None, channels)
