"""Rounding to the small float types of FP8 and FP4, whose codes are a sign bit above a magnitude."""

from collections.abc import Callable

import torch
from torch import Tensor

from dqgemm.quant.blocks import row_blocks
from dqgemm.quant.groups import group_count, group_ranges, group_width, grouped, in_steps, largest_value

E4M3, LARGEST_E4M3, LARGEST_E2M1 = torch.float8_e4m3fn, 448.0, 6.0

Encode = Callable[[Tensor], Tensor]  # from float32 to the nearest codes; of two that are as near, the even one
Decode = Callable[[Tensor], Tensor]


def encode_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-LARGEST_E4M3, LARGEST_E4M3).float().to(E4M3).view(torch.uint8)


def decode_e4m3(codes: Tensor) -> Tensor:
    return codes.view(E4M3).float()


def encode_e2m1(values: Tensor) -> Tensor:
    """Magnitudes step by 0.5 up to 2, by 1 up to 4, and then by 2."""
    size = values.abs()
    magnitudes = (size * 2).round_().minimum(size.round() + 2).minimum((size * 0.5).round_() + 4).clamp_(max=7)
    return magnitudes.to(torch.uint8) | values.signbit().to(torch.uint8) << 3


def decode_e2m1(codes: Tensor) -> Tensor:
    magnitudes = (codes & 7).float()
    size = (magnitudes * 0.5).maximum(magnitudes - 2).maximum(magnitudes * 2 - 8)
    return torch.where(codes >= 8, -size, size)


def group_magnitudes(weight: Tensor, group_size: int) -> Tensor:
    """Each group's largest magnitude, in float64."""
    rows, columns = weight.shape
    if weight.is_meta:
        return weight.new_empty(rows, group_count(columns, group_size), dtype=torch.float64)
    low, high = group_ranges(weight, group_width(columns, group_size))
    return torch.maximum(low.abs(), high.abs()).double()


def nearest_codes(weight: Tensor, scales: Tensor, group_size: int, encode: Encode, decode: Decode) -> Tensor:
    """The nearest codes whose values are finite in the weight's dtype."""
    (out_features, in_features), codes = weight.shape, weight.new_empty(weight.shape, dtype=torch.uint8)
    for rows in () if weight.is_meta else row_blocks(out_features, in_features, weight.device):
        groups, steps = grouped(weight[rows], group_width(in_features, group_size)), scales[rows, :, None].float()
        nearest = encode(in_steps(groups, steps))
        if float(steps.amax()) * LARGEST_E4M3 > largest_value(weight.dtype):
            values = (decode(nearest).double() * scales[rows, :, None]).float()
            nearest -= values.to(weight.dtype).isinf().to(torch.uint8)
        codes[rows] = nearest.flatten(1)[:, :in_features]
    return codes
