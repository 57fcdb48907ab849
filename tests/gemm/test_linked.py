"""GEMMs that share a norm between them, on every tile and split that a plan can have."""

import pytest
import torch
from kernel_checks import BF16, DEFAULT, FP4_ENCODINGS, assert_right, fp8, in_poison, integer, name, random_weight

from dqgemm.gemm.cuda import linked
from dqgemm.gemm.cuda.problem import Gemm
from dqgemm.runtime import clear_plans, device_facts, typical_device

pytestmark = pytest.mark.gpu
EPSILON = 0.01


def variants():
    hopper = typical_device("sm_90a")
    yield from ((tile, DEFAULT) for tile in linked.tiles(DEFAULT, hopper))
    for position, encoding in enumerate((fp8(), *FP4_ENCODINGS[::2], integer(bits=8, span=0), integer(span=32))):
        yield from ((tile, encoding) for tile in linked.tiles(encoding, hopper)[position::5])


@pytest.fixture(params=list(variants()), ids=lambda variant: "-".join(map(name, variant)))
def each_plan(request, monkeypatch):
    """Gives a random weight once for each of the tile's plans, which `linked.run` then follows."""
    tile, encoding = request.param
    if not linked.has_kernels(BF16, device_facts(0)):
        pytest.skip("only Hopper has these kernels")

    def each_plan(n, k, tokens, activation=None):
        packed = random_weight(n, k, encoding)
        for plan in tile.plans(Gemm(packed.format, BF16, tokens, activation), device_facts(0)):
            monkeypatch.setattr(linked, "plan", lambda *_, plan=plan: plan)
            clear_plans()
            yield packed

    yield each_plan
    clear_plans()


def poisoned(rows, columns):
    return in_poison(rows, columns, BF16, margin=0)


@pytest.mark.parametrize("tokens", [1, 61])
def test_starting_a_norm(each_plan, tokens, monkeypatch):
    make = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **options: make(*args, **options).fill_(torch.nan))
    x, (gain, bias) = poisoned(tokens, 1216)[0].normal_(), torch.randn(2, 448, device="cuda", dtype=BF16)
    for packed in each_plan(448, 1216, tokens):
        out, around = poisoned(tokens, 448)
        residual = out.normal_().clone()
        weighted, squares, _ = linked.run(x, packed, bias, None, out, out, linked.NextNorm(gain, EPSILON))
        assert_right(out, x, packed, bias, None, residual)
        assert around.isfinite().sum() == out.numel()
        assert torch.equal(weighted, out * gain)
        torch.testing.assert_close(
            squares.double(), out.double().view(tokens, 7, 64).square().sum(2), rtol=1e-6, atol=0
        )


@pytest.mark.parametrize(("tokens", "activation"), [(1, None), (61, None), (13, "swiglu")])
def test_finishing_a_norm(each_plan, tokens, activation):
    """The tokens' factors lie far apart, and a token has more sums of squares than its lanes read at once."""
    weighted, bias = poisoned(tokens, 4416)[0].normal_(), torch.randn(384, device="cuda", dtype=BF16)
    squares = in_poison(tokens, 69, torch.float32, margin=0)[0].uniform_()
    squares *= 4.0 ** torch.randint(-4, 8, (tokens, 1), device="cuda")
    normed = weighted * (squares.double().sum(1, keepdim=True) / 4416 + EPSILON).rsqrt()
    for packed in each_plan(384, 4416, tokens, activation):
        out, around = poisoned(tokens, 192 if activation else 384)
        linked.run(linked.HalfNormed(weighted, squares, EPSILON), packed, bias, activation, None, out)
        assert_right(out, normed, packed, bias, activation)
        assert around.isfinite().sum() == out.numel()
