"""Hopper, few tokens: each block streams one tile's weights once (csrc/kernels/gemm/sm90_stream.cuh)."""

from collections.abc import Iterator
from dataclasses import replace

from dqgemm.gemm.cuda.arguments import Problem
from dqgemm.gemm.cuda.cost import tiled_microseconds
from dqgemm.gemm.cuda.launch import Binding
from dqgemm.gemm.cuda.problem import Encoding, Gemm, Operands
from dqgemm.gemm.cuda.tile import BARRIER_PAIR_BYTES, SUMS, WEIGHTS, Constants, GemmPlan, Launcher, Tile, most_stages
from dqgemm.quant.layout import PANEL_ROWS
from dqgemm.runtime import Device, Kernel, ceil_div
from dqgemm.runtime.names import instance

SPLITS = (1, 2, 4)  # blocks in a cluster
CLUSTERED_SHARE = 0.91  # of the SMs. A cluster lies within one group of SMs, so clusters of four leave some unused.
MAX_GROUP_SUMS = 16  # registers that a thread may spend on the unscaled sums of several groups
TIGHT_THREADS = 512  # in an SM: with more, each has fewer than 128 registers


class StreamTile(Tile):
    """A team is a warpgroup. One more warp loads."""

    family = "stream"

    @property
    def threads(self) -> int:
        return 128 * self.teams + 32

    def suited_to(self, encoding: Encoding) -> Tile:
        """Small groups, 8-bit codes and scales of another dtype need more registers, so some tiles must give way."""
        if encoding.is_rounded:
            return self
        codec, groups = encoding.codec, encoding.records_in(self.team_chunks)
        group_sums = groups * self.team_rows * self.tokens // 128
        is_tight = self.team_rows > PANEL_ROWS and self.tokens > 16 and self.resident * self.threads > TIGHT_THREADS
        crowded = is_tight and (groups > 2 or codec.bits == 8 or codec.scale_dtype != encoding.mma)
        scale_sums = super().suited_to(encoding).scale_sums and group_sums <= MAX_GROUP_SUMS
        return replace(self, scale_sums=scale_sums, resident=self.resident - crowded)

    def usable_sms(self, splits: int, device: Device) -> float:
        return device.sm_count * (CLUSTERED_SHARE if splits > 2 else 1)

    def shared_bytes(self, encoding: Encoding, gated: bool, stages: int) -> int:
        return max(stages * self.stage_bytes(encoding), self.epilogue_bytes(gated)) + BARRIER_PAIR_BYTES * stages

    def stage_counts(self, encoding: Encoding, gated: bool, device: Device) -> list[int]:
        """The deepest pipelines with which one to four blocks share an SM."""
        depths = sorted({most_stages(self, encoding, gated, device, blocks) for blocks in (1, 2, 3, 4)})
        # Two stages are the last resort, because nothing loads while one of them is handed over.
        return [n for n in depths if n > 2] or [n for n in depths if n == 2]

    def plans(self, gemm: Gemm, device: Device) -> Iterator[GemmPlan]:
        if gemm.gated and not self.can_gate:
            return
        steps, depths = self.steps(gemm), self.stage_counts(gemm.encoding, gemm.gated, device)
        for splits in (n for n in SPLITS if n <= steps):
            for stages in sorted({min(n, ceil_div(steps, splits)) for n in depths}):
                yield GemmPlan(self, splits, stages)

    def microseconds(self, gemm: Gemm, splits: int, stages: int, device: Device, constants: Constants) -> float:
        return tiled_microseconds(gemm, GemmPlan(self, splits, stages), device, constants)

    def kernel(self, encoding: Encoding, stages: int, activation: str | None) -> Kernel:
        """One binary serves every depth and activation."""
        return self._kernel("sm90_stream", self._shape(encoding), encoding, False, Problem)

    def bind(self, gemm: Gemm, splits: int, stages: int, operands: Operands, index: int) -> Launcher:
        binding = Binding(gemm, self, splits, stages, operands, index)
        blocks = binding.tiles * splits
        # Blocks of a later wave start after the kernel before has ended, so prefetching would only delay them.
        prefetches = not gemm.experts or (operands.has_routes_early and blocks <= 2 * binding.device.sm_count)
        problem = binding.problem(binding.prefetch_steps() if prefetches else 0)
        return binding.launch(blocks, problem, splits, [binding.x_map(binding.tile_tokens)])

    def _shape(self, encoding: Encoding) -> str:
        team, teams = (self.team_rows // PANEL_ROWS, self.team_chunks), (self.teams_n, self.teams_k)
        return instance("StreamTile", encoding.cpp_type, self.tokens, *team, *teams, self._scaling, self.resident)


# fmt: off
TILES = [
    #        tokens  team's rows and chunks  teams over N, K, M  scaling  resident
    StreamTile(  8,        64, 2,                 1, 2, 1,        SUMS,    2),
    StreamTile(  8,        64, 2,                 1, 4, 1,        SUMS,    1),
    StreamTile(  8,       128, 2,                 1, 2, 1,        SUMS,    2),
    StreamTile(  8,       128, 2,                 1, 1, 1,        SUMS,    4),
    StreamTile( 16,        64, 2,                 1, 2, 1,        SUMS,    2),
    StreamTile( 16,        64, 2,                 1, 4, 1,        SUMS,    1),
    StreamTile( 16,       128, 2,                 1, 1, 1,        SUMS,    3),
    StreamTile( 16,       128, 2,                 1, 2, 1,        SUMS,    2),
    StreamTile( 16,        64, 2,                 1, 2, 1,        WEIGHTS, 2),
    StreamTile( 32,        64, 2,                 1, 4, 1,        SUMS,    1),
    StreamTile( 32,        64, 2,                 1, 2, 1,        WEIGHTS, 2),
    StreamTile( 32,        64, 2,                 2, 1, 1,        WEIGHTS, 2),
    StreamTile( 32,       128, 2,                 1, 1, 1,        WEIGHTS, 3),
    StreamTile( 32,       128, 2,                 2, 1, 1,        WEIGHTS, 2),
    StreamTile( 64,        64, 2,                 1, 2, 1,        WEIGHTS, 2),
    StreamTile( 64,        64, 2,                 2, 1, 1,        WEIGHTS, 2),
    StreamTile( 64,        64, 2,                 3, 1, 1,        WEIGHTS, 1),
    StreamTile( 64,        64, 2,                 4, 1, 1,        WEIGHTS, 1),
    StreamTile( 80,        64, 1,                 1, 2, 1,        WEIGHTS, 2),
    StreamTile( 80,        64, 2,                 3, 1, 1,        WEIGHTS, 1),
    StreamTile( 96,        64, 1,                 1, 2, 1,        WEIGHTS, 2),
    StreamTile( 96,        64, 2,                 2, 1, 1,        WEIGHTS, 1),
    StreamTile(104,        64, 2,                 1, 2, 1,        WEIGHTS, 1),
    StreamTile(104,        64, 2,                 2, 1, 1,        WEIGHTS, 1),
    StreamTile(104,        64, 2,                 3, 1, 1,        WEIGHTS, 1),
    StreamTile(128,        64, 1,                 1, 2, 1,        WEIGHTS, 1),
    StreamTile(128,        64, 2,                 1, 2, 1,        WEIGHTS, 1),
    StreamTile(128,        64, 2,                 2, 1, 1,        WEIGHTS, 1),
    StreamTile(128,        64, 2,                 3, 1, 1,        WEIGHTS, 1),
    StreamTile(136,        64, 1,                 1, 2, 1,        WEIGHTS, 1),
    StreamTile(136,        64, 2,                 2, 1, 1,        WEIGHTS, 1),
    StreamTile(152,        64, 2,                 2, 1, 1,        WEIGHTS, 1),
    StreamTile(152,        64, 1,                 3, 1, 1,        WEIGHTS, 1),
    StreamTile(160,        64, 1,                 1, 2, 1,        WEIGHTS, 1),
    StreamTile(160,        64, 2,                 2, 1, 1,        WEIGHTS, 1),
    StreamTile(160,        64, 1,                 3, 1, 1,        WEIGHTS, 1),
    StreamTile(176,        64, 2,                 2, 1, 1,        WEIGHTS, 1),
    StreamTile(200,        64, 1,                 1, 2, 1,        WEIGHTS, 1),
    StreamTile(200,        64, 1,                 2, 1, 1,        WEIGHTS, 1),
]
BYTE_TILES = [
    StreamTile(128,        64, 2,                 1, 2, 1,        SUMS,    1),
    StreamTile(128,        64, 2,                 2, 1, 1,        SUMS,    1),
]
# fmt: on
