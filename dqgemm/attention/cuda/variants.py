"""The C++ names of the attention kernels, and the list of all that the planner can ask for."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from dqgemm.attention.cuda.arguments import Append, Attention, Merge
from dqgemm.attention.cuda.plan import first_that_fits
from dqgemm.attention.cuda.tiles import (
    WIDEST_FOR_ONE_WARP,
    Mode,
    Tile,
    Variant,
    bucket,
    decode_tiles,
    hopper_tiles,
    prefill_tiles,
)
from dqgemm.runtime import Device, Kernel, typical_device
from dqgemm.runtime.names import TYPES, instance

VALUE_FEATURES = {192: (192, 128), 320: (256,), 576: (512,)}  # by key features, where the two can differ


def attention_kernel(variant: Variant, tile: Tile) -> Kernel:
    return Kernel(tile.source, tile.entry(variant), Attention)


def append_kernel(dtype: torch.dtype, bits: int, key_features: int) -> Kernel:
    return Kernel("attention/append.cuh", instance("append", TYPES[dtype], bits, bucket(key_features)), Append)


def merge_kernel(parts: torch.dtype, out: torch.dtype, width: int) -> Kernel:
    return Kernel("attention/merge.cuh", instance("merge", TYPES[parts], TYPES[out], width), Merge)


def tiles_of(variant: Variant, device: Device, multistage: bool = False) -> Iterator[Tile]:
    """The tiles that the planner can return with this variant."""
    wide = variant.key_features > WIDEST_FOR_ONE_WARP
    hopper = device.arch == "sm_90a" and not multistage
    if variant.paged and variant.mode <= Mode.GENERAL and (wide or not variant.values_in_keys):
        yield from {first_that_fits(decode_tiles(variant, rows, hopper), variant, device) for rows in (1, 128)}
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
