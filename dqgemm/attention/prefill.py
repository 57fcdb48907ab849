"""FlashAttention-2's functions for whole sequences. Its arguments keep their order; ours are keyword-only."""

from typing import Any

from torch import Tensor

from dqgemm.attention.call import Keys, Queries, Scores
from dqgemm.attention.checks import (
    ShapePattern,
    check_count,
    check_index,
    check_offsets,
    check_query,
    check_scores,
    check_shape,
    check_stores,
    with_unit_dimension,
)
from dqgemm.attention.dispatch import attend
from dqgemm.attention.quantized import QuantizedKV


def flash_attn_func(
    q: Tensor,
    k: Tensor | QuantizedKV,
    v: Tensor | QuantizedKV,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """softmax(q k^T * softmax_scale) v, for each request and head.

    The last query lines up with the last key: query i stands at key p = i + keys - queries. A query that sees no key
    gives 0.

    Args:
        q: [batch, queries, heads, features].
        k, v: [batch, keys, kv_heads, features]. Head h uses KV head h // (heads // kv_heads).
        dropout_p: the chance of dropping a probability; the others are scaled by 1 / (1 - dropout_p).
        softmax_scale: by default features ** -0.5.
        causal: see only the keys up to p.
        window_size: (left, right): see the keys from p - left to p + right; -1 is unbounded.
        softcap: if positive, a score becomes softcap * tanh(score / softcap).
        alibi_slopes: [heads] or [batch, heads]; slope * |p - j| is taken from the score of key j.
        deterministic: ignored; results always repeat.
        return_attn_probs: return (out, lse, probabilities). Without dropout, the last is empty.
        sinks: [heads]; one more logit in each softmax, with no value.
        seqused_k, leftpad_k: int32 [batch]; request r has only the keys k[r, leftpad_k[r] : seqused_k[r]].
        return_lse: return (out, lse), where lse is the float32 log-sum-exp [batch, heads, queries].
    """
    device = check_query(q, ("batch", "queries", "heads", "features"))
    batch, length, _, _ = q.shape
    stores = check_stores(("k", "v"), k, v, (batch, "keys"), q)
    keys = Keys(
        *stores,
        max_length=k.shape[1],
        lengths=check_index("seqused_k", seqused_k, (batch,), device),
        left_pad=check_index("leftpad_k", leftpad_k, (batch,), device),
    )
    scores = check_scores(q, batch, softmax_scale, softcap, sinks, causal, window_size, alibi_slopes, dropout_p)
    return _attend(Queries(q, length), keys, scores, return_attn_probs, return_lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor | QuantizedKV,
    v: Tensor | QuantizedKV,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    seqused_k: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`flash_attn_func` for requests of different lengths, laid end to end. The log-sum-exp is [heads, total].

    Args:
        q: [total, heads, features]. A row that belongs to no request gives 0, and a log-sum-exp of -inf.
        k, v: [total keys, kv_heads, features]; with a block_table, [pages, page_size, kv_heads, features].
        cu_seqlens_q, cu_seqlens_k: int32 [batch + 1], the running sums of the lengths, from 0.
        max_seqlen_q, max_seqlen_k: no request may be longer.
        block_table: int32 [batch, pages per request].
        seqused_k: int32 [batch]; only so many of each request's keys count. With a block_table it can replace
            cu_seqlens_k.
    """
    device = check_query(q, ("total", "heads", "features"))
    query_offsets = check_offsets("cu_seqlens_q", cu_seqlens_q, None, device)
    batch = query_offsets.shape[0] - 1
    if block_table is None:
        k_store, v_store = check_stores(("k", "v"), k, v, ("total",), q)
        k_store, v_store = with_unit_dimension(k_store, 0), with_unit_dimension(v_store, 0)
    else:
        k_store, v_store = check_stores(("k", "v"), k, v, ("pages", "page_size"), q)
        check_count("k's page size", k.shape[1], least=1)
    needs_offsets = block_table is None or seqused_k is None
    keys = Keys(
        k_store,
        v_store,
        max_length=check_count("max_seqlen_k", max_seqlen_k),
        lengths=check_index("seqused_k", seqused_k, (batch,), device),
        offsets=check_offsets("cu_seqlens_k", cu_seqlens_k, batch, device) if needs_offsets else None,
        table=check_index("block_table", block_table, (batch, "pages per request"), device),
    )
    queries = Queries(q.unsqueeze(0), check_count("max_seqlen_q", max_seqlen_q), query_offsets)
    scores = check_scores(q, batch, softmax_scale, softcap, sinks, causal, window_size, alibi_slopes, dropout_p)
    return _attend(queries, keys, scores, return_attn_probs, return_lse)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor | QuantizedKV,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_func`, with kv of [batch, keys, 2, kv_heads, features]."""
    k, v = _unpack("kv", kv, ("batch", "keys", 2, "kv_heads", "features"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options, **extras)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_func`, with qkv of [batch, length, 3, heads, features]."""
    q, k, v = _unpack("qkv", qkv, ("batch", "length", 3, "heads", "features"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options, **extras)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor | QuantizedKV,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_varlen_func`, with kv of [total keys, 2, kv_heads, features]."""
    k, v = _unpack("kv", kv, ("total", 2, "kv_heads", "features"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, **extras)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_varlen_func`, with qkv of [total, 3, heads, features]."""
    q, k, v = _unpack("qkv", qkv, ("total", 3, "heads", "features"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **extras)


def _unpack(name: str, packed: Tensor | QuantizedKV, shape: ShapePattern) -> list[Any]:
    check_shape(name, packed, shape)
    return [packed[..., part, :, :] for part in range(packed.shape[-3])]


def _attend(queries: Queries, keys: Keys, scores: Scores, return_attn_probs: bool, return_lse: bool) -> Any:
    dropping = scores.dropout > 0
    if dropping and keys.k.scales is not None:
        raise ValueError("dropout_p must be 0 with quantized keys and values")
    # Callers ask FlashAttention-2 for the probabilities just to get the log-sum-exp, so they cost nothing by default.
    out, lse, probabilities = attend(queries, keys, scores, probabilities=bool(return_attn_probs) and dropping)
    if queries.offsets is not None:
        out, lse = out.squeeze(0), lse.squeeze(0)
    if return_attn_probs:
        return out, lse, out.new_empty(0) if probabilities is None else probabilities
    return (out, lse) if return_lse else out
