"""Scores that a running maximum can hardly follow, as Hopper's kernels raise theirs only when they must.

The scores are whole numbers that bfloat16 holds. Plain PyTorch is then nearly exact, so the bound is tight.
"""

import pytest
import torch

from dqgemm.attention import flash_attn_func, flash_attn_with_kvcache
from tests.attention.reference import assert_batch_attends
from tests.attention.tensors import BF16, F16, randn

pytestmark = pytest.mark.gpu

KEYS = 1000


def profiles():
    """[requests, keys]: ramps; lone keys and long steps of every height that matters; and all keys far from 0."""
    key = torch.arange(KEYS)
    ramps = [key // 64, key // 16, key // 4]
    peaks = [(key == 410) * height for height in (5, 7, 10, 12, 80, 100, 250)]
    steps = [(key < 500) * height for height in (5, 7, 10, 12, 100)]
    return torch.stack([*ramps, *peaks, *steps, torch.full([KEYS], 250)])


def with_profiles(queries, heads, features, dtype):
    """Each row follows its request's profile, or the opposite, or ignores it."""
    heights = profiles()
    q, k = torch.zeros(len(heights), queries, heads, features), torch.randn(len(heights), KEYS, 1, features)
    q[..., :3], k[..., 1:3] = (torch.randint_like(x, -1, 2) for x in (q[..., :3], k[..., 1:3]))
    k[..., 0] = heights[..., None]
    return q.to("cuda", dtype), k.to("cuda", dtype)


@pytest.mark.parametrize(("dtype", "features"), [(BF16, 64), (F16, 128), (BF16, 256)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (450, 20)}], ids=str)
def test_prefill(dtype, features, options):
    q, k = with_profiles(KEYS + 150, 1, features, dtype)  # under a mask, the first queries see no key
    v = randn(*k.shape, device="cuda", dtype=dtype)
    out, lse = flash_attn_func(q, k, v, softmax_scale=1.0, return_lse=True, **options)
    assert_batch_attends(out, q, k, v, lse=lse, softmax_scale=1.0, **options)


@pytest.mark.parametrize(("dtype", "features", "value_features"), [(BF16, 576, 512), (F16, 288, 256)])
@pytest.mark.parametrize("splits", [1, 3])
def test_latent(dtype, features, value_features, splits):
    q, k = with_profiles(2, 40, features, dtype)
    v, options = k[..., :value_features], {"softmax_scale": 1.0, "causal": True}
    out, lse = flash_attn_with_kvcache(q, k, v, num_splits=splits, return_softmax_lse=True, **options)
    assert_batch_attends(out[..., 1:], q, k, v[..., 1:], lse=lse, **options)  # the heights would loosen the bound


@pytest.mark.parametrize("wild", [100, torch.nan])
def test_a_row_s_bits_do_not_depend_on_the_rows_beside_it(wild):
    q, k = with_profiles(300, 1, 64, BF16)
    v = randn(*k.shape, device="cuda")
    calm = flash_attn_func(q, k, v, softmax_scale=0.7)
    q[:, ::3] *= wild
    assert torch.equal(flash_attn_func(q, k, v, softmax_scale=0.7)[:, 1::3], calm[:, 1::3])
