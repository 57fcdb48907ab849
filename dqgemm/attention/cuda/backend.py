"""Attention on NVIDIA GPUs: an append, the attention itself and a merge, each only if needed, chained on one stream."""

from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm import _C
from dqgemm.attention.call import Append, Keys, Queries, Result, Scores, Splits
from dqgemm.attention.cuda.launch import (
    Layout,
    NewRows,
    Strides,
    bind_append,
    bind_attention,
    bind_merge,
    probabilities_shape,
)
from dqgemm.attention.cuda.plan import OPEN, PAGE_ROWS, Plan, Shape, plan
from dqgemm.attention.cuda.tiles import Mode, Variant, bucket
from dqgemm.runtime import current_stream, device_facts, plan_cache, wants_multistage

MAX_MAP_STRIDE = 1 << 40  # bytes


class Prepared(NamedTuple):
    plan: Plan
    append: _C.Launch | None
    attend: _C.Launch
    merge: _C.Launch | None
    probabilities: _C.Launch | None
    draws_tiles: bool


def attend(
    queries: Queries, keys: Keys, scores: Scores, append: Append | None, splits: Splits, probabilities: bool
) -> Result:
    """The caller has checked the arguments."""
    q, index = queries.q, queries.q.get_device()
    if queries.offsets is not None and queries.max_length == 1 and q.shape[1] == len(queries.offsets) - 1:
        # A decode step in packed form. Only the plain form can split its keys.
        step = attend(Queries(q.transpose(0, 1), 1), keys, scores, append, splits, probabilities)
        return Result(step.out.transpose(0, 1), step.lse.transpose(0, 2).contiguous(), step.probabilities)
    shape, layout = _describe(queries, keys, scores, splits)
    rotary = append and append.rotary
    new = append and NewRows(
        _strides(append.k), _strides(append.v), *((*rotary.cos.shape, *rotary[2:]) if rotary else ())
    )
    steps = _prepare(shape, layout, new, probabilities, index)

    def results(outer: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        out = q.new_empty(outer, layout.q_inner, shape.heads, layout.value_features, dtype=dtype)
        return out, q.new_empty(outer, shape.heads, layout.q_inner, dtype=torch.float32)

    final = (None, None) if splits.keep else results(len(q), q.dtype)
    partial = results(steps.plan.slots, torch.float32) if steps.plan.slots else (None, None)
    counts_differ = steps.merge and (steps.plan.split_target or shape.fixed_splits)
    parts = q.new_empty(shape.batch, 2, dtype=torch.int32) if counts_differ else None
    counter = q.new_zeros(1, dtype=torch.int32) if steps.draws_tiles else None
    # Drawn on the device, so that it follows torch's generator in a CUDA graph too.
    seed = q.new_empty(1, dtype=torch.int64).random_() if scores.dropout else None
    shown = q.new_zeros(shape.batch, shape.heads, *probabilities_shape(shape)) if probabilities else None
    pointers = _pointers(
        *(q, keys.k.data, keys.v.data, keys.k.scales, keys.v.scales, *final),
        *(queries.offsets, keys.lengths, keys.offsets, keys.table, keys.slots, keys.left_pad),
        *(scores.alibi_slopes, scores.sinks, seed, shown, splits.each, *partial, parts, counter),
        *(append[:2] if append else (None, None)),
        *(rotary[:2] if rotary else (None, None)),
    )

    stream = current_stream(index)
    if steps.append:
        rotated = q.new_empty(q.shape) if rotary else q
        steps.append(stream, rotated.data_ptr(), *pointers)
        pointers[0], pointers[-4:] = rotated.data_ptr(), [0] * 4
    steps.attend(stream, *pointers)
    if steps.merge:
        steps.merge(stream, *_pointers(*partial, parts, *final))
    if steps.probabilities:
        steps.probabilities(stream, *pointers)

    out, lse = partial if splits.keep else final
    assert out is not None and lse is not None
    if splits.keep:
        out, lse = (tensor.unflatten(0, (-1, shape.batch)) for tensor in partial if tensor is not None)
    return Result(out, lse, shown)


def merge(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    out, lse, index = outputs.new_empty(outputs.shape[1:]), lses.new_empty(lses.shape[1:]), outputs.get_device()
    launch = bind_merge((out.dtype, out.dtype), (1, 1, lse.numel(), out.shape[-1]), len(outputs), 1, index)
    launch(current_stream(index), *_pointers(outputs, lses, None, out, lse))
    return out, lse


def _pointers(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _strides(tensor: Tensor | None) -> Strides:
    """In bytes, and 0 along a dimension of one, where PyTorch's may be anything."""
    if tensor is None:
        return 0, 0, 0
    (outer, inner, heads, _), (a, b, c, _), size = tensor.shape, tensor.stride(), tensor.itemsize
    return a * size * (outer > 1), b * size * (inner > 1), c * size * (heads > 1)


def _describe(queries: Queries, keys: Keys, scores: Scores, splits: Splits) -> tuple[Shape, Layout]:
    q, k, v, table, slopes = queries.q, keys.k, keys.v, keys.table, scores.alibi_slopes
    batch, q_inner, heads, key_features = q.shape
    outer, inner, kv_heads, _ = k.data.shape
    strides = tuple(map(_strides, (q, k.data, v.data, k.scales, v.scales)))
    in_pages = table is not None and table.dim() == 2
    capacity = inner if table is None else table.shape[-1] * inner
    sizes = (*q.shape[:3], *k.data.shape[:3], *v.data.shape[:3])
    mappable = all(
        0 < stride < MAX_MAP_STRIDE or size == 1 for size, stride in zip(sizes, sum(strides[:3], ()), strict=True)
    )
    mappable &= outer * inner > 0 and (table is None or (in_pages and inner % PAGE_ROWS == 0 and keys.left_pad is None))

    general = scores.softcap > 0 or slopes is not None or scores.scale <= 0
    mode = Mode.DROPOUT if scores.dropout else Mode.GENERAL if general else Mode.PLAIN
    values_in_keys = v.data.data_ptr() == k.data.data_ptr() and strides[1] == strides[2]
    shape = Shape(
        Variant(q.dtype, bucket(key_features), bucket(v.features), k.bits, values_in_keys, table is not None, mode),
        batch if queries.offsets is None else len(queries.offsets) - 1,
        heads,
        heads // kv_heads,
        max(queries.max_length, 1),
        0 if queries.offsets is None else q_inner,
        min(keys.max_length, OPEN),
        scores.left if 0 <= scores.left < OPEN else OPEN,
        scores.right if 0 <= scores.right < OPEN else OPEN,
        mappable,
        keys.lengths is not None or keys.offsets is not None,
        splits.most,
        splits.keep or splits.each is not None,
    )
    return shape, Layout(
        strides,
        table.stride(0) if table is not None and in_pages else 0,
        0 if slopes is None else slopes.stride(0),
        *(key_features, v.features, q_inner, outer, inner, min(capacity, OPEN), keys.appended),
        keys.offsets is not None and not in_pages,
        *(scores.scale, scores.softcap, scores.dropout, splits.keep),
    )


@plan_cache
def _prepare(shape: Shape, layout: Layout, new: NewRows | None, probabilities: bool, index: int) -> Prepared:
    device, dtype = device_facts(index), shape.variant.dtype
    chosen = plan(shape, device, wants_multistage())
    append = (
        bind_append(shape, chosen, layout, new, index) if new and not chosen.appends(shape, layout.appended) else None
    )
    new = new or NewRows()
    if append and new.rotary_pairs:  # attention reads the rotated copy
        row = 2 * layout.key_features
        layout = layout._replace(
            strides=((layout.q_inner * shape.heads * row, shape.heads * row, row), *layout.strides[1:])
        )

    merge = showing = None
    if chosen.slots and not layout.keep_parts:
        sizes = (shape.batch, layout.q_inner, shape.heads, layout.value_features)
        slot_stride = 1 if chosen.split_target else shape.batch
        merge = bind_merge((torch.float32, dtype), sizes, chosen.slots // shape.batch, slot_stride, index)
    if probabilities:
        second = shape._replace(variant=shape.variant._replace(mode=Mode.PROBABILITIES))
        showing = bind_attention(second, plan(second, device), layout, new, index)
    draws_tiles = chosen.tiles > chosen.blocks(device)
    return Prepared(chosen, append, bind_attention(shape, chosen, layout, new, index), merge, showing, draws_tiles)
