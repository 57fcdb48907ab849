"""Turns an attention plan into launches that lack only a stream and pointers."""

from typing import NamedTuple

import torch

from dqgemm import _C
from dqgemm.attention.cuda import arguments
from dqgemm.attention.cuda.plan import PAGE_ROWS, Plan, Shape
from dqgemm.attention.cuda.tiles import HopperTile, MultistageTile
from dqgemm.attention.cuda.variants import append_kernel, attention_kernel, merge_kernel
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


def _attention(
    shape: Shape, plan: Plan, layout: Layout, new: NewRows, prefetch: tuple[int, int] = (0, 0)
) -> arguments.Attention:
    q, k, v, k_scales, v_scales, new_k, new_v = (
        arguments.Strides(outer=outer, inner=inner, head=head)
        for outer, inner, head in (*layout.strides, new.k_strides, new.v_strides)
    )
    (probability_rows, probability_columns), (prefetch_blocks, prefetch_keys) = probabilities_shape(shape), prefetch
    return arguments.Attention(
        q_strides=q,
        k_strides=k,
        v_strides=v,
        k_scale_strides=k_scales,
        v_scale_strides=v_scales,
        new_k_strides=new_k,
        new_v_strides=new_v,
        table_stride=layout.table_stride,
        slope_stride=layout.slope_stride,
        batch=shape.batch,
        heads=shape.heads,
        group=shape.group,
        k_features=layout.key_features,
        v_features=layout.value_features,
        q_inner=layout.q_inner,
        outer=layout.outer,
        inner=layout.inner,
        capacity=layout.capacity,
        max_keys=shape.max_keys,
        appended=layout.appended,
        packed_keys=layout.packed_keys,
        left=shape.left,
        right=shape.right,
        scale=layout.scale,
        softcap=layout.softcap,
        dropout=layout.dropout,
        probability_rows=probability_rows,
        probability_columns=probability_columns,
        rotary_positions=new.rotary_positions,
        rotary_pairs=new.rotary_pairs,
        interleaved=new.interleaved,
        queries_advance=new.queries_advance,
        pack=plan.pack,
        tile_tokens=plan.tile.rows // plan.pack,
        token_tiles=plan.token_tiles,
        mixed=plan.mixed,
        tiles=plan.tiles,
        most_splits=plan.most_splits,
        split_target=plan.split_target,
        keep_parts=layout.keep_parts,
        clustered=plan.cluster > 1,
        prefetch_blocks=prefetch_blocks,
        prefetch_keys=prefetch_keys,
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
    return bind_kernel(
        kernel, index, grid, 32 * APPEND_WARPS, arguments.Append(attention=_attention(shape, plan, layout, new))
    )


def bind_merge(
    dtypes: tuple[torch.dtype, torch.dtype], sizes: tuple[int, int, int, int], parts: int, slot_stride: int, index: int
) -> _C.Launch:
    """`dtypes` are of the parts and the result, whose `sizes` are requests, queries, heads and features.

    Each request has so many `parts`; typically, if the launch is given their counts.
    """
    requests, queries, heads, features = sizes
    width, warps = 1 if features % 4 else 4, min(ceil_div(parts, PARTS_IN_FLIGHT), MOST_MERGE_WARPS)
    grid = (requests * queries * heads, ceil_div(features, 32 * width))
    tail = arguments.Merge(queries=queries, heads=heads, features=features, count=parts, slot_stride=slot_stride)
    return bind_kernel(merge_kernel(*dtypes, width), index, grid, 32 * warps, tail)
