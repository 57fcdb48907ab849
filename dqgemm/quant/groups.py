"""A row's columns in groups that share a scale, and what every format's rounding needs to know of them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dqgemm.quant.blocks import row_blocks

SMALLEST_GROUP = 32  # the narrowest that GPU kernels take for integers, ours included


def group_width(in_features: int, group_size: int) -> int:
    """Columns in the first group of a weight without `g_idx`."""
    return in_features if group_size == -1 else min(group_size, in_features)


def group_count(in_features: int, group_size: int) -> int:
    return -(-in_features // group_width(in_features, group_size))


def contiguous_groups(in_features: int, group_size: int, device: torch.device) -> Tensor:
    """Each column's group in a weight without `g_idx`."""
    return torch.arange(in_features, dtype=torch.int32, device=device) // group_width(in_features, group_size)


def grouped(rows: Tensor, width: int) -> Tensor:
    """[rows, groups, width]. Zeros complete a short last group; they are on every grid."""
    missing = -rows.shape[1] % width
    return (pad(rows, (0, missing)) if missing else rows).unflatten(1, (-1, width))


def largest_value(dtype: torch.dtype) -> float:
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
    if float(largest) > largest_value(weight.dtype):
        raise ValueError(f"weight has a value of magnitude {float(largest):g}, beyond float32's range")
    return low.clamp_(max=0), high.clamp_(min=0)


def nudged(scales: Tensor, where: Tensor, direction: int) -> Tensor:
    """Move some non-negative 16-bit floats to their neighbours."""
    return (scales.view(torch.int16) + where.to(torch.int16) * direction).view(scales.dtype)


def in_steps(values: Tensor, scales: Tensor) -> Tensor:
    """values / scales, in float32 or better. Only an all-zero group has a zero scale."""
    return values / scales.to(torch.promote_types(values.dtype, torch.float32)).masked_fill(scales == 0, 1)


def divided(values: Tensor, divisor: float) -> Tensor:
    """Correctly rounded on every device. Given a Python number, CUDA would multiply by its reciprocal."""
    return values / values.new_full((), divisor)
