"""Quantization with error feedback (GPTQ): each column's rounding error is made up for by the columns after it.

For inputs X, the error of a layer's output is |E X^T|^2 = |E R|^2, where E is the weight's error and R is the upper
triangular factor with R R^T = X^T X. Column j of E R depends only on columns 0..j of E, so the columns are rounded in
turn, each to the code that brings its own column of E R nearest to zero.
"""

from itertools import product

import torch
from torch import Tensor

from dqgemm.quant.blocks import row_blocks
from dqgemm.quant.formats import check_scheme
from dqgemm.quant.formats.integer import choose_scales, choose_zeros, code_limits, nearest_steps, scale_dtype
from dqgemm.quant.groups import contiguous_groups, group_ranges, group_width, grouped
from dqgemm.quant.quantized import QuantizedWeight
from dqgemm.quant.rounding import quantize

LEAST_DAMPING = 0.01
CLIPS = (0.0, 0.5, 1.0, 1.5, 2.0)  # how many steps of the full grid to try cutting from either end of a group's range
COLUMN_BLOCK = 64  # feedback from earlier blocks is one matrix product


@torch.no_grad()
def quantize_with_feedback(
    weight: Tensor, hessian: Tensor, tokens: int, bits: int = 4, group_size: int = 128, symmetric: bool = False
) -> QuantizedWeight:
    """Quantize `weight` for inputs X [tokens, in_features], of which `hessian` is X^T X, to the format of `quantize`.

    Columns with the largest inputs go first. Every group's grid is fixed beforehand, so the groups stay contiguous.
    """
    check_scheme(bits, group_size)
    if not hessian.isfinite().all():
        raise ValueError("its inputs have NaN or infinite values")
    if not hessian.diagonal().any():
        return quantize(weight, bits, group_size, symmetric)
    order = hessian.diagonal().argsort(descending=True, stable=True)
    factor = _upper_factor(hessian[order[:, None], order].float(), tokens)
    restore = order.argsort()
    scales, zeros = _search_grids(weight, factor.diagonal().square()[restore], bits, group_size, symmetric)

    lowest, highest = code_limits(scales, zeros, bits, weight.dtype)
    grids = torch.stack([scales.float(), lowest - zeros, highest - zeros]).permute(2, 0, 1).contiguous()
    groups = contiguous_groups(weight.shape[1], group_size, weight.device)
    column_grids = [grids[group] for group in groups[order].tolist()]
    steps = _round_in_turn(weight.T[order].float().contiguous(), factor / factor.diagonal(), column_grids)
    codes = steps[restore].T.add_(zeros[:, groups]).to(torch.uint8).contiguous()
    return QuantizedWeight(codes, scales, None if symmetric else zeros, bits, group_size)


def _upper_factor(hessian: Tensor, tokens: int) -> Tensor:
    """R, with R R^T proportional to the damped Hessian.

    Damping makes a singular Hessian definite, and keeps the feedback from trusting the chance correlations of a few
    tokens. It follows the median, because a few huge activations would decide the mean.
    """
    energy = hessian.diagonal()
    hessian = hessian / energy[energy > 0].median()
    damping = max(LEAST_DAMPING, 0.1 * len(hessian) / tokens)
    while True:  # only rounding can fail it, and enough damping makes any matrix diagonally dominant
        damped = hessian.flip(0, 1)
        damped.diagonal().mul_(1 + damping).add_(damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return lower.flip(0, 1)
        if not damped.isfinite().all():
            raise ValueError("its inputs span more than float32's range")
        damping *= 10


def _search_grids(
    weight: Tensor, importance: Tensor, bits: int, group_size: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero point: the clipped grid with the least squared error, weighted by column."""
    width = group_width(weight.shape[1], group_size)
    low, high = group_ranges(weight, width)
    scales = torch.empty_like(low, dtype=scale_dtype(low, high, bits, symmetric))
    zeros = torch.empty_like(low, dtype=torch.uint8)
    importance = grouped(importance[None], width)
    shrinks = [1 - clip / 2 ** (bits - 1) for clip in CLIPS]
    ends = list(zip(shrinks, shrinks, strict=True) if symmetric else product(shrinks, shrinks))
    below, above = torch.tensor(ends, device=weight.device).T[..., None, None]
    for rows in row_blocks(weight.shape[0], weight.shape[1], weight.device):
        groups = grouped(weight[rows], width).float()
        lows, highs = (low[rows] * below).to(low.dtype), (high[rows] * above).to(low.dtype)
        tried_scales = choose_scales(lows, highs, bits, symmetric, scales.dtype)
        tried_zeros = choose_zeros(lows, tried_scales, bits, symmetric)
        losses = []
        for scale, zero in zip(tried_scales.float()[..., None], tried_zeros.float()[..., None], strict=True):
            errors = nearest_steps(groups, scale).clamp_(-zero, 2**bits - 1 - zero).mul_(scale).sub_(groups)
            losses.append(errors.square_().mul_(importance).sum(-1))
        best = torch.stack(losses).argmin(0, keepdim=True)
        scales[rows], zeros[rows] = tried_scales.gather(0, best)[0], tried_zeros.gather(0, best)[0]
    return scales, zeros


def _round_in_turn(columns: Tensor, feedback: Tensor, grids: list[Tensor]) -> Tensor:
    """Round `columns` [in_features, out_features] to signed steps. A grid is [scale, least step, greatest step]."""
    steps, errors = torch.empty_like(columns), torch.empty_like(columns)
    for start in range(0, len(columns), COLUMN_BLOCK):
        block = slice(start, start + COLUMN_BLOCK)
        targets = torch.addmm(columns[block], feedback[:start, block].T, errors[:start])
        for j, target in enumerate(targets, start):
            scale, least, greatest = grids[j]
            target.addmv_(errors[start:j].T, feedback[start:j, j])
            # Only an all-zero group has a zero scale, and 0 / 0 is as good as any other step there.
            torch.clamp(target.div_(scale).nan_to_num_().round_(), least, greatest, out=steps[j])
            torch.addcmul(columns[j], steps[j], scale, value=-1, out=errors[j])
    return steps
