"""Tokens sorted into tiles of one height, each for one expert, so that `torch.bmm` can multiply them.

The number of tiles follows from the shapes alone: it is enough for any routing. So the host never reads a GPU's values.
PyTorch's grouped matmul needs no padding, but waits for the GPU and loops over the experts unless it has bfloat16 on
sm_90 or sm_100.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm.gemm import cuda
from dqgemm.quant import PackedWeight, dequantize
from dqgemm.quant.layout import HALF_DTYPES
from dqgemm.quant.shards import padded_rows
from dqgemm.runtime import ceil_div

DEQUANTIZING_TOKENS = 128  # an estimate of how many tokens take as long to multiply as their matrix takes to dequantize
# A bound on one batch's temporaries. A GPU needs large batches to hide the cost of their launches.
CPU_BATCH_ELEMENTS, GPU_BATCH_ELEMENTS = 1 << 24, 1 << 28


class Tiles(NamedTuple):
    """A pair is a token and one of its choices, numbered `token * top_k + choice`. Padding is one past the last."""

    experts: Tensor  # [tiles]
    pairs: Tensor  # [tiles, height]

    @classmethod
    def of(cls, top_k_index: Tensor, num_experts: int) -> "Tiles":
        """A choice that names no expert gets no row."""
        choices, device = top_k_index.flatten().long(), top_k_index.device
        height, count = tile_shape(len(top_k_index), top_k_index.size(1), num_experts)
        ordered, order = choices.sort(stable=True)
        bounds = torch.searchsorted(ordered, torch.arange(num_experts + 1, device=device))
        starts, stops = bounds[:-1], bounds[1:]
        tiles_each = (stops - starts + height - 1) // height
        tile_stops, tiles = tiles_each.cumsum(0), torch.arange(count, device=device)
        # Spare tiles go to the last expert, and lie past the end of its pairs.
        experts = torch.searchsorted(tile_stops, tiles, right=True).clamp(max=num_experts - 1)
        first_ranks = starts[experts] + (tiles - (tile_stops - tiles_each)[experts]) * height
        ranks = first_ranks[:, None] + torch.arange(height, device=device)
        pairs = order[ranks.clamp(max=len(choices) - 1)]
        return cls(experts, pairs.masked_fill(ranks >= stops[experts][:, None], len(choices)))


def tile_shape(tokens: int, top_k: int, num_experts: int) -> tuple[int, int]:
    """Height and number. Taller tiles have more padding, and shorter ones dequantize an expert more often."""
    pairs = tokens * top_k
    cheapest = math.isqrt(ceil_div(int(pairs) * DEQUANTIZING_TOKENS, num_experts))
    height = min(ceil_div(cheapest, 8) * 8, tokens)
    return height, (pairs + min(num_experts, pairs) * (height - 1)) // height


def batches(tiles: Tensor, tile_elements: int) -> Iterator[slice]:
    """As many tiles at a time as the memory allows, and at least one."""
    step = max(1, (GPU_BATCH_ELEMENTS if tiles.is_cuda else CPU_BATCH_ELEMENTS) // tile_elements)
    return (slice(start, start + step) for start in range(0, len(tiles), step))


def with_zero_row(rows: Tensor) -> Tensor:
    """The row that padding reads."""
    return F.pad(rows, (0, 0, 0, 1))


def expert_matrices(stack: PackedWeight, experts: Tensor, parts: int, rows: int, dtype: torch.dtype) -> Tensor:
    """[len(experts), parts * rows, in_features], from a stack in which each expert has so many matrices of `rows`."""
    height = parts * padded_rows(rows)
    if experts.is_cuda and dtype in HALF_DTYPES:
        dense = cuda.dequantize_pieces(stack, dtype, experts, height)
    elif experts.is_cpu:  # the CPU dequantizes slowly, and can look for repeats for free
        distinct, places = experts.unique_consecutive(return_inverse=True)
        dense = _dequantized(stack, distinct, height, dtype)[places]
    else:
        dense = _dequantized(stack, experts, height, dtype)
    return dense if height == parts * rows else dense.unflatten(1, (parts, -1))[:, :, :rows].flatten(1, 2)


def _dequantized(stack: PackedWeight, experts: Tensor, height: int, dtype: torch.dtype) -> Tensor:
    words, records = (
        tensor.unflatten(0, (stack.format.out_features // height, -1)).index_select(0, experts).flatten(0, 1)
        for tensor in (stack.words, stack.records)
    )
    chosen = PackedWeight(stack.format._replace(out_features=len(experts) * height), words, records, stack.exponent)
    return dequantize(chosen).to(dtype).unflatten(0, (-1, height))
