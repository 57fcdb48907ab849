"""The functions for whole sequences: conventions, packed forms, awkward inputs and dropout."""

import inspect
import sys

import pytest
import torch
import torch.nn.functional as F
from layers import captured
from torch.utils._python_dispatch import TorchDispatchMode

from dqgemm import attention
from dqgemm.attention import cpu, flash_attn_func, flash_attn_varlen_func
from dqgemm.attention.call import Keys, Queries, Scores, Splits, Store
from tests.attention.reference import Answer, assert_attends, assert_batch_attends, reference
from tests.attention.tensors import FEATURES, HEADS, KV_HEADS, offsets, randn, random_qkv

TAIL = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
RAGGED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_varlen_func": f"q k v {RAGGED} {TAIL} block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q kv {RAGGED} {TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None "
        "cache_leftpad=None block_table=None softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 "
        "rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False"
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_positional_arguments_are_flash_attention_2s(name):
    positional = [
        p.name if p.default is p.empty else f"{p.name}={p.default}".replace(" ", "")
        for p in inspect.signature(getattr(attention, name)).parameters.values()
        if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    assert positional == SIGNATURES[name].split()


def test_the_reference_agrees_with_pytorch():
    q, k, v = (x[0].double() for x in random_qkv("cpu"))
    mask = torch.ones(70, 150, dtype=torch.bool).tril(80).triu(60)
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask, enable_gqa=True)
    torch.testing.assert_close(reference(q, k, v, causal=True, window_size=(20, 5)).out, expected.transpose(0, 1))


def test_the_rule_notices_one_missing_key():
    q, k, v = random_qkv("cpu", keys=1500)
    with pytest.raises(AssertionError, match="wrong"):
        assert_batch_attends(flash_attn_func(q, k[:, 1:], v[:, 1:]), q, k, v)


def test_packed_forms_equal_the_plain_ones(backend):
    qkv = randn(2, 90, 3, HEADS, FEATURES, device=backend)
    options = {"causal": True, "softmax_scale": 0.2, "sinks": torch.randn(HEADS, device=backend), "return_lse": True}
    expected = flash_attn_func(*qkv.unbind(2), **options)
    for got in (
        attention.flash_attn_qkvpacked_func(qkv, **options),
        attention.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **options),
    ):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)

    qkv, starts = qkv.flatten(0, 1), offsets([50, 0, 130], backend)
    expected = flash_attn_varlen_func(*qkv.unbind(1), starts, starts, 130, 130, **options)
    for got in (
        attention.flash_attn_varlen_qkvpacked_func(qkv, starts, 130, **options),
        attention.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], starts, starts, 130, 130, **options),
    ):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_without_dropout_the_probabilities_are_empty(device):
    out, lse, probabilities = flash_attn_func(*random_qkv(device), return_attn_probs=True)
    assert (out.shape, lse.shape, probabilities.shape) == ((2, 70, HEADS, FEATURES), (2, HEADS, 70), (0,))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0), (2, 200, 0), (2, 0, 0)])
def test_empty(backend, batch, queries, keys):
    q, k, v = random_qkv(backend, batch, queries, keys)
    out, lse = flash_attn_func(q, k, v, causal=True, return_lse=True)
    assert out.shape == q.shape and not out.any()
    assert lse.shape == (batch, HEADS, queries) and lse.isneginf().all()
    bounds = offsets([queries] * batch, backend), offsets([keys] * batch, backend), queries, keys
    out = flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *bounds)
    assert out.shape == (batch * queries, HEADS, FEATURES) and not out.any()


def test_any_strides_and_alignment(backend):
    q, k, v = random_qkv(backend)
    expected = flash_attn_func(q, k, v)
    for awkward in (
        lambda x: F.pad(x, (1, 7))[..., 1:-7],
        lambda x: F.pad(x, (0, 3))[..., :-3],
        lambda x: x.mT.contiguous().mT,
    ):
        assert torch.equal(flash_attn_func(awkward(q), awkward(k), awkward(v)), expected)


def test_expanded_keys(backend):
    q, k, v = random_qkv(backend)
    k, v = k[:1].expand_as(k), v[:, :, :1].expand_as(v)
    assert_batch_attends(flash_attn_func(q, k, v), q, k, v)


def test_huge_windows_are_unbounded(device):
    q, k, v = random_qkv(device)
    for size in (2**31 - 1, sys.maxsize, -7):
        assert_batch_attends(flash_attn_func(q, k, v, window_size=(size, size)), q, k, v)


@pytest.mark.parametrize("scale", [0.0, -0.125, 30.0])
def test_extreme_scales(backend, scale):
    q, k, v = random_qkv(backend)
    out, lse = flash_attn_func(q, k, v, softmax_scale=scale, causal=True, return_lse=True)
    assert_batch_attends(out, q, k, v, lse=lse, softmax_scale=scale, causal=True)


def test_extreme_sinks(backend):
    q, k, v = random_qkv(backend, queries=200)
    sinks = torch.tensor([-torch.inf, -300, 0, 300], device=backend)
    out, lse = flash_attn_func(q, k, v, causal=True, sinks=sinks.bfloat16(), return_lse=True)
    assert_batch_attends(out, q, k, v, lse=lse, causal=True, sinks=sinks)


def test_seqused_k_can_replace_the_offsets_of_a_paged_cache(device):
    q, k, v = random_qkv(device, keys=160)
    pages, lengths = torch.arange(20, device=device).int().view(2, 10), torch.tensor([99, 160], device=device).int()
    caches = (x.view(20, 16, KV_HEADS, FEATURES) for x in (k, v))
    out = flash_attn_varlen_func(
        q.flatten(0, 1), *caches, offsets([70, 70], device), None, 70, 160, block_table=pages, seqused_k=lengths
    )
    assert_batch_attends(out.view_as(q), q, k, v, lengths)


def test_results_repeat_bit_for_bit(backend):
    q, k, v = random_qkv(backend, queries=300, keys=700)
    first = flash_attn_func(q, k, v, causal=True)
    assert all(torch.equal(flash_attn_func(q, k, v, causal=True), first) for _ in range(3))


def test_more_tiles_than_the_gpu_holds_at_once(family):
    q, k, v = (randn(5, 2100, 16, FEATURES, device="cuda") for _ in "qkv")
    for options in ({}, {"causal": True}, {"window_size": (300, 0)}):
        assert_batch_attends(flash_attn_func(q, k, v, **options), q, k, v, **options)


def test_many_ragged_requests(family):
    lengths = [*torch.randint(0, 200, (150,)).tolist(), 3000]
    q, k, v = (x[0] for x in random_qkv("cuda", 1, sum(lengths), sum(lengths)))
    starts = offsets(lengths, "cuda")
    out = flash_attn_varlen_func(q, k, v, starts, starts, 3000, 3000, causal=True)
    for own, *inputs in zip(*(x.split(lengths) for x in (out, q, k, v)), strict=True):
        assert_attends(Answer(own), *inputs, causal=True)


def test_cpu_memory_is_linear_in_the_length():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    q = torch.randn(1, 4096, 1, 8)
    with Largest() as largest:
        cpu.attend(Queries(q, 4096), Keys(Store(q), Store(q), 4096), Scores(1.0), None, Splits(), False)
    assert q.numel() < largest.elements <= cpu.BLOCK_QUERIES * 4096


def drops(q, k, v, rate=0.3):
    """Where probabilities were dropped, [batch, heads, queries, keys]."""
    signed = flash_attn_func(q, k, v, rate, return_attn_probs=True)[2]
    return signed[:, :, : q.shape[1], : k.shape[1]].signbit()


@pytest.mark.parametrize("rate", [0.001, 0.17, 0.9])
def test_dropout_is_at_its_rate_and_independent(device, rate):
    dropped = drops(*random_qkv(device, queries=256, keys=384), rate).double()
    sigma = (rate * (1 - rate) / dropped.numel()) ** 0.5
    assert abs(dropped.mean() - rate) < 5 * sigma, f"dropped {dropped.mean():.5f}"
    standard = (dropped - dropped.mean()) / dropped.std()
    for dim, size in enumerate(dropped.shape):
        for shift in (n for n in (1, 2, 8, 16, 32, 64, 128) if n < size):
            pairs = standard.narrow(dim, shift, size - shift) * standard.narrow(dim, 0, size - shift)
            # Coincidences of rare drops are too few to be normally distributed.
            allowed = 6 / pairs.numel() ** 0.5 + 5 / (rate * pairs.numel())
            assert abs(pairs.mean()) < allowed, f"correlation {pairs.mean():.4f} at {shift} along dimension {dim}"


def test_dropout_follows_the_generator(backend):
    q, k, v = random_qkv(backend)
    torch.manual_seed(1)
    first, second = flash_attn_func(q, k, v, 0.3), flash_attn_func(q, k, v, 0.3)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(flash_attn_func(q, k, v, 0.3, return_attn_probs=True)[0], first)
    assert torch.equal(flash_attn_func(q, k, v, 0.3), second)


@pytest.mark.gpu
def test_dropout_in_a_graph_draws_anew_and_follows_the_generator():
    q, k, v = random_qkv("cuda")
    graph, dropped = captured(lambda: drops(q, k, v))

    def replays():
        torch.manual_seed(1)
        return [graph.replay() or dropped.clone() for _ in range(2)]

    first, again = replays(), replays()
    assert not torch.equal(*first)
    assert all(map(torch.equal, first, again))
