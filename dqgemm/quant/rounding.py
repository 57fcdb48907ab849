"""Round-to-nearest quantization.

Every step is a comparison or one correctly rounded operation, so the CPU and the GPU give the same bits.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dqgemm.quant.blocks import row_blocks
from dqgemm.quant.quantized import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    QuantizedWeight,
    check_matrix,
    check_scheme,
    group_count,
    group_width,
)

FLOAT16_SCALE_RANGE = (2.0**-13, 2.0**15)  # its normal range, less a binade at either end


def quantize(weight: Tensor, bits: int = 4, group_size: int = 128, symmetric: bool = False) -> QuantizedWeight:
    """Round `weight` [out_features, in_features] to the nearest point of each group's grid.

    The grid spans the group's values and zero. Scales are 16-bit: a float16 or bfloat16 weight's own dtype, otherwise
    float16 if every scale fits well within it, and bfloat16 if not.
    """
    check_scheme(bits, group_size)
    if not isinstance(weight, Tensor) or weight.dtype not in (*FLOAT_DTYPES, torch.float64):
        found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise TypeError(f"weight must be a float16, bfloat16, float32 or float64 tensor, not {found}")
    check_matrix("weight", weight.shape)
    weight = weight.detach()
    out_features, in_features = weight.shape
    shape = (out_features, group_count(in_features, group_size))
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    zeros = weight.new_empty(shape, dtype=torch.uint8)
    if weight.is_meta:
        scales = weight.new_empty(shape, dtype=weight.dtype if weight.dtype in HALF_DTYPES else torch.float16)
        return QuantizedWeight(codes, scales, None if symmetric else zeros, bits, group_size)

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
    return QuantizedWeight(codes, scales, None if symmetric else zeros, bits, group_size)


def grouped(rows: Tensor, width: int) -> Tensor:
    """[rows, groups, width]. Zeros complete a short last group; they are on every grid."""
    missing = -rows.shape[1] % width
    return (pad(rows, (0, missing)) if missing else rows).unflatten(1, (-1, width))


def _largest_value(dtype: torch.dtype) -> float:
    """What a dequantized weight must not exceed: it has to fit both its own dtype and float32."""
    return min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)


def group_ranges(weight: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest value, counting zero."""
    out_features, in_features = weight.shape
    low, high = weight.new_empty(2, out_features, group_count(in_features, width))
    for rows in row_blocks(out_features, in_features, weight.device):
        groups = grouped(weight[rows], width)
        low[rows], high[rows] = groups.amin(-1), groups.amax(-1)
    largest = torch.maximum(-low, high).amax()  # NaN survives all of these
    if not largest.isfinite():
        raise ValueError("weight contains NaN or infinite values")
    if float(largest) > _largest_value(weight.dtype):
        raise ValueError(f"weight has a value of magnitude {float(largest):g}, beyond float32's range")
    return low.clamp_(max=0), high.clamp_(min=0)


def _ideal_scales(low: Tensor, high: Tensor, bits: int, symmetric: bool) -> Tensor:
    """In float64, where no range overflows."""
    below, above = low.double().abs(), high.double().abs()
    extent = torch.maximum(below, above) if symmetric else below + above
    steps = 2 ** (bits - 1) - 1 if symmetric else 2**bits - 1
    return extent / extent.new_full((), steps)  # CUDA would multiply by the reciprocal of a Python number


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
    scales = _nudged(scales, scales.double() * allowance < ideal, +1)

    # If the grid point nearest to the largest value would overflow, stretch the grid to put the one before it there.
    largest, step = torch.maximum(-low, high).double(), scales.double()
    overflows = nearest_steps(largest, scales) * step > _largest_value(low.dtype)
    stretched = largest / (largest / step).floor()
    rounded = stretched.float().to(dtype)
    return torch.where(overflows, _nudged(rounded, rounded.double() > stretched, -1), scales)


def choose_zeros(low: Tensor, scales: Tensor, bits: int, symmetric: bool) -> Tensor:
    """The zero points of grids that start near `low`."""
    if symmetric:
        return torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
    return nearest_steps(-low, scales).clamp(max=2**bits - 1).to(torch.uint8)


def _nudged(scales: Tensor, where: Tensor, direction: int) -> Tensor:
    """Move some non-negative 16-bit floats to their neighbours."""
    return (scales.view(torch.int16) + where.to(torch.int16) * direction).view(scales.dtype)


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
        candidate = (largest / largest.new_full((), steps)).float().to(scales.dtype)
        step = candidate.double()[:, None]
        exact = (nearest_steps(values, step).clamp(-7, 7) * step == values).all(-1)
        chosen = torch.where(exact, candidate, chosen)
    scales[suspects] = chosen


def nearest_steps(values: Tensor, scales: Tensor) -> Tensor:
    """round(values / scales), in float32 or better. Only an all-zero group has a zero scale."""
    divisors = scales.to(torch.promote_types(values.dtype, torch.float32)).masked_fill(scales == 0, 1)
    return (values / divisors).round_()


def code_limits(scales: Tensor, zeros: Tensor, bits: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest code whose value is finite in `dtype`, as float32."""
    finite_steps = (scales.new_full((), _largest_value(dtype), dtype=torch.float64) / scales.double()).floor()
    return (zeros - finite_steps).clamp(min=0).float(), (zeros + finite_steps).clamp(max=2**bits - 1).float()


def _nearest_codes(groups: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    lowest, highest = code_limits(scales, zeros, bits, groups.dtype)
    codes = nearest_steps(groups, scales[..., None]).float().add_(zeros.float()[..., None])
    return codes.clamp_(lowest[..., None], highest[..., None])
