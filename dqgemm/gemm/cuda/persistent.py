"""Hopper, many tokens: pairs of blocks walk through large tiles (csrc/kernels/gemm/sm90_persistent.cuh)."""

import dataclasses
import math
import statistics
from collections.abc import Iterator

from dqgemm.gemm.activations import is_gated, kernel_function
from dqgemm.gemm.cuda.arguments import PersistentProblem, Waves
from dqgemm.gemm.cuda.cost import byte_chunk, random_routing, slowest, weight_megabytes
from dqgemm.gemm.cuda.launch import Binding, tensor_map
from dqgemm.gemm.cuda.problem import Encoding, Gemm, Operands
from dqgemm.gemm.cuda.tile import BARRIER_PAIR_BYTES, Constants, GemmPlan, Launcher, Tile, most_stages
from dqgemm.gemm.cuda.waves import Pieces, deal
from dqgemm.quant.layout import PANEL_ROWS
from dqgemm.runtime import Device, Kernel, ceil_div
from dqgemm.runtime.names import instance

UNIT_TOKENS = 64  # the last wave is cut into pieces at multiples of this
PAIR = 2  # blocks in a cluster
BOX_TOKENS = UNIT_TOKENS // PAIR  # of x, in one copy


class PersistentTile(Tile):
    """A team is a warpgroup. One more warpgroup moves the operands and the results."""

    family = "persistent"
    row_multiple = UNIT_TOKENS  # because it stores whole units

    @property
    def threads(self) -> int:
        return 128 * (self.teams + 1)

    @property
    def can_gate(self) -> bool:
        """The gate is applied in registers, so one team needs both panels."""
        return self.team_rows == 2 * PANEL_ROWS

    def channel_tiles(self, gemm: Gemm) -> int:
        """A cluster's two tiles count as one."""
        return ceil_div(gemm.format.out_features, self.rows * PAIR)

    def epilogue_bytes(self, gated: bool) -> int:
        return self.tokens * (self.rows >> gated) * 2

    def shared_bytes(self, encoding: Encoding, gated: bool, stages: int) -> int:
        barriers = BARRIER_PAIR_BYTES * (stages + self.teams)
        return stages * self.stage_bytes(encoding) + self.epilogue_bytes(gated) + barriers

    def stage_counts(self, encoding: Encoding, gated: bool, device: Device) -> list[int]:
        depth = most_stages(self, encoding, gated, device, 1)
        return [depth] if depth >= 2 else []

    def plans(self, gemm: Gemm, device: Device) -> Iterator[GemmPlan]:
        if gemm.experts and gemm.tokens < UNIT_TOKENS * gemm.experts:
            return  # most rows would be padding
        # An expert's two GEMMs take tiles of the same tokens, and the first is nearly always gated.
        if gemm.aligned_output and gemm.has_plain_gate and (self.can_gate or not (gemm.gated or gemm.experts)):
            yield from (GemmPlan(self, 1, stages) for stages in self.stage_counts(gemm.encoding, gemm.gated, device))

    def waves(self, gemm: Gemm, device: Device) -> tuple[Waves, set[Pieces]]:
        """How the tiles are dealt out, and the different shares of the last wave that clusters get."""
        units = ceil_div(gemm.tokens, UNIT_TOKENS)
        return deal(device.sm_count // PAIR, self.tokens // UNIT_TOKENS, self.channel_tiles(gemm), units)

    def microseconds(self, gemm: Gemm, splits: int, stages: int, device: Device, constants: Constants) -> float:
        panels, tile_units, c = self.rows // PANEL_ROWS, self.tokens // UNIT_TOKENS, constants

        def piece(units: int) -> float:
            if gemm.rounded_to:
                compute = panels * byte_chunk(gemm.encoding, units * UNIT_TOKENS, c)
            else:
                compute = panels * (c["dequantize"] + c["int8"] * (gemm.format.bits == 8) + c["multiply"] * units)
            ends = c["piece"] + c["store"] * panels * units
            return gemm.chunks * slowest(c["softness"], compute, c["latency"] / (stages * self.chunks)) + ends

        if gemm.experts:
            busy, counts = random_routing(gemm)
            splits_of = (divmod(math.ceil(count / UNIT_TOKENS), tile_units) for count in counts)
            each = statistics.mean(full * piece(tile_units) + (rest and piece(rest)) for full, rest in splits_of)
            computing = busy * self.channel_tiles(gemm) * each / (device.sm_count // PAIR) + piece(tile_units) / 2
        else:
            busy, (waves, shares) = 1, self.waves(gemm, device)
            tail = max(sum(map(piece, pieces)) for pieces in shares)
            computing = waves.whole_tiles // waves.workers * piece(tile_units) + tail
        return c["launch"] + slowest(c["softness"], busy * weight_megabytes(gemm) * c["memory"], computing)

    def kernel_for(self, gemm: Gemm, stages: int) -> Kernel:
        return self.kernel(gemm.encoding, stages, gemm.activation, routed=gemm.experts > 0)

    def kernel(self, encoding: Encoding, stages: int, activation: str | None, routed: bool = False) -> Kernel:
        """The activation is compiled in, because the sums leave no registers for choosing one."""
        function, gated = f"dq::Activation({kernel_function(activation)})", is_gated(activation)
        panels = self.team_rows // PANEL_ROWS
        shape = instance("PersistentTile", encoding.cpp_type, self.tokens, panels, function, gated, routed)
        return self._kernel("sm90_persistent", shape, encoding, gated, PersistentProblem)

    def bind(self, gemm: Gemm, splits: int, stages: int, operands: Operands, index: int) -> Launcher:
        binding = Binding(gemm, self, splits, stages, operands, index)
        waves, _ = self.waves(gemm, binding.device)
        if gemm.experts:
            waves = dataclasses.replace(waves, token_tiles=self.token_tiles(gemm))
        problem = PersistentProblem(gemm=binding.problem(min(binding.prefetch_steps(), stages)), waves=waves)
        shape, box = (gemm.width, gemm.tokens), (PANEL_ROWS, UNIT_TOKENS)
        maps = [
            binding.x_map(BOX_TOKENS),
            binding.x_map(gemm.tokens % BOX_TOKENS or BOX_TOKENS),
            tensor_map("out", shape, operands.out_stride, box),
            tensor_map("residual", shape, operands.residual_stride, box),
        ]
        return binding.launch(waves.workers * PAIR, problem, PAIR, maps)


TILES = [
    PersistentTile(tokens, team_rows, team_chunks=1, teams_n=2, teams_k=1)
    for tokens, team_rows in ((128, 128), (192, 64), (256, 64))
]
# Each group's sums need registers too, which leaves no room for 256 tokens.
BYTE_TILES = [
    PersistentTile(tokens, team_rows, team_chunks=2, teams_n=2, teams_k=1, scale_sums=True)
    for tokens, team_rows in ((128, 128), (192, 64))
]
