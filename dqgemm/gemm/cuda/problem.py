"""A GEMM on the GPU, as far as planning cares, and a plan for it."""

from typing import NamedTuple

import torch

from dqgemm.gemm.activations import ACTIVATIONS
from dqgemm.gemm.cuda.tiles import PAIR, Encoding, Tile
from dqgemm.quant import WeightFormat
from dqgemm.quant.packed import CHUNK_COLUMNS
from dqgemm.runtime import ceil_div


class Gemm(NamedTuple):
    format: WeightFormat  # of one expert, if there are several
    dtype: torch.dtype
    tokens: int  # summed over the experts
    activation: str | None = None
    aligned_output: bool = True  # the output's and residual's rows start on 16 bytes, and are of `dtype`
    experts: int = 0

    @property
    def encoding(self) -> Encoding:
        return Encoding.of(self.format, self.dtype)

    @property
    def gated(self) -> bool:
        return self.activation is not None and ACTIVATIONS[self.activation].gated

    @property
    def width(self) -> int:
        return self.format.out_features >> self.gated

    @property
    def chunks(self) -> int:
        return self.format.stored_columns // CHUNK_COLUMNS

    def steps(self, tile: Tile) -> int:
        return ceil_div(self.chunks, tile.chunks)

    def channel_tiles(self, tile: Tile) -> int:
        """For the persistent kernel, a cluster's two tiles count as one."""
        return ceil_div(self.format.out_features, tile.rows * (PAIR if tile.kernel == "persistent" else 1))

    def token_tiles(self, tile: Tile) -> int:
        """With experts, the most that any routing can need: each one's last tile may hold a single token."""
        busy = min(max(self.experts, 1), self.tokens)
        return busy + (self.tokens - busy) // tile.tokens

    def tile_tokens(self, tile: Tile) -> int:
        """The most that a tile is given. A dense layer's are shared out evenly, so that no load runs far past x."""
        return min(tile.tokens, self.tokens) if self.experts else ceil_div(self.tokens, self.token_tiles(tile))


class Plan(NamedTuple):
    tile: Tile
    splits: int  # blocks that share a tile's K
    stages: int

    @property
    def summation_order(self) -> tuple[int, ...]:
        """Plans of one kernel family that agree in this give the same bits."""
        tile = self.tile
        undivided = tile.teams_k == 1 and self.splits == 1 and not tile.scale_sums
        return () if undivided else (tile.scale_sums, tile.team_chunks, tile.teams_k, self.splits)
