"""Faults that users have reported in other attention libraries."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from dqgemm.attention import (
    QuantizedKV,
    decode_attention,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    merge_attention_states,
)
from tests.attention.reference import Answer, assert_attends, assert_batch_attends
from tests.attention.tensors import (
    BF16,
    FEATURES,
    HEADS,
    KV_HEADS,
    assert_same_memory,
    int32,
    offsets,
    poisoned,
    randn,
    random_qkv,
    twin,
)


def sparse(shape, strides, device):
    """A tensor spread over gigabytes, of which the CPU commits only the pages that are touched."""
    try:
        return torch.empty_strided(shape, strides, dtype=BF16, device=device)
    except RuntimeError as error:
        pytest.skip(f"cannot reserve the memory: {error}")


@pytest.mark.parametrize("queries", [1, 128])
def test_nan_past_the_lengths(backend, queries):
    """flash-attention#1745 and #2374"""
    lengths = [32, 64, 96, 48]
    q, k, v = random_qkv(backend, 4, queries, 128)
    for r, length in enumerate(lengths):
        k[r, length:], v[r, length:] = torch.inf, torch.nan
    assert_batch_attends(flash_attn_with_kvcache(q, k, v, cache_seqlens=int32(lengths, backend)), q, k, v, lengths)
    assert_batch_attends(flash_attn_func(q, k, v, seqused_k=int32(lengths, backend)), q, k, v, lengths)


@pytest.mark.parametrize("queries", [1, 150])
def test_slots_beyond_32_bit_offsets(backend, queries):
    """flash-attention#772: slot 4 wrapped around to slot 0."""
    row = KV_HEADS * FEATURES
    caches = sparse((2, 5, 16, KV_HEADS, FEATURES), (16 * row, 2**30, row, FEATURES, 1), backend).normal_()
    expected = caches.contiguous()
    q, k, v = random_qkv(backend, 4, queries, 1)
    expected[0, 1:, 15:], expected[1, 1:, 15:] = k, v
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=15, cache_batch_idx=int32([1, 2, 3, 4], backend))
    assert torch.equal(caches, expected)
    assert_batch_attends(out, q, *expected[:, 1:])


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("paged", [False, True])
def test_appending_to_a_full_cache(device, paged, bits):
    """flash-attention#638: it overwrote other tensors. What fits is written."""
    q, k, v = random_qkv(device, 3, 1, 2)
    caches = [poisoned((3, 32, KV_HEADS, FEATURES), device, bits=bits, layout="contiguous") for _ in "kv"]
    for cache in caches:
        cache[:] = randn(*cache.shape, device=device)
    expected = [twin(cache) for cache in caches]
    expected[0][1, 31], expected[1][1, 31] = k[1, 0], v[1, 0]
    table = int32([[0], [1], [2]], device) if paged else None
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=int32([32, 31, 32], device), block_table=table)
    assert_same_memory("k_cache", caches[0], expected[0])
    assert_same_memory("v_cache", caches[1], expected[1])
    assert_batch_attends(out, q, *expected)


@pytest.mark.parametrize("queries", [6, 200])
def test_paged_causal_with_more_queries_than_keys(backend, queries):
    """flashinfer#4452: the rows that see nothing had a finite log-sum-exp."""
    q, k, v = random_qkv(backend, 1, queries, 16)
    bounds = offsets([queries], backend), offsets([4], backend), queries, 4
    out, lse = flash_attn_varlen_func(
        q[0], k, v, *bounds, causal=True, block_table=int32([[0]], backend), return_lse=True
    )
    assert lse[:, :-4].isneginf().all() and not out[:-4].any()
    assert_attends(Answer(out, lse), q[0], k[0, :4], v[0, :4], causal=True)


def test_tokens_beyond_32_bit_offsets(device):
    """sglang#20389"""
    k, v = sparse((2, 140_000, KV_HEADS, FEATURES), (8192, 16_384, FEATURES, 1), device)
    q, indices = randn(1, HEADS, FEATURES, device=device), int32([0, 65_536, 131_071, 131_072, 139_999], device)
    k[indices], v[indices] = randn(2, 5, KV_HEADS, FEATURES, device=device)
    assert_attends(Answer(decode_attention(q, k, v, offsets([5], device), indices)), q, k[indices], v[indices])


def test_a_window_of_w_keys_is_w_minus_1_to_the_left(backend):
    """transformers#39408. Equal scores make each log-sum-exp the logarithm of a count."""
    q, k, v = random_qkv(backend, 1, 300, 300)
    for queries in (1, 300):
        _, lse = flash_attn_func(q[:, -queries:] * 0, k, v, causal=True, window_size=(127, 127), return_lse=True)
        assert lse[0, 0].exp().round().tolist() == [min(n + 1, 128) for n in range(300)][-queries:]


def test_more_requests_than_a_grid_has_rows(family):
    """FlashMLA#182: a grid's y and z stop at 65,535."""
    q, k, v = random_qkv("cuda", 66_000, 1, 4)
    sample = [0, 1, 65_534, 65_535, 65_536, 65_999]
    tokens = offsets([4] * len(q), "cuda"), torch.arange(4 * len(q), device="cuda").int()
    parts = decode_attention(q[:, 0], k.flatten(0, 1), v.flatten(0, 1), *tokens, max_kv_splits=2, return_partials=True)
    for out in (flash_attn_with_kvcache(q, k, v, num_splits=2), merge_attention_states(*parts)[0][:, None]):
        assert_batch_attends(out[sample], q[sample], k[sample], v[sample])
    q = q.expand(-1, 70, -1, -1).contiguous()
    assert_batch_attends(flash_attn_func(q, k, v)[sample], q[sample], k[sample], v[sample])


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["codes", "scales"])
def test_a_cache_that_is_not_aligned(part):
    """It is read through a copy, which an append would go to and be lost."""
    q, new, lengths = randn(2, 1, 4, 128, device="cuda"), randn(2, 1, 2, 128, device="cuda"), int32([70, 9], "cuda")
    cache = QuantizedKV.from_float(randn(2, 100, 2, 128, device="cuda"), bits=4)
    shifted = dataclasses.replace(cache, **{part: F.pad(getattr(cache, part), (1, 0))[..., 1:]})
    expected = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=lengths)
    assert torch.equal(flash_attn_with_kvcache(q, shifted, shifted, cache_seqlens=lengths), expected)
    with pytest.raises(ValueError, match="to be appended to, v_cache"):
        flash_attn_with_kvcache(q, cache, shifted, new, new, cache_seqlens=lengths)
