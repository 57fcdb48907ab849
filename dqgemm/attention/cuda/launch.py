"""Turns an attention plan into launches that lack only a stream and pointers."""

import torch

from dqgemm import _C
from dqgemm.attention.cuda import arguments
from dqgemm.attention.cuda.plan import OPEN, AttentionPlan
from dqgemm.attention.cuda.signature import NewRows, Signature
from dqgemm.attention.cuda.tiles import ATOM_FEATURES, bucket
from dqgemm.attention.cuda.variants import append_kernel, attention_kernel, merge_kernel
from dqgemm.attention.results import probabilities_shape
from dqgemm.runtime import Device, bind_kernel, ceil_div, device_facts

APPEND_THREADS = 128
MOST_MERGE_WARPS = 8
MERGE_BLOCKS = 4096  # about what a large GPU holds at once; beyond that, each takes several requests
PARTS_IN_FLIGHT = 8  # that one warp of the merge kernel loads at once


def attention_arguments(signature: Signature, plan: AttentionPlan, new: NewRows, device: Device) -> arguments.Attention:
    q, k, v, k_scales, v_scales, new_k, new_v = (
        arguments.Strides(outer=outer, inner=inner, head=head)
        for outer, inner, head in (*signature.strides, new.k_strides, new.v_strides)
    )
    (_, q_inner, _, key_features), (outer, inner, _, _) = signature.q_shape, signature.store_shape
    workload = signature.workload()
    capacity = inner * signature.table_shape[-1] if signature.table_shape else inner
    probability_rows, probability_columns = probabilities_shape(workload.max_queries, workload.max_keys)
    prefetch_blocks, prefetch_keys = plan.tile.prefetch(plan.variant, plan.tiles, device)
    rotary_positions, rotary_pairs = new.rotary_shape
    return arguments.Attention(
        q_strides=q,
        k_strides=k,
        v_strides=v,
        k_scale_strides=k_scales,
        v_scale_strides=v_scales,
        new_k_strides=new_k,
        new_v_strides=new_v,
        table_stride=signature.table_stride if signature.in_pages else 0,
        slope_stride=signature.slope_stride or 0,
        by_inner=arguments.divisor(max(inner, 1)),
        by_pack=arguments.divisor(plan.pack),
        batch=workload.batch,
        heads=workload.heads,
        group=workload.group,
        k_features=key_features,
        v_features=signature.value_features,
        q_inner=q_inner,
        outer=outer,
        inner=inner,
        max_queries=workload.max_queries,
        capacity=min(capacity, OPEN),
        max_keys=workload.max_keys,
        appended=signature.appended,
        packed_keys=signature.has_key_offsets and not signature.in_pages,
        left=workload.left,
        right=workload.right,
        scale=signature.scale,
        softcap=signature.softcap,
        dropout=signature.dropout,
        probability_rows=probability_rows,
        probability_columns=probability_columns,
        rotary_positions=rotary_positions,
        rotary_pairs=rotary_pairs,
        interleaved=new.interleaved,
        queries_advance=new.queries_advance,
        rotated=signature.rotated,
        pack=plan.pack,
        tile_tokens=plan.tile.rows // plan.pack,
        packed_tiles=workload.packed_queries > 0,
        token_tiles=plan.token_tiles,
        mixed=plan.mixed,
        tiles=plan.tiles,
        most_splits=plan.most_splits,
        split_target=plan.split_target,
        keep_parts=signature.keep_parts,
        clustered=plan.cluster > 1,
        prefetch_blocks=prefetch_blocks,
        prefetch_keys=prefetch_keys,
    )


def bind_attention(signature: Signature, plan: AttentionPlan, new: NewRows, index: int) -> _C.Launch:
    device, tile, variant = device_facts(index), plan.tile, plan.variant
    kernel, grid = attention_kernel(variant, tile), (plan.blocks(device), 1)
    maps = [_tensor_map(signature, name, *box) for name, box in tile.tma_boxes(variant, plan.pack).items()]
    tail = attention_arguments(signature, plan, new, device)
    return bind_kernel(kernel, index, grid, tile.threads, tail, tile.shared_bytes(variant), plan.cluster, maps)


def bind_append(signature: Signature, plan: AttentionPlan, new: NewRows, index: int) -> _C.Launch:
    (batch, queries, heads, key_features), kv_heads = signature.q_shape, signature.store_shape[2]
    rows = 2 * signature.appended * kv_heads + (queries * heads if new.rotates else 0)
    kernel = append_kernel(signature.dtype, signature.bits, key_features)
    grid = (max(1, ceil_div(batch * rows * row_threads(signature.bits, key_features), APPEND_THREADS)), 1)
    tail = arguments.Appending(attention=attention_arguments(signature, plan, new, device_facts(index)))
    return bind_kernel(kernel, index, grid, APPEND_THREADS, tail)


def row_threads(bits: int, key_features: int) -> int:
    """As in csrc/kernels/attention/new_rows.cuh."""
    pieces = bucket(key_features) // 8
    return 1 << (pieces - 1).bit_length() if bits == 8 else pieces


def bind_merge(parts: torch.dtype, out: torch.dtype, tail: arguments.Merge, index: int) -> _C.Launch:
    """Where requests have different numbers of parts, `tail.count` is their average, and only sizes the blocks."""
    width, warps = 1 if tail.features % 4 else 4, min(ceil_div(tail.count, PARTS_IN_FLIGHT), MOST_MERGE_WARPS)
    rows, pieces = tail.queries * tail.heads, ceil_div(tail.features, 32 * width)
    grid = (rows * min(tail.requests, max(1, MERGE_BLOCKS // (rows * pieces))), pieces)
    return bind_kernel(merge_kernel(parts, out, width), index, grid, 32 * warps, tail)


def _tensor_map(signature: Signature, name: str, box_heads: int, box_rows: int) -> _C.TensorMap:
    """Describes "q", "k" or "v" to TMA, which lists the innermost dimension first."""
    outer, inner, heads, _ = signature.q_shape if name == "q" else signature.store_shape
    features = signature.value_features if name == "v" else signature.q_shape[3]
    # A stride is 0 only along a dimension of one, where TMA takes any multiple of 16.
    strides = [stride or 16 for stride in reversed(signature.strides["qkv".index(name)])]
    pointer, box = arguments.ATTENTION_POINTERS.index(name), (ATOM_FEATURES, box_heads, box_rows, 1)
    return _C.TensorMap(pointer, 2, (features, heads, inner, outer), strides, box, 2 * ATOM_FEATURES)
