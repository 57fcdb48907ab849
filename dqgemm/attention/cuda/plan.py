"""Chooses an attention kernel, its tile and its grid from a call's shape and the device. Pure, and needs no GPU."""

from typing import NamedTuple

from dqgemm.attention.cuda.tiles import (
    WIDEST_FOR_ONE_WARP,
    HopperTile,
    Mode,
    MultistageTile,
    Tile,
    Variant,
    decode_tiles,
    hopper_tiles,
    prefill_tiles,
)
from dqgemm.runtime import Device, ceil_div

MOST_SPLITS = 128
PAGE_ROWS = 16  # the Hopper kernel copies paged keys in runs of this many
DECODE_ROWS = 16
MOST_DECODE_ROWS = 128  # with up to so many rows, splitting the keys beats leaving SMs idle
MOST_BALANCED = 512  # requests; every block reads all their lengths
MOST_CLUSTER_SPLITS = 8
SHORT_STEPS = 32  # blocks of keys: with so few for each split, balancing and a merging launch cost more than they gain
IDLE_STEPS = 4  # likewise, where a cluster's splits leave most of the GPU idle
BALANCING_WAVES = 3  # of tiles that differ in length, for the short ones to even out the end
OPEN = 1 << 30  # a side of the window that has no limit


class Shape(NamedTuple):
    variant: Variant
    batch: int
    heads: int
    group: int  # query heads to a KV head
    max_queries: int
    packed_queries: int  # their total, if requests' queries follow each other; else 0
    max_keys: int
    left: int = OPEN
    right: int = OPEN
    mappable: bool = True  # a tensor map can describe the keys and values
    ragged: bool = False  # the requests' lengths are known only to the device
    most_splits: int = 0  # 0: as many as help
    fixed_splits: bool = False  # the caller gives their counts, or wants the parts


class Plan(NamedTuple):
    variant: Variant
    tile: Tile
    pack: int  # heads that share a tile
    token_tiles: int
    mixed: int  # so many last head groups, counted over the requests, take turns
    tiles: int
    most_splits: int = 1
    split_target: int = 0  # parts that the requests share out by length; 0 where the counts are fixed
    slots: int = 0  # for partial results
    cluster: int = 1  # or most_splits, if a tile's blocks merge their parts themselves

    def blocks(self, device: Device) -> int:
        return min(self.tiles, device.sm_count) if isinstance(self.tile, HopperTile) else self.tiles

    def appends(self, shape: Shape, tokens: int) -> bool:
        """Whether the attention kernel appends these itself. It can where only one block reads each key."""
        one_tile = self.pack == shape.group and self.token_tiles == 1
        return self.tile.whole_step and one_tile and tokens <= DECODE_ROWS


def first_that_fits(tiles: list[MultistageTile], variant: Variant, device: Device) -> MultistageTile:
    return next(tile for tile in tiles if tile.shared_bytes(variant) <= device.shared_per_block)


def plan(shape: Shape, device: Device, multistage: bool = False) -> Plan:
    variant, rows = shape.variant, shape.max_queries * shape.group
    hopper = device.arch == "sm_90a" and not multistage
    if variant.key_features > WIDEST_FOR_ONE_WARP:
        return _plan_decode(shape, device, hopper)
    variant = variant._replace(values_in_keys=False, paged=variant.paged or variant.bits < 16)  # fewer to compile
    shape = shape._replace(variant=variant)
    if shape.fixed_splits:
        return _plan_decode(shape, device, hopper)
    if variant.mode <= Mode.GENERAL:
        starved = shape.batch * shape.heads // shape.group < device.sm_count // 2 and not shape.packed_queries
        if rows <= DECODE_ROWS or (starved and rows <= MOST_DECODE_ROWS and shape.max_keys > 4 * MOST_DECODE_ROWS):
            return _plan_decode(shape, device, hopper)
        if hopper and variant.bits == 16 and shape.mappable:
            plans = (plan_with(tile, shape, device) for tile in hopper_tiles(variant))
            return min(plans, key=lambda plan: _hopper_cost(plan, shape, device))
    return plan_with(first_that_fits(prefill_tiles(variant, device), variant, device), shape, device)


def plan_with(tile: Tile, shape: Shape, device: Device) -> Plan:
    """Without splitting keys."""

    def token_tiles(pack: int) -> int:
        tokens = tile.rows // pack
        return (
            shape.packed_queries // tokens + shape.batch
            if shape.packed_queries
            else ceil_div(shape.max_queries, tokens)
        )

    # Heads share a tile where that needs fewer tiles: for short queries, which would leave most of one empty.
    packs = [pack for pack in range(1, min(shape.group, tile.rows) + 1) if shape.group % pack == 0]
    pack = min(packs, key=lambda pack: token_tiles(pack) / pack)
    units = shape.heads // pack * (1 if shape.packed_queries else shape.batch)
    uneven = shape.right != OPEN
    mixed = min(units, ceil_div(BALANCING_WAVES * device.sm_count, token_tiles(pack))) if uneven else 1
    return Plan(shape.variant, tile, pack, token_tiles(pack), mixed, units * token_tiles(pack))


def _hopper_cost(plan: Plan, shape: Shape, device: Device) -> float:
    """Larger tiles run faster, but waste more at the edges and on the diagonal."""
    tile, tokens = plan.tile, plan.tile.rows // plan.pack
    if shape.right == OPEN and shape.left == OPEN:
        keys = ceil_div(shape.max_keys, tile.keys) * tile.keys
    else:
        keys = min(shape.max_keys - shape.max_queries // 2, shape.left + shape.right) + (tokens + tile.keys) // 2
    per_tile, per_block, per_key = 96, 24, 72  # overheads: two as keys, and one as rows
    work = (keys + per_tile) * (tile.rows + per_key) * (tile.keys + per_block) / tile.keys
    return work * max(plan.tiles, device.sm_count)


def _plan_decode(shape: Shape, device: Device, hopper: bool) -> Plan:
    variant = shape.variant._replace(paged=True)  # looking rows up costs nothing here, and halves the variants
    tile = first_that_fits(decode_tiles(variant, shape.max_queries * shape.group, hopper), variant, device)
    return with_splits(tile, shape._replace(variant=variant), device, hopper)


def with_splits(tile: MultistageTile, shape: Shape, device: Device, has_clusters: bool) -> Plan:
    whole = plan_with(tile, shape, device)
    if shape.packed_queries:
        return whole
    per_request = whole.tiles // shape.batch
    target = device.sm_count * tile.blocks_per_sm(whole.variant, device) // per_request
    if shape.fixed_splits:
        most = shape.most_splits or MOST_SPLITS
        return whole._replace(most_splits=most, slots=most * shape.batch, tiles=most * whole.tiles)

    blocks = ceil_div(min(shape.max_keys, shape.left + shape.max_queries), tile.keys)
    most = min(shape.most_splits or MOST_SPLITS, blocks, target if shape.ragged else target // shape.batch)
    if most <= 1 or shape.batch > MOST_BALANCED:
        return whole
    if has_clusters and tile.whole_step and shape.max_queries == 1:
        cluster = 1 << (max(1, min(most, target // shape.batch, MOST_CLUSTER_SPLITS)).bit_length() - 1)
        if ceil_div(blocks, cluster) <= (SHORT_STEPS if 2 * cluster * shape.batch > target else IDLE_STEPS):
            return whole._replace(most_splits=cluster, cluster=cluster, tiles=cluster * whole.tiles)
    if not shape.ragged or shape.batch == 1:  # nothing to balance, so the blocks need not work it out
        return whole._replace(most_splits=most, slots=most * shape.batch, tiles=most * whole.tiles)
    slots = min(shape.batch + target, shape.batch * most)
    return whole._replace(most_splits=most, split_target=target, slots=slots, tiles=slots * per_request)
