"""Every kind of expert, in every weight format: biases, clamped gates, no gate, and routing weights on the input."""

import math

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import BF16, DEFAULT, F16, F32, fp4, fp8, integer, name, random_weight

from dqgemm.experts.mixture import Mixture
from dqgemm.experts.operators import run_experts
from dqgemm.gemm.activations import Gate, activate, is_gated
from dqgemm.gemm.checks import check_experts_activation
from dqgemm.quant.formats import Mxfp4, Nvfp4
from dqgemm.quant.shards import stack
from tests.gemm.reference import reference_experts
from tests.layers import assert_close

EXPERTS, HIDDEN, INTERMEDIATE = 5, 136, 72
# The limits are low enough for a third of the sums to reach them.
KINDS = {
    "gpt-oss": {"gate": Gate(input_limit=0.5, up_limit=1.0, up_offset=1.0, slope=1.702), "has_biases": True},
    "clamped-output": {"activation": "geglu", "gate": Gate(output_limit=0.4, up_limit=1.0)},
    "weights-on-input": {"weights_on_input": True, "has_biases": True},
    "no-gate": {"activation": "relu2", "has_biases": True},
}


def random_mixture(
    device, encoding=DEFAULT, activation="swiglu", has_biases=False, sizes=(HIDDEN, INTERMEDIATE), **rest
):
    (hidden, intermediate), halves = sizes, 1 + is_gated(activation)
    gate_up = stack([random_weight(intermediate, hidden, encoding, device=device) for _ in range(halves * EXPERTS)])
    down = stack([random_weight(hidden, intermediate, encoding, device=device) for _ in range(EXPERTS)])
    if has_biases:
        rest["gate_up_bias"] = torch.randn(EXPERTS, halves * intermediate, device=device).to(encoding.input)
        rest["down_bias"] = torch.randn(EXPERTS, hidden, device=device)
    return Mixture(gate_up, down, activation, **rest)


def routed(tokens, device, dtype=BF16, hidden=HIDDEN):
    weights, index = torch.randn(tokens, EXPERTS, device=device).softmax(-1).topk(2)
    return torch.randn(tokens, hidden, device=device).to(dtype), index, weights


def assert_right(mixture, x, index, weights):
    got = run_experts(x, mixture, index, weights)
    assert_close(got, reference_experts(x, mixture, index, weights), roundings=2)  # the hidden activations are one


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("encoding", [DEFAULT, fp8(), fp4(Mxfp4), fp4(Nvfp4, F16)], ids=name)
def test_kinds_and_formats(backend, kind, encoding):
    mixture = random_mixture(backend, encoding, **KINDS[kind])
    for tokens in (1, 7, 150):
        assert_right(mixture, *routed(tokens, backend, encoding.input))


@pytest.mark.parametrize("kind", KINDS)
def test_odd_sizes_and_absent_experts(backend, kind):
    x, index, weights = routed(9, backend, hidden=67)
    index[0], index[1, 0] = EXPERTS, -1
    assert_right(random_mixture(backend, sizes=(67, 131), **KINDS[kind]), x, index, weights)


def test_the_clamped_gate_is_that_of_gpt_oss():
    gate, up = (y := 5 * torch.randn(100, 8, dtype=torch.float64)).chunk(2, -1)
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    ours = activate(y, "swiglu", Gate(input_limit=7, up_limit=7, up_offset=1, slope=1.702))
    torch.testing.assert_close(ours, (up + 1) * gate * torch.sigmoid(1.702 * gate))
    torch.testing.assert_close(activate(y, "relu2"), F.relu(y) ** 2)


def test_a_limit_does_not_hide_a_nan(backend):
    mixture, (x, index, weights) = random_mixture(backend, **KINDS["gpt-oss"]), routed(9, backend)
    x[4, 0] = math.nan
    assert run_experts(x, mixture, index, weights).isnan().all(1).nonzero().tolist() == [[4]]


@pytest.mark.parametrize("kind", [*KINDS, None])
def test_gradients(kind):
    mixture, (x, index, weights) = random_mixture("cpu", integer(F32), **KINDS.get(kind, {})), routed(9, "cpu", F32)
    leaves = [tensor.requires_grad_() for tensor in (x, weights, *mixture.biases) if tensor is not None]
    grad = torch.randn(x.shape)
    got = torch.autograd.grad(run_experts(x, mixture, index, weights), leaves, grad)
    expected = torch.autograd.grad(reference_experts(x, mixture, index, weights), leaves, grad.double())
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_compiles_whole(device):
    mixture, inputs = random_mixture(device, fp4(Mxfp4), **KINDS["gpt-oss"]), routed(9, device)

    def block(x, index, weights):
        return run_experts(x, mixture, index, weights)

    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(*inputs), block(*inputs))


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_follows_the_routing(family, kind, tokens):
    mixture, (x, index, weights) = random_mixture("cuda", fp4(Mxfp4), **KINDS[kind]), routed(tokens, "cuda")
    run_experts(x, mixture, index, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run_experts(x, mixture, index, weights)
    for tensor, new in zip((x, index, weights), routed(tokens, "cuda"), strict=True):
        tensor.copy_(new)
    graph.replay()
    assert_close(replayed, reference_experts(x, mixture, index, weights), roundings=2)


def test_a_bias_of_another_shape_raises():
    mixture, (x, index, weights) = random_mixture("cpu"), routed(3, "cpu")
    with pytest.raises(ValueError, match=r"bias must have shape \[5, 136\]"):
        run_experts(x, mixture._replace(down_bias=torch.zeros(HIDDEN)), index, weights)


@pytest.mark.parametrize(
    ("activation", "gate", "message"),
    [
        ("relu2", Gate(up_limit=7), "has no gate"),
        ("geglu", Gate(slope=2), "only swiglu"),
        ("swiglu", Gate(input_limit=math.nan), "no NaN"),
    ],
)
def test_a_gate_that_cannot_apply_raises(activation, gate, message):
    with pytest.raises(ValueError, match=message):
        check_experts_activation(activation, gate)
