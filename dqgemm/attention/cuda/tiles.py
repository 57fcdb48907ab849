"""What the attention kernels are compiled for, and their three families: a class for each, and the tiles it has."""

import enum
from typing import NamedTuple

import torch

from dqgemm.attention.call import INT4_GROUP
from dqgemm.runtime import Device, ceil_div
from dqgemm.runtime.names import TYPES, instance

WIDEST_FOR_ONE_WARP = 256  # features; a warp's accumulators hold no more
HALF_ROWS = 8  # of queries, in a half tile
ASSIGNMENT_BYTES = 128  # of shared memory, where a multistage block keeps its work and split
ATOM_FEATURES = 64  # in a row of a swizzled tile, and so of a TMA box
PAGE_ROWS = 16  # the Hopper kernel copies paged keys in runs of this many
PREFETCH_BYTES = 8e6  # about what memory can deliver in the gap between two decode kernels


class Mode(enum.IntEnum):
    """csrc/kernels/attention/scores.cuh explains each."""

    PLAIN = 0
    GENERAL = 1
    DROPOUT = 2
    PROBABILITIES = 3

    @property
    def in_cpp(self) -> str:
        return f"dq::Mode::k{self.name.title()}"


class Variant(NamedTuple):
    dtype: torch.dtype
    key_features: int  # rounded up by `bucket`
    value_features: int
    bits: int = 16
    values_in_keys: bool = False
    paged: bool = False
    mode: Mode = Mode.PLAIN

    @property
    def is_latent(self) -> bool:
        """Whether it has the sizes of multi-head latent attention. Only those kernels can find values in the keys."""
        return self.key_features > max(self.value_features, WIDEST_FOR_ONE_WARP)


def bucket(features: int) -> int:
    """The head size that a kernel is compiled for. Four warps divide a wide head, each in whole steps of 16."""
    step = 32 if features <= WIDEST_FOR_ONE_WARP else 64
    return ceil_div(features, step) * step


class MultistageTile(NamedTuple):
    """The cp.async kernel of every GPU. Its warps divide the queries (q), the keys (k) or the features (f)."""

    strips: int  # of 16 rows, in a warp
    warp_keys: int
    warps_q: int
    warps_k: int = 1
    warps_f: int = 1
    stages: int = 2
    resident: int = 1  # blocks that an SM is sure to have registers for
    half: bool = False  # only the first 8 rows are used
    kv_heads: int = 1  # adjacent ones, which it reads as one wider head

    @property
    def rows(self) -> int:
        """The rows that can hold queries."""
        return HALF_ROWS if self.half else 16 * self.strips * self.warps_q

    @property
    def keys(self) -> int:
        return self.warp_keys * self.warps_k

    @property
    def threads(self) -> int:
        return 32 * self.warps_q * self.warps_k * self.warps_f

    @property
    def splits(self) -> bool:
        """Whether it is a decode tile, which can also split keys over blocks."""
        return self.warps_k > 1 or self.warps_f > 1

    @property
    def whole_step(self) -> bool:
        """Whether it can also append before attending, and merge splits after."""
        return self.warps_k > 1

    def shared_bytes(self, variant: Variant) -> int:
        def rows_and_scales(features: int) -> int:
            groups = {16: 0, 8: 1, 4: features // INT4_GROUP}[variant.bits]
            return self.keys * ceil_div(features * variant.bits // 8, 64) * 64 + groups * 4 * self.keys

        key_features, value_features = self.kv_heads * variant.key_features, self.kv_heads * variant.value_features
        stage = rows_and_scales(key_features) + (0 if variant.values_in_keys else rows_and_scales(value_features))
        exchange = 2 * self.threads * self.warp_keys * (self.warps_f > 1)
        return (
            2 * 16 * self.strips * self.warps_q * key_features
            + self.stages * ceil_div(stage, 128) * 128
            + exchange
            + ASSIGNMENT_BYTES
        )

    def blocks_per_sm(self, variant: Variant, device: Device) -> int:
        return min(self.resident, device.shared_per_sm // (self.shared_bytes(variant) + 1024))

    @property
    def source(self) -> str:
        return "attention/multistage_attention.cuh"

    def entry(self, variant: Variant) -> str:
        dtype, key_features, value_features, bits, values_in_keys, paged, mode = variant
        kind = instance("Variant", TYPES[dtype], key_features, value_features, bits, values_in_keys, paged, mode.in_cpp)
        return instance("multistage_attention", instance("AttentionTile", kind, *self), self.shared_bytes(variant))

    def blocks(self, tiles: int, device: Device) -> int:
        return tiles

    def prefetch(self, variant: Variant, tiles: int, device: Device) -> tuple[int, int]:
        """The blocks that start while the previous kernel still runs, and the keys that each brings to L2 meanwhile."""
        if not self.splits or device.capability < 90:
            return 0, 0
        blocks = min(tiles, device.sm_count * self.blocks_per_sm(variant, device))
        features = variant.key_features + (0 if variant.values_in_keys else variant.value_features)
        keys = round(PREFETCH_BYTES / blocks / (self.kv_heads * features * variant.bits // 8))
        return blocks if keys else 0, keys

    def tma_boxes(self, variant: Variant, pack: int) -> dict[str, tuple[int, int]]:
        return {}


class HopperTile(NamedTuple):
    """Hopper's prefill kernel: persistent blocks, in which one warp loads by TMA and warpgroups multiply."""

    groups: int  # consumer warpgroups
    keys: int
    stages: int = 2

    @property
    def whole_step(self) -> bool:
        return False

    @property
    def rows(self) -> int:
        return 64 * self.groups

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    def shared_bytes(self, variant: Variant) -> int:
        key_row, value_row = (
            ceil_div(features, ATOM_FEATURES) * 128 for features in (variant.key_features, variant.value_features)
        )
        barriers_and_work = 1024
        return self.rows * key_row + self.stages * self.keys * (key_row + value_row) + barriers_and_work

    @property
    def source(self) -> str:
        return "attention/sm90_attention.cuh"

    def entry(self, variant: Variant) -> str:
        kind = (TYPES[variant.dtype], variant.key_features, variant.value_features, variant.paged, variant.mode.in_cpp)
        return instance("sm90_attention", instance("HopperTile", *kind, *self), self.shared_bytes(variant))

    def blocks(self, tiles: int, device: Device) -> int:
        return min(tiles, device.sm_count)

    def prefetch(self, variant: Variant, tiles: int, device: Device) -> tuple[int, int]:
        return 0, 0

    def tma_boxes(self, variant: Variant, pack: int) -> dict[str, tuple[int, int]]:
        """For each tensor, the heads and the rows that one copy brings."""
        run = PAGE_ROWS if variant.paged else self.keys
        return {"q": (pack, self.rows // pack), "k": (1, run), "v": (1, run)}


class LatentTile(NamedTuple):
    """Hopper's kernel for latent attention with many heads: one warpgroup scores the keys, and two mix the values."""

    keys: int
    stages: int = 4

    @property
    def splits(self) -> bool:
        return True

    @property
    def whole_step(self) -> bool:
        return False

    @property
    def rows(self) -> int:
        return 64

    @property
    def threads(self) -> int:
        return 3 * 128

    def shared_bytes(self, variant: Variant) -> int:
        last_of_queries, barriers_and_work = 2 * self.rows * ATOM_FEATURES, 2048
        return 2 * self.stages * self.keys * variant.key_features + last_of_queries + barriers_and_work

    def blocks_per_sm(self, variant: Variant, device: Device) -> int:
        return 1

    @property
    def source(self) -> str:
        return "attention/sm90_latent.cuh"

    def entry(self, variant: Variant) -> str:
        kind = (TYPES[variant.dtype], variant.key_features, variant.value_features, variant.mode.in_cpp)
        return instance("sm90_latent", instance("LatentTile", *kind, *self), self.shared_bytes(variant))

    def blocks(self, tiles: int, device: Device) -> int:
        return tiles

    def prefetch(self, variant: Variant, tiles: int, device: Device) -> tuple[int, int]:
        return 0, 0

    def tma_boxes(self, variant: Variant, pack: int) -> dict[str, tuple[int, int]]:
        return {}


DecodeTile = MultistageTile | LatentTile
Tile = DecodeTile | HopperTile


def hopper_tiles(variant: Variant) -> list[HopperTile]:
    """The planner chooses among these. A second tile is larger, and better on long sequences."""
    features, plain = variant.key_features, variant.mode == Mode.PLAIN and not variant.paged
    if features <= 128:
        return [HopperTile(groups, 128, stages=3) for groups in ((2, 3) if plain and features <= 64 else (2,))]
    if variant.value_features <= 128:
        return [HopperTile(2, 128)]
    return [HopperTile(2, 112 if features <= 192 else 80)]


def prefill_tiles(variant: Variant, device: Device) -> list[MultistageTile]:
    """In order of preference; the first that fits in shared memory is used."""
    lean = variant.mode == Mode.PLAIN and variant.bits == 16 and not variant.paged  # has registers for two strips
    if lean and variant.key_features <= 128:
        # The compiler needs more registers for the same tile on GPUs after Hopper.
        keys = {32: 128, 64: 128, 96: 64, 128: 48} if device.capability <= 90 else {32: 64, 64: 64, 96: 32, 128: 32}
        return [MultistageTile(strips=2, warp_keys=keys[variant.key_features], warps_q=4, resident=2)]
    if variant.bits == 4 and variant.key_features > (128 if device.capability <= 90 else 96):
        sizes = [(32, 8), (32, 4)]  # fewer keys, because the scales of each take registers
    else:
        sizes = [(64, 8), (64, 4), (32, 4)]
    return [MultistageTile(strips=1, warp_keys=warp_keys, warps_q=warps) for warp_keys, warps in sizes]


def decode_tiles(variant: Variant, rows: int, hopper: bool, paired: bool = False) -> list[DecodeTile]:
    """In order of preference, for `rows` query rows (queries times heads) to each KV head.

    Args:
        paired: a tile may take two KV heads.
    """
    if variant.key_features > WIDEST_FOR_ONE_WARP:
        latent = LatentTile(keys=64 if variant.key_features <= 320 else 48)  # four stages must fit
        many: list[DecodeTile] = [latent] if hopper and rows > 16 and variant.values_in_keys else []
        few = MultistageTile(strips=1, warp_keys=32, warps_q=1, warps_f=4, resident=2)
        if rows > 16 and not variant.is_latent:  # prefill: the more rows share a block of keys, the fewer loads
            many = [MultistageTile(strips=1, warp_keys=keys, warps_q=4, warps_f=2) for keys in (32, 16)]
        return [*many, few, few._replace(warp_keys=16, resident=1)]
    row_bytes = variant.key_features * variant.bits // 8
    keys = 32 if row_bytes <= 128 and variant.key_features <= 160 else 16  # wider heads leave too few registers
    deepest = 4 if row_bytes <= 64 else 3
    # Unpacking a quantized cache takes many instructions, so it pays to skip the arithmetic of unused rows.
    half = variant.bits < 16 and rows <= HALF_ROWS
    tile = MultistageTile(strips=1, warp_keys=keys, warps_q=1, resident=2, half=half)
    if paired and 2 * rows <= HALF_ROWS and (variant.bits, variant.key_features) == (4, 128):
        return [tile._replace(warps_k=4, kv_heads=2)]
    return [tile._replace(warps_k=warps, stages=stages) for warps, stages in ((4, deepest), (4, 2), (2, 2))]
