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
from dqgemm.gemm.cuda.tile import (
    BARRIER_PAIR_BYTES,
    SUMS,
    SWIZZLE_BYTES,
    WEIGHTS,
    Constants,
    GemmPlan,
    Launcher,
    Tile,
    most_stages,
)
from dqgemm.gemm.cuda.waves import Pieces, deal
from dqgemm.quant.layout import PANEL_ROWS
from dqgemm.runtime import Device, Kernel, ceil_div
from dqgemm.runtime.names import instance

USUAL_UNIT_TOKENS = 64
PAIR = 2  # blocks in a cluster


class PersistentTile(Tile):
    """A team is a warpgroup. One more warpgroup moves the operands and the results."""

    family = "persistent"
    row_multiple = USUAL_UNIT_TOKENS  # because it stores whole units

    @property
    def threads(self) -> int:
        return 128 * (self.teams + 1)

    @property
    def unit(self) -> int:
        """The last wave is cut into pieces at multiples of so many tokens. A tile of an odd width stays whole."""
        return self.tokens if self.tokens % USUAL_UNIT_TOKENS else USUAL_UNIT_TOKENS

    @property
    def can_gate(self) -> bool:
        """The gate is applied in registers, so one team needs both panels."""
        return self.team_rows == 2 * PANEL_ROWS

    def channel_tiles(self, gemm: Gemm) -> int:
        """A cluster's two tiles count as one."""
        return ceil_div(gemm.format.out_features, self.rows * PAIR)

    def epilogue_bytes(self, gated: bool) -> int:
        """The results; and before them each row's scale and bias, each token's scale and the next piece's width."""
        factors = 8 * self.rows + 4 * self.tokens + 16
        return ceil_div(factors, SWIZZLE_BYTES) * SWIZZLE_BYTES + self.tokens * (self.rows >> gated) * 2

    def shared_bytes(self, encoding: Encoding, gated: bool, stages: int) -> int:
        barriers = BARRIER_PAIR_BYTES * (stages + 1)
        return stages * self.stage_bytes(encoding) + self.epilogue_bytes(gated) + barriers

    def stage_counts(self, encoding: Encoding, gated: bool, device: Device) -> list[int]:
        depth = most_stages(self, encoding, gated, device, 1)
        return [depth] if depth >= 2 else []

    def plans(self, gemm: Gemm, device: Device) -> Iterator[GemmPlan]:
        if gemm.experts and gemm.tokens < USUAL_UNIT_TOKENS * gemm.experts:
            return  # most rows would be padding
        # An expert's two GEMMs take tiles of the same tokens, and the first is nearly always gated.
        if gemm.aligned_output and gemm.has_plain_gate and (self.can_gate or not (gemm.gated or gemm.experts)):
            yield from (GemmPlan(self, 1, stages) for stages in self.stage_counts(gemm.encoding, gemm.gated, device))

    def waves(self, gemm: Gemm, device: Device) -> tuple[Waves, set[Pieces]]:
        """How the tiles are dealt out, and the different shares of the last wave that clusters get."""
        units = ceil_div(gemm.tokens, self.unit)
        return deal(device.sm_count // PAIR, self.tokens // self.unit, self.channel_tiles(gemm), units)

    def microseconds(self, gemm: Gemm, splits: int, stages: int, device: Device, constants: Constants) -> float:
        panels, tile_units, c = self.rows // PANEL_ROWS, self.tokens // self.unit, constants

        def piece(units: int) -> float:
            tokens = units * self.unit
            if gemm.rounded_to:
                issue = byte_chunk(gemm.encoding, tokens, c)
            else:
                issue = c["dequantize"] + c["int8"] * (gemm.format.bits == 8) + c["multiply"] * tokens
            compute = panels * issue + c["panel_turns"] * (self.team_rows > PANEL_ROWS)
            ends = c["piece"] + c["store"] * panels * tokens
            return gemm.chunks * slowest(c["softness"], compute, c["latency"] / (stages * self.chunks)) + ends

        if gemm.experts:
            busy, counts = random_routing(gemm)
            splits_of = (divmod(math.ceil(count / USUAL_UNIT_TOKENS), tile_units) for count in counts)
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
        shape = instance("PersistentTile", encoding.cpp_type, self.tokens, self.teams, panels, function, gated, routed)
        return self._kernel("sm90_persistent", shape, encoding, gated, PersistentProblem)

    def bind(self, gemm: Gemm, splits: int, stages: int, operands: Operands, index: int) -> Launcher:
        binding = Binding(gemm, self, splits, stages, operands, index)
        waves, _ = self.waves(gemm, binding.device)
        if gemm.experts:
            waves = dataclasses.replace(waves, token_tiles=self.token_tiles(gemm))
        problem = PersistentProblem(gemm=binding.problem(min(binding.prefetch_steps(), stages)), waves=waves)
        shape, box, x_box = (gemm.width, gemm.tokens), (PANEL_ROWS, self.unit), self.unit // PAIR
        maps = [
            binding.x_map(x_box),
            binding.x_map(gemm.tokens % x_box or x_box),
            tensor_map("out", shape, operands.out_stride, box),
            tensor_map("residual", shape, operands.residual_stride, box),
        ]
        return binding.launch(waves.workers * PAIR, problem, PAIR, maps)


# fmt: off
TILES = [
    #            tokens  team's rows and chunks  teams over N, K, M  scaling
    PersistentTile(128,       128, 1,                 2, 1, 1,        WEIGHTS),
    PersistentTile(144,        64, 1,                 2, 1, 1,        WEIGHTS),
    PersistentTile(144,        64, 1,                 3, 1, 1,        WEIGHTS),
    PersistentTile(160,        64, 1,                 2, 1, 1,        WEIGHTS),
    PersistentTile(160,        64, 1,                 3, 1, 1,        WEIGHTS),
    PersistentTile(176,        64, 1,                 2, 1, 1,        WEIGHTS),
    PersistentTile(176,        64, 1,                 3, 1, 1,        WEIGHTS),
    PersistentTile(192,        64, 1,                 2, 1, 1,        WEIGHTS),
    PersistentTile(208,        64, 1,                 2, 1, 1,        WEIGHTS),
    PersistentTile(256,        64, 1,                 2, 1, 1,        WEIGHTS),
]
BYTE_TILES = [
    PersistentTile(128,       128, 2,                 2, 1, 1,        SUMS),
    PersistentTile(192,        64, 2,                 2, 1, 1,        SUMS),
    PersistentTile(256,        64, 2,                 2, 1, 1,        SUMS),
]
# fmt: on
