import pytest
import torch
from kernel_checks import BF16, F16, in_poison, random_in_poison

from dqgemm.decoder.attention import Attention, Batch
from dqgemm.decoder.families import FAMILIES
from dqgemm.decoder.kernels import WIDEST, Norm
from dqgemm.experts import cuda
from dqgemm.experts.router import Router
from dqgemm.gemm.cuda.resident import Unnormed
from tests.decoder.models import quantized
from tests.experts.test_mixture import KINDS, random_mixture, routed
from tests.gemm.reference import reference_experts
from tests.layers import assert_close, randn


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


@pytest.mark.parametrize("dtype", [BF16, F16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["llama", "gpt-oss", "phi3"])
def test_attention_step_on_the_cpu(name, dtype):
    """Against the general kernel in float32. The cache holds NaN wherever no token is."""
    module, lengths = quantized(name).model.layers[0].self_attn, torch.tensor([0, 63, 64, 127], dtype=torch.int32)
    angles = torch.rand(128, 24 if name == "phi3" else 32) * 7
    batch, qkv = Batch(lengths, torch.randperm(8).int().view(4, 2)), torch.randn(4, 512).to(dtype)
    family, rotary = FAMILIES[type(module).__name__.replace("Attention", "ForCausalLM")], (angles.cos(), angles.sin())
    ours = Attention(module, family, tuple(table.to(dtype) for table in rotary), 8, None)
    exact = Attention(module, family, tuple(table.float() for table in ours.rotary), 8, None)
    for half, exact_half in zip(ours.cache, exact.cache, strict=True):
        is_empty = (torch.arange(128) >= lengths[:, None]).view(4, 2, 64, 1, 1)
        half[batch.pages] = torch.randn(4, 2, 64, 2, 64).masked_fill(is_empty, torch.nan).to(dtype)
        exact_half.copy_(half)

    got, expected = ours._step_on_cpu(qkv, batch), exact._attend(qkv.float(), batch)
    rounding = max(0.51 * torch.finfo(dtype).eps, 1e-6)
    torch.testing.assert_close(got.float(), expected, rtol=rounding, atol=rounding)  # atol: the new key is rounded
    for half, exact_half in zip(ours.cache, exact.cache, strict=True):
        torch.testing.assert_close(half.float(), exact_half, rtol=rounding, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "width", "top_k"), [(1, 128, 2048, 8), (19, 5, 72, 5), (300, 333, 264, 32), (8, 1, 8, 1)]
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_router(device, dtype, normalized, tokens, experts, width, top_k, has_bias):
    x, weight = (randn(rows, width, device=device, dtype=dtype) / width**0.2 for rows in (tokens, experts))
    bias = torch.randn(experts, device=device) * has_bias
    choices, weights = Router(weight, top_k, normalized, bias if has_bias else None)(x)
    shares = (x.double() @ weight.double().T + bias).softmax(-1)
    best = shares.topk(top_k).values
    assert (choices.sort().values.diff() > 0).all()
    torch.testing.assert_close(shares.gather(1, choices.long()), best, rtol=2e-5, atol=0)
    torch.testing.assert_close(weights.double(), best / best.sum(1, True) if normalized else best, rtol=2e-5, atol=0)


def test_router_gives_equal_experts_one_place_each(device):
    choices, weights = Router(randn(70, 64, device=device), 32, True)(randn(2, 64, device=device) * 0)
    assert [len(row.unique()) for row in choices] == [32, 32]
    torch.testing.assert_close(weights, torch.full_like(weights, 1 / 32))


def test_router_passes_nan_on_to_that_token_alone(device):
    router, x = Router(randn(8, 64, device=device), 2, True), randn(3, 64, device=device)
    x[1, 5] = torch.nan
    _, weights = router(x)
    assert weights.isnan().all(1).tolist() == [False, True, False]


@pytest.fixture
def poisoned_outputs(monkeypatch):
    make = torch.Tensor.new_empty

    def poisoned(*args, **options):
        made = make(*args, **options)
        return made.fill_(torch.nan if made.is_floating_point() else 255)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts", "width"), [(1, 128, 2048), (61, 32, 2880), (13, 5, 72), (9, 333, 4416)])
def test_router_does_the_norm(tokens, experts, width, poisoned_outputs):
    """The tokens' factors lie far apart."""
    weight, gain = (randn(experts + 1, width, device="cuda") / 2).split(experts)
    router = Router(weight / width**0.5, 4, False, torch.randn(experts, device="cuda"))
    x = random_in_poison(tokens, width, BF16, margin=0).mul_(4.0 ** torch.randint(-3, 4, (tokens, 1), device="cuda"))
    normed, choices, weights = router.with_norm(Unnormed(x, gain, 0.01))

    exact = (x * gain) * (x.double().square().mean(1, keepdim=True) + 0.01).rsqrt()
    torch.testing.assert_close(normed.double(), exact, rtol=0.51 * torch.finfo(BF16).eps, atol=0)
    shares = (exact @ router.weight.double().T + router.bias).softmax(-1)
    for got in (shares.gather(1, choices.long()), weights.double()):
        torch.testing.assert_close(got, shares.topk(4).values, rtol=2e-5, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width"), [(1, 704), (61, 67)])
def test_experts_add_to_the_residual(tokens, width):
    mixture = random_mixture("cuda", sizes=(width, 72), **KINDS["gpt-oss"])
    (x, *routing), (residual, around) = routed(tokens, "cuda", hidden=width), in_poison(tokens, width, BF16, margin=0)
    exact = residual.normal_().double() + reference_experts(x, mixture, *routing)
    assert cuda.run(x, mixture, *routing, residual) is residual
    assert_close(residual, exact, roundings=2)
    assert around.isfinite().sum() == residual.numel()
