"""The tile shapes that each GPU kernel is built for, with their threads and shared memory."""

from typing import NamedTuple

import torch

from dqgemm.quant import WeightFormat
from dqgemm.quant.packed import CHUNK_COLUMNS, PANEL_ROWS
from dqgemm.runtime import ceil_div

ROW_BYTES = 2 * CHUNK_COLUMNS  # of one token's activations in one chunk
UNIT_TOKENS = 64  # the persistent kernel cuts its last wave into pieces of this many tokens
PAIR = 2  # blocks in each of its clusters
MAX_GROUP_SUMS = 16  # registers that a thread may spend on the unscaled sums of several groups
TIGHT_THREADS = 512  # in an SM: with more, each has fewer than 128 registers
RESERVED_SHARED = 1024  # bytes that the system takes for each block


class Encoding(NamedTuple):
    """The part of a GEMM's formats that its kernel is compiled for."""

    dtype: torch.dtype
    bits: int
    scale_dtype: torch.dtype
    has_zeros: bool
    record_span: int

    @classmethod
    def of(cls, format: WeightFormat, dtype: torch.dtype) -> "Encoding":
        return cls(dtype, format.bits, format.scale_dtype, format.has_zeros, format.record_span)

    def records_in(self, chunks: int) -> int:
        return ceil_div(chunks * CHUNK_COLUMNS, self.record_span) if self.record_span else 1

    def panel_bytes(self, chunks: int) -> int:
        """Of codes and records, for so many chunks of one panel."""
        record = self.scale_dtype.itemsize + self.has_zeros
        return PANEL_ROWS * (chunks * CHUNK_COLUMNS * self.bits // 8 + self.records_in(chunks) * record)


class Tile(NamedTuple):
    """A block's part of the output, and how its warps divide a stage.

    A team is a warp in the multistage kernel, and a warpgroup in the Hopper ones.
    """

    kernel: str  # "multistage", "stream" or "persistent"
    tokens: int
    team_rows: int
    team_chunks: int
    teams_n: int
    teams_k: int
    teams_m: int = 1
    scale_sums: bool = False  # scale each group's sums, not its weights
    resident: int = 1  # blocks that an SM is sure to have registers for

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
    def threads(self) -> int:
        if self.kernel == "multistage":
            return 32 * self.teams
        return 128 * self.teams + (32 if self.kernel == "stream" else 128)

    def suited_to(self, encoding: Encoding) -> "Tile":
        """Small groups, int8 codes and foreign scales need more registers; where those run out, the tile gives way."""
        if self.kernel != "stream":
            return self
        groups = encoding.records_in(self.team_chunks)
        group_sums = groups * self.team_rows * self.tokens // 128
        is_tight = self.team_rows > PANEL_ROWS and self.tokens > 16 and self.resident * self.threads > TIGHT_THREADS
        crowded = is_tight and (groups > 2 or encoding.bits == 8 or encoding.scale_dtype != encoding.dtype)
        return self._replace(
            scale_sums=self.scale_sums and group_sums <= MAX_GROUP_SUMS, resident=self.resident - crowded
        )

    def weight_bytes(self, encoding: Encoding) -> int:
        return self.rows // PANEL_ROWS * encoding.panel_bytes(self.chunks)

    def stage_bytes(self, encoding: Encoding) -> int:
        swizzle_period = 8 * ROW_BYTES
        return (
            self.chunks * self.tokens * ROW_BYTES
            + ceil_div(self.weight_bytes(encoding), swizzle_period) * swizzle_period
        )

    def epilogue_bytes(self, gated: bool) -> int:
        if self.kernel == "persistent":
            return self.tokens * (self.rows >> gated) * 2
        return self.teams_k * self.tokens * (self.rows + 4) * 4

    def shared_bytes(self, encoding: Encoding, gated: bool, stages: int) -> int:
        ring, epilogue = stages * self.stage_bytes(encoding), self.epilogue_bytes(gated)
        if self.kernel == "persistent":
            return ring + epilogue + 16 * (stages + self.teams)  # two barriers for each
        return max(ring, epilogue) + (16 * stages if self.kernel == "stream" else 0)


SUMS, WEIGHTS = True, False

# fmt: off
TILES = [
    #    kernel        tokens  team's rows and chunks   teams over N, K, M   scaling  resident
    Tile("stream",          8,        64, 2,                 1, 2, 1,        SUMS,    2),
    Tile("stream",          8,        64, 2,                 1, 4, 1,        SUMS,    1),
    Tile("stream",          8,       128, 2,                 1, 2, 1,        SUMS,    2),
    Tile("stream",          8,       128, 2,                 1, 1, 1,        SUMS,    4),
    Tile("stream",         16,        64, 2,                 1, 2, 1,        SUMS,    2),
    Tile("stream",         16,        64, 2,                 1, 4, 1,        SUMS,    1),
    Tile("stream",         16,       128, 2,                 1, 1, 1,        SUMS,    3),
    Tile("stream",         16,       128, 2,                 1, 2, 1,        SUMS,    2),
    Tile("stream",         16,        64, 2,                 1, 2, 1,        WEIGHTS, 2),
    Tile("stream",         32,        64, 2,                 1, 4, 1,        SUMS,    1),
    Tile("stream",         32,        64, 2,                 1, 2, 1,        WEIGHTS, 2),
    Tile("stream",         32,        64, 2,                 2, 1, 1,        WEIGHTS, 2),
    Tile("stream",         32,       128, 2,                 1, 1, 1,        WEIGHTS, 3),
    Tile("stream",         32,       128, 2,                 2, 1, 1,        WEIGHTS, 2),
    Tile("stream",         64,        64, 2,                 1, 2, 1,        WEIGHTS, 2),
    Tile("stream",         64,        64, 2,                 2, 1, 1,        WEIGHTS, 2),
    Tile("stream",         64,        64, 2,                 3, 1, 1,        WEIGHTS, 1),
    Tile("stream",         64,        64, 2,                 4, 1, 1,        WEIGHTS, 1),
    Tile("stream",         96,        64, 1,                 1, 2, 1,        WEIGHTS, 2),
    Tile("stream",         96,        64, 2,                 2, 1, 1,        WEIGHTS, 1),
    Tile("stream",        128,        64, 1,                 1, 2, 1,        WEIGHTS, 1),
    Tile("stream",        128,        64, 2,                 1, 2, 1,        WEIGHTS, 1),
    Tile("stream",        128,        64, 2,                 2, 1, 1,        WEIGHTS, 1),
    Tile("stream",        128,        64, 2,                 3, 1, 1,        WEIGHTS, 1),
    Tile("persistent",    128,       128, 1,                 2, 1, 1,        WEIGHTS, 1),
    Tile("persistent",    192,        64, 1,                 2, 1, 1,        WEIGHTS, 1),
    Tile("persistent",    256,        64, 1,                 2, 1, 1,        WEIGHTS, 1),
    Tile("multistage",      8,        32, 2,                 2, 4, 1,        SUMS,    1),
    Tile("multistage",      8,        32, 2,                 4, 2, 1,        SUMS,    2),
    Tile("multistage",     16,        32, 2,                 2, 4, 1,        SUMS,    1),
    Tile("multistage",     16,        32, 2,                 4, 2, 1,        SUMS,    2),
    Tile("multistage",     32,        32, 2,                 4, 2, 1,        SUMS,    1),
    Tile("multistage",     32,        32, 1,                 4, 2, 1,        WEIGHTS, 2),
    Tile("multistage",     64,        32, 1,                 4, 1, 1,        WEIGHTS, 2),
    Tile("multistage",     64,        64, 1,                 4, 2, 1,        WEIGHTS, 1),
    Tile("multistage",    128,        64, 1,                 2, 1, 2,        WEIGHTS, 2),
]
# fmt: on
