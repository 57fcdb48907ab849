"""Rounding a changed weight to the format that it had.

The old weights lie on their grid, so rounding to nearest would undo any change of less than half a step, as most of an
adapter's are. Such rows keep their grid, and each weight takes one of the two codes around it, with the odds that make
it right on average. A row that changed by more gets new scales and the nearest codes.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dqgemm.quant import PackedWeight, QuantizedWeight, WeightFormat, dequantize, prepack, quantize, unpack
from dqgemm.quant.blocks import row_blocks
from dqgemm.quant.groups import in_steps
from dqgemm.quant.layout import HALF_DTYPES
from dqgemm.runtime import ceil_div


def rounded_like(packed: PackedWeight, weight: Tensor) -> PackedWeight:
    """`weight`, which is float32, in the format and the groups of `packed`. The same arguments give the same result."""
    old, format = unpack(packed), packed.format
    new = _nearest(weight, format, packed.g_idx)
    generator = torch.Generator(weight.device).manual_seed(int(packed.words.sum()))
    for rows in row_blocks(format.out_features, format.in_features, weight.device):
        block = old.rows(rows)
        codes, steps = _unbiased_codes(block, format, weight[rows], generator)
        stays = (weight[rows] - dequantize(block)).norm(dim=1) < steps.norm(dim=1) / 2
        kept = replace(block, codes=codes)
        for name in ("codes", "scales", "zeros", "global_scales"):
            if (tensor := getattr(new, name)) is not None:
                tensor[rows][stays] = getattr(kept, name)[stays]
    return prepack(new)


def _unbiased_codes(
    grid: QuantizedWeight, format: WeightFormat, weight: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Codes for the scales and zero points of `grid`, and the distance between the two values around each weight."""
    every_code = torch.arange(2**format.bits, device=weight.device).to(torch.uint8)
    values = format.codec.values(every_code, torch.zeros_like(every_code), format.bits)
    levels, order = values[values.isfinite()].sort()
    level_codes = every_code[values.isfinite()][order]

    groups = grid.column_groups().long()
    scales = grid.scales.float()[:, groups]
    if grid.global_scales is not None:
        scales = (scales * grid.global_scales[:, None]).float()
    wanted = in_steps(weight, scales).contiguous()
    if format.codec.allows_zeros:
        wanted += grid.zero_points()[:, groups]
    above = torch.searchsorted(levels, wanted, right=True).clamp(1, len(levels) - 1)
    gaps = levels[above] - levels[above - 1]
    goes_down = torch.rand(wanted.shape, generator=generator, device=wanted.device) * gaps < levels[above] - wanted
    return level_codes[above - goes_down.long()], gaps * scales


def _nearest(weight: Tensor, format: WeightFormat, g_idx: Tensor | None) -> QuantizedWeight:
    """With new scales and zero points."""
    group_size, places = format.group_size, None
    if format.scale_dtype in HALF_DTYPES:  # the scales take the weight's dtype
        weight = weight.to(format.scale_dtype)
    if g_idx is not None:
        weight, places, group_size = _sorted_into_groups(weight, g_idx.long(), format.codec.fixed_group_size)
    rounded = quantize(weight, format.bits, group_size, not format.has_zeros, weight_type=format.weight_type)
    codes, scales = rounded.codes if places is None else rounded.codes[:, places], rounded.scales.to(format.scale_dtype)
    return replace(rounded, codes=codes, scales=scales, group_size=format.group_size, g_idx=g_idx)


def _sorted_into_groups(weight: Tensor, g_idx: Tensor, width: int | None) -> tuple[Tensor, Tensor, int]:
    """The weight with each group's columns together, where each went, and the groups' width.

    Zeros complete the smaller groups; they are on every grid.
    """
    sizes = g_idx.bincount()
    width = width or ceil_div(int(sizes.max()), 32) * 32
    ranks = g_idx.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[g_idx]
    places = g_idx * width + ranks
    return weight.new_zeros(len(weight), len(sizes) * width).index_copy_(1, places, weight), places, width
