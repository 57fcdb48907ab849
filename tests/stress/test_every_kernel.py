"""One small call for each kind of kernel. test_repeats is short enough for compute-sanitizer's slowest tools."""

from functools import partial

import pytest
import torch
from kernel_checks import random_weight

import dqgemm
from dqgemm.attention import QuantizedKV, decode_attention, flash_attn_func, flash_attn_with_kvcache
from dqgemm.decoder.kernels import Norm
from dqgemm.decoder.sampler import Rules, Sampler
from dqgemm.experts.router import Router
from dqgemm.gemm.cuda import linked, resident
from dqgemm.runtime import device_facts
from tests.attention.tensors import int32, offsets, rotary_tables
from tests.layers import BF16

pytestmark = pytest.mark.gpu
randn = partial(torch.randn, device="cuda", dtype=BF16)
constant = randn  # for weights that a kernel may read before it waits, and which are therefore never rewritten


def gemm(tokens, n, k, act_order=False, input_bits=16):
    packed, residual = random_weight(n, k, act_order=act_order), randn(tokens, n)
    return partial(dqgemm.linear, randn(tokens, k), packed, randn(n), residual=residual, input_bits=input_bits)


def linked_gemms(tokens):
    if not linked.has_kernels(BF16, device_facts(0)):
        pytest.skip("only Hopper's own family has these kernels")
    first, second = random_weight(1024, 2048), random_weight(2048, 1024)
    x, residual, norm = randn(tokens, 2048), randn(tokens, 1024), linked.NextNorm(randn(1024), 1e-5)

    def call():
        half_normed = linked.run(x, first, None, None, residual, torch.empty_like(residual), norm)
        linked.run(half_normed, second, None, "swiglu", None, out := torch.empty_like(residual))
        return out

    return call


def long_mixture():
    experts = dqgemm.QuantExperts.from_float(randn(8, 2048, 1024) / 32, randn(8, 1024, 1024) / 32, input_bits=8)
    weights, index = torch.randn(4096, 8, device="cuda").topk(2)
    return partial(experts, randn(4096, 1024), index, weights)


def resident_gemms():
    if not linked.has_kernels(BF16, device_facts(0)):
        pytest.skip("only Hopper's own family has these kernels")
    first, second, x, gain = random_weight(4096, 1024), random_weight(1024, 2048), randn(1, 1024), constant(1024)

    def call():
        resident.run(resident.Unnormed(x, gain, 1e-5), first, None, "swiglu", None, hidden := x.new_empty(1, 2048))
        resident.run(hidden, second, None, None, x, out := torch.empty_like(x))
        return out

    return call


def mixture(tokens):
    experts = dqgemm.QuantExperts.from_float(randn(6, 256, 256) / 16, randn(6, 256, 128) / 11)
    norm, router, x = Norm(randn(1, 256), 1e-5), Router(constant(6, 256), 2, True), randn(tokens, 256)
    return lambda: experts(normed := norm(x), *router(normed))


def router():
    route, x = Router(constant(128, 256), 8, False), randn(11, 256)
    return lambda: torch.cat(route(x), 1)


def embedding():
    layer = dqgemm.QuantEmbedding.from_float(torch.nn.Embedding.from_pretrained(randn(200, 136)))
    scores = randn(5, 200)
    return lambda: layer(scores.argmax(1))


def sampler():
    draw = Sampler(Rules(True, top_k=500, top_p=0.3), torch.zeros(2, 1, device="cuda").long(), 50_000)
    logits = randn(2, 50_000)
    return lambda: torch.manual_seed(0) and draw(logits).clone()


def prefill():
    return partial(flash_attn_func, *randn(3, 1, 500, 2, 64), causal=True)


def decode(queries, capacity, bits=None):
    caches = [QuantizedKV.from_float(cache, bits) if bits else cache for cache in randn(2, 2, capacity, 1, 128)]
    new, lengths = randn(2, 2, queries, 1, 128), int32([capacity - queries, 70], "cuda")
    arguments = (randn(2, queries, 4, 128), *caches, *new, *rotary_tables(capacity, 128, "cuda"), lengths)
    return partial(flash_attn_with_kvcache, *arguments, causal=True)


def latent(heads):
    pool, indices = randn(9000, 1, 576), torch.randperm(9000, device="cuda").int()
    arguments = (randn(2, heads, 576), pool, pool[..., :512], offsets([700, 130], "cuda"), indices)
    return partial(decode_attention, *arguments, max_kv_splits=4)


CALLS = {
    "gemm-split": partial(gemm, 3, 256, 16384),
    "gemm-act-order": partial(gemm, 50, 512, 1024, act_order=True),
    "gemm-large": partial(gemm, 1100, 4096, 512),
    "gemm-three-teams": partial(gemm, 700, 6144, 4096),
    "gemm-rounded": partial(gemm, 700, 8192, 4096, input_bits=8),
    "gemm-rounded-few-tokens": partial(gemm, 128, 8192, 8192, input_bits=8),
    "gemm-rounded-in-two-parts": partial(gemm, 2048, 4096, 4096, input_bits=8),
    "gemm-linked": partial(linked_gemms, 3),
    "gemm-resident": resident_gemms,
    "mixture": partial(mixture, 20),
    "mixture-rounded": long_mixture,
    "mixture-lone-token": partial(mixture, 1),
    "router": router,
    "embedding": embedding,
    "sampler": sampler,
    "prefill": prefill,
    "decode-short": partial(decode, 1, 1000),
    "decode-long": partial(decode, 1, 4000, bits=4),
    "decode-many-queries": partial(decode, 9, 1000),
    "latent-few-heads": partial(latent, 16),
    "latent-many-heads": partial(latent, 128),
}


@pytest.mark.parametrize("name", CALLS)
def test_repeats(name, family):
    call = CALLS[name]()
    first = call()
    assert first.isfinite().all() and torch.equal(call(), first)


@pytest.mark.parametrize("name", CALLS)
def test_changing_inputs_under_a_competing_stream(name, family, monkeypatch):
    """The other stream's kernels take SMs and bandwidth at changing moments, which reorders our blocks.

    The kernels just before each call rewrite its inputs, so a read that comes too early gives another result.
    """
    rival, noise, inputs, draw = torch.cuda.Stream(), randn(2048, 2048), [], randn
    monkeypatch.setitem(globals(), "randn", lambda *shape: inputs.append(draw(*shape)) or inputs[-1])
    call, versions = CALLS[name](), [[torch.randn_like(tensor) for tensor in inputs] for _ in range(3)]

    def run(version, pause=lambda: None):
        torch._foreach_copy_(inputs, version)
        pause()
        return call()

    expected, results = [run(version, torch.cuda.synchronize) for version in versions], []
    assert not torch.equal(*expected[:2])
    torch.cuda.synchronize()
    for turn in range(200):
        with torch.cuda.stream(rival):
            rows = noise[: 64 << turn % 6]
            (rows @ noise if turn % 2 else rows.clone()).neg_()
        results.append((run(versions[turn % 3]) != expected[turn % 3]).any())
    torch.cuda.synchronize()
    assert not torch.stack(results).any()
