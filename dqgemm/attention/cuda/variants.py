"""The C++ names of the attention kernels, and lists of those that the planner can ask for."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from dqgemm.attention.cuda.arguments import Appending, Attention, Merge
from dqgemm.attention.cuda.plan import MOST_DECODE_ROWS, first_that_fits
from dqgemm.attention.cuda.tiles import (
    HALF_ROWS,
    WIDEST_FOR_ONE_WARP,
    DecodeTile,
    Mode,
    Tile,
    Variant,
    bucket,
    decode_tiles,
    hopper_tiles,
    prefill_tiles,
)
from dqgemm.runtime import Device, Kernel, typical_device, wants_multistage
from dqgemm.runtime.names import TYPES, instance

VALUE_FEATURES = {192: (192, 128), 320: (320, 256), 576: (512,)}  # by key features, where the two can differ


def attention_kernel(variant: Variant, tile: Tile) -> Kernel:
    return Kernel(tile.source, tile.entry(variant), Attention)


def append_kernel(dtype: torch.dtype, bits: int, key_features: int) -> Kernel:
    return Kernel("attention/append.cuh", instance("append", TYPES[dtype], bits, bucket(key_features)), Appending)


def merge_kernel(parts: torch.dtype, out: torch.dtype, width: int) -> Kernel:
    return Kernel("attention/merge.cuh", instance("merge", TYPES[parts], TYPES[out], width), Merge)


def tiles_of(variant: Variant, device: Device, multistage: bool = False) -> Iterator[Tile]:
    """The tiles that the planner can return with this variant."""
    wide = variant.key_features > WIDEST_FOR_ONE_WARP
    hopper = device.arch == "sm_90a" and not multistage
    if variant.paged and variant.mode <= Mode.GENERAL and (variant.is_latent or not variant.values_in_keys):
        cases = itertools.product((1, MOST_DECODE_ROWS), (False, True))
        choices = (decode_tiles(variant, rows, hopper, paired) for rows, paired in cases)
        yield from dict.fromkeys(first_that_fits(tiles, variant, device) for tiles in choices)
    if wide or variant.values_in_keys:
        return
    hopper = hopper and variant.bits == 16 and variant.mode <= Mode.GENERAL
    if hopper:
        yield from hopper_tiles(variant)
    if not hopper or variant.paged:  # small pages are gathered row by row
        yield first_that_fits(prefill_tiles(variant, device), variant, device)


def variants(dtypes: Sequence[torch.dtype], head_sizes: Sequence[int], cache_bits: Sequence[int]) -> Iterator[Variant]:
    flags = (False, True)
    for dtype, size, bits, shared, paged, mode in itertools.product(dtypes, head_sizes, cache_bits, flags, flags, Mode):
        features = bucket(size)
        if bits == 16 or (paged and features <= WIDEST_FOR_ONE_WARP and mode <= Mode.GENERAL):
            for values in VALUE_FEATURES.get(features, (features,)):
                yield Variant(dtype, features, values, bits, shared, paged, mode)


def kernels(
    arch: str, dtypes: Sequence[torch.dtype], head_sizes: Sequence[int], cache_bits: Sequence[int]
) -> list[Kernel]:
    device = typical_device(arch)
    found = [
        attention_kernel(v, tile) for v in variants(dtypes, head_sizes, cache_bits) for tile in tiles_of(v, device)
    ]
    found += itertools.starmap(append_kernel, itertools.product(dtypes, cache_bits, head_sizes))
    found += (merge_kernel(torch.float32, dtype, 4) for dtype in dtypes)
    found += (merge_kernel(dtype, dtype, width) for dtype in (*dtypes, torch.float32) for width in (1, 4))
    return list(dict.fromkeys(found))


def model_kernels(
    device: Device,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    key_features: int,
    value_features: int | None = None,
    *,
    kv_bits: int | None = None,
    softcap: bool = False,
    paged_cache: bool = False,
) -> list[Kernel]:
    """Every kernel that an attention layer can need at any batch and length, the likeliest first.

    Windows, sinks, padding and rotary embedding need no kernels of their own.

    Args:
        softcap: the layer caps its scores, or has ALiBi slopes.
        paged_cache: the layer appends to a cache in pages of a multiple of 16, as in a Decoder. Otherwise it is given
            all its keys, whole or through a table of single tokens, as in transformers.
    """
    bits, hopper = kv_bits or 16, device.arch == "sm_90a" and not wants_multistage()
    mode = Mode.GENERAL if softcap else Mode.PLAIN
    paged = Variant(dtype, bucket(key_features), bucket(value_features or key_features), bits, paged=True, mode=mode)

    def multistage(variant: Variant, tiles: Sequence[DecodeTile]) -> Kernel:
        return attention_kernel(variant, first_that_fits(tiles, variant, device))

    def decode(rows: int) -> list[Kernel]:
        shared = [paged._replace(values_in_keys=True)] if paged.is_latent else []
        paired = paged_cache and kv_heads % 2 == 0
        return [multistage(variant, decode_tiles(variant, rows, hopper, paired)) for variant in (*shared, paged)]

    prefill, rare = [], []
    if paged.key_features <= WIDEST_FOR_ONE_WARP:  # wider heads prefill with a decode kernel
        usual = paged._replace(paged=paged_cache or bits < 16)
        if hopper and bits == 16:
            prefill = [attention_kernel(usual, tile) for tile in hopper_tiles(usual)]
        else:
            prefill = [multistage(usual, prefill_tiles(usual, device))]
        if not paged_cache:  # for a mask with gaps, and for keys that no tensor map can describe
            rare = [multistage(variant, prefill_tiles(variant, device)) for variant in (paged, usual)]
    append = [append_kernel(dtype, bits, key_features)] if paged_cache else []
    merge = merge_kernel(torch.float32, dtype, 4)
    group = heads // kv_heads
    several_queries = [*decode(max(group, HALF_ROWS)), *decode(MOST_DECODE_ROWS)]
    return list(dict.fromkeys([*append, *prefill, *decode(group), merge, *several_queries, *rare]))
