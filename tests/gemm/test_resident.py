"""A lone token's GEMM on weights in shared memory, in every kind of format."""

import pytest
import torch
from kernel_checks import (
    BF16,
    DEFAULT,
    F16,
    F32,
    FP4_ENCODINGS,
    assert_right,
    fp8,
    in_poison,
    integer,
    name,
    random_in_poison,
    random_weight,
)

from dqgemm.experts.router import Router
from dqgemm.gemm.activations import output_width
from dqgemm.gemm.cuda import linked, resident
from dqgemm.quant import dequantize, empty_packed
from dqgemm.quant.shards import stack
from dqgemm.runtime import device_facts, typical_device

ENCODINGS = [
    DEFAULT,
    integer(scale_dtype=F16, has_zeros=False, span=64),
    integer(scale_dtype=F32, span=32),
    integer(bits=8, span=0),
    fp8(),
    *FP4_ENCODINGS[::2],
]


@pytest.fixture
def hopper():
    if not linked.has_kernels(BF16, device_facts(0)):
        pytest.skip("only Hopper has this kernel")


def assert_runs_right(n, k, encoding, activation, has_norm, has_extras):
    packed, (out, around) = random_weight(n, k, encoding), in_poison(1, output_width(n, activation), BF16, margin=0)
    x, gain = (random_in_poison(1, k, BF16, margin=0) for _ in range(2))
    bias, residual = (torch.randn(n, device="cuda"), out.normal_().clone()) if has_extras else (None, None)
    exact = (x.mul_(0.1) * gain) * (x.double().square().mean(1, keepdim=True) + 0.01).rsqrt() if has_norm else x
    assert resident.can_run(packed, activation, BF16, device_facts(0))
    torch.cuda.synchronize()  # the kernel reads its weights without waiting

    resident.run(
        resident.Unnormed(x, gain, 0.01) if has_norm else x, packed, bias, activation, out if has_extras else None, out
    )
    assert_right(out, exact, packed, bias, activation, residual, rounds_weights=False)
    assert around.isfinite().sum() == out.numel()


@pytest.mark.gpu
@pytest.mark.parametrize("encoding", ENCODINGS, ids=name)
@pytest.mark.parametrize(("n", "k", "activation"), [(64, 128, None), (2240, 2688, "gelu"), (8960, 640, "swiglu")])
def test_formats(hopper, encoding, n, k, activation):
    assert_runs_right(n, k, encoding, activation, has_norm=True, has_extras=True)


@pytest.mark.gpu
@pytest.mark.parametrize("has_extras", [False, True])
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize(
    ("n", "k", "activation"),
    [(12288, 2048, "swiglu"), (5120, 2048, None), (192, resident.MOST_COLUMNS - 2048, None), (28800, 384, "relu2")],
)
def test_shapes(hopper, n, k, activation, has_norm, has_extras):
    assert_runs_right(n, k, DEFAULT, activation, has_norm, has_extras)


@pytest.mark.gpu
@pytest.mark.parametrize("encoding", ENCODINGS[:-1], ids=name)
@pytest.mark.parametrize(("n", "k", "top_k"), [(2048, 768, 6), (2240, 128, 7), (64, 128, 32)])
def test_adding_experts(hopper, encoding, n, k, top_k):
    """Straight after the router, it starts before its choices are written, and so first guesses them wrongly."""
    down, experts = stack([random_weight(n, k, encoding) for _ in range(33)]), 33
    assert resident.can_add_experts(down, experts, top_k, BF16, device_facts(0))
    x, *gates = torch.randn(1 + experts, 1, 32768, device="cuda", dtype=BF16) / 16
    router, hidden = Router(torch.cat(gates), top_k, False), random_in_poison(top_k, k, BF16, margin=0)
    residual, around = in_poison(1, n, BF16, margin=0)
    before, graph = residual.normal_().double(), torch.cuda.CUDAGraph()
    resident.add_experts(hidden.data_ptr(), down, experts, *router(x), residual.clone())
    with torch.cuda.graph(graph):
        choices, shares = router(x)
        resident.add_experts(hidden.data_ptr(), down, experts, choices, shares, residual)
    choices.fill_(-7)
    graph.replay()

    terms = dequantize(down).view(experts, n, k)[choices[0]].double() * hidden[:, None] * shares[0, :, None, None]
    exact = before + terms.sum((0, 2))
    allowed = 0.51 * torch.finfo(BF16).eps * exact.abs() + 2.0**-19 * terms.abs().sum((0, 2))
    assert ((residual - exact).abs() <= allowed).all()
    assert around.isfinite().sum() == n


@pytest.mark.parametrize(
    ("n", "k", "can"),
    [
        (12288, 2048, True),
        (28672, 4096, False),
        (64, 14336, False),
        (64, 200, False),
        (40, 128, False),
        (65536, 128, False),
    ],
)
def test_takes_only_whole_steps_that_fit(n, k, can):
    packed = empty_packed(n, k, 4, 128, False, BF16, "meta")
    assert resident.can_run(packed, None, BF16, typical_device("sm_90a")) == can
    assert not resident.can_run(packed, None, F16, typical_device("sm_90a"))
    assert not resident.can_run(packed, None, BF16, typical_device("sm_80"))
