"""Quantization with error feedback (GPTQ): each column's rounding error is made up for by the columns after it.

For inputs X, the error of a layer's output is |E X^T|^2 = |E R|^2, where E is the weight's error and R is the upper
triangular factor with R R^T = X^T X. Column j of E R depends only on columns 0..j of E, so the columns are rounded in
turn, each to the code that brings its own column of E R nearest to zero.
"""

import torch
from torch import Tensor

from dqgemm.quant.blocks import row_blocks
from dqgemm.quant.formats import Codec, Scales, codec_class, resolve_scheme
from dqgemm.quant.groups import contiguous_groups, group_width, grouped, in_steps, largest_value
from dqgemm.quant.quantized import QuantizedWeight
from dqgemm.quant.rounding import quantize

LEAST_DAMPING = 0.01
SHORTFALL_DAMPING = 20  # times the feedback's: most of a shortfall is noise, which a free fit would learn by heart
COLUMN_BLOCK = 64  # feedback from earlier blocks is one matrix product


@torch.no_grad()
def quantize_with_feedback(
    weight: Tensor,
    hessian: Tensor,
    tokens: int,
    bits: int = 4,
    group_size: int = 128,
    symmetric: bool = False,
    *,
    weight_type: str = "int",
    shortfall: Tensor | None = None,
) -> QuantizedWeight:
    """Quantize `weight` for inputs X [tokens, in_features], of which `hessian` is X^T X, to the format of `quantize`.

    If the layer should give Y rather than X W^T, `shortfall` is (Y - X W^T)^T X. The weight then first moves towards Y
    by ridge regression, as in quantization error propagation (Arai and Ichikawa).

    Columns with the largest inputs go first. Every group's grid is fixed beforehand, so the groups stay contiguous.
    """
    (bits, group_size), codec = resolve_scheme(bits, group_size, weight_type), codec_class(weight_type)
    if not hessian.isfinite().all() or not (shortfall is None or shortfall.isfinite().all()):
        raise ValueError("its inputs have NaN or infinite values")
    energy = hessian.diagonal()
    if not energy.any():
        return quantize(weight, bits, group_size, symmetric, weight_type=weight_type)
    order, unit = energy.argsort(descending=True, stable=True), energy[energy > 0].median()  # a mean follows outliers
    restore, hessian = order.argsort(), hessian[order[:, None], order].float().div_(unit)
    damping = max(LEAST_DAMPING, 0.1 * len(hessian) / tokens)

    columns = weight.T[order].float().contiguous()
    if shortfall is not None:
        columns += _solved(_upper_factor(hessian, SHORTFALL_DAMPING * damping), shortfall.T[order] / unit)
        weight = columns.clamp_(-largest_value(weight.dtype), largest_value(weight.dtype))[restore].T.to(weight.dtype)
    factor = _upper_factor(hessian, damping)
    scales = _best_scales(codec, weight.contiguous(), factor.diagonal().square()[restore], bits, group_size, symmetric)

    grids = torch.stack(_grid(codec, scales, bits, weight.dtype)).permute(2, 0, 1).contiguous()
    groups = contiguous_groups(weight.shape[1], group_size, weight.device)
    column_grids = [grids[group] for group in groups[order].tolist()]
    values = _round_in_turn(codec, bits, columns, factor.div_(factor.diagonal().clone()), column_grids)
    zeros = None if scales.zeros is None else scales.zeros[:, groups]
    codes = codec.encode(values[restore].T, zeros, bits).contiguous()
    return QuantizedWeight(
        codes, scales.groups, scales.zeros, bits, group_size, weight_type=weight_type, global_scales=scales.channels
    )


def _upper_factor(hessian: Tensor, damping: float) -> Tensor:
    """R, with R R^T the damped Hessian, which is in units of its median diagonal entry.

    Damping makes a singular Hessian definite, and keeps the feedback from trusting the chance correlations of a few
    tokens.
    """
    while True:  # only rounding can fail it, and enough damping makes any matrix diagonally dominant
        damped = hessian.flip(0, 1)
        damped.diagonal().mul_(1 + damping).add_(damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return lower.flip(0, 1)
        if not damped.isfinite().all():
            raise ValueError("its inputs span more than float32's range")
        damping *= 10


def _solved(factor: Tensor, right: Tensor) -> Tensor:
    """(R R^T)^-1 times `right`."""
    halfway = torch.linalg.solve_triangular(factor, right, upper=True)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=False)


def _grid(codec: type[Codec], scales: Scales, bits: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's scale, and its least and greatest value before scaling."""
    return scales.steps().float(), *codec.value_limits(scales, bits, dtype)


def _best_scales(
    codec: type[Codec], weight: Tensor, importance: Tensor, bits: int, group_size: int, symmetric: bool
) -> Scales:
    """For each group, the format's candidate with the least squared error, weighted by column."""
    candidates = codec.candidate_scales(weight, bits, group_size, symmetric)
    width, first = group_width(weight.shape[1], group_size), candidates[0]
    importance = grouped(importance[None], width)
    losses = weight.new_empty(len(candidates), *first.groups.shape, dtype=torch.float32)
    for loss, candidate in zip(losses, candidates, strict=True):
        grid = _grid(codec, candidate, bits, weight.dtype)
        for rows in row_blocks(weight.shape[0], weight.shape[1], weight.device):
            groups, (scale, least, greatest) = grouped(weight[rows], width).float(), (x[rows, :, None] for x in grid)
            values = codec.nearest_values(in_steps(groups, scale), bits).clamp_(least, greatest)
            loss[rows] = values.mul_(scale).sub_(groups).square_().mul_(importance).sum(-1)
    best = losses.argmin(0, keepdim=True)

    def chosen(field: str) -> Tensor:
        return torch.stack([getattr(candidate, field) for candidate in candidates]).gather(0, best)[0]

    return Scales(chosen("groups"), None if first.zeros is None else chosen("zeros"), first.channels)


def _round_in_turn(codec: type[Codec], bits: int, columns: Tensor, feedback: Tensor, grids: list[Tensor]) -> Tensor:
    """Round `columns` [in_features, out_features] to the format's values before scaling, each on its `_grid`."""
    values, errors = torch.empty_like(columns), torch.empty_like(columns)
    for start in range(0, len(columns), COLUMN_BLOCK):
        block = slice(start, start + COLUMN_BLOCK)
        targets = torch.addmm(columns[block], feedback[:start, block].T, errors[:start])
        for j, target in enumerate(targets, start):
            scale, least, greatest = grids[j]
            target.addmv_(errors[start:j].T, feedback[start:j, j])
            # Only an all-zero group has a zero scale, and 0 / 0 is as good as any other value there.
            torch.clamp(codec.nearest_values(target.div_(scale).nan_to_num_(), bits), least, greatest, out=values[j])
            torch.addcmul(columns[j], values[j], scale, value=-1, out=errors[j])
    return values
