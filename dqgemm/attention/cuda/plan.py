"""Chooses an attention kernel, its tile and its grid from a call's shape and the device. Pure, and needs no GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from dqgemm.attention.call import MAX_SPLITS
from dqgemm.attention.cuda.tiles import (
    WIDEST_FOR_ONE_WARP,
    DecodeTile,
    Mode,
    MultistageTile,
    Tile,
    Variant,
    decode_tiles,
    hopper_tiles,
    prefill_tiles,
)
from dqgemm.runtime import Device, ceil_div

DECODE_ROWS = 16  # query rows to a KV head that fit one decode tile
MOST_DECODE_ROWS = 128  # with up to this many rows, splitting the keys is faster than leaving SMs idle
MOST_BALANCED = 512  # requests whose keys are split by length, for which every block reads all their lengths
MOST_CLUSTER_SPLITS = 8
CLUSTER_FILL = 7 / 8  # of the room for blocks, which clusters of 4 can reach
# A cluster saves the balancing and the merge kernel, but has few splits. It is chosen if each split then has at most
# this many blocks of keys: the first where the clusters fill the GPU, the second where they leave most of it idle.
SHORT_STEPS, IDLE_STEPS = 32, 4
UNPAIRED_PER_SM = 2  # KV heads; pairing them pays only when their blocks could not all run at once
BALANCING_WAVES = 3  # the last waves of tiles are ordered by length across heads, so that the SMs finish together
OPEN = 1 << 30  # a side of the window that has no limit


class Workload(NamedTuple):
    """What the planner knows of a call."""

    variant: Variant
    batch: int
    heads: int
    group: int  # query heads to a KV head
    max_queries: int
    packed_queries: int  # their total, if tiles are counted over all requests' packed queries; else 0
    max_keys: int
    left: int = OPEN
    right: int = OPEN
    mappable: bool = True  # a tensor map can describe the keys and values
    paired: bool = False  # the KV heads come in pairs whose codes, and whose scales, are adjacent
    ragged: bool = False  # the requests' lengths are known only to the device
    most_splits: int = 0  # 0: as many as help
    fixed_splits: bool = False  # the caller gives their counts, or wants the parts


class AttentionPlan(NamedTuple):
    variant: Variant
    tile: Tile
    pack: int  # heads that share a tile
    token_tiles: int
    mixed: int  # the last `mixed` head groups, counted over the requests, interleave their tiles
    tiles: int
    most_splits: int = 1
    split_target: int = 0  # parts that the requests share out by length; 0 where the counts are fixed
    slots: int = 0  # partial results to set memory aside for
    cluster: int = 1  # blocks in a cluster: most_splits if they merge their parts themselves

    def blocks(self, device: Device) -> int:
        return self.tile.blocks(self.tiles, device)

    def appends(self, workload: Workload, tokens: int) -> bool:
        """Whether the attention kernel appends the new tokens itself, as it can if one block alone reads each key."""
        one_tile = self.pack >= workload.group and self.token_tiles == 1
        return self.tile.whole_step and one_tile and tokens <= DECODE_ROWS


def first_that_fits(tiles: Sequence[DecodeTile], variant: Variant, device: Device) -> DecodeTile:
    return next(tile for tile in tiles if tile.shared_bytes(variant) <= device.shared_per_block)


def plan(workload: Workload, device: Device, multistage: bool = False) -> AttentionPlan:
    variant, rows = workload.variant, workload.max_queries * workload.group
    hopper = device.arch == "sm_90a" and not multistage
    if variant.key_features > WIDEST_FOR_ONE_WARP:
        is_latent = variant.values_in_keys and variant.is_latent
        return _plan_decode(workload._replace(variant=variant._replace(values_in_keys=is_latent)), device, hopper)
    # To have fewer kernels to compile, narrow heads load their values even if those lie within the keys, and a
    # quantized cache uses the paged kernel even if it is contiguous.
    variant = variant._replace(values_in_keys=False, paged=variant.paged or variant.bits < 16)
    workload = workload._replace(variant=variant)
    if workload.fixed_splits:
        return _plan_decode(workload, device, hopper)
    if variant.mode <= Mode.GENERAL:
        starved = (
            workload.batch * workload.heads // workload.group < device.sm_count // 2 and not workload.packed_queries
        )
        if rows <= DECODE_ROWS or (starved and rows <= MOST_DECODE_ROWS and workload.max_keys > 4 * MOST_DECODE_ROWS):
            return _plan_decode(workload, device, hopper)
        if hopper and variant.bits == 16 and workload.mappable:
            plans = (plan_with(tile, workload, device) for tile in hopper_tiles(variant))
            return min(plans, key=lambda plan: _hopper_cost(plan, workload, device))
    return plan_with(first_that_fits(prefill_tiles(variant, device), variant, device), workload, device)


def plan_with(tile: Tile, workload: Workload, device: Device) -> AttentionPlan:
    """The plan for this tile in which no request's keys are split."""

    def token_tiles(pack: int) -> int:
        tokens = tile.rows // pack
        return (
            workload.packed_queries // tokens + workload.batch
            if workload.packed_queries
            else ceil_div(workload.max_queries, tokens)
        )

    # Heads share a tile where that needs fewer tiles: for short queries, which would leave most of one empty.
    packs = [pack for pack in range(1, min(workload.group, tile.rows) + 1) if workload.group % pack == 0]
    pack = min(packs, key=lambda pack: token_tiles(pack) / pack)
    if isinstance(tile, MultistageTile) and tile.kv_heads > 1:
        pack = tile.kv_heads * workload.group
    head_groups = workload.heads // pack * (1 if workload.packed_queries else workload.batch)
    uneven = workload.right != OPEN  # later queries see more keys, so tiles differ in length
    mixed = min(head_groups, ceil_div(BALANCING_WAVES * device.sm_count, token_tiles(pack))) if uneven else 1
    return AttentionPlan(
        variant=workload.variant,
        tile=tile,
        pack=pack,
        token_tiles=token_tiles(pack),
        mixed=mixed,
        tiles=head_groups * token_tiles(pack),
    )


def _hopper_cost(plan: AttentionPlan, workload: Workload, device: Device) -> float:
    """Larger tiles run faster, but waste more at the edges and on the diagonal."""
    tile, tokens = plan.tile, plan.tile.rows // plan.pack
    if workload.right == OPEN and workload.left == OPEN:
        keys = ceil_div(workload.max_keys, tile.keys) * tile.keys
    else:
        keys = (
            min(workload.max_keys - workload.max_queries // 2, workload.left + workload.right)
            + (tokens + tile.keys) // 2
        )
    # Starting a tile costs as much as 96 more keys, and starting a block of keys as much as 24. Loading a key costs as
    # much as multiplying it by 72 more rows.
    per_tile, per_block, per_key = 96, 24, 72
    work = (keys + per_tile) * (tile.rows + per_key) * (tile.keys + per_block) / tile.keys
    return work * max(plan.tiles, device.sm_count)


def _plan_decode(workload: Workload, device: Device, hopper: bool) -> AttentionPlan:
    # The paged decode kernel is as fast on a contiguous cache, so it is the only one compiled.
    variant = workload.variant._replace(paged=True)
    paired = workload.paired and workload.batch * workload.heads // workload.group > UNPAIRED_PER_SM * device.sm_count
    tiles = decode_tiles(variant, workload.max_queries * workload.group, hopper, paired)
    tile = first_that_fits(tiles, variant, device)
    return with_splits(tile, workload._replace(variant=variant), device, hopper)


def with_splits(tile: DecodeTile, workload: Workload, device: Device, has_clusters: bool) -> AttentionPlan:
    """The plan for a decode tile, with as many splits as give every SM its blocks."""
    whole = plan_with(tile, workload, device)
    if workload.packed_queries:
        return whole
    per_request = whole.tiles // workload.batch
    target = device.sm_count * tile.blocks_per_sm(whole.variant, device) // per_request  # parts that run at once
    if workload.fixed_splits:
        most = workload.most_splits or MAX_SPLITS
        return whole._replace(most_splits=most, slots=most * workload.batch, tiles=most * whole.tiles)

    blocks = ceil_div(min(workload.max_keys, workload.left + workload.max_queries), tile.keys)
    most = min(workload.most_splits or MAX_SPLITS, blocks, target if workload.ragged else target // workload.batch)
    # A prefill that fills the GPU gains nothing from splits, and its float32 parts would take gigabytes.
    is_full_prefill = workload.max_queries * workload.group > MOST_DECODE_ROWS and workload.batch >= target
    if most <= 1 or workload.batch > MOST_BALANCED or is_full_prefill:
        return whole
    if has_clusters and tile.whole_step and workload.max_queries == 1:
        cluster = 1 << (max(1, min(most, target // workload.batch, MOST_CLUSTER_SPLITS)).bit_length() - 1)
        if ceil_div(blocks, cluster) <= (SHORT_STEPS if 2 * cluster * workload.batch > target else IDLE_STEPS):
            if _would_overflow(cluster, whole, device):
                cluster //= 2
            return whole._replace(most_splits=cluster, cluster=cluster, tiles=cluster * whole.tiles)
    if not workload.ragged or workload.batch == 1:  # nothing to balance, so the blocks need not work it out
        return whole._replace(most_splits=most, slots=most * workload.batch, tiles=most * whole.tiles)
    slots = min(workload.batch + target, workload.batch * most)
    return whole._replace(most_splits=most, split_target=target, slots=slots, tiles=slots * per_request)


def _would_overflow(cluster: int, whole: AttentionPlan, device: Device) -> bool:
    """A cluster must lie within one group of SMs, so large ones cannot fill the GPU: some run a wave later."""
    per_sm = device.shared_per_sm // (whole.tile.shared_bytes(whole.variant) + 1024)
    return cluster > 2 and per_sm == 2 and cluster * whole.tiles > CLUSTER_FILL * per_sm * device.sm_count
