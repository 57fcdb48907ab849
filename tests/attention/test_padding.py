"""Head sizes that are no multiple of 8."""

from types import SimpleNamespace

import pytest
import torch

from dqgemm.attention import flash_attn_func, flash_attn_with_kvcache
from dqgemm.runtime import typical_device
from dqgemm.warmup import module_kernels
from tests.attention.cases import Decode, Prefill, Variant, sweep
from tests.attention.reference import assert_batch_attends
from tests.attention.tensors import BF16, HEADS, assert_same_memory, int32, poisoned, randn, twin


@pytest.mark.parametrize("kind", [Prefill, Decode])
@pytest.mark.parametrize("paged", [False, True])
def test_random_calls(kind, paged, device):
    class Uneven(kind):
        def choose(self, name, *values):
            return super().choose(name, *((33, 36, 43, 50, 63) if name == "features" else values))

    sweep(Uneven, Variant(BF16, 64, paged=paged), device, count=10, longest=100)


@pytest.mark.parametrize("features", [1, 7, 20, 255])
def test_the_default_scale_is_that_of_the_true_size(features, device):
    q, k, v = 2 * randn(3, 2, 9, HEADS, features, device=device)
    out, lse = flash_attn_func(q, k, v, causal=True, return_lse=True)
    assert_batch_attends(out, q, k, v, lse=lse, causal=True, softmax_scale=features**-0.5)


def test_a_compiled_append_reaches_the_cache(device):
    def step(cache, q, k, v, lengths):
        return flash_attn_with_kvcache(q, cache[0], cache[1], k, v, cache_seqlens=lengths, causal=True)

    torch.compiler.reset()
    cache = poisoned((2, 2, 9, HEADS, 36), device, layout="contiguous").clone()
    cache[:, :, :5] = randn(2, 2, 5, HEADS, 36, device=device)
    expected, (q, k, v) = twin(cache), randn(3, 2, 2, HEADS, 36, device=device)
    expected[0, :, 5:7], expected[1, :, 5:7] = k, v
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(cache, q, k, v, int32([5, 5], device))
    assert_same_memory("cache", cache, expected)
    assert_batch_attends(out, q, *expected[:, :, :7], causal=True)


@pytest.mark.parametrize(("features", "padded"), [(20, 24), (33, 40), (250, 256)])
def test_warm_up_lists_the_padded_sizes_kernels(features, padded):
    own, expected = (
        module_kernels(SimpleNamespace(head_dim=size), BF16, typical_device("sm_90a")) for size in (features, padded)
    )
    assert own == expected != []
