"""Attention over a cache: empty work, indices out of range, the checking mode, and merging."""

from functools import partial

import numpy as np
import pytest
import torch
from kernel_checks import random_weight

import dqgemm
from dqgemm.attention import (
    QuantizedKV,
    decode_attention,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    merge_attention_states,
)
from dqgemm.decoder.kernels import Norm
from tests.attention.cases import Decode, Prefill, Variant, sweep
from tests.attention.reference import EPS, Answer, assert_attends, assert_batch_attends
from tests.attention.tensors import (
    BF16,
    F16,
    F32,
    FEATURES,
    HEADS,
    KV_HEADS,
    assert_same_memory,
    int32,
    offsets,
    poisoned,
    randn,
    random_qkv,
    rotary_tables,
    twin,
)
from tests.layers import captured


def random_caches(outer, inner, device, bits=16):
    caches = [poisoned((outer, inner, KV_HEADS, FEATURES), device, bits=bits) for _ in "kv"]
    for cache in caches:
        cache[:] = randn(*cache.shape, device=device)
    return caches


def test_decoding_step_by_step_equals_causal_prefill(backend):
    q, k, v = random_qkv(backend, queries=40, keys=40)
    caches = [poisoned(k.shape, backend) for _ in "kv"]
    outs, cached = [], 0
    for new_q, new_k, new_v in zip(*(x.split([33, 1, 1, 4, 1], 1) for x in (q, k, v)), strict=True):
        outs.append(flash_attn_with_kvcache(new_q, *caches, new_k, new_v, cache_seqlens=cached, causal=True))
        cached += new_q.shape[1]
    assert_batch_attends(torch.cat(outs, 1), q, k, v, causal=True)


def test_appending_without_queries_fills_the_cache(device):
    q, k, v = random_qkv(device, queries=0, keys=5)
    caches = [poisoned(k.shape, device) for _ in "kv"]
    assert flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0).shape == q.shape
    assert torch.equal(caches[0], k) and torch.equal(caches[1], v)


def test_empty(device):
    q, k, v = random_qkv(device, queries=1, keys=0)
    assert not flash_attn_with_kvcache(q, k, v, k, v, cache_seqlens=0).any()
    for batch in (0, 2):
        pool = q[:batch, 0], k[0], v[0], offsets([0] * batch, device), int32([], device)
        out, lse = decode_attention(*pool, return_lse=True)
        assert out.shape == (batch, HEADS, FEATURES) and not out.any() and lse.isneginf().all()
        parts, lses = decode_attention(*pool, max_kv_splits=3, return_partials=True)
        assert parts.shape == (3, *out.shape) and lses.isneginf().all()


@pytest.mark.parametrize("queries", [1, 150])
def test_pages_out_of_range_read_as_zeros_and_are_not_written(backend, queries):
    q, k, v = random_qkv(backend, 3, queries, 2)
    caches = random_caches(4, 16, backend)
    expected = [twin(cache) for cache in caches]
    table = int32([[0, -1, 4], [2**31 - 1, 1, -1], [-(2**31), 2, 2**27]], backend)
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=int32([40, 33, 46], backend), block_table=table)
    for name, cache, before in zip(("k_cache", "v_cache"), caches, expected, strict=True):
        assert_same_memory(name, cache, before)
    inside = (table >= 0) & (table < 4)
    k, v = ((cache[table * inside] * inside[..., None, None, None]).flatten(1, 2) for cache in caches)
    assert_batch_attends(out, q, k, v, [42, 35, 48])


def test_tokens_out_of_range_read_as_zeros(device):
    q, k, v = (x[0] for x in random_qkv(device, 1, 1, 10))
    for indices in (int32([3, -1, 10, 2**31 - 1, 7], device), torch.tensor([3, -1, 10, 2**32 + 1, 7], device=device)):
        out = decode_attention(q, k, v, offsets([5], device), indices)
        inside = (indices >= 0) & (indices < 10)
        assert_attends(Answer(out), q, *(x[indices * inside] * inside[:, None, None] for x in (k, v)))


@pytest.mark.parametrize("queries", [1, 150])
def test_wild_lengths_and_slots_stay_inside_the_cache(backend, queries):
    q, k, v = random_qkv(backend, 7, queries, 2)
    caches = random_caches(4, 50, backend)
    expected = [twin(cache) for cache in caches]
    cos, sin = rotary_tables(50, FEATURES, backend)
    out = flash_attn_with_kvcache(
        *(q, *caches, k, v, cos, sin),
        cache_seqlens=int32([2**31 - 1, 51, -2, -(2**31), 5, 5, 5], backend),
        cache_batch_idx=int32([0, 1, 2, 3, 4, -1, 2**31 - 1], backend),
        cache_leftpad=int32([-5, 2**31 - 1, 0, 0, 0, -(2**31), 0], backend),
    )
    assert out.isfinite().all(), f"requests {out.isnan().flatten(1).any(1).nonzero().flatten().tolist()} read outside"
    for name, cache, before in zip(("k_cache", "v_cache"), caches, expected, strict=True):
        assert_same_memory(name, cache, before)


def test_offsets_past_the_end_are_cut(backend):
    q, (k, v) = randn(70, HEADS, FEATURES, device=backend), (cache[0] for cache in random_caches(1, 50, backend))
    out = flash_attn_varlen_func(q, k, v, offsets([70], backend), offsets([900], backend), 70, 900)
    assert_attends(Answer(out), q, k, v)
    out = decode_attention(q[:1], k, v, offsets([900], backend), torch.arange(50, device=backend).int())
    assert_attends(Answer(out), q[:1], k, v)


def random_pages(batch, width, page_size, device):
    """Keys, values and a shuffled table."""
    k, v = (randn(batch * width, page_size, KV_HEADS, FEATURES, device=device) for _ in "kv")
    return k, v, torch.randperm(batch * width, device=device).int().view(batch, width)


@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("page_size", [16, 1])
def test_pages_left_of_the_window_never_reach_the_result(backend, page_size, queries):
    lengths, left = [700, 533], 90
    q = randn(2, queries, HEADS, FEATURES, device=backend)
    k, v, table = random_pages(2, 704 // page_size, page_size, backend)
    clean = [cache[table].flatten(1, 2) for cache in (k, v)]
    for pages, length in zip(table, lengths, strict=True):
        v[pages[: (length - queries - left) // page_size]] = torch.nan
    options = {"causal": True, "window_size": (left, 0)}
    out, lse = flash_attn_with_kvcache(
        q, k, v, cache_seqlens=int32(lengths, backend), block_table=table, return_softmax_lse=True, **options
    )
    assert_batch_attends(out, q, *clean, lengths, lse, **options)


def test_varlen_with_one_query_a_request_over_long_pages(backend):
    lengths = [3000, 2817, 3071]
    q, (k, v, table) = randn(3, HEADS, FEATURES, device=backend), random_pages(3, 192, 16, backend)
    bounds = offsets([1, 1, 1], backend), offsets(lengths, backend), 1, max(lengths)
    out, lse = flash_attn_varlen_func(q, k, v, *bounds, causal=True, block_table=table, return_lse=True)
    assert lse.shape == (HEADS, 3)
    k, v = (cache[table].flatten(1, 2) for cache in (k, v))
    assert_batch_attends(out[:, None], q[:, None], k, v, lengths, lse.T[..., None], causal=True)


def assert_packed_attends(out, lse, q, k, v, starts, keys, **options):
    """Also that rows outside the requests hold zeros and -inf."""
    starts = starts.tolist()
    for first, end, own_k, own_v in zip(starts, starts[1:], k.split(keys), v.split(keys), strict=False):
        assert_attends(Answer(out[first:end], lse[:, first:end]), q[first:end], own_k, own_v, **options)
    for spare in (slice(starts[0]), slice(starts[-1], None)):
        assert not out[spare].any() and lse[:, spare].isneginf().all()


@pytest.mark.parametrize("longest", [8, 900, 20_000], ids=["whole", "cluster", "merge"])
@pytest.mark.parametrize(
    ("queries", "before", "after"),
    [([0, 1, 0, 1], 0, 2), ([0, 1, 0, 1], 0, 0), ([1, 0, 1, 1], 2, 600), ([0, 0, 0, 0], 1, 3), ([0, 40, 0, 3], 3, 5)],
    ids=str,
)
def test_varlen_finds_each_requests_rows_and_clears_the_others(backend, queries, before, after, longest):
    keys, starts = [0, longest // 3, 5, longest], offsets(queries, backend) + before
    q, k, v = (x[0] for x in random_qkv(backend, 1, before + sum(queries) + after, sum(keys)))
    q[:before] = q[len(q) - after :] = torch.nan
    stale = torch.full_like(q, torch.nan), q[..., 0].float().add(torch.nan)  # the results get this memory
    del stale
    bounds = starts, offsets(keys, backend), max(*queries, 1), longest
    out, lse = flash_attn_varlen_func(q, k, v, *bounds, causal=True, return_lse=True)
    assert_packed_attends(out, lse, q, k, v, starts, keys, causal=True)


@pytest.mark.parametrize(("batch", "group", "keys"), [(1, 2, 20_000), (4, 20, 300), (4, 20, 2000)])
def test_a_packed_step_of_one_request_or_of_many_heads(backend, batch, group, keys):
    starts, lengths = offsets([1, 0, 1, 0][:batch], backend) + 1, [keys] * batch
    q = randn(4, KV_HEADS * group, FEATURES, device=backend)
    k, v = randn(2, batch * keys, KV_HEADS, FEATURES, device=backend)
    out, lse = flash_attn_varlen_func(q, k, v, starts, offsets(lengths, backend), 1, keys, return_lse=True)
    assert_packed_attends(out, lse, q, k, v, starts, lengths)


@pytest.mark.parametrize("longest", [900, 20_000])
def test_a_graph_of_a_packed_step_follows_its_offsets(family, longest):
    keys, starts = [7, longest // 3, 300, longest], offsets([1] * 4, "cuda")
    q, k, v = (x[0] for x in random_qkv("cuda", 1, 4, sum(keys)))
    bounds = starts, offsets(keys, "cuda"), 1, longest
    graph, (out, lse) = captured(lambda: flash_attn_varlen_func(q, k, v, *bounds, return_lse=True))
    for queries in ([1, 1, 1, 1], [0, 1, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 0, 1]):
        starts.copy_(offsets(queries, "cuda"))
        graph.replay()
        assert_packed_attends(out, lse, q, k, v, starts, keys)


@pytest.mark.parametrize("kind", [torch.tensor, np.array, np.int32], ids=["tensor", "array", "scalar"])
def test_integers_may_be_tensors_or_numpy_values(device, kind):
    q, k, v = random_qkv(device, queries=1)
    expected = flash_attn_with_kvcache(q, k, v, cache_seqlens=90, window_size=(7, 2), num_splits=2)
    for window in (kind([7, 2]), (kind(7), kind(2))):
        got = flash_attn_with_kvcache(q, k, v, cache_seqlens=kind(90), window_size=window, num_splits=kind(2))
        assert torch.equal(got, expected)
    tokens = q[:, 0], k[0], v[0], offsets([70, 80], device), torch.arange(150, device=device).int()
    assert torch.equal(decode_attention(*tokens, num_kv_splits=kind(2)), decode_attention(*tokens, num_kv_splits=2))


@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_default_device_plays_no_part(device, default, monkeypatch):
    monkeypatch.setenv("DQGEMM_CHECK_BOUNDS", "1")
    (q, *new), (k, v, table) = random_qkv(device, 2, 3, 3), random_pages(2, 4, 16, device)
    tables, lengths = rotary_tables(64, 32, device), int32([20, 41], device)
    tokens = offsets([5, 9], device), torch.arange(14, device=device).int()

    def results():
        options = {"cache_seqlens": lengths, "block_table": table, "window_size": (9, 0)}
        return (
            flash_attn_func(q, *new, causal=True),
            flash_attn_with_kvcache(q, k, v, *new, *tables, **options),
            decode_attention(q[:, 0], k[0], v[0], *tokens),
        )

    results()  # the cache now holds what every later call appends
    expected = results()
    with torch.device(default):
        got = results()
    assert all(map(torch.equal, got, expected))


@pytest.mark.gpu
def test_a_long_request_among_short_ones():
    lengths = [500] * 20 + [100_000] + [500] * 20 + [0]
    q, (k, v) = randn(len(lengths), HEADS, FEATURES, device="cuda"), random_caches(1, sum(lengths), "cuda")
    indices = torch.randperm(sum(lengths), device="cuda").int()
    arguments = q, k[0], v[0], offsets(lengths, "cuda"), indices
    out, lse = decode_attention(*arguments, return_lse=True)
    for r, own in enumerate(indices.split(lengths)):
        assert_attends(Answer(out[r, None], lse[r, :, None]), q[r, None], k[0, own], v[0, own])
    assert all(torch.equal(decode_attention(*arguments), out) for _ in range(3))


@pytest.mark.gpu
@pytest.mark.parametrize("capacity", [1024, 2048 + 64])
def test_lengths_and_pages_written_by_the_kernel_before(family, capacity):
    """Attention reads them early to aim its prefetch. The writer lets it start at once, and waits for a slow GEMM."""
    q, (k, v, table) = randn(8, 1, HEADS, FEATURES, device="cuda"), random_pages(8, capacity // 16, 16, "cuda")
    indices = torch.cat([int32([1] * 8, "cuda"), table.flatten()])
    lengths, pages, changes = indices[:8], indices[8:].view_as(table), torch.zeros_like(indices)
    # Below 2048, an integer's bits add as those of a float16 do.
    add = partial(Norm(indices.view(F16)[None] * 0, 1.0), indices.view(F16)[None], changes.view(F16)[None])
    slow = partial(dqgemm.linear, randn(16, 16384, device="cuda"), random_weight(64, 16384))
    attend = partial(flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths, block_table=pages)
    graph, out = captured(lambda: (slow(), add(), attend())[-1])
    for _ in range(10):
        wanted = torch.cat([torch.randint(1, 1024, (8,)), torch.randperm(table.numel())]).to(indices)
        indices.copy_((wanted * torch.rand(wanted.shape, device="cuda")).int())
        changes.copy_(wanted - indices)
        graph.replay()
        assert torch.equal(indices, wanted) and torch.equal(out, attend())


class TestCheckingMode:
    @pytest.fixture(autouse=True)
    def checking(self, monkeypatch):
        monkeypatch.setenv("DQGEMM_CHECK_BOUNDS", "1")

    @pytest.mark.parametrize("varlen", [False, True])
    def test_pages_left_of_the_window_may_be_freed(self, device, varlen):
        q, (k, v, table) = randn(1, 3, HEADS, FEATURES, device=device), random_pages(1, 4, 16, device)
        clean = [cache[table].flatten(1, 2) for cache in (k, v)]
        table[0, :2] = int32([-1, 99], device)

        def call(left):
            options = {"block_table": table, "window_size": (left, 0)}
            if not varlen:
                return flash_attn_with_kvcache(q, k, v, cache_seqlens=60, **options)
            bounds = offsets([3], device), offsets([60], device), 8, 60
            return flash_attn_varlen_func(q[0], k, v, *bounds, **options)[None]

        assert_batch_attends(call(25), q, *clean, [60], window_size=(25, 0))  # the first query sees from key 32
        with pytest.raises(ValueError, match=r"block_table.* entry \[0, 1\] is 99"):
            call(26)

    def test_a_page_left_of_the_window_is_needed_to_append_to(self, device):
        q, *new = random_qkv(device, batch=1, queries=1, keys=20)
        k, v, _ = random_pages(1, 2, 16, device)
        with pytest.raises(ValueError, match=r"block_table.* entry \[0, 0\] is -1"):
            table = int32([[-1, 1]], device)
            flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=0, block_table=table, window_size=(1, 0))

    @pytest.mark.parametrize(
        ("indices", "message"),
        [
            ({"cache_seqlens": [3, 15]}, r"cache_seqlens.* 0 to 14, but entry \[1\] is 15"),
            ({"cache_seqlens": [-1, 0]}, "cache_seqlens"),
            ({"cache_batch_idx": [0, 4]}, "cache_batch_idx"),
            ({"cache_leftpad": [0, 10]}, "cache_leftpad"),
            ({"block_table": [[0, -1], [-1, 1]]}, r"block_table.* entry \[1, 0\] is -1"),
            ({"block_table": [[0, 1], [2, 4]], "cache_seqlens": [3, 15]}, r"block_table.* entry \[1, 1\] is 4"),
            ({"cache_seqlens": [3, 14]}, "rotary_cos"),
        ],
    )
    def test_raises_before_writing(self, device, indices, message):
        q, k, v = random_qkv(device, queries=1, keys=2)
        caches = random_caches(4, 16, device)
        before = twin(caches[0])
        indices = {name: int32(values, device) for name, values in ({"cache_seqlens": [3, 9]} | indices).items()}
        with pytest.raises(ValueError, match=message):
            flash_attn_with_kvcache(q, *caches, k, v, *rotary_tables(15, 32, device), **indices)
        assert_same_memory("k_cache", caches[0], before)

    @pytest.mark.parametrize(
        ("indptr", "indices", "name"),
        [([0, 1, 3], [0, 1], "kv_indptr"), ([0, 2, 1], [0, 1], "kv_indptr"), ([0, 1, 2], [0, 9], "kv_indices")],
    )
    def test_tokens(self, device, indptr, indices, name):
        q, k, v = (x[0] for x in random_qkv(device, queries=2, keys=9))
        with pytest.raises(ValueError, match=name):
            decode_attention(q, k, v, int32(indptr, device), int32(indices, device))

    @pytest.mark.parametrize(
        ("queries", "keys", "name"),
        [
            ([4, 6], [4, 5], "cu_seqlens_q"),
            ([4, 5], [5, -1], "cu_seqlens_k"),
            ([2, 7], [4, 5], "max_seqlen_q"),
            ([4, 5], [2, 7], "max_seqlen_k"),
        ],
    )
    def test_offsets(self, device, queries, keys, name):
        q, k, v = (x[0] for x in random_qkv(device, queries=9, keys=9))
        with pytest.raises(ValueError, match=name):
            flash_attn_varlen_func(q, k, v, offsets(queries, device), offsets(keys, device), 6, 6)

    @pytest.mark.parametrize("paged", [False, True])
    def test_accepts_all_that_is_valid(self, paged):
        for kind in (Prefill, Decode):
            sweep(kind, Variant(F32, 32, paged=paged), "cpu", count=8, longest=40)


class TestMerge:
    @pytest.mark.parametrize("dtype", [F16, BF16, F32])
    def test_against_float64(self, device, dtype):
        for shape in [(1, 8), (3, 5, 4, 64), (2, 7, 5), (128, 3, 512), (200, 2, 72)]:
            outputs, lses = randn(*shape, device=device, dtype=dtype), 500 + 3 * torch.randn(shape[:-1], device=device)
            lses[torch.rand_like(lses) < 0.4] = -torch.inf
            weights = lses.double().softmax(0).nan_to_num()
            expected = (weights[..., None] * outputs).sum(0)
            out, lse = merge_attention_states(outputs.masked_fill(lses.isneginf()[..., None], torch.nan), lses)
            assert out.dtype == dtype
            torch.testing.assert_close(out.double(), expected, rtol=EPS[dtype], atol=2e-5)
            torch.testing.assert_close(lse, lses.double().logsumexp(0).float())

    def test_a_shared_prefix(self, device):
        q, k, v = random_qkv(device)
        sinks = torch.randn(HEADS, device=device)
        prefix, prefix_lse = flash_attn_func(q, k[:, :80], v[:, :80], sinks=sinks, return_lse=True)
        rest, rest_lse = flash_attn_func(q, k[:, 80:], v[:, 80:], causal=True, return_lse=True)
        out, lse = merge_attention_states([prefix, rest], [prefix_lse.mT, rest_lse.mT])
        assert_batch_attends(out, q, k, v, lse=lse.mT, causal=True, sinks=sinks)

    @pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 8)])
    def test_nothing_to_merge(self, device, shape):
        outputs, lses = torch.full(shape, torch.nan, device=device), torch.full(shape[:-1], -torch.inf, device=device)
        out, lse = merge_attention_states(outputs, lses)
        assert out.shape == shape[1:] and not out.any() and lse.isneginf().all()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rotated", [False, True])
def test_appends_round_awkward_values_as_from_float_does(device, bits, rotated):
    features = 128 if bits == 4 else 64
    k = randn(1, 8, 1, features, device=device)
    k[0, 0], k[0, 1], k[0, 2], k[0, 3] = 0, 3, -3, k[0, 3] * 1e-30
    k[0, 4] = torch.arange(features, device=device) % 32 / 2 - 8  # ties
    k[0, 5, 0, ::2], k[0, 5, 0, 1::2] = 127, -127
    k[0, 6, 0], k[0, 6, 0, 0] = torch.arange(features, device=device) - 31.5, 127
    caches = [QuantizedKV.empty(k.shape, bits, device, rotated=rotated) for _ in "kv"]
    flash_attn_with_kvcache(k[:, 7:], *caches, k, -k, cache_seqlens=0, block_table=int32([[0]], device))
    for name, cache, new in zip(("k_cache", "v_cache"), caches, (k, -k), strict=True):
        assert_same_memory(name, cache, QuantizedKV.from_float(new.cpu(), bits, rotated=rotated).to(device))


def test_rotation_mends_an_int4_cache_with_outlier_key_channels(device):
    """A channel that is large in every key sets its group's scale, and the group's other features round to zero."""
    q, k, v = (randn(2, length, 2, 128, device=device) for length in (64, 256, 256))
    k[..., 5::32] += 20
    q[..., 5::32] = 0  # an offset that all keys share has no effect on the softmax, so only its harm is measured
    exact = flash_attn_func(q, k, v).float()

    def error(rotated):
        caches = [QuantizedKV.empty(k.shape, 4, device, rotated=rotated) for _ in "kv"]
        return (flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0) - exact).norm() / exact.norm()

    assert error(rotated=True) < 0.5 * error(rotated=False)
