"""Attention among PyTorch's machinery: autograd, torch.compile, CUDA graphs and streams."""

import runpy
from pathlib import Path

import pytest
import torch
from layers import Wrapped, captured, negative_view
from torch.autograd import forward_ad

from dqgemm.attention import (
    QuantizedKV,
    cpu,
    decode_attention,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    merge_attention_states,
)
from tests.attention.reference import Answer, assert_attends, assert_batch_attends
from tests.attention.tensors import (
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


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def every_function(q, k, v, sinks, query_offsets, key_offsets, indices):
    flat = [x.flatten(0, 1) for x in (q, k, v)]
    parts = decode_attention(q[:, 0], *flat[1:], key_offsets, indices, max_kv_splits=2, return_partials=True)
    return (
        *flash_attn_func(q, k, v, causal=True, window_size=(30, 0), sinks=sinks, return_attn_probs=True),
        flash_attn_qkvpacked_func(torch.stack([q, q, q], 2), softmax_scale=0.1),
        *flash_attn_varlen_func(*flat, query_offsets, key_offsets, q.shape[1], k.shape[1], return_lse=True),
        flash_attn_with_kvcache(q[:, :1], k, v, cache_seqlens=k.shape[1] - 3),
        *merge_attention_states(*parts),
    )


def arguments(device, batch=2, queries=70, keys=150):
    bounds = offsets([queries] * batch, device), offsets([keys] * batch, device)
    indices = torch.randperm(batch * keys, device=device).int()
    return *random_qkv(device, batch, queries, keys), torch.randn(HEADS, device=device), *bounds, indices


def test_compiles_once_for_all_shapes(device):
    function = compiled(every_function, dynamic=True)
    for index, shape in enumerate([(5, 70, 150), (7, 33, 90)]):
        inputs = arguments(device, *shape)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            torch.testing.assert_close(function(*inputs), every_function(*inputs), rtol=0, atol=0)


def test_meta_tensors_get_the_shapes_and_dtypes():
    inputs = arguments("cpu")
    for meta, real in zip(every_function(*(x.to("meta") for x in inputs)), every_function(*inputs), strict=True):
        assert (meta.shape, meta.stride(), meta.dtype) == (real.shape, real.stride(), real.dtype)


@pytest.mark.parametrize(("bits", "compiler"), [(16, "aot_eager"), (4, "aot_eager"), (8, "inductor")])
def test_compiled_appends_reach_the_cache(device, bits, compiler):
    def two_steps(cache, q, k, v, lengths, later, tables):
        for cached in (lengths, later):
            out = flash_attn_with_kvcache(q, cache[0], cache[1], k, v, *tables, cached, causal=True)
        return out

    cache = poisoned((2, 2, 40, KV_HEADS, FEATURES), device, bits=bits, layout="contiguous", rotated=bits == 4).clone()
    cache[:, :, :20] = randn(2, 2, 20, KV_HEADS, FEATURES, device=device)
    expected, lengths = twin(cache), int32([20, 3], device)
    inputs = *random_qkv(device, queries=2, keys=2), lengths, lengths + 2, rotary_tables(40, 32, device)
    assert torch.equal(compiled(two_steps, compiler)(cache, *inputs), two_steps(expected, *inputs))
    assert_same_memory("cache", cache, expected)


def test_a_quantized_cache_can_be_made_and_returned_by_compiled_code():
    def prefill(q, k):
        cache = QuantizedKV.empty(k.shape, 4, rotated=True)
        cache[:, :100] = k[:, :100]
        return flash_attn_func(q, cache, QuantizedKV.from_float(k, 4, rotated=True)), cache.view(-1, KV_HEADS, FEATURES)

    q, k, _ = random_qkv("cpu")
    (out, cache), (expected, expected_cache) = compiled(prefill)(q, k), prefill(q, k)
    assert torch.equal(out, expected) and torch.equal(cache.dequantize(), expected_cache.dequantize())


def test_compiled_dropout_draws_for_each_call(device):
    def twice(q, k, v):
        return flash_attn_func(q, k, v, 0.3, return_attn_probs=True), flash_attn_func(q, k, v, 0.3)

    q, k, v = random_qkv(device)
    q.requires_grad_()  # only then are common subexpressions merged
    torch.manual_seed(1)
    got = compiled(lambda *inputs: (twice(*inputs), twice(*inputs)))(q, k, v)
    torch.manual_seed(1)
    torch.testing.assert_close(got, (twice(q, k, v), twice(q, k, v)), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_forward_works_with_gradients_and_backward_raises(device, wrap):
    q, k, v = random_qkv(device, queries=1, keys=5)
    caches, lses = (torch.zeros_like(k), torch.zeros_like(v)), torch.zeros(q.shape[:-1], device=device)
    for function, source in (
        (lambda x: flash_attn_func(x, x, x), q),
        (lambda x: flash_attn_func(q, k, v, sinks=x, return_lse=True)[1], torch.randn(HEADS, device=device)),
        (lambda x: flash_attn_with_kvcache(q, *caches, k, x, cache_seqlens=0), v),
        (lambda x: merge_attention_states(x, lses)[0], q),
    ):
        result = wrap(function)(source.clone().requires_grad_())
        assert torch.equal(result, function(source))
        with pytest.raises(NotImplementedError, match="no backward pass"):
            result.sum().backward()


def test_forward_mode_is_refused():
    q, k, v = random_qkv("cpu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        flash_attn_func(forward_ad.make_dual(q, q), k, v)


def test_autograd_notices_an_append(device):
    q, k, v = random_qkv(device, queries=1, keys=5)
    loss = (k * torch.ones_like(k, requires_grad=True)).sum()
    flash_attn_with_kvcache(q, k, v, k[:, :1].clone(), v[:, :1].clone(), cache_seqlens=4)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast_and_inference_mode_change_nothing(device):
    q, k, v = random_qkv(device, queries=1)
    expected = flash_attn_with_kvcache(q, k, v)
    with torch.inference_mode(), torch.autocast(device, torch.float16):
        caches = torch.zeros_like(k), torch.zeros_like(v)
        flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
        assert torch.equal(flash_attn_with_kvcache(q, *caches), expected)


def test_nothing_waits_for_the_gpu(family):
    inputs, (q, k, v) = arguments("cuda"), random_qkv("cuda", queries=1, keys=1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        every_function(*inputs)
        flash_attn_func(*inputs[:3], 0.1)
        flash_attn_with_kvcache(q, *inputs[1:3], k, v, cache_seqlens=7)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_streams_do_not_disturb_each_other(family):
    jobs = [(torch.cuda.Stream(), arguments("cuda", keys=3000)) for _ in range(3)]
    expected = [every_function(*inputs) for _, inputs in jobs]
    torch.cuda.synchronize()
    results = []
    for stream, inputs in jobs * 5:
        with torch.cuda.stream(stream):
            results.append(every_function(*inputs))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected * 5, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [16, 8])
def test_a_graph_appends_and_attends_as_lengths_change(bits):
    q, k, v = random_qkv("cuda", 3, 1, 1)
    caches = [poisoned((3 * 128, 16, KV_HEADS, FEATURES), "cuda", bits=bits) for _ in "kv"]
    for cache in caches:
        cache[:] = randn(*cache.shape, device="cuda")
    table, lengths = torch.randperm(3 * 128, device="cuda").int().view(3, 128), int32([1, 1, 1], "cuda")
    graph, out = captured(lambda: flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, block_table=table))
    for cached in ([2047, 0, 700], [15, 16, 17], [0, 1500, 1500]):
        lengths.copy_(int32(cached, "cuda"))
        expected = [cache[table].flatten(1, 2) for cache in caches]
        expected[0][[0, 1, 2], cached], expected[1][[0, 1, 2], cached] = k.normal_()[:, 0], v.normal_()[:, 0]
        graph.replay()
        assert_same_memory("v_cache", caches[1][table].flatten(1, 2), expected[1])
        assert_batch_attends(out, q, *expected, lengths + 1)


def test_a_graph_follows_changing_offsets(family):
    q, k, v = (x[0] for x in random_qkv("cuda", 1, 1500, 1500))
    starts, indices = offsets([500] * 3, "cuda"), torch.arange(1500, device="cuda").int()
    graph, (prefilled, decoded) = captured(
        lambda: (
            flash_attn_varlen_func(q, k, v, starts, starts, 1500, 1500, causal=True),
            decode_attention(q[:3], k, v, starts, indices),
        )
    )
    for lengths in ([1400, 0, 100], [1, 2, 1497], [500] * 3):
        starts.copy_(offsets(lengths, "cuda"))
        graph.replay()
        for r, (out, *inputs) in enumerate(zip(*(x.split(lengths) for x in (prefilled, q, k, v)), strict=True)):
            assert_attends(Answer(out), *inputs, causal=True)
            assert_attends(Answer(decoded[r, None]), q[r, None], *inputs[1:])


def test_a_chain_of_dependent_calls_equals_the_synchronized_one(family):
    def chain(pause):
        caches, x, lengths = [cache.clone() for cache in start], first, int32([900, 5], "cuda")
        for _ in range(12):
            new = x[:, :, :KV_HEADS], x[:, :, KV_HEADS:]
            x = flash_attn_with_kvcache(x, *caches, *new, cache_seqlens=lengths, softmax_scale=1.0)
            pause()
            x = flash_attn_func(x, *caches, softmax_scale=1.0)
            pause()
            lengths += 1
        return x, caches

    first, *start = random_qkv("cuda", queries=1, keys=1024)
    expected = chain(torch.cuda.synchronize)
    torch.testing.assert_close(chain(lambda: None), expected, rtol=0, atol=0)


@pytest.mark.parametrize("example", ["attention", "paged_decode"])
def test_examples_run(example, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{example}.py"))
    errors = [float(line.split()[-1].rstrip("%")) for line in capsys.readouterr().out.splitlines()]
    assert errors and max(errors) < 2


@pytest.mark.parametrize("disguise", [Wrapped, negative_view])
@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache", "cache_seqlens", "cache_batch_idx", "sinks"])
def test_tensors_whose_memory_is_not_their_values(device, name, disguise, monkeypatch):
    def attend(*call, original=cpu.attend):
        """The CPU's backend could read them, but must get what the GPU's needs."""
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
        assert all(type(tensor) is torch.Tensor and not tensor.is_neg() for tensor in tensors)
        return original(*call)

    monkeypatch.setattr(cpu, "attend", attend)
    q, k, v = random_qkv(device, queries=1)
    arguments = {"q": q, "k_cache": k, "v_cache": v, "sinks": torch.randn(q.shape[2], device=device)}
    arguments |= {"cache_seqlens": int32([9, 100], device), "cache_batch_idx": int32([1, 0], device)}
    out = flash_attn_with_kvcache(**arguments | {name: disguise(arguments[name])})
    assert_batch_attends(out, q, k.flip(0), v.flip(0), [9, 100], sinks=arguments["sinks"])
