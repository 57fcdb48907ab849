"""The C++ names of the GEMM's kernels, and the list of all that a planner can ask for."""

import itertools
from collections.abc import Sequence

import torch

from dqgemm.gemm.activations import ACTIVATIONS, is_gated, kernel_function
from dqgemm.gemm.cuda.arguments import Dense, Gather, PersistentProblem, Problem
from dqgemm.gemm.cuda.plan import stage_counts, tiles_for
from dqgemm.gemm.cuda.tiles import Encoding, Tile
from dqgemm.quant import empty_packed
from dqgemm.quant.packed import PANEL_ROWS
from dqgemm.runtime import Kernel, typical_device
from dqgemm.runtime.names import TYPES, instance

GATHER = Kernel("gemm/gather.cuh", "dq::gather", Gather)


def _format(encoding: Encoding) -> str:
    dtype, bits, scale_dtype, has_zeros, span = encoding
    return instance("Format", TYPES[dtype], bits, TYPES[scale_dtype], has_zeros, span)


def gemm_kernel(tile: Tile, encoding: Encoding, stages: int, activation: str | None) -> Kernel:
    """Only the multistage kernel has its depth compiled in, and only the persistent one its activation."""
    gated = is_gated(activation)
    scaling = "dq::Scaling::kSums" if tile.scale_sums else "dq::Scaling::kWeights"
    start = (_format(encoding), tile.tokens)
    panels, teams = tile.team_rows // PANEL_ROWS, (tile.teams_n, tile.teams_k)
    if tile.kernel == "multistage":
        name, warp = "sm80_multistage", (tile.team_rows // 16, tile.team_chunks)
        shape = instance("MultistageTile", *start, *warp, tile.teams_m, *teams, scaling, tile.resident, stages)
    elif tile.kernel == "stream":
        name = "sm90_stream"
        shape = instance("StreamTile", *start, panels, tile.team_chunks, *teams, scaling, tile.resident)
    else:
        name = "sm90_persistent"
        shape = instance("PersistentTile", *start, panels, f"dq::Activation({kernel_function(activation)})", gated)
    sizes = instance("Sizes", tile.stage_bytes(encoding), tile.epilogue_bytes(gated))
    return Kernel(
        f"gemm/{name}.cuh", instance(name, shape, sizes), PersistentProblem if tile.kernel == "persistent" else Problem
    )


def reduce_kernel(tile: Tile, dtype: torch.dtype) -> Kernel:
    return Kernel("gemm/reduce.cuh", instance("reduce", TYPES[dtype], tile.tokens, tile.rows), Problem)


def dequantize_kernel(encoding: Encoding) -> Kernel:
    return Kernel("gemm/dequantize.cuh", instance("dequantize", _format(encoding)), Dense)


def kernels(
    arch: str,
    dtypes: Sequence[torch.dtype],
    bits: Sequence[int],
    group_sizes: Sequence[int],
    symmetric: Sequence[bool],
    scale_dtypes: Sequence[torch.dtype],
) -> list[Kernel]:
    """All that layers of these formats can need, for activations of `dtypes`."""
    device, found = typical_device(arch), [GATHER]
    formats = itertools.product(dtypes, scale_dtypes, bits, group_sizes, symmetric)
    for dtype, scale_dtype, width, size, centred in formats:
        encoding = Encoding.of(empty_packed(PANEL_ROWS, 1024, width, size, centred, scale_dtype, "meta").format, dtype)
        found.append(dequantize_kernel(encoding))
        for tile in tiles_for(encoding, device, multistage=False):
            stages = stage_counts(tile, encoding, False, device)[0]
            usable = (name for name, kind in ACTIVATIONS.items() if tile.team_rows == 128 or not kind.gated)
            found += (gemm_kernel(tile, encoding, stages, activation) for activation in (None, *usable))
            if tile.kernel == "multistage":
                found.append(reduce_kernel(tile, dtype))
    return list(dict.fromkeys(found))
