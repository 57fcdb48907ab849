"""Every tile on the GPU, with more tiles than SMs, whether or not the planner would pick it for the workload."""

from functools import partial

import pytest
import torch

from dqgemm import attention
from dqgemm.attention import cuda
from dqgemm.attention.cuda.plan import plan_with
from dqgemm.attention.cuda.tiles import Variant
from dqgemm.attention.cuda.variants import tiles_of
from dqgemm.runtime import clear_plans, device_facts
from tests.attention.reference import Answer, assert_attends
from tests.attention.tensors import offsets

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("features", [64, 128, 256])
def test_many_tiles(features, family, monkeypatch):
    q = torch.randn(2, 1100, 24, features, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, 2, 1300, 12, features, device="cuda", dtype=torch.bfloat16)
    for tile in tiles_of(Variant(q.dtype, features, features), device_facts(0), family == "multistage"):
        monkeypatch.setattr(
            cuda.backend, "plan", lambda workload, device, _, tile=tile: plan_with(tile, workload, device)
        )
        clear_plans()
        for options in ({"causal": False}, {"causal": True}, {"window_size": (400, 30)}):
            out, lse = attention.flash_attn_func(q, k, v, return_lse=True, **options)
            for r in range(len(q)):
                assert_attends(Answer(out[r], lse[r], None), q[r], k[r], v[r], **options)
            assert all(torch.equal(attention.flash_attn_func(q, k, v, **options), out) for _ in range(5))


def test_many_latent_requests(family):
    """The short requests end at every place in the ring of stages. A few, far apart, are long enough to be split."""
    lengths = [6000 if r % 49 == 2 else 2 * r for r in range(150)]
    q = torch.randn(len(lengths), 128, 576, device="cuda", dtype=torch.bfloat16)
    k = torch.randn(sum(lengths), 1, 576, device="cuda", dtype=torch.bfloat16)
    order = torch.randperm(len(k), device="cuda", dtype=torch.int32)
    call = partial(attention.decode_attention, q, k, k[..., :512], offsets(lengths, "cuda"), order)
    out = call()
    for r, own in enumerate(k[order].split(lengths)):
        # The heads stand as queries, so that the reference does not copy the keys for each.
        assert_attends(Answer(out[r, :, None]), q[r, :, None], own, own[..., :512])
    assert all(torch.equal(call(), out) for _ in range(5))
