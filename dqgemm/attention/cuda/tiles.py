"""What the attention kernels are compiled for, and the tiles of each with their shared memory."""

import enum
from typing import NamedTuple

import torch

from dqgemm.attention.call import INT4_GROUP
from dqgemm.runtime import Device, ceil_div

WIDEST_FOR_ONE_WARP = 256  # features; a warp's accumulators hold no more
ASSIGNMENT_BYTES = 128  # of shared memory, in which a multistage block keeps its place


class Mode(enum.IntEnum):
    """csrc/kernels/attention/scores.cuh explains each."""

    PLAIN = 0
    GENERAL = 1
    DROPOUT = 2
    PROBABILITIES = 3


class Variant(NamedTuple):
    dtype: torch.dtype
    key_features: int  # rounded up by `bucket`
    value_features: int
    bits: int = 16
    values_in_keys: bool = False
    paged: bool = False
    mode: Mode = Mode.PLAIN


def bucket(features: int) -> int:
    """Four warps that divide a wide head need whole steps of 16 each."""
    step = 32 if features <= WIDEST_FOR_ONE_WARP else 64
    return ceil_div(features, step) * step


class MultistageTile(NamedTuple):
    strips: int  # of 16 rows, in a warp
    warp_keys: int
    warps_q: int
    warps_k: int = 1
    warps_f: int = 1
    stages: int = 2
    resident: int = 1  # blocks that an SM is sure to have registers for
    wgmma: bool = False
    half: bool = False  # only the first 8 rows are used

    @property
    def rows(self) -> int:
        """Those that can hold queries."""
        return 8 if self.half else 16 * self.strips * self.warps_q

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

        stage = rows_and_scales(variant.key_features)
        stage += 0 if variant.values_in_keys else rows_and_scales(variant.value_features)
        exchange = 128 * (self.keys + 16) if self.wgmma else 2 * self.threads * self.warp_keys * (self.warps_f > 1)
        return (
            2 * 16 * self.strips * self.warps_q * variant.key_features
            + self.stages * ceil_div(stage, 128) * 128
            + exchange
            + ASSIGNMENT_BYTES
        )

    def blocks_per_sm(self, variant: Variant, device: Device) -> int:
        return min(self.resident, device.shared_per_sm // (self.shared_bytes(variant) + 1024))


class HopperTile(NamedTuple):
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
        key_row, value_row = (ceil_div(features, 64) * 128 for features in variant[1:3])
        barriers_and_work = 1024
        return self.rows * key_row + self.stages * self.keys * (key_row + value_row) + barriers_and_work


Tile = MultistageTile | HopperTile


def hopper_tiles(variant: Variant) -> list[HopperTile]:
    """Where there are two, the second is larger, and better on long sequences."""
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
        return [MultistageTile(2, keys[variant.key_features], 4, resident=2)]
    if variant.bits == 4 and variant.key_features > (128 if device.capability <= 90 else 96):
        return [MultistageTile(1, 32, 8), MultistageTile(1, 32, 4)]  # every key's scales take registers
    return [MultistageTile(1, 64, 8), MultistageTile(1, 64, 4), MultistageTile(1, 32, 4)]


def decode_tiles(variant: Variant, rows: int, hopper: bool) -> list[MultistageTile]:
    """Likewise, for so many rows of queries to each KV head."""
    if variant.key_features > WIDEST_FOR_ONE_WARP:
        has_wgmma = hopper and rows > 16 and variant.values_in_keys
        many = [MultistageTile(1, 64, 4, warps_f=2, wgmma=True)] if has_wgmma else []
        return [*many, MultistageTile(1, 32, 1, warps_f=4, resident=2), MultistageTile(1, 16, 1, warps_f=4)]
    row_bytes = variant.key_features * variant.bits // 8
    keys = 32 if row_bytes <= 128 and variant.key_features <= 160 else 16  # wider heads leave too few registers
    deepest = 4 if row_bytes <= 64 else 3
    half = variant.bits < 16 and rows <= 8  # with codes, arithmetic is nearly the limit
    shapes = [(4, deepest), (4, 2), (2, 2)]
    return [MultistageTile(1, keys, 1, warps, 1, stages, resident=2, half=half) for warps, stages in shapes]
