"""A decode step's GEMMs on Hopper, which share out the norms between them (csrc/kernels/gemm/sm90_linked.cuh)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm.gemm.cuda.arguments import LINKED_POINTERS, LinkedProblem
from dqgemm.gemm.cuda.backend import weight_pointers
from dqgemm.gemm.cuda.cost import microseconds
from dqgemm.gemm.cuda.launch import Binding
from dqgemm.gemm.cuda.plan import tiles_for
from dqgemm.gemm.cuda.problem import Encoding, Gemm, Operands
from dqgemm.gemm.cuda.stream import StreamTile
from dqgemm.gemm.cuda.tile import GemmPlan, Launcher
from dqgemm.quant import PackedWeight, WeightFormat
from dqgemm.quant.formats import Codec
from dqgemm.quant.layout import CHUNK_COLUMNS, PANEL_ROWS
from dqgemm.runtime import (
    Device,
    Kernel,
    addresses,
    ceil_div,
    current_stream,
    device_facts,
    plan_cache,
    wants_multistage,
)

DTYPE = torch.bfloat16
MOST_TOKENS = 64
PLANNED_TOKENS = range(8, MOST_TOKENS + 1, 8)


class HalfNormed(NamedTuple):
    """A norm's result, but for each token's factor."""

    weighted: Tensor  # the norm's input times its gains
    squares: Tensor  # float32 [tokens, panels]: sums of the input's squares
    epsilon: float


class NextNorm(NamedTuple):
    gain: Tensor
    epsilon: float


class LinkedTile(StreamTile):
    def shared_bytes(self, encoding: Encoding, gated: bool, stages: int) -> int:
        """Each token's factor follows the barriers."""
        return super().shared_bytes(encoding, gated, stages) + 4 * self.tokens

    def kernel(self, encoding: Encoding, stages: int, activation: str | None) -> Kernel:
        return self._kernel("sm90_linked", self._shape(encoding), encoding, False, LinkedProblem)


def can_link(packed: PackedWeight, dtype: torch.dtype, device: Device) -> bool:
    """Whether `run` takes this weight. A gated one also needs whole panels in each half."""
    rows, columns = packed.format[:2]
    is_whole = rows % PANEL_ROWS == columns % CHUNK_COLUMNS == 0 and packed.format.stored_columns == columns
    return has_kernels(dtype, device) and is_whole and packed.columns is None


def has_kernels(dtype: torch.dtype, device: Device) -> bool:
    return dtype == DTYPE and device.arch == "sm_90a" and not wants_multistage()


def run(
    x: Tensor | HalfNormed,
    packed: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out: Tensor,
    norm: NextNorm | None = None,
) -> HalfNormed | None:
    """Writes activation(x W^T + bias) + residual to out, and starts `norm` on that. All tensors are contiguous.

    The kernel reads the weight while the kernels before it still run, so those may not write it.
    """
    x, squares, epsilon = x if isinstance(x, HalfNormed) else (x, None, 0.0)
    index, tokens = x.get_device(), len(x)
    result = norm and HalfNormed(
        out.new_empty(out.shape), out.new_empty(tokens, packed.format.panels, dtype=torch.float32), norm.epsilon
    )
    launch = _prepare(packed.format, index, tokens, None if bias is None else bias.dtype, activation, epsilon)
    links = addresses(squares, norm and norm.gain, *(result or (None, None))[:2])
    launch(current_stream(index), *links, x.data_ptr(), *weight_pointers(packed), *addresses(bias, residual, out), 0, 0)
    return result


def layer_kernels(format: WeightFormat, activation: str | None, device: Device) -> list[Kernel]:
    gemms = (Gemm(format, DTYPE, tokens, activation) for tokens in PLANNED_TOKENS)
    return list(dict.fromkeys(plan(gemm, device).kernel(gemm) for gemm in gemms))


def kernels(device: Device, dtypes: Sequence[torch.dtype], codecs: Sequence[Codec]) -> list[Kernel]:
    """All that layers of any shape can need."""
    encodings = [Encoding.of(codec, dtype) for codec in codecs for dtype in dtypes if has_kernels(dtype, device)]
    return [tile.kernel(encoding, 0, None) for encoding in encodings for tile in tiles(encoding, device)]


@functools.cache
def tiles(encoding: Encoding, device: Device) -> list[LinkedTile]:
    narrow = (tile for tile in tiles_for(encoding, device, False) if tile.tokens <= MOST_TOKENS)
    return [LinkedTile(*dataclasses.astuple(tile)) for tile in narrow]


@functools.lru_cache(maxsize=1024)
def plan(gemm: Gemm, device: Device) -> GemmPlan:
    plans = (plan for tile in tiles(gemm.encoding, device) for plan in tile.plans(gemm, device))
    return min(plans, key=lambda plan: microseconds(gemm, plan, device))


@plan_cache
def _prepare(
    format: WeightFormat,
    index: int,
    tokens: int,
    bias_dtype: torch.dtype | None,
    activation: str | None,
    epsilon: float,
) -> Launcher:
    gemm = Gemm(format, DTYPE, tokens, activation)
    chosen = plan(gemm._replace(tokens=ceil_div(tokens, 8) * 8), device_facts(index))
    operands = Operands(
        format.in_features, format.in_features, gemm.width, gemm.width, bias_dtype or DTYPE, spread=True
    )
    binding = Binding(gemm, *chosen, operands, index)
    arguments = LinkedProblem(gemm=binding.problem(prefetch_steps=0), epsilon=epsilon)
    x_map = binding.x_map(binding.tile_tokens, pointers_before=len(LINKED_POINTERS))
    return binding.launch(binding.tiles * chosen.splits, arguments, chosen.splits, [x_map])
