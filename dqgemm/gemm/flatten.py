"""A packed weight as tensors and numbers, which is all that operators and state dicts take."""

from collections.abc import Sequence

from torch import Tensor

from dqgemm.quant import PackedWeight, WeightFormat
from dqgemm.quant.quantized import SCALE_DTYPES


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
