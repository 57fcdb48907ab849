"""Turns an attention plan into launches that lack only a stream and pointers."""

import struct
from typing import NamedTuple

import torch

from dqgemm import _C
from dqgemm.attention.plan import PAGE_ROWS, Plan, Shape
from dqgemm.attention.tiles import HopperTile, MultistageTile
from dqgemm.attention.variants import append_kernel, attention_kernel, merge_kernel
from dqgemm.runtime import Device, bind_kernel, ceil_div, device_facts

Q, K, V = range(3)  # among the pointers
ATOM_FEATURES = 64
APPEND_WARPS = 4
MOST_MERGE_WARPS = 8
PARTS_IN_FLIGHT = 8  # for each of those
PREFETCH_BYTES = 8e6  # about what memory delivers between two decode kernels

Strides = tuple[int, int, int]  # in bytes: outer, inner, head


class Layout(NamedTuple):
    """What the kernels need beyond the plan's Shape; csrc/kernels/attention/problem.cuh explains each."""

    strides: tuple[Strides, ...]  # of queries, keys, values, key scales and value scales
    table_stride: int
    slope_stride: int
    key_features: int
    value_features: int
    q_inner: int
    outer: int
    inner: int
    capacity: int
    appended: int
    packed_keys: bool
    scale: float
    softcap: float
    dropout: float
    keep_parts: bool


class NewRows(NamedTuple):
    """How keys and values that are to be appended lie in memory, and their rotation."""

    k_strides: Strides = (0, 0, 0)
    v_strides: Strides = (0, 0, 0)
    rotary_positions: int = 0
    rotary_pairs: int = 0
    interleaved: bool = False
    queries_advance: bool = False


def probabilities_shape(shape: Shape) -> tuple[int, int]:
    return ceil_div(shape.max_queries, 128) * 128, ceil_div(shape.max_keys, 128) * 128


def _prefetch(plan: Plan, device: Device) -> tuple[int, int]:
    """The blocks that start while the kernel before still runs, and the keys that each brings to L2 meanwhile."""
    tile, variant = plan.tile, plan.variant
    if not (isinstance(tile, MultistageTile) and tile.splits and not tile.wgmma and device.capability >= 90):
        return 0, 0
    blocks = min(plan.tiles, device.sm_count * tile.blocks_per_sm(variant, device))
    features = variant.key_features + (0 if variant.values_in_keys else variant.value_features)
    keys = round(PREFETCH_BYTES / blocks / (features * variant.bits // 8))
    return blocks if keys else 0, keys


def _attention(shape: Shape, plan: Plan, layout: Layout, new: NewRows, prefetch: tuple[int, int] = (0, 0)) -> bytes:
    """What follows the pointers in Attention."""
    return struct.pack(
        "23q 14i 3f 17i 0q",
        *(stride for strides in (*layout.strides, *new[:2]) for stride in strides),
        *(layout.table_stride, layout.slope_stride),
        *(shape.batch, shape.heads, shape.group, layout.key_features, layout.value_features),
        *(layout.q_inner, layout.outer, layout.inner, layout.capacity),
        *(shape.max_keys, layout.appended, layout.packed_keys, shape.left, shape.right),
        *(layout.scale, layout.softcap, layout.dropout, *probabilities_shape(shape), *new[2:]),
        *(plan.pack, plan.tile.rows // plan.pack, plan.token_tiles, plan.mixed, plan.tiles),
        *(plan.most_splits, plan.split_target, layout.keep_parts, plan.cluster > 1, *prefetch),
    )


def bind_attention(shape: Shape, plan: Plan, layout: Layout, new: NewRows, index: int) -> _C.Launch:
    def tensor_map(pointer: int, dims: tuple[int, int, int, int], heads: int, rows: int) -> _C.TensorMap:
        strides = [stride or 16 for stride in reversed(layout.strides[pointer])]  # 0 only where the size is 1
        return _C.TensorMap(pointer, 2, dims, strides, (ATOM_FEATURES, heads, rows, 1), 2 * ATOM_FEATURES)

    device, tile, maps = device_facts(index), plan.tile, []
    if isinstance(tile, HopperTile):
        queries = (layout.key_features, shape.heads, layout.q_inner, 1 if shape.packed_queries else shape.batch)
        store, rows = (
            (shape.heads // shape.group, layout.inner, layout.outer),
            PAGE_ROWS if plan.variant.paged else tile.keys,
        )
        maps = [
            tensor_map(Q, queries, plan.pack, tile.rows // plan.pack),
            tensor_map(K, (layout.key_features, *store), 1, rows),
            tensor_map(V, (layout.value_features, *store), 1, rows),
        ]
    kernel, grid = attention_kernel(plan.variant, tile), (plan.blocks(device), 1)
    tail = _attention(shape, plan, layout, new, _prefetch(plan, device))
    return bind_kernel(kernel, index, grid, tile.threads, tail, tile.shared_bytes(plan.variant), plan.cluster, maps)


def bind_append(shape: Shape, plan: Plan, layout: Layout, new: NewRows, index: int) -> _C.Launch:
    rows = 2 * layout.appended * shape.heads // shape.group + (layout.q_inner * shape.heads if new.rotary_pairs else 0)
    kernel = append_kernel(plan.variant.dtype, plan.variant.bits, layout.key_features)
    grid = (max(1, ceil_div(shape.batch * rows, APPEND_WARPS)), 1)
    return bind_kernel(kernel, index, grid, 32 * APPEND_WARPS, _attention(shape, plan, layout, new))


def bind_merge(
    dtypes: tuple[torch.dtype, torch.dtype], sizes: tuple[int, int, int, int], parts: int, slot_stride: int, index: int
) -> _C.Launch:
    """`dtypes` are of the parts and the result, whose `sizes` are requests, queries, heads and features.

    Each request has so many `parts`; typically, if the launch is given their counts.
    """
    requests, queries, heads, features = sizes
    width, warps = 1 if features % 4 else 4, min(ceil_div(parts, PARTS_IN_FLIGHT), MOST_MERGE_WARPS)
    grid = (requests * queries * heads, ceil_div(features, 32 * width))
    tail = struct.pack("5i", queries, heads, features, parts, slot_stride)
    return bind_kernel(merge_kernel(*dtypes, width), index, grid, 32 * warps, tail)
