"""The experts' backward pass and their low-rank updates, both of which run on tiles."""

import pytest
import torch
from kernel_checks import BF16, DEFAULT, F16, F32, fp4, fp8, integer, name

from dqgemm.experts import adapted, backward, tiles
from dqgemm.experts.adapted import Update
from dqgemm.experts.operators import run_experts
from dqgemm.experts.tiles import Tiles
from dqgemm.gemm.activations import activate
from dqgemm.quant import to_device
from dqgemm.quant.formats import Mxfp4, Nvfp4
from tests.experts.test_mixture import EXPERTS, KINDS, random_mixture, routed
from tests.layers import captured

SIZES = (67, 131)  # neither is aligned in any way


def random_updates(mixture, device):
    """Two adapters on gate_up, and one on down."""
    hidden, inner = mixture.hidden_size, mixture.intermediate_size
    shapes = (mixture.halves * inner, hidden), (hidden, inner)
    return [
        Update(stack, *(torch.randn(EXPERTS, *size, device=device) / 8 for size in ((rows, rank), (rank, columns))))
        for stack, rank in ((0, 3), (0, 1), (1, 4))
        for rows, columns in [shapes[stack]]
    ]


def exact(x, mixture, index, weights, updates):
    """In float64, with every token through every expert."""
    stacks = [torch.stack(each).double() for each in zip(*map(mixture.dequantize_expert, range(EXPERTS)), strict=True)]
    for stack, left, right in updates:
        stacks[stack] = stacks[stack] + left.double() @ right.double()
    first, second = (0 if bias is None else bias.double()[:, None, None] for bias in mixture.biases)
    inputs, shares = x.double()[:, None].expand(-1, index.size(1), -1), weights.double()[..., None]
    if mixture.weights_on_input:
        inputs, shares = inputs * shares, 1
    hidden = activate(torch.einsum("tkh,eih->etki", inputs, stacks[0]) + first, mixture.activation, mixture.gate)
    is_chosen = index == torch.arange(EXPERTS, device=x.device)[:, None, None]
    return ((torch.einsum("etki,ehi->etkh", hidden, stacks[1]) + second) * shares * is_chosen[..., None]).sum((0, 2))


def results(run, grad, x, mixture, index, weights, updates):
    """The result and every gradient."""
    factors = [factor for update in updates for factor in update[1:]]
    leaves = [tensor.requires_grad_() for tensor in (x, weights, *mixture.biases, *factors) if tensor is not None]
    y = run(x, mixture, index, weights, updates)
    return y.detach(), *torch.autograd.grad(y, leaves, grad.to(y.dtype))


def assert_right(tolerance, x, *rest):
    grad = torch.randn_like(x)
    for got, wanted in zip(results(run_experts, grad, x, *rest), results(exact, grad, x, *rest), strict=True):
        assert (got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(1, 8, 128), (3, 2, 1), (50, 3, 7), (700, 2, 5), (9, 4, 1500)]
)
def test_each_pair_has_one_row_in_a_tile_of_its_expert(device, tokens, top_k, experts):
    height, _ = tiles.tile_shape(tokens, top_k, experts)
    pairs = torch.arange(tokens * top_k).view(tokens, top_k)
    routings = (
        torch.randint(-1, experts + 1, pairs.shape),
        torch.full(pairs.shape, experts - 1, dtype=torch.int32),
        torch.full(pairs.shape, 2**32),
        (pairs // (height + 1)).clamp(max=experts - 1),  # each expert just overflows a tile
        pairs.clamp(max=experts - 1),
    )
    for index in routings:
        owners, rows = (tensor.cpu() for tensor in Tiles.of(index.to(device), experts))
        is_real = rows < index.numel()
        assert torch.equal(rows[is_real].sort().values, pairs[(index >= 0) & (index < experts)])
        assert torch.equal(index.flatten()[rows[is_real]].long(), owners[:, None].expand_as(rows)[is_real])
        assert owners.min() >= 0 and owners.max() < experts and rows.max() <= index.numel()


@pytest.mark.parametrize("has_updates", [False, True])
@pytest.mark.parametrize("kind", [*KINDS, None])
def test_gradients_over_several_batches(monkeypatch, kind, has_updates):
    monkeypatch.setattr(tiles, "CPU_BATCH_ELEMENTS", 50_000 if has_updates else 400_000)
    mixture = random_mixture("cpu", integer(F32), sizes=SIZES, **KINDS.get(kind, {}))
    x, index, weights = routed(150, "cpu", F32, SIZES[0])
    index[index == 1], index[:120, 0], index[0], index[1, 0] = 0, 3, EXPERTS, -1
    assert_right(1e-5, x, mixture, index, weights, random_updates(mixture, "cpu") if has_updates else [])


@pytest.mark.parametrize("has_updates", [False, True])
@pytest.mark.parametrize(
    ("kind", "encoding"),
    [(None, DEFAULT), ("gpt-oss", fp4(Mxfp4)), ("weights-on-input", fp4(Nvfp4, F16)), ("no-gate", fp8())],
    ids=lambda value: name(value) if hasattr(value, "codec") else value,
)
def test_gradients_in_16_bits(monkeypatch, device, kind, encoding, has_updates):
    """The CPU is made to multiply in 16 bits, as a GPU does."""
    for module in (adapted, backward):
        monkeypatch.setattr(module, "compute_dtype", lambda x: x.dtype)
    monkeypatch.setattr(tiles, "GPU_BATCH_ELEMENTS", 100_000)
    mixture = random_mixture(device, encoding, sizes=SIZES, **KINDS.get(kind, {}))
    # Rounding would take a few sums to the other side of a gate's limit, where their gradient is all or nothing.
    mixture = mixture._replace(gate=mixture.gate._replace(input_limit=torch.inf, up_limit=torch.inf))
    tolerance = 3 * torch.finfo(encoding.input).eps
    for tokens in (16, 150):  # with fewer, a gradient is a few sums whose terms may cancel
        x, index, weights = routed(tokens, device, encoding.input, SIZES[0])
        index[0, 0] = -1
        updates = random_updates(mixture, device) if has_updates else []
        assert_right(tolerance, x, mixture, index, weights.to(encoding.input), updates)


def test_no_value_is_read_on_the_host():
    """Meta tensors have none."""
    mixture = random_mixture("cpu", **KINDS["gpt-oss"])
    weights = {field: to_device(getattr(mixture, field), "meta") for field in ("gate_up", "down")}
    mixture = mixture._replace(**weights, gate_up_bias=mixture.gate_up_bias.to("meta"), down_bias=None)
    x, index, shares = (tensor.to("meta") for tensor in routed(40, "cpu"))
    assert backward.gradients(x, x, mixture, index, shares).x.shape == x.shape
    assert results(run_experts, x, x, mixture, index, shares, random_updates(mixture, "meta"))[1].shape == x.shape


@pytest.mark.parametrize("has_updates", [False, True])
def test_an_empty_batch_has_zero_gradients(device, has_updates):
    mixture, (x, *routing) = random_mixture(device, **KINDS["gpt-oss"]), routed(0, device)
    updates = random_updates(mixture, device) if has_updates else []
    y = run_experts(
        x.requires_grad_(), mixture._replace(down_bias=mixture.down_bias.requires_grad_()), *routing, updates
    )
    y.sum().backward()
    assert x.grad.shape == x.shape and not mixture.down_bias.grad.any()


def test_updates_keep_no_dequantized_weight_for_the_backward_pass(device):
    mixture, (x, index, weights) = random_mixture(device), routed(4, device)
    updates, sizes = random_updates(mixture, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()) or tensor, lambda t: t):
        results(run_experts, x.detach(), x, mixture, index, weights, updates)
    assert 0 < max(sizes) < mixture.hidden_size * mixture.intermediate_size


def test_updates_compile(device):
    mixture, (x, index, weights) = random_mixture(device, **KINDS["no-gate"]), routed(9, device)
    inputs = torch.randn_like(x), x, mixture, index, weights, random_updates(mixture, device)
    compiled = torch.compile(run_experts, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, *inputs), results(run_experts, *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("has_updates", [False, True])
def test_a_graph_of_both_passes_follows_the_routing(has_updates):
    """Capturing fails if anything waits for the GPU."""
    mixture, (x, index, weights) = random_mixture("cuda", **KINDS["gpt-oss"]), routed(40, "cuda", BF16)
    inputs = torch.randn_like(x), x, mixture, index, weights, random_updates(mixture, "cuda") if has_updates else []
    graph, replayed = captured(lambda: results(run_experts, *inputs))
    for routing in (routed(40, "cuda")[1], torch.tensor(4), torch.tensor(-1)):
        index.copy_(routing)
        graph.replay()
        torch.testing.assert_close(replayed, results(run_experts, *inputs))
