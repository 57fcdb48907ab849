"""int4 and int8: weight = (code - zero point) * scale. Without zero points, each is 2 ** (bits - 1)."""

from itertools import product

import torch
from torch import Tensor

from dqgemm.quant.blocks import row_blocks
from dqgemm.quant.formats.codec import Codec, Scales
from dqgemm.quant.formats.minifloat import E4M3
from dqgemm.quant.groups import (
    divided,
    group_count,
    group_ranges,
    group_width,
    grouped,
    in_steps,
    largest_value,
    nudged,
)
from dqgemm.quant.layout import HALF_DTYPES

FLOAT16_SCALE_RANGE = (2.0**-13, 2.0**15)  # its normal range, less a binade at either end
CLIPS = (0.0, 0.5, 1.0, 1.5, 2.0)  # how many steps calibration tries cutting from either end of a group's range


class Integer(Codec):
    name = "int"
    header = "formats/integer.cuh"
    widths = (4, 8)
    allows_zeros = True

    @classmethod
    def round(cls, weight: Tensor, bits: int, group_size: int, symmetric: bool) -> tuple[Tensor, Scales]:
        """To the nearest point of a grid that spans the group's values and zero.

        Scales are 16-bit: a float16 or bfloat16 weight's own dtype, otherwise float16 if every scale fits well within
        it, and bfloat16 if not.
        """
        out_features, in_features = weight.shape
        shape = (out_features, group_count(in_features, group_size))
        codes = weight.new_empty(weight.shape, dtype=torch.uint8)
        zeros = weight.new_empty(shape, dtype=torch.uint8)
        if weight.is_meta:
            scales = weight.new_empty(shape, dtype=weight.dtype if weight.dtype in HALF_DTYPES else torch.float16)
            return codes, Scales(scales, None if symmetric else zeros)

        width = group_width(in_features, group_size)
        low, high = group_ranges(weight, width)
        scales = weight.new_empty(shape, dtype=scale_dtype(low, high, bits, symmetric))
        for rows in row_blocks(out_features, in_features, weight.device):
            groups = grouped(weight[rows], width)
            scales[rows] = choose_scales(low[rows], high[rows], bits, symmetric, scales.dtype)
            if symmetric and bits == 4:
                _recover_grids(groups, scales[rows])
            zeros[rows] = choose_zeros(low[rows], scales[rows], bits, symmetric)
            codes[rows] = _nearest_codes(groups, scales[rows], zeros[rows], bits).flatten(1)[:, :in_features]
        return codes, Scales(scales, None if symmetric else zeros)

    @classmethod
    def values(cls, codes: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
        return codes.float().sub_(2 ** (bits - 1) if zeros is None else zeros)

    @property
    def byte_types(self) -> tuple[torch.dtype, ...]:
        """Scaling sums every 32 columns would cost the whole gain. An int8 code less its zero point needs 9 bits."""
        if self.record_span == 32 or (self.bits == 8 and self.has_zeros):
            return ()
        return (E4M3, torch.int8) if self.bits == 4 else (torch.int8,)

    @classmethod
    def encode(cls, values: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
        return values.round().add_(2 ** (bits - 1) if zeros is None else zeros).clamp_(0, 2**bits - 1).to(torch.uint8)

    @classmethod
    def candidate_scales(cls, weight: Tensor, bits: int, group_size: int, symmetric: bool) -> list[Scales]:
        low, high = group_ranges(weight, group_width(weight.shape[1], group_size))
        dtype = scale_dtype(low, high, bits, symmetric)
        shrinks = [1 - clip / 2 ** (bits - 1) for clip in CLIPS]
        candidates = []
        for below, above in zip(shrinks, shrinks, strict=True) if symmetric else product(shrinks, shrinks):
            scales = choose_scales(low * below, high * above, bits, symmetric, dtype)
            candidates.append(Scales(scales, None if symmetric else choose_zeros(low * below, scales, bits, False)))
        return candidates

    @classmethod
    def nearest_values(cls, values: Tensor, bits: int) -> Tensor:
        return values.round_()

    @classmethod
    def value_limits(cls, scales: Scales, bits: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        zeros = scales.groups.new_full((), 2 ** (bits - 1), dtype=torch.uint8) if scales.zeros is None else scales.zeros
        lowest, highest = code_limits(scales.groups, zeros, bits, dtype)
        return lowest - zeros, highest - zeros

    def cpp_type(self, scale_type: str) -> str:
        return f"dq::Integer<{self.bits}, {scale_type}, {str(self.has_zeros).lower()}, {self.record_span}>"

    @property
    def zero_code(self) -> int:
        return 2 ** (self.bits - 1)


def _ideal_scales(low: Tensor, high: Tensor, bits: int, symmetric: bool) -> Tensor:
    """In float64, where no range overflows."""
    below, above = low.double().abs(), high.double().abs()
    extent = torch.maximum(below, above) if symmetric else below + above
    steps = 2 ** (bits - 1) - 1 if symmetric else 2**bits - 1
    return divided(extent, steps)


def scale_dtype(low: Tensor, high: Tensor, bits: int, symmetric: bool) -> torch.dtype:
    if low.dtype in HALF_DTYPES:
        return low.dtype
    ideal = _ideal_scales(low, high, bits, symmetric)
    fits = (ideal == 0) | (ideal == ideal.clamp(*FLOAT16_SCALE_RANGE))
    return torch.float16 if fits.all() else torch.bfloat16


def choose_scales(low: Tensor, high: Tensor, bits: int, symmetric: bool, dtype: torch.dtype) -> Tensor:
    """Scales of `dtype` whose grids pass within half a step of every value in [low, high]."""
    ideal = _ideal_scales(low, high, bits, symmetric)
    scales = ideal.float().to(dtype)
    # A symmetric grid may fall half a step short. With a zero point, rounding that has used up the allowance.
    allowance = 1 + 2.0**-bits if symmetric else 1
    scales = nudged(scales, scales.double() * allowance < ideal, +1)

    # If the grid point nearest to the largest value would overflow, stretch the grid to put the one before it there.
    largest, step = torch.maximum(-low, high).double(), scales.double()
    overflows = nearest_steps(largest, scales) * step > largest_value(low.dtype)
    stretched = largest / (largest / step).floor()
    rounded = stretched.float().to(dtype)
    return torch.where(overflows, nudged(rounded, rounded.double() > stretched, -1), scales)


def choose_zeros(low: Tensor, scales: Tensor, bits: int, symmetric: bool) -> Tensor:
    """The zero points of grids that start near `low`."""
    if symmetric:
        return torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
    return nearest_steps(-low, scales).clamp(max=2**bits - 1).to(torch.uint8)


def _recover_grids(groups: Tensor, scales: Tensor) -> None:
    """Where a group lies exactly on a symmetric int4 grid without reaching its ends, put that grid in `scales`."""
    magnitudes = groups.abs()
    largest = magnitudes.amax(-1)
    smallest = magnitudes.masked_fill_(magnitudes == 0, torch.inf).amin(-1)
    coarse = (largest > 0) & (largest.double() <= smallest.double() * 6)  # almost never, in a trained weight
    suspects = coarse.nonzero(as_tuple=True)
    if not len(suspects[0]):
        return
    values, largest, chosen = groups[suspects].double(), largest[suspects].double(), scales[suspects]
    for steps in (4, 5, 6, 7):  # a grid of 1, 2 or 3 steps is part of one of these
        candidate = divided(largest, steps).float().to(scales.dtype)
        step = candidate.double()[:, None]
        exact = (nearest_steps(values, step).clamp(-7, 7) * step == values).all(-1)
        chosen = torch.where(exact, candidate, chosen)
    scales[suspects] = chosen


def nearest_steps(values: Tensor, scales: Tensor) -> Tensor:
    return in_steps(values, scales).round_()


def code_limits(scales: Tensor, zeros: Tensor, bits: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest code whose value is finite in `dtype`, as float32."""
    finite_steps = (scales.new_full((), largest_value(dtype), dtype=torch.float64) / scales.double()).floor()
    return (zeros - finite_steps).clamp(min=0).float(), (zeros + finite_steps).clamp(max=2**bits - 1).float()


def _nearest_codes(groups: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    lowest, highest = code_limits(scales, zeros, bits, groups.dtype)
    codes = nearest_steps(groups, scales[..., None]).float().add_(zeros.float()[..., None])
    return codes.clamp_(lowest[..., None], highest[..., None])
