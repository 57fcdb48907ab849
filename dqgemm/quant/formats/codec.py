"""What a weight format has to provide, and the parts that most formats do in the same way."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from dqgemm.quant.groups import largest_value
from dqgemm.quant.interleave import deinterleave_codes, deinterleave_records, interleave_codes, interleave_records
from dqgemm.quant.layout import PANEL_ROWS, SCALE_DTYPES


class Scales(NamedTuple):
    """Everything of a weight but its codes."""

    groups: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # uint8 [rows, groups]
    channels: Tensor | None = None  # float64 [rows]: one more factor for each row

    def steps(self) -> Tensor:
        """float64 [rows, groups]: all that a code's value is multiplied by."""
        return self.groups.double() if self.channels is None else self.groups * self.channels[:, None]


@dataclass(frozen=True)
class Codec(ABC):
    """A weight format. The class checks, rounds and decodes; an instance is one packing, which a kernel is built for.

    Rounding may use only comparisons and correctly rounded operations, so that the CPU and the GPU give the same bits.
    """

    bits: int
    scale_dtype: torch.dtype  # as `unpack` returns the scales
    has_zeros: bool
    record_span: int  # stored columns that share one record; 0 for all of them

    name: ClassVar[str]  # the `weight_type` that users give
    header: ClassVar[str]  # in csrc/kernels
    widths: ClassVar[tuple[int, ...]]  # in bits
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = SCALE_DTYPES
    scale_spans: ClassVar[tuple[int, ...]] = (128, 64, 32)  # how many stored columns may share one stored scale
    scales_per_record: ClassVar[int] = 1  # for each row
    fixed_group_size: ClassVar[int | None] = None
    allows_zeros: ClassVar[bool] = False
    channel_records: ClassVar[int] = 0  # at the end of a panel, holding `Scales.channels`
    has_nan_codes: ClassVar[bool] = False  # stored weights have none, but stale shared memory may
    scales_exactly: ClassVar[bool] = False  # a code times its scale fits in 16 bits, so scaling sums would gain nothing

    @classmethod
    @abstractmethod
    def round(cls, weight: Tensor, bits: int, group_size: int, symmetric: bool) -> tuple[Tensor, Scales]:
        """uint8 codes and their scales, for a float matrix that may be on the meta device."""

    @classmethod
    @abstractmethod
    def values(cls, codes: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
        """What the codes stand for before scaling, in float32. `zeros` has one for each code."""

    @classmethod
    @abstractmethod
    def encode(cls, values: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
        """The inverse of `values`: the nearest uint8 codes."""

    @abstractmethod
    def cpp_type(self, scale_type: str) -> str:
        """The format's type in `header`, given that of its scales."""

    @classmethod
    def candidate_scales(cls, weight: Tensor, bits: int, group_size: int, symmetric: bool) -> list[Scales]:
        """Those among which calibration chooses for each group. All have the same dtype and the same `channels`."""
        return [cls.round(weight, bits, group_size, symmetric)[1]]

    @classmethod
    def nearest_values(cls, values: Tensor, bits: int) -> Tensor:
        """Round to what some code stands for. It may overwrite `values`, and may leave `value_limits` to the caller."""
        return cls.values(cls.encode(values, None, bits), None, bits)

    @classmethod
    def value_limits(cls, scales: Scales, bits: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each group's least and greatest value that is finite in `dtype` once scaled. This is for a sign bit."""
        most = (largest_value(dtype) / scales.steps()).float()
        codes = cls.encode(most.clamp(max=2.0**20), None, bits)
        greatest = cls.values(codes - (cls.values(codes, None, bits) > most).to(torch.uint8), None, bits)
        return -greatest, greatest

    @classmethod
    def checked_codes(cls, codes: Tensor, bits: int) -> Tensor:
        """A caller's codes as uint8."""
        if codes.is_floating_point() or codes.is_complex() or codes.dtype == torch.bool:
            raise TypeError(f"codes must have an integer dtype, not {codes.dtype}")
        return narrowed("codes", codes, 2**bits, torch.uint8)

    @classmethod
    def checked_scales(cls, scales: Tensor) -> Tensor:
        """A caller's scales in one of `scale_dtypes`, with the same values."""
        if scales.dtype not in SCALE_DTYPES:
            raise TypeError(f"scales must be float16, bfloat16 or float32, not {scales.dtype}")
        if not scales.is_meta and not scales.isfinite().all():
            raise ValueError("scales contain NaN or infinite values")
        return scales.detach()

    @classmethod
    def scales_by_row(cls, scales: Tensor, rows: int, group_size: int) -> Tensor:
        """A caller's scales as [rows, groups], if the format lets rows share them. Their shape is checked later."""
        return scales

    def check_words(self, words: Tensor) -> None:  # noqa: B027
        """Raise if stored words hold a code that stands for no number. In most formats there is none."""

    @property
    def zero_code(self) -> int:
        """The code of 0, where there are no zero points."""
        return 0

    @property
    def byte_types(self) -> tuple[torch.dtype, ...]:
        """The 8-bit types of activations that this packing can meet, and gains from."""
        return ()

    @property
    def scale_span(self) -> int:
        return self.record_span // self.scales_per_record

    @property
    def record_bytes(self) -> int:
        return PANEL_ROWS * (self.scale_dtype.itemsize + self.has_zeros)

    def pack_codes(self, codes: Tensor) -> Tensor:
        """uint8 [panels * 64, stored_columns] -> `PackedWeight.words`."""
        return interleave_codes(codes, self.bits)

    def unpack_codes(self, words: Tensor) -> Tensor:
        return deinterleave_codes(words, self.bits)

    def pack_records(self, scales: Scales) -> Tensor:
        """Whole panels' scales, one for each `scale_span` columns -> `PackedWeight.records`."""
        return interleave_records(scales.groups, scales.zeros)

    def unpack_records(self, records: Tensor) -> Scales:
        return Scales(*deinterleave_records(records, self.scale_dtype, self.has_zeros))


def narrowed(name: str, values: Tensor, limit: int, dtype: torch.dtype) -> Tensor:
    """`values` as `dtype`, once they are known to be whole numbers in [0, limit)."""
    values = values.detach()
    if values.is_meta:
        return values.to(dtype)
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):
        values = values.long()  # torch has no reductions for these
    if values.is_floating_point() and (values.frac() != 0).any():
        raise ValueError(f"{name} must be whole numbers: fractional zero points are not supported")
    low, high = int(values.amin()), int(values.amax())
    if low < 0 or high >= limit:
        raise ValueError(f"{name} must lie in [0, {limit - 1}], but range from {low} to {high}")
    return values.to(dtype)
