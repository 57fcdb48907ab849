import pytest
import torch
from kernel_checks import BF16, F16

from dqgemm.decoder.kernels import WIDEST, Norm
from dqgemm.experts.router import Router
from tests.layers import randn


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(("groups", "width"), [(1, 8), (1, 576), (1, 8192), (1, 8200), (1, WIDEST), (10, 128)])
@pytest.mark.parametrize("adds", [False, True])
def test_norm(device, dtype, groups, width, adds):
    x_around, addend_around, out_around = torch.full((3, 7, groups * width + 16), torch.nan, dtype=dtype, device=device)
    x, addend, out = (around[1:-1, 8:-8] for around in (x_around, addend_around, out_around))
    for tensor in (x, addend):
        tensor.copy_(torch.randn(x.shape) * torch.tensor([0, 1e-3, 1, 30, 3000])[:, None])
    norm = Norm(randn(groups, width, device=device, dtype=dtype), 1e-5)
    total = x + addend if adds else x.clone()
    exact = torch.rms_norm(total.double().view(-1, groups, width), [width], eps=1e-5) * norm.gain

    norm(x, addend if adds else None, out)
    finfo = torch.finfo(dtype)
    torch.testing.assert_close(out.double(), exact.flatten(1), rtol=0.51 * finfo.eps, atol=finfo.tiny * finfo.eps)
    assert torch.equal(x, total)
    assert x_around.isfinite().sum() == out_around.isfinite().sum() == x.numel()
    assert torch.equal(norm(x, out=x), out)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "width", "top_k"), [(1, 128, 2048, 8), (19, 5, 72, 5), (300, 333, 264, 32), (8, 1, 8, 1)]
)
def test_router(device, dtype, normalized, tokens, experts, width, top_k):
    x, weight = (randn(rows, width, device=device, dtype=dtype) / width**0.2 for rows in (tokens, experts))
    choices, weights = Router(weight, top_k, normalized)(x)
    shares = (x.double() @ weight.double().T).softmax(-1)
    best = shares.topk(top_k).values
    assert (choices.sort().values.diff() > 0).all()
    torch.testing.assert_close(shares.gather(1, choices.long()), best, rtol=2e-5, atol=0)
    torch.testing.assert_close(weights.double(), best / best.sum(1, True) if normalized else best, rtol=2e-5, atol=0)


def test_router_gives_equal_experts_one_place_each(device):
    choices, weights = Router(randn(70, 64, device=device), 32, True)(randn(2, 64, device=device) * 0)
    assert [len(row.unique()) for row in choices] == [32, 32]
    torch.testing.assert_close(weights, torch.full_like(weights, 1 / 32))


def test_router_passes_nan_on_to_that_token_alone(device):
    x = randn(3, 64, device=device)
    x[1, 5] = torch.nan
    _, weights = Router(randn(8, 64, device=device), 2, True)(x)
    assert weights.isnan().all(1).tolist() == [False, True, False]
