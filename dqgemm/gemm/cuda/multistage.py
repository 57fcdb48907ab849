"""sm_80 and later: a cp.async pipeline feeding mma.sync (csrc/kernels/gemm/sm80_multistage.cuh)."""

from collections.abc import Iterator

import torch

from dqgemm.gemm.cuda.arguments import Problem
from dqgemm.gemm.cuda.cost import tiled_microseconds
from dqgemm.gemm.cuda.launch import Binding
from dqgemm.gemm.cuda.problem import Encoding, Gemm, Operands
from dqgemm.gemm.cuda.tile import SUMS, WEIGHTS, Constants, GemmPlan, Launcher, Tile, most_stages
from dqgemm.runtime import Device, Kernel, bind_kernel, ceil_div
from dqgemm.runtime.names import TYPES, instance

SPLITS = (1, 2, 4, 8)
MAX_STAGES = 5
STRIP_ROWS = 16
REDUCE_THREADS = 128


class MultistageTile(Tile):
    """A team is a warp, and all of them load. A second kernel adds up the splits."""

    family = "multistage"

    @property
    def threads(self) -> int:
        return 32 * self.teams

    def shared_bytes(self, encoding: Encoding, gated: bool, stages: int) -> int:
        return max(stages * self.stage_bytes(encoding), self.epilogue_bytes(gated))

    def stage_counts(self, encoding: Encoding, gated: bool, device: Device) -> list[int]:
        """The depth is compiled in, so there is only one. Two blocks share an SM if each can have three stages."""
        alone, sharing = (most_stages(self, encoding, gated, device, blocks) for blocks in (1, 2))
        depth = sharing if sharing >= 3 else alone
        return [min(depth, MAX_STAGES)] if depth >= 2 else []

    def plans(self, gemm: Gemm, device: Device) -> Iterator[GemmPlan]:
        if gemm.gated and not self.can_gate:
            return
        most_splits = 1 if gemm.experts else self.steps(gemm)  # tiles that get no tokens would need a workspace too
        for stages in self.stage_counts(gemm.encoding, gemm.gated, device):
            yield from (GemmPlan(self, splits, stages) for splits in SPLITS if splits <= most_splits)

    def microseconds(self, gemm: Gemm, splits: int, stages: int, device: Device, constants: Constants) -> float:
        return tiled_microseconds(gemm, GemmPlan(self, splits, stages), device, constants)

    def kernel(self, encoding: Encoding, stages: int, activation: str | None) -> Kernel:
        warp, warps = (self.team_rows // STRIP_ROWS, self.team_chunks), (self.teams_m, self.teams_n, self.teams_k)
        options = (self._scaling, self.resident, stages)
        shape = instance("MultistageTile", encoding.cpp_type, self.tokens, *warp, *warps, *options)
        return self._kernel("sm80_multistage", shape, encoding, False, Problem)

    def kernels(self, encoding: Encoding, device: Device, activation: str | None) -> list[Kernel]:
        return [*super().kernels(encoding, device, activation), self._reduce_kernel(encoding)]

    def bind(self, gemm: Gemm, splits: int, stages: int, operands: Operands, index: int) -> Launcher:
        binding = Binding(gemm, self, splits, stages, operands, index)
        problem = binding.problem(0 if gemm.experts else binding.prefetch_steps())
        multiply = binding.launch(binding.tiles * splits, problem)
        if splits == 1:
            return multiply

        shares = ceil_div(min(self.tokens, gemm.tokens) * (self.rows >> gemm.gated), 4 * REDUCE_THREADS)
        reduce = bind_kernel(
            self._reduce_kernel(gemm.encoding), index, (binding.tiles, shares), REDUCE_THREADS, problem
        )
        sums, where = binding.tiles * splits * self.tokens * self.rows, torch.device("cuda", index)

        def multiply_and_reduce(*arguments: int) -> None:
            workspace = torch.empty(sums, dtype=torch.float32, device=where)  # each call's own: streams share nothing
            arguments = (*arguments[:-1], workspace.data_ptr())
            multiply(*arguments)
            reduce(*arguments)

        return multiply_and_reduce

    def _reduce_kernel(self, encoding: Encoding) -> Kernel:
        return Kernel("gemm/reduce.cuh", instance("reduce", TYPES[encoding.output], self.tokens, self.rows), Problem)


# fmt: off
TILES = [
    #            tokens  team's rows and chunks  teams over N, K, M  scaling  resident
    MultistageTile(  8,        32, 2,                 2, 4, 1,        SUMS,    1),
    MultistageTile(  8,        32, 2,                 4, 2, 1,        SUMS,    2),
    MultistageTile( 16,        32, 2,                 2, 4, 1,        SUMS,    1),
    MultistageTile( 16,        32, 2,                 4, 2, 1,        SUMS,    2),
    MultistageTile( 32,        32, 2,                 4, 2, 1,        SUMS,    1),
    MultistageTile( 32,        32, 1,                 4, 2, 1,        WEIGHTS, 2),
    MultistageTile( 64,        32, 1,                 4, 1, 1,        WEIGHTS, 2),
    MultistageTile( 64,        64, 1,                 4, 2, 1,        WEIGHTS, 1),
    MultistageTile(128,        64, 1,                 2, 1, 2,        WEIGHTS, 2),
]
BYTE_TILES = [
    MultistageTile( 64,        32, 2,                 4, 1, 1,        SUMS,    2),
    MultistageTile(128,        32, 2,                 4, 1, 2,        SUMS,    1),
]
# fmt: on
