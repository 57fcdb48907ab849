"""Attention over a KV cache, and the merge of results over different keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dqgemm.attention.call import MAX_SPLITS, Append, Keys, Queries, Splits
from dqgemm.attention.checks import (
    check_count,
    check_device,
    check_index,
    check_offsets,
    check_query,
    check_rotary,
    check_scores,
    check_stores,
    check_tensor,
    with_unit_dimension,
)
from dqgemm.attention.dispatch import attend, merge
from dqgemm.attention.quantized import QuantizedKV
from dqgemm.quant.layout import FLOAT_DTYPES


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor | QuantizedKV,
    v_cache: Tensor | QuantizedKV,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Append k and v to the caches in place, then attend to the caches. The other options are `flash_attn_func`'s.

    Args:
        q: [batch, queries, heads, features].
        k_cache, v_cache: [slots, capacity, kv_heads, features]; with a block_table, [pages, page_size, ...].
        k, v: [batch, new, kv_heads, features], written from cache_seqlens on. The caller advances cache_seqlens.
        rotary_cos, rotary_sin: [positions, rotary_dim / 2], for q and k. Key t stands at cache_seqlens + t. So does
            query t if attention is causal or windowed; otherwise every query stands at cache_seqlens.
        cache_seqlens: int32 [batch] or an int: the tokens already cached, left padding included. By default, all.
        cache_batch_idx: int32 [batch], each request's slot.
        cache_leftpad: int32 [batch], each request's first key.
        block_table: int32 [batch, pages per request].
        rotary_interleaved: rotate features 2t and 2t + 1 together, rather than t and t + rotary_dim / 2.
        num_splits: divide each request's keys among at most so many blocks; 0 chooses.
        return_softmax_lse: return (out, lse), where lse is the float32 log-sum-exp [batch, heads, queries].
    """
    device = check_query(q, ("batch", "queries", "heads", "features"))
    batch, length, _, _ = q.shape
    leading = ("slots", "capacity") if block_table is None else ("pages", "page_size")
    k_store, v_store = check_stores(("k_cache", "v_cache"), k_cache, v_cache, leading, q, latent=True)
    scores = check_scores(q, batch, softmax_scale, softcap, sinks, causal, window_size, alibi_slopes)

    outer, capacity, kv_heads, _ = k_store.data.shape
    table = check_index("block_table", block_table, (batch, "pages per request"), device)
    slots = check_index("cache_batch_idx", cache_batch_idx, (batch,), device)
    if table is not None:
        if slots is not None:
            raise ValueError("cache_batch_idx cannot be used with block_table: pass block_table[cache_batch_idx]")
        capacity = check_count("k_cache's page size", capacity, least=1) * table.shape[1]
    elif slots is None and outer < batch:
        raise ValueError(f"k_cache must have a slot for each of the {batch} requests, but has {outer}")

    rotary = None
    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise ValueError("rotary_cos and rotary_sin need new keys and values, k and v")
        rotary = check_rotary(rotary_cos, rotary_sin, rotary_interleaved, q, scores)
    append, appended = None, 0
    if k is not None or v is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("to append, give all of k, v and cache_seqlens")
        check_tensor("k", k, (batch, "new", kv_heads, k_store.features), (q.dtype,), device)
        appended = k.shape[1]
        check_tensor("v", v, (batch, appended, kv_heads, v_store.features), (q.dtype,), device)
        if appended > capacity:
            raise ValueError(f"k has {appended} tokens, but the cache holds only {capacity} for each request")
        append = Append(k, v, rotary) if appended > 0 or rotary is not None else None

    if cache_seqlens is None or (isinstance(cache_seqlens, Tensor) and cache_seqlens.ndim > 0):
        lengths, max_length = check_index("cache_seqlens", cache_seqlens, (batch,), device), capacity
    else:
        cached = check_count("cache_seqlens", cache_seqlens, most=capacity - appended)
        lengths = None if append is None else q.new_full((batch,), cached, dtype=torch.int32)
        max_length = cached + appended
    left_pad = check_index("cache_leftpad", cache_leftpad, (batch,), device)
    keys = Keys(k_store, v_store, max_length, lengths, appended, None, table, slots, left_pad)
    splits = Splits(check_count("num_splits", num_splits, most=MAX_SPLITS))
    out, lse, _ = attend(Queries(q, length), keys, scores, append, splits)
    return (out, lse) if return_softmax_lse else out


def decode_attention(
    q: Tensor,
    k_buffer: Tensor | QuantizedKV,
    v_buffer: Tensor | QuantizedKV,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    *,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    num_kv_splits: Tensor | int | None = None,
    max_kv_splits: int | None = None,
    return_lse: bool = False,
    return_partials: bool = False,
) -> Any:
    """One query for each request, over single tokens picked out of a pool.

    Args:
        q: [batch, heads, features].
        k_buffer, v_buffer: [tokens, kv_heads, features]. For latent attention, pass v_buffer = k_buffer[..., :512].
        kv_indptr: int32 [batch + 1]. Request r has the tokens kv_indices[kv_indptr[r] : kv_indptr[r + 1]].
        kv_indices: int32, or int64 at the cost of a conversion.
        num_kv_splits: int32 [batch] or an int: into how many parts, at most, each request's tokens are divided. By
            default that follows the lengths.
        max_kv_splits: a bound on the parts, up to 128. Required if num_kv_splits is a tensor.
        return_lse: return (out, lse), where lse is the float32 log-sum-exp [batch, heads].
        return_partials: return the parts for `merge_attention_states`: float32 [max_kv_splits, batch, heads, features]
            and [max_kv_splits, batch, heads].
    """
    device = check_query(q, ("batch", "heads", "features"))
    batch = q.shape[0]
    k_store, v_store = check_stores(("k_buffer", "v_buffer"), k_buffer, v_buffer, ("tokens",), q, latent=True)
    check_tensor("kv_indices", kv_indices, ("total",), (torch.int32, torch.int64), device)
    if kv_indices.dtype == torch.int64:
        kv_indices = kv_indices.clamp(-1, 2**31 - 1).int()  # an index out of range must not wrap into it
    keys = Keys(
        with_unit_dimension(k_store, 1),
        with_unit_dimension(v_store, 1),
        max_length=kv_indices.shape[0],
        offsets=check_offsets("kv_indptr", kv_indptr, batch, device),
        table=kv_indices.contiguous(),
    )

    most, each = 0 if max_kv_splits is None else check_count("max_kv_splits", max_kv_splits, 1, MAX_SPLITS), None
    if isinstance(num_kv_splits, Tensor) and num_kv_splits.ndim > 0:
        each = check_index("num_kv_splits", num_kv_splits, (batch,), device)
        if not most:
            raise ValueError("a tensor num_kv_splits needs max_kv_splits, the number of parts to set memory aside for")
    elif num_kv_splits is not None:
        count = check_count("num_kv_splits", num_kv_splits, 1, most or MAX_SPLITS)
        most, each = most or count, q.new_full((batch,), count, dtype=torch.int32)
    if return_partials and not most:
        raise ValueError("return_partials needs max_kv_splits, the number of parts to return")

    scores = check_scores(q, batch, softmax_scale, softcap, sinks)
    out, lse, _ = attend(Queries(q.unsqueeze(1), 1), keys, scores, None, Splits(most, each, bool(return_partials)))
    return (out.squeeze(-3), lse.squeeze(-1)) if return_lse or return_partials else out.squeeze(-3)


def merge_attention_states(
    outputs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of attention over all the keys, from those over disjoint parts of them.

    Args:
        outputs: [parts, ..., features], or a list of the parts.
        lses: float32 [parts, ...], or a list. A part whose log-sum-exp is -inf is ignored, whatever its output holds.
    """
    outputs, lses = _stacked("outputs", outputs), _stacked("lses", lses)
    if outputs.ndim < 2 or outputs.shape[-1] == 0:
        raise ValueError(f"outputs must have shape [parts, ..., features], but has {[*outputs.shape]}")
    check_device("outputs", outputs)
    check_tensor("outputs", outputs, outputs.shape, FLOAT_DTYPES, outputs.device)
    check_tensor("lses", lses, outputs.shape[:-1], (torch.float32,), outputs.device)
    return merge(outputs, lses)


def _stacked(name: str, parts: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(parts, Tensor):
        return parts
    if not isinstance(parts, (list, tuple)) or not parts or not isinstance(parts[0], Tensor):
        raise TypeError(f"{name} must be a tensor, or a list of at least one")
    for part in parts:
        check_tensor(f"each of {name}", part, parts[0].shape, (parts[0].dtype,), parts[0].device)
    return torch.stack(parts)
