"""What tells a reader that a stored model is ours, and how each of its packed weights is laid out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dqgemm.quant.packed import LAYOUT_VERSION, PackedWeight, WeightFormat
from dqgemm.quant.placement import span_and_columns
from dqgemm.quant.quantized import SCALE_DTYPES
from dqgemm.quant.storage import check_packed, to_device

METHOD, FORMAT_VERSION = "dqgemm", 1  # in a model's config
TENSORS = PackedWeight._fields[1:]


def write_header(format: WeightFormat, device: torch.device) -> Tensor:
    return torch.tensor([LAYOUT_VERSION, *encode_format(format)], dtype=torch.int32, device=device)


def read_header(header: Tensor) -> WeightFormat:
    if header.dtype != torch.int32 or header.dim() != 1 or header.numel() == 0:
        raise ValueError(f"its header must be an int32 vector, but is {header.dtype} {[*header.shape]}")
    version, *numbers = header.tolist()
    if version != LAYOUT_VERSION:
        advice = ": upgrade dqgemm" if version > LAYOUT_VERSION else ""
        raise ValueError(f"it has layout version {version}, but this dqgemm reads version {LAYOUT_VERSION}{advice}")
    fields = dict(zip(WeightFormat._fields, numbers, strict=False))
    if len(numbers) != len(WeightFormat._fields) or fields["scale_dtype"] not in range(len(SCALE_DTYPES)):
        raise ValueError(f"its header {header.tolist()} is corrupt")
    return decode_format(numbers)


def encode_format(format: WeightFormat) -> list[int]:
    rows, columns, bits, group_size, scale_dtype, has_zeros, span, stored = format
    return [rows, columns, bits, group_size, SCALE_DTYPES.index(scale_dtype), int(has_zeros), span, stored]


def decode_format(numbers: Sequence[int]) -> WeightFormat:
    rows, columns, bits, group_size, scale_dtype, has_zeros, span, stored = numbers
    return WeightFormat(rows, columns, bits, group_size, SCALE_DTYPES[scale_dtype], bool(has_zeros), span, stored)


def flatten_weight(packed: PackedWeight) -> tuple[list[int], list[Tensor]]:
    """A packed weight as two operator arguments."""
    tensors = [packed.words, packed.records, packed.exponent, packed.columns, packed.g_idx]
    return encode_format(packed.format), [tensor for tensor in tensors if tensor is not None]


def unflatten_weight(format: Sequence[int], tensors: Sequence[Tensor]) -> PackedWeight:
    return PackedWeight(decode_format(format), *tensors)


def checked_weight(format: WeightFormat, tensors: list[Any]) -> PackedWeight:
    """A weight from tensors that came out of a file, once it is safe to index by them."""
    packed = to_device(PackedWeight(format, *tensors), tensors[0].device)  # a mapped file's tensors may be misaligned
    check_packed(packed)
    columns, g_idx = packed.columns, packed.g_idx
    if columns is not None and g_idx is not None and not columns.is_meta:
        if ((columns < -1) | (columns >= format.in_features)).any():
            raise ValueError("its act-order columns are out of range")
        in_range = ((g_idx >= 0) & (g_idx < format.records_per_panel)).all()
        layout = (format.record_span, format.stored_columns)
        if not in_range or span_and_columns(format.in_features, format.group_size, g_idx) != layout:
            raise ValueError("its g_idx contradicts its header")
    return packed


def packed_state(prefix: str, packed: PackedWeight) -> dict[str, Tensor]:
    """The entries that a state dict has for one weight."""
    tensors = zip(("header", *TENSORS), (write_header(packed.format, packed.words.device), *packed[1:]), strict=True)
    return {prefix + name: tensor for name, tensor in tensors if tensor is not None}
