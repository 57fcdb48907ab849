"""The norm between GEMMs and attention. PyTorch's kernels for it would break the chain of launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dqgemm import _C
from dqgemm.decoder.families import Family
from dqgemm.experts.router import Router as Router  # pickles from release 0.1 name it here
from dqgemm.gemm.cpu import matrix_fields
from dqgemm.runtime import Device, Int64, Kernel, Struct, addresses, bind_kernel, ceil_div, current_stream, plan_cache
from dqgemm.runtime.names import TYPES, instance

VECTOR = 8  # elements in a load; widths and strides are multiples of it
BLOCK_WIDTH = 1024 * VECTOR  # elements that the largest block loads at once
HELD_VECTORS = (1, 4)  # how many vectors each thread keeps in registers; there is a kernel for each
WIDEST = BLOCK_WIDTH * max(HELD_VECTORS)


class RmsNorm(Struct, pointers=("x", "addend", "gain", "out")):
    x_stride: Int64
    out_stride: Int64
    width: int
    epsilon: float


class Norm(NamedTuple):
    """RMSNorm in float32, rounded once. Each row of `gain` is for one group of a token's features, such as a head."""

    gain: Tensor
    epsilon: float

    def __call__(self, x: Tensor, addend: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """x is [tokens, features]. An addend, which has x's strides, is first added to it in place."""
        out = x.new_empty(x.shape) if out is None else out
        if not x.is_cuda:
            groups, width = self.gain.shape
            matrices = map(matrix_fields, (x, addend, self.gain, out))
            _C.cpu_rms_norm(torch.get_num_threads(), x.shape[0], groups, width, self.epsilon, *matrices)
            return out
        index = x.get_device()
        launch = _bind_norm(x.dtype, len(x), *self.gain.shape, x.stride(0), out.stride(0), self.epsilon, index)
        pointers = addresses(x, addend, self.gain, out)
        launch(current_stream(index), *pointers)
        return out

    def kernels(self, dtype: torch.dtype, device: Device) -> list[Kernel]:
        return [_norm_kernel(dtype, self.gain.shape[1])]


def norm_of(module: Any, family: Family, dtype: torch.dtype) -> Norm:
    gain = module.weight + family.gain_offset if family.gain_offset else module.weight
    return Norm(addressable(gain[None], dtype), getattr(module, family.epsilon))


def addressable(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A small float weight, contiguous and aligned for the kernels. One mapped from a file may be misaligned."""
    weight = weight.detach().to(dtype).contiguous()
    return weight.clone() if weight.data_ptr() % 16 else weight


def kernels(dtypes: Sequence[torch.dtype]) -> list[Kernel]:
    return [_norm_kernel(dtype, held * BLOCK_WIDTH) for dtype in dtypes for held in HELD_VECTORS]


def _norm_kernel(dtype: torch.dtype, width: int) -> Kernel:
    return Kernel("decoder/rms_norm.cuh", instance("rms_norm", TYPES[dtype], _held_vectors(width)), RmsNorm)


def _held_vectors(width: int) -> int:
    return min(held for held in HELD_VECTORS if width <= held * BLOCK_WIDTH)


@plan_cache
def _bind_norm(
    dtype: torch.dtype, tokens: int, groups: int, width: int, x_stride: int, out_stride: int, epsilon: float, index: int
) -> _C.Launch:
    arguments = RmsNorm(
        x_stride=x_stride // VECTOR, out_stride=out_stride // VECTOR, width=width // VECTOR, epsilon=epsilon
    )
    threads = 32 * ceil_div(width, 32 * _held_vectors(width) * VECTOR)
    return bind_kernel(_norm_kernel(dtype, width), index, (tokens, groups), threads, arguments)
