"""Activations rounded to 8 bits: to which type, when that is faster, and the kernel that does it."""

import functools

import torch

from dqgemm.gemm.cuda.arguments import Rounding
from dqgemm.gemm.cuda.cost import microseconds
from dqgemm.gemm.cuda.plan import candidates
from dqgemm.gemm.cuda.problem import Gemm
from dqgemm.gemm.cuda.tile import Launcher
from dqgemm.quant.formats import Codec
from dqgemm.runtime import Device, Kernel, bind_kernel, ceil_div
from dqgemm.runtime.names import TYPES, instance

MOST_UNROUNDED_TOKENS = 64  # up to here reading the weights is the limit, so rounding would gain nothing
INT8_GROUP_COLUMNS = 128
SPARE_SCALES = 256  # a tile reads scales for all the tokens that it has room for
VECTOR_CODES, KEPT_VECTORS, MOST_THREADS = 16, 2, 512
LAUNCH_MICROSECONDS, BYTES_PER_MICROSECOND = 2.5, 4e6


def rounded_type(codec: Codec, device: Device, multistage: bool = False) -> torch.dtype | None:
    """What activations for this format are rounded to on this GPU, if to anything."""
    if device.arch == "sm_90a":  # its mma.sync only emulates e4m3, and its wgmma kernels take no int8
        native = [torch.int8 if multistage else torch.float8_e4m3fn]
    else:
        native = [torch.float8_e4m3fn, torch.int8] if device.capability >= 89 else [torch.int8]
    return next((dtype for dtype in native if dtype in codec.byte_types), None)


@functools.lru_cache(maxsize=4096)
def rounded_if_faster(gemms: tuple[Gemm, ...], device: Device, multistage: bool = False) -> tuple[Gemm, ...]:
    """These GEMMs with rounded activations if they then take less time in all, and otherwise as they are."""
    rounded = tuple(gemm.rounded(rounded_type(gemm.format.codec, device, multistage)) for gemm in gemms)
    if not all(gemm.rounded_to and gemm.tokens > MOST_UNROUNDED_TOKENS * max(gemm.experts, 1) for gemm in rounded):
        return gemms

    def best(gemm: Gemm) -> float:
        times = (microseconds(gemm, plan, device) for plan in candidates(gemm, device, multistage))
        moved_bytes = 3 * gemm.tokens * gemm.format.in_features  # rounding reads two for each that it writes
        rounding = LAUNCH_MICROSECONDS + moved_bytes / BYTES_PER_MICROSECOND
        return min(times, default=float("inf")) + (rounding if gemm.rounded_to else 0)

    return min(gemms, rounded, key=lambda choice: sum(map(best, choice)))


def scales_per_token(gemm: Gemm) -> int:
    return ceil_div(gemm.format.stored_columns, INT8_GROUP_COLUMNS) if gemm.rounded_to == torch.int8 else 1


def rounded_bytes(gemm: Gemm) -> int:
    """Of the codes and the scales that follow them."""
    return gemm.tokens * gemm.format.stored_columns + 4 * (gemm.tokens * scales_per_token(gemm) + SPARE_SCALES)


def rounding_kernel(dtype: torch.dtype, rounded_to: torch.dtype) -> Kernel:
    return Kernel("gemm/round_inputs.cuh", instance("round_inputs", TYPES[dtype], TYPES[rounded_to]), Rounding)


def bind_rounding(gemm: Gemm, x_stride: int, index: int) -> Launcher:
    """It takes a stream and the addresses of x, of act-order's columns or 0, and of `rounded_bytes` for the result."""
    assert gemm.rounded_to
    vectors = gemm.format.stored_columns // VECTOR_CODES
    arguments = Rounding(x_stride=x_stride, in_features=gemm.format.in_features, out_vectors=vectors)
    threads = min(32 * ceil_div(vectors, 32 * KEPT_VECTORS), MOST_THREADS)
    return bind_kernel(rounding_kernel(gemm.dtype, gemm.rounded_to), index, (gemm.tokens, 1), threads, arguments)
