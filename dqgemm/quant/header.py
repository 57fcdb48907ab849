"""What tells a reader that a stored model is ours, and how each of its packed weights is laid out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dqgemm.quant.formats import WEIGHT_TYPES
from dqgemm.quant.layout import LAYOUT_VERSION, SCALE_DTYPES
from dqgemm.quant.packed import PackedWeight, WeightFormat
from dqgemm.quant.packing import scale_exponent
from dqgemm.quant.placement import span_and_columns, stored_order
from dqgemm.quant.quantized import checked_global_scales
from dqgemm.quant.storage import check_packed, to_device

METHOD, FORMAT_VERSION = "dqgemm", 1  # in a model's config
TENSORS = PackedWeight._fields[1:]

REQUIRED_FIELDS = len(WeightFormat._fields) - len(WeightFormat._field_defaults)
# A field that is no number is stored as its position among these choices.
CHOICES: dict[str, tuple[Any, ...]] = {
    "scale_dtype": SCALE_DTYPES,
    "has_zeros": (False, True),
    "weight_type": WEIGHT_TYPES,
}
_FIELD_CHOICES = tuple(CHOICES.get(name) for name in WeightFormat._fields)
_DEFAULTS = tuple(WeightFormat._field_defaults.values())


def write_header(format: WeightFormat, device: torch.device) -> Tensor:
    return torch.tensor([LAYOUT_VERSION, *encode_format(format)], dtype=torch.int32, device=device)


def read_header(header: Tensor) -> WeightFormat:
    if header.dtype != torch.int32 or header.dim() != 1 or header.numel() == 0:
        raise ValueError(f"its header must be an int32 vector, but is {header.dtype} {[*header.shape]}")
    version, *numbers = header.tolist()
    if version != LAYOUT_VERSION:
        advice = ": upgrade dqgemm" if version > LAYOUT_VERSION else ""
        raise ValueError(f"it has layout version {version}, but this dqgemm reads version {LAYOUT_VERSION}{advice}")
    pairs = zip(numbers, _FIELD_CHOICES, strict=False)
    is_known = all(number in range(len(choices)) for number, choices in pairs if choices)
    if not (is_known and REQUIRED_FIELDS <= len(numbers) <= len(WeightFormat._fields)):
        advice = ", or from a newer release: upgrade dqgemm" if len(numbers) > REQUIRED_FIELDS else ""
        raise ValueError(f"its header {header.tolist()!s:.200} is corrupt{advice}")
    return decode_format(numbers)


def encode_format(format: WeightFormat) -> list[int]:
    """The last fields are left out while they have their defaults, so a new field changes no existing header."""
    count = len(format)
    while count > REQUIRED_FIELDS and format[count - 1] == _DEFAULTS[count - 1 - REQUIRED_FIELDS]:
        count -= 1
    pairs: Any = zip(format[:count], _FIELD_CHOICES, strict=False)
    return [choices.index(value) if choices else value for value, choices in pairs]


def decode_format(numbers: Sequence[int]) -> WeightFormat:
    pairs: Any = zip(numbers, _FIELD_CHOICES, strict=False)
    return WeightFormat(*[choices[number] if choices else number for number, choices in pairs])


def flatten_weight(packed: PackedWeight) -> tuple[list[int], list[Tensor]]:
    """A packed weight as two operator arguments."""
    tensors = [packed.words, packed.records, packed.exponent, packed.columns, packed.g_idx]
    return encode_format(packed.format), [tensor for tensor in tensors if tensor is not None]


def unflatten_weight(format: Sequence[int], tensors: Sequence[Tensor]) -> PackedWeight:
    return PackedWeight(decode_format(format), *tensors)


def checked_weight(format: WeightFormat, tensors: list[Any]) -> PackedWeight:
    """A weight from tensors that came out of a file, once all that the kernels take on trust is known to be so."""
    packed = to_device(PackedWeight(format, *tensors), tensors[0].device)  # a mapped file's tensors may be misaligned
    check_packed(packed)
    if not packed.words.is_meta:
        _check_order(packed)
        _check_values(packed)
    return packed


def _check_order(packed: PackedWeight) -> None:
    format, columns, g_idx = packed.format, packed.columns, packed.g_idx
    if columns is None or g_idx is None:
        return
    if ((columns < -1) | (columns >= format.in_features)).any():
        raise ValueError("its act-order columns are out of range")
    in_range = ((g_idx >= 0) & (g_idx < format.scales_per_row)).all()
    layout = (format.record_span, format.stored_columns)
    if not in_range or span_and_columns(format.in_features, format.group_size, g_idx, format.weight_type) != layout:
        raise ValueError("its g_idx contradicts its header")
    if not torch.equal(columns, stored_order(format, g_idx)):
        raise ValueError("its act-order columns contradict its g_idx")


def _check_values(packed: PackedWeight) -> None:
    codec = packed.format.codec
    scales, zeros, channels = codec.unpack_records(packed.records)
    if not scales.isfinite().all() or (zeros is not None and int(zeros.amax()) >= 2**codec.bits):
        raise ValueError("its scales or zero points are out of range")
    codec.checked_scales(scales)
    codec.check_words(packed.words)
    if channels is not None:
        checked_global_scales(channels, len(channels))
    # A new layer has only zero bytes, which in MXFP4's records stand for the smallest scale.
    stored, right = int(packed.exponent), scale_exponent(scales)
    if stored != right and (stored != 0 or packed.records.any() or packed.words.any()):
        raise ValueError(f"its exponent is {stored}, but that of its largest scale is {right}")


def packed_state(prefix: str, packed: PackedWeight) -> dict[str, Tensor]:
    """The entries that a state dict has for one weight."""
    tensors = zip(("header", *TENSORS), (write_header(packed.format, packed.words.device), *packed[1:]), strict=True)
    return {prefix + name: tensor for name, tensor in tensors if tensor is not None}
