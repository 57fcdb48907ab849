"""Attention on NVIDIA GPUs: an append, the attention itself and a merge, each only if needed, chained on one stream."""

from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm import _C
from dqgemm.attention.call import Append, Keys, Queries, Result, Scores, Splits
from dqgemm.attention.cuda.arguments import ATTENTION_POINTERS, MERGE_POINTERS, Merge
from dqgemm.attention.cuda.launch import bind_append, bind_attention, bind_merge
from dqgemm.attention.cuda.plan import AttentionPlan, Workload, plan
from dqgemm.attention.cuda.signature import NewRows, Signature, new_rows_of, signature_of
from dqgemm.attention.cuda.tiles import Mode, Variant
from dqgemm.attention.cuda.variants import model_kernels
from dqgemm.attention.results import probabilities_shape
from dqgemm.runtime import (
    addresses,
    compile_ahead,
    compiles_ahead,
    current_stream,
    device_facts,
    plan_cache,
    wants_multistage,
)

# These take tensors by name, and give them in the order of the kernel's pointers.
_for_attention, _for_merge = itemgetter(*ATTENTION_POINTERS), itemgetter(*MERGE_POINTERS)
_QUERY_POINTER = ATTENTION_POINTERS.index("q")
_NEW_ROW_POINTERS = [ATTENTION_POINTERS.index(name) for name in ("new_k", "new_v", "cos", "sin")]
_NO_RESULT = (None, None)


class Prepared(NamedTuple):
    workload: Workload
    plan: AttentionPlan
    append: _C.Launch | None
    attend: _C.Launch
    merge: _C.Launch | None
    probabilities: _C.Launch | None
    draws_tiles: bool  # there are more tiles than blocks, so the blocks need a counter


def attend(
    queries: Queries, keys: Keys, scores: Scores, append: Append | None, splits: Splits, probabilities: bool
) -> Result:
    """The caller has checked the arguments."""
    q, index, rotary = queries.q, queries.q.get_device(), append.rotary if append else None
    signature = signature_of(queries, keys, scores, splits)
    steps = _prepare(signature, append and new_rows_of(append), probabilities, index)
    workload, slots, (q_outer, q_inner, heads, _) = steps.workload, steps.plan.slots, signature.q_shape

    def results(outer: int, inner: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        out = q.new_empty(outer, inner, heads, signature.value_features, dtype=dtype)
        return out, q.new_empty(outer, heads, inner, dtype=torch.float32)

    out, lse = _NO_RESULT if splits.keep else results(q_outer, q_inner, q.dtype)
    partial_out, partial_lse = results(slots, workload.max_queries, torch.float32) if slots else _NO_RESULT
    counts_differ = steps.merge and (steps.plan.split_target or workload.fixed_splits)
    parts = q.new_empty(workload.batch, 2, dtype=torch.int32) if counts_differ else None
    shown = None
    if probabilities:
        shown = q.new_zeros(workload.batch, heads, *probabilities_shape(workload.max_queries, workload.max_keys))
    tensors = {
        "q": q,
        "k": keys.k.data,
        "v": keys.v.data,
        "k_scales": keys.k.scales,
        "v_scales": keys.v.scales,
        "out": out,
        "lse": lse,
        "q_offsets": queries.offsets,
        "lengths": keys.lengths,
        "k_offsets": keys.offsets,
        "table": keys.table,
        "slots": keys.slots,
        "left_pad": keys.left_pad,
        "slopes": scores.alibi_slopes,
        "sinks": scores.sinks,
        # The seed is drawn on the device, so that it follows torch's generator in a CUDA graph too.
        "seed": q.new_empty(1, dtype=torch.int64).random_() if scores.dropout else None,
        "probabilities": shown,
        "split_counts": splits.each,
        "partial_out": partial_out,
        "partial_lse": partial_lse,
        "parts": parts,
        "counter": q.new_zeros(1, dtype=torch.int32) if steps.draws_tiles else None,
        "new_k": append.k if append else None,
        "new_v": append.v if append else None,
        "cos": rotary.cos if rotary else None,
        "sin": rotary.sin if rotary else None,
    }

    stream, pointers = current_stream(index), addresses(*_for_attention(tensors))
    if steps.append:
        rotated = q.new_empty(q.shape) if rotary else q
        steps.append(stream, rotated.data_ptr(), *pointers)
        pointers[_QUERY_POINTER] = rotated.data_ptr()
        for position in _NEW_ROW_POINTERS:  # so that the attention kernel does not append and rotate again
            pointers[position] = 0
    steps.attend(stream, *pointers)
    if steps.merge:
        steps.merge(stream, *addresses(*_for_merge(tensors)))
    if steps.probabilities:
        steps.probabilities(stream, *pointers)

    if splits.keep:
        assert partial_out is not None and partial_lse is not None
        return Result(partial_out.unflatten(0, (-1, workload.batch)), partial_lse.unflatten(0, (-1, workload.batch)))
    assert out is not None and lse is not None
    return Result(out, lse, shown)


def merge(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    out, lse, index = outputs.new_empty(outputs.shape[1:]), lses.new_empty(lses.shape[1:]), outputs.get_device()
    launch = _prepare_merge(out.dtype, len(outputs), lse.numel(), out.shape[-1], index)
    tensors = {"partial_out": outputs, "partial_lse": lses, "parts": None, "out": out, "lse": lse, "q_offsets": None}
    launch(current_stream(index), *addresses(*_for_merge(tensors)))
    return out, lse


@plan_cache
def _compile_ahead(variant: Variant, group: int, paired: bool, has_pages: bool, index: int) -> None:
    """A layer's first call starts on the kernels for its other lengths. `group` heads share each KV head."""
    kv_heads = 2 if paired else 1
    device, sizes = device_facts(index), (kv_heads * group, kv_heads, variant.key_features, variant.value_features)
    general = variant.mode == Mode.GENERAL
    kernels = model_kernels(device, variant.dtype, *sizes, kv_bits=variant.bits, softcap=general, paged_cache=has_pages)
    compile_ahead(kernels, device.arch)


@plan_cache
def _prepare_merge(dtype: torch.dtype, parts: int, rows: int, features: int, index: int) -> _C.Launch:
    """All the rows count as the heads of one query."""
    arguments = Merge(requests=1, queries=1, heads=rows, features=features, count=parts, slot_stride=1, q_inner=1)
    return bind_merge(dtype, dtype, arguments, index)


@plan_cache
def _prepare(signature: Signature, new: NewRows | None, probabilities: bool, index: int) -> Prepared:
    device, workload, (_, q_inner, heads, key_features) = device_facts(index), signature.workload(), signature.q_shape
    chosen = plan(workload, device, wants_multistage())
    if compiles_ahead() and workload.variant.mode <= Mode.GENERAL:
        has_pages = signature.in_pages and signature.store_shape[1] > 1
        _compile_ahead(workload.variant, workload.group, workload.paired, has_pages, index)
    append = merge = showing = None
    if new and not chosen.appends(workload, signature.appended):
        append = bind_append(signature, chosen, new, index)
        if new.rotates:  # attention reads the contiguous, rotated copy of the queries
            row = key_features * signature.dtype.itemsize
            signature = signature._replace(strides=((q_inner * heads * row, heads * row, row), *signature.strides[1:]))
    new = new or NewRows()
    if chosen.slots and not signature.keep_parts:
        arguments = Merge(
            requests=workload.batch,
            queries=workload.max_queries,
            heads=heads,
            features=signature.value_features,
            count=chosen.slots // workload.batch,
            slot_stride=1 if chosen.split_target else workload.batch,
            q_inner=q_inner,
        )
        merge = bind_merge(torch.float32, signature.dtype, arguments, index)
    if probabilities:
        second = workload._replace(variant=workload.variant._replace(mode=Mode.PROBABILITIES))
        showing = bind_attention(signature, plan(second, device), new, index)
    return Prepared(
        workload=workload,
        plan=chosen,
        append=append,
        attend=bind_attention(signature, chosen, new, index),
        merge=merge,
        probabilities=showing,
        draws_tiles=chosen.tiles > chosen.blocks(device),
    )
