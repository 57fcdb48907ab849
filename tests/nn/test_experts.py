import math

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import in_poison

import dqgemm
from dqgemm import QuantExperts
from dqgemm.experts import cpu as experts_cpu
from dqgemm.experts import cuda as experts_cuda
from dqgemm.experts.mixture import Mixture
from dqgemm.experts.router import Router
from tests.gemm.reference import reference_experts
from tests.layers import BF16, Wrapped, assert_close, captured, negative_view, randn

EXPERTS, HIDDEN, INTERMEDIATE = 6, 136, 72


def float_weights(device="cpu", hidden=HIDDEN, intermediate=INTERMEDIATE, experts=EXPERTS):
    gate_up = randn(experts, 2 * intermediate, hidden, device=device) / hidden**0.5
    return gate_up, randn(experts, hidden, intermediate, device=device) / intermediate**0.5


def routed(tokens, device="cpu", hidden=HIDDEN, dtype=BF16):
    """x, top_k_index and top_k_weights."""
    weights, index = torch.randn(tokens, EXPERTS).softmax(-1).topk(2)
    weights /= weights.sum(-1, keepdim=True)
    return randn(tokens, hidden, device=device, dtype=dtype), index.to(device), weights.to(device)


def expected(layer, x, index, weights):
    return reference_experts(x, Mixture(*layer.packed, layer.activation), index, weights)


def assert_right(layer, *inputs):
    y = layer(*inputs)
    assert y.dtype == inputs[0].dtype
    assert_close(y, expected(layer, *inputs), roundings=2)  # the hidden activations are rounded too


@pytest.fixture
def layer(device):
    return QuantExperts.from_float(*float_weights(device))


@pytest.mark.parametrize(("bits", "group_size", "symmetric"), [(4, 128, False), (4, 32, True), (8, -1, False)])
def test_each_expert_is_quantized_as_a_linear_layer_would_be(bits, group_size, symmetric):
    weights = float_weights()
    layer = QuantExperts.from_float(*weights, bits, group_size, symmetric)
    for got, stack in zip(layer.dequantize(), weights, strict=True):
        each = [dqgemm.dequantize(dqgemm.quantize(weight, bits, group_size, symmetric)) for weight in stack]
        assert torch.equal(got, torch.stack(each))
    assert_right(layer, *routed(5))


def test_computes_a_weighted_sum_of_gated_mlps():
    layer, (x, index, weights) = QuantExperts.from_float(*float_weights()), routed(5, dtype=torch.float32)
    gate_up, down = (stack.double()[index] for stack in layer.dequantize())
    gate, up = torch.einsum("tkih,th->tki", gate_up, x.double()).chunk(2, dim=-1)
    assert_close(layer(x, index, weights), torch.einsum("tkhi,tki,tk->th", down, F.silu(gate) * up, weights.double()))


@pytest.mark.parametrize("tokens", [1, 7, 200])
def test_matches_the_reference_and_repeats(layer, device, tokens):
    inputs = routed(tokens, device)
    assert_right(layer, *inputs)
    assert torch.equal(layer(*inputs), layer(*inputs))


@pytest.mark.parametrize("activation", ["geglu", "geglu_tanh"])
def test_other_activations(device, activation):
    assert_right(QuantExperts.from_float(*float_weights(device), activation=activation), *routed(7, device))


@pytest.mark.parametrize(("hidden", "intermediate"), [(67, 131), (128, 64), (3, 1)])
def test_any_sizes(device, hidden, intermediate):
    assert_right(QuantExperts.from_float(*float_weights(device, hidden, intermediate)), *routed(7, device, hidden))


def test_skewed_routing(layer, device):
    x, index, weights = routed(200, device)
    index[:, 0], index[:190, 1] = EXPERTS - 1, EXPERTS - 1
    assert_right(layer, x, index, weights)


def test_experts_without_tokens_do_not_touch_the_result(layer, device):
    x, index, weights = routed(7, device)
    index = index % 2 * 3 + 1
    before = layer(x, index, weights)
    for packed in layer.packed:
        packed.records.unflatten(0, (EXPERTS, -1))[[0, 2, 3, 5]] = 0xFF  # NaN scales
    assert torch.equal(layer(x, index, weights), before)


def test_an_index_that_names_no_expert_contributes_nothing(layer, device):
    x, index, weights = routed(7, device)
    index[0], index[1, 0], index[2, 1] = EXPERTS, -1, 2**32
    assert not layer(x, index, weights)[0].any()
    assert_right(layer, x, index, weights)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("choices", [[5], [3, 0, 3], [-1, 2, 12, 5], [11, 4, 0, 2, 5, 3, 9, 8, -1, 7], [2, -1, 5] * 6])
@pytest.mark.parametrize(("hidden", "intermediate"), [(HIDDEN, INTERMEDIATE), (67, 131), (2048, 768)])
def test_a_lone_token_gives_the_same_bits_unsorted(family, monkeypatch, hidden, intermediate, choices, index_dtype):
    layer = QuantExperts.from_float(*float_weights("cuda", hidden, intermediate, experts=12))
    index, weights = torch.tensor([choices], dtype=index_dtype, device="cuda"), torch.rand(1, len(choices)).cuda()
    aligned, unaligned = (in_poison(1, hidden, BF16, margin)[1][:1, margin:-margin] for margin in (8, 1))
    unaligned.copy_(aligned.normal_())
    prepare, prepared = experts_cuda.prepare, []
    with monkeypatch.context() as spying:
        spying.setattr(experts_cuda, "prepare", lambda *args: prepared.append(prepare(*args)) or prepared[-1])
        assert torch.equal(layer(aligned, index, weights), layer(unaligned, index, weights))
    assert [steps.dispatch is None for steps in prepared] == [hidden % 8 == 0 and len(choices) <= 12, False]
    assert_right(layer, aligned, index, weights)


@pytest.mark.parametrize("tokens", [1, 7])
def test_choices_written_by_the_kernel_before(family, tokens):
    """In a graph, the experts' first launch starts while the router still runs."""
    layer, x = QuantExperts.from_float(*float_weights("cuda")), routed(tokens, "cuda")[0]
    router = Router(randn(EXPERTS, HIDDEN, device="cuda", dtype=BF16) / HIDDEN**0.5, 2, True)
    graph, results = captured(lambda: [layer(x, *router(x)) for _ in range(4)])
    for _ in range(20):
        x.normal_()
        graph.replay()
        routing = router(x)
        torch.cuda.synchronize()
        assert all(torch.equal(y, layer(x, *routing)) for y in results)


def test_any_leading_shape_strides_and_routing_dtypes(layer, device):
    x, index, weights = routed(6, device)
    weights = weights.to(BF16)
    y = layer(x, index, weights)
    assert torch.equal(layer(*(t.T.contiguous().T for t in (x, index.int(), weights))), y)
    assert torch.equal(layer(*(t.view(2, 3, -1) for t in (x, index, weights))), y.view(2, 3, -1))
    assert_close(layer(x[0], index[0], weights[0]), y[0], roundings=2)


def test_empty_and_meta_batches_launch_nothing(layer, device, monkeypatch):
    for backend in (experts_cpu, experts_cuda):
        monkeypatch.setattr(backend, "run", lambda *_: pytest.fail("a kernel was launched"))
    assert layer(*routed(0, device)).shape == (0, HIDDEN)
    y = layer.to("meta")(*routed(3, "meta"))
    assert y.is_meta and y.shape == (3, HIDDEN)


def test_autocast(layer, device):
    x, index, weights = routed(7, device, dtype=torch.float32)
    with torch.autocast(device, dtype=BF16):
        y = layer(x, index, weights)
    assert torch.equal(y, layer(x.to(BF16), index, weights))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_the_tokens_and_the_router(layer, device, compiled):
    x, index, weights = routed(7, device, dtype=BF16 if device == "cuda" else torch.float32)
    index[0, 0], index[1] = EXPERTS, 2
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    grad, leaves = torch.randn_like(x), (x.requires_grad_(), weights.requires_grad_())
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    wanted = torch.autograd.grad(expected(layer, exact[0], index, exact[1]), exact, grad.double())
    for got, reference in zip(torch.autograd.grad(run(x, index, weights), leaves, grad), wanted, strict=True):
        assert_close(got.to(x.dtype), reference, roundings=2)  # the backward pass multiplies in the tokens' dtype


def test_compiles_with_dynamic_shapes(layer, device):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 7):
        inputs = routed(tokens, device)
        assert torch.equal(compiled(*inputs), layer(*inputs))


@pytest.mark.parametrize("tokens", [1, 7])
def test_a_graph_replays_with_new_routing(family, tokens):
    layer, (x, index, weights) = QuantExperts.from_float(*float_weights("cuda")), routed(tokens, "cuda")
    graph, y = captured(lambda: layer(x, index, weights))
    for routing in (routed(tokens)[1], torch.tensor(4), torch.tensor(-1), routed(tokens)[1]):
        index.copy_(routing)
        x.normal_()
        y.fill_(math.nan)
        graph.replay()
        assert torch.equal(y, layer(x, index, weights))
        assert_right(layer, x, index, weights)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda x: x[:, 1:], "x must have shape"),
        (0, torch.Tensor.double, "but is torch.float64"),
        (1, lambda index: index[1:], "a row for each token"),
        (1, torch.Tensor.float, "int32 or int64"),
        (1, lambda index: index.to("meta"), "top_k_index is on meta"),
        (2, lambda weights: weights[:, :1], "top_k_index's shape"),
        (2, torch.Tensor.long, "top_k_weights must be"),
    ],
)
def test_bad_inputs_raise(position, change, message):
    inputs = list(routed(3))
    inputs[position] = change(inputs[position])
    with pytest.raises((TypeError, ValueError), match=message):
        QuantExperts(EXPERTS, HIDDEN, INTERMEDIATE)(*inputs)


def test_bad_weights_raise():
    gate_up, down = float_weights()
    with pytest.raises(ValueError, match=r"\[E, 2I, H\]"):
        QuantExperts.from_float(gate_up, down.mT)
    with pytest.raises(ValueError, match="one of silu"):
        QuantExperts.from_float(gate_up, down, activation="tanh")
    down[3, 1, 1] = math.nan
    with pytest.raises(ValueError, match=r"down: .*NaN"):
        QuantExperts.from_float(gate_up, down)


@pytest.mark.parametrize("disguise", [Wrapped, negative_view])
@pytest.mark.parametrize("position", range(3))
def test_tensors_whose_memory_is_not_their_values(layer, device, position, disguise):
    inputs = routed(5, device)
    y = layer(*(disguise(tensor) if i == position else tensor for i, tensor in enumerate(inputs)))
    assert_close(y, expected(layer, *inputs), roundings=2)


def test_experts_made_under_inference_mode_give_input_gradients():
    weights, (x, *routing) = float_weights(), routed(5)
    with torch.inference_mode():
        made = QuantExperts.from_float(*weights)
    x.requires_grad_()
    got, usual = (torch.autograd.grad(f(x, *routing).sum(), x)[0] for f in (made, QuantExperts.from_float(*weights)))
    assert torch.equal(got, usual)
