"""The base class of the GEMM's tiles. stream.py, persistent.py and multistage.py each derive a family from it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch

from dqgemm.gemm.cuda.problem import Encoding, Gemm, Operands
from dqgemm.quant.layout import CHUNK_COLUMNS, PANEL_ROWS
from dqgemm.runtime import Device, Kernel, ceil_div
from dqgemm.runtime.names import instance

ROW_BYTES = 128  # of a swizzled row of one token's activations
SWIZZLE_BYTES = 8 * ROW_BYTES  # the pattern repeats every eight rows
BARRIER_PAIR_BYTES = 16
RESERVED_SHARED = 1024  # bytes that the system takes for each block
MAX_STAGES = 12
SUMS, WEIGHTS = True, False  # what a tile multiplies by the scales

# Takes a stream and Problem's pointers: x, words, records, exponent, bias, residual, out, routes and workspace.
Launcher = Callable[..., None]
Constants = Mapping[str, float]


@dataclass(frozen=True)
class Tile(ABC):
    """A block's part of the output, and how its teams divide a stage. A subclass is a family of kernels."""

    tokens: int
    team_rows: int
    team_chunks: int
    teams_n: int
    teams_k: int
    teams_m: int = 1
    scale_sums: bool = False  # scale each group's sums, not its weights
    resident: int = 1  # blocks that an SM is sure to have registers for

    family: ClassVar[str]
    row_multiple: ClassVar[int] = 1  # at which each expert's rows must start

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @abstractmethod
    def shared_bytes(self, encoding: Encoding, gated: bool, stages: int) -> int: ...

    @abstractmethod
    def stage_counts(self, encoding: Encoding, gated: bool, device: Device) -> list[int]:
        """The pipeline depths that are worth trying. There are none if the tile does not fit the device."""

    @abstractmethod
    def plans(self, gemm: Gemm, device: Device) -> Iterator["GemmPlan"]:
        """Every way in which this tile computes `gemm` correctly."""

    @abstractmethod
    def microseconds(self, gemm: Gemm, splits: int, stages: int, device: Device, constants: Constants) -> float: ...

    @abstractmethod
    def kernel(self, encoding: Encoding, stages: int, activation: str | None) -> Kernel: ...

    @abstractmethod
    def bind(self, gemm: Gemm, splits: int, stages: int, operands: Operands, index: int) -> Launcher: ...

    def kernel_for(self, gemm: Gemm, stages: int) -> Kernel:
        return self.kernel(gemm.encoding, stages, gemm.activation)

    def kernels(self, encoding: Encoding, device: Device, activation: str | None) -> list[Kernel]:
        """All that this tile's plans can launch."""
        return [self.kernel(encoding, self.stage_counts(encoding, False, device)[0], activation)]

    def suited_to(self, encoding: Encoding) -> "Tile":
        """This tile, with the changes that an encoding calls for."""
        return replace(self, scale_sums=self.scale_sums and not encoding.codec.scales_exactly)

    @property
    def rows(self) -> int:
        return self.team_rows * self.teams_n

    @property
    def chunks(self) -> int:
        return self.team_chunks * self.teams_k

    @property
    def teams(self) -> int:
        return self.teams_m * self.teams_n * self.teams_k

    @property
    def can_gate(self) -> bool:
        """Whether it holds the panel of up rows beside each panel of gate rows."""
        return self.rows % (2 * PANEL_ROWS) == 0

    def steps(self, gemm: Gemm) -> int:
        return ceil_div(gemm.chunks, self.chunks)

    def channel_tiles(self, gemm: Gemm) -> int:
        return ceil_div(gemm.format.out_features, self.rows)

    def token_tiles(self, gemm: Gemm) -> int:
        """With experts, the most that any routing can need: each one's last tile may hold a single token."""
        busy = min(max(gemm.experts, 1), gemm.tokens)
        return busy + (gemm.tokens - busy) // self.tokens

    def most_tokens(self, gemm: Gemm) -> int:
        """The most that one tile gets. A dense layer's are shared out evenly, so that no load runs far past x."""
        return min(self.tokens, gemm.tokens) if gemm.experts else ceil_div(gemm.tokens, self.token_tiles(gemm))

    def usable_sms(self, splits: int, device: Device) -> float:
        return device.sm_count

    def weight_bytes(self, encoding: Encoding) -> int:
        return self.rows // PANEL_ROWS * encoding.panel_bytes(self.chunks)

    def stage_bytes(self, encoding: Encoding) -> int:
        rows = self.tokens * self.chunks * CHUNK_COLUMNS * encoding.input.itemsize // ROW_BYTES
        scales = 4 * rows if encoding.input == torch.int8 else 0
        return rows * ROW_BYTES + ceil_div(self.weight_bytes(encoding) + scales, SWIZZLE_BYTES) * SWIZZLE_BYTES

    def epilogue_bytes(self, gated: bool) -> int:
        """Each team over K leaves float32 sums, in rows that are padded against bank conflicts."""
        return self.teams_k * self.tokens * (self.rows + 4) * 4

    def _kernel(self, name: str, shape: str, encoding: Encoding, gated: bool, arguments: type) -> Kernel:
        sizes = instance("Sizes", self.stage_bytes(encoding), self.epilogue_bytes(gated))
        return Kernel(f"gemm/{name}.cuh", instance(name, shape, sizes), arguments, (encoding.codec.header,))

    @property
    def _scaling(self) -> str:
        return "dq::Scaling::kSums" if self.scale_sums else "dq::Scaling::kWeights"


@functools.cache
def most_stages(tile: Tile, encoding: Encoding, gated: bool, device: Device, blocks: int) -> int:
    """The deepest pipeline with which so many blocks share an SM."""
    budget = min(device.shared_per_block, device.shared_per_sm // blocks - RESERVED_SHARED)
    return max((n for n in range(MAX_STAGES + 1) if tile.shared_bytes(encoding, gated, n) <= budget), default=0)


class GemmPlan(NamedTuple):
    tile: Tile
    splits: int  # blocks that share a tile's K
    stages: int

    @property
    def summation_order(self) -> tuple[int, ...]:
        """Plans of one kernel family that agree in this give the same bits."""
        tile = self.tile
        undivided = tile.teams_k == 1 and self.splits == 1 and not tile.scale_sums
        return () if undivided else (tile.scale_sums, tile.team_chunks, tile.teams_k, self.splits)

    def kernel(self, gemm: Gemm) -> Kernel:
        return self.tile.kernel_for(gemm, self.stages)

    def bind(self, gemm: Gemm, operands: Operands, index: int) -> Launcher:
        return self.tile.bind(gemm, self.splits, self.stages, operands, index)
