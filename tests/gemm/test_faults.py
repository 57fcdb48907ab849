"""Ways in which quantized linear layers are known to go wrong."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import dqgemm
from dqgemm import QuantLinear
from dqgemm.gemm import cpu, cuda
from dqgemm.runtime import clear_plans
from tests.gemm.reference import reference_linear
from tests.layers import (
    BF16,
    IN,
    OUT,
    assert_close,
    assert_layer_is_right,
    assert_same_state,
    captured,
    randn,
    random_layer,
    random_packed,
)

FP16 = torch.float16
LONG = 8192  # with few output features, a GPU splits this K between thread blocks


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def layer_of(codes, scale, zero, device, dtype):
    """int4 codes that all share a scale and a zero point."""
    groups = (codes.shape[0], math.ceil(codes.shape[1] / 128))
    scales, zeros = torch.full(groups, scale, dtype=dtype), torch.full(groups, zero, dtype=torch.uint8)
    return QuantLinear.from_quantized(codes.to(torch.uint8), scales, zeros, bits=4, group_size=128).to(device)


@pytest.mark.parametrize(("in_features", "out_features"), [(10944, 64), (7392, 64), (256, 8), (1, 1)])
def test_shapes_need_not_fill_a_group_or_a_tile(device, in_features, out_features):
    assert_layer_is_right(random_layer(device, in_features, out_features), randn(3, in_features, device=device))


def test_shards_that_cut_through_groups_add_up_to_the_layer(device):
    width = 7392 // 4
    packed, x = random_packed(device, 64, 2 * width), randn(3, 2 * width, device=device)
    total = sum(
        dqgemm.linear(x[:, start : start + width], dqgemm.slice_columns(packed, start, start + width)).double()
        for start in (0, width)
    )
    assert_close(total.to(BF16), reference_linear(x, packed), roundings=2)


def test_scales_that_were_not_sharded_with_their_codes_are_refused():
    whole = dqgemm.quantize(randn(64, 512))
    with pytest.raises(ValueError, match="scales must have shape"):
        QuantLinear.from_quantized(whole.codes[:, :256], whole.scales, whole.zeros, bits=4, group_size=128)


def test_records_of_another_shape_never_reach_a_kernel(device):
    packed, x = random_packed(device, 64, 512), randn(3, 512, device=device)
    dqgemm.linear(x, packed)
    with pytest.raises(ValueError, match="records must have shape"):
        dqgemm.linear(x, packed._replace(records=packed.records[:, :2].clone()))


def test_an_expert_without_tokens_launches_nothing(device, monkeypatch):
    layer = random_layer(device)
    for backend in (cpu, cuda):
        monkeypatch.setattr(backend, "run", lambda *_: pytest.fail("a kernel was launched"))
    y = layer(randn(0, IN, device=device))
    assert (y.shape, y.dtype, y.device.type) == ((0, OUT), BF16, device)


LAYOUTS = {
    "padded rows": lambda base, rows: base[: rows * (IN + 8)].view(rows, -1)[:, :IN],
    "odd row stride": lambda base, rows: base[: rows * (IN + 1)].view(rows, -1)[:, :IN],
    "misaligned": lambda base, rows: base[1 : rows * IN + 1].view(rows, IN),
    "every other column": lambda base, rows: base[: rows * 2 * IN].view(rows, -1)[:, ::2],
    "transposed": lambda base, rows: base[: rows * IN].view(IN, rows).T,
    "one head of many": lambda base, rows: base[: rows * 2 * IN].view(2, rows // 2, 2, IN)[:, :, 1].transpose(0, 1),
}


@pytest.mark.parametrize("rows", [6, 300], ids=["decode", "prefill"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_input_reads_only_its_own_elements(device, layout, rows):
    x = LAYOUTS[layout](torch.full((rows * 2 * IN,), math.nan, device=device, dtype=BF16), rows)
    assert_layer_is_right(random_layer(device), x.normal_())


def test_expanded_input(device):
    assert_layer_is_right(random_layer(device), randn(IN, device=device).expand(6, IN))


def test_launches_go_to_the_current_stream(family):
    layer, x = random_layer("cuda"), randn(4, IN, device="cuda")
    expected, late = layer(x), torch.full_like(x, math.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a launch on another stream would overtake the copy
        y = layer(late.copy_(x))
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


def test_graph_replay_equals_eager_after_new_inputs_and_reloaded_weights(family):
    layer, x = random_layer("cuda", LONG), randn(4, LONG, device="cuda")
    graph, y = captured(lambda: layer(x))
    for _ in range(3):
        x.normal_()
        layer.load_state_dict(random_layer("cuda", LONG).state_dict())
        clear_plans()  # a graph must not depend on anything that a plan owns
        torch.cuda.empty_cache()
        y.fill_(math.nan)
        graph.replay()
        assert torch.equal(y, layer(x))


def test_one_layer_serves_several_streams_at_once(family):
    layer, inputs = random_layer("cuda", LONG), randn(4, 4, LONG, device="cuda")
    expected = [layer(x) for x in inputs]
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # fills the queues, so that the kernels really overlap
    for _ in range(25):
        for stream, x, wanted in zip(streams, inputs, expected, strict=True):
            with torch.cuda.stream(stream):
                results.append((layer(x), wanted))
    torch.cuda.synchronize()
    assert all(torch.equal(y, wanted) for y, wanted in results)


def test_one_layer_serves_several_threads_at_once(device):
    layer, inputs = random_layer(device), randn(16, 4, IN, device=device)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(layer, inputs))
    assert all(torch.equal(y, layer(x)) for x, y in zip(inputs, results, strict=True))


def test_a_model_compiles_without_a_graph_break(device):
    model = dqgemm.quantize_model(nn.Sequential(nn.Linear(320, 640), nn.ReLU()).to(device, BF16))
    x = randn(4, 320, device=device)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize("strict", [True, False])
def test_loading_a_state_leaves_nothing_stale(device, strict):
    source, target, x = random_layer(device), random_layer(device), randn(4, IN, device=device)
    source.load_state_dict(source.state_dict())
    target(x)
    target.load_state_dict(source.state_dict(), strict=strict)
    assert_same_state(target.state_dict(), source.state_dict())
    assert torch.equal(target(x), source(x))


@pytest.mark.gpu
def test_one_layout_serves_every_device():
    linear, x = nn.Linear(IN, OUT, dtype=BF16), randn(4, IN)
    from_cpu = QuantLinear.from_float(linear).cuda()
    from_gpu = QuantLinear.from_float(linear.cuda())
    assert_same_state(from_cpu.state_dict(), from_gpu.state_dict())
    assert_layer_is_right(from_cpu, x.cuda())
    assert_layer_is_right(from_gpu.cpu(), x)


class LoRA(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.a = nn.Parameter(torch.randn(rank, base.in_features) / base.in_features**0.5)
        self.b = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x):
        return self.base(x) + x @ self.a.T @ self.b.T


@torch.enable_grad()
def test_lora_trains_through_a_quantized_layer(device):
    """The only adapter comes before the last layer, so all that it learns passes through that layer's backward."""
    first, last = random_layer(bias=False), random_layer(in_features=OUT, bias=False)
    model = nn.Sequential(LoRA(first), last).to(device)
    x = randn(8, IN, device=device, dtype=torch.float32)
    change = torch.randn(OUT, 2, device=device) @ torch.randn(2, IN, device=device) / IN**0.5
    target = x @ (first.dequantize() + change).T @ last.dequantize().T
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.02), []
    for _ in range(100):
        with torch.autocast(device, dtype=BF16):
            loss = (model(x).float() - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 20


@pytest.mark.parametrize("rows", [4, 300], ids=["decode", "prefill"])
class TestRange:
    def test_partial_sums_may_exceed_float16(self, device, rows):
        codes = torch.full((64, LONG), 15)
        codes[:, LONG // 2 + 1 :] = 1  # +7 for just over half of K, and -7 after
        layer, x = layer_of(codes, 1.0, 8, device, FP16), torch.full((rows, LONG), 128.0, device=device, dtype=FP16)
        assert (layer(x) == 2 * 7 * 128).all()

    def test_sums_are_scaled_before_they_are_narrowed(self, device, rows):
        layer = layer_of(torch.full((64, LONG), 15), 2.0**-14, 0, device, FP16)
        assert (layer(torch.full((rows, LONG), 4096.0, device=device, dtype=FP16)) == 15 * LONG / 4).all()

    def test_weights_may_exceed_float16(self, device, rows):
        layer = layer_of(torch.randint(16, (64, LONG)), 2.0**15, 8, device, FP16)
        assert_layer_is_right(layer, randn(rows, LONG, device=device, dtype=FP16) / 4096)

    def test_bfloat16_carries_outliers_beyond_float16(self, device, rows):
        layer, x = random_layer(device, LONG, 64), randn(rows, LONG, device=device)
        x[:, 5] = 1e7
        assert_layer_is_right(layer, x)

    def test_a_long_sum_is_rounded_once(self, device, rows):
        """These integers and their sums are exact in float32, so only the last rounding can change a bit."""
        layer = layer_of(torch.randint(16, (64, LONG)), 2.0**-6, 8, device, FP16)
        x = torch.randint(-8, 9, (rows, LONG)).to(device, FP16)
        assert torch.equal(layer(x), reference_linear(x, layer.packed).to(FP16))

    def test_codes_at_their_zero_point_are_exactly_zero(self, device, rows):
        """Folding the zero point and the scale into one bfloat16 multiply-add would bias the whole group."""
        layer = layer_of(torch.full((64, LONG), 11), 0.0123, 11, device, BF16)
        assert not layer(torch.ones(rows, LONG, device=device, dtype=BF16)).any()

    def test_results_repeat_bit_for_bit(self, device, rows):
        layer, x = random_layer(device, LONG, 64), randn(rows, LONG, device=device)
        first = layer(x)
        assert all(torch.equal(layer(x), first) for _ in range(20))


def test_batch_invariant_rows_do_not_depend_on_their_batch(device):
    packed, x = random_packed(device, 64, LONG), randn(300, LONG, device=device)
    whole = dqgemm.linear(x, packed, batch_invariant=True)
    for rows in (slice(7, 8), slice(7, 9), slice(3, 43)):
        assert torch.equal(dqgemm.linear(x[rows], packed, batch_invariant=True), whole[rows])


@pytest.mark.parametrize("zero", [0, 7, 8, 15])
def test_zero_points_are_taken_as_given_and_never_shifted_by_one(device, zero):
    codes = torch.randint(16, (OUT, IN))
    layer = layer_of(codes, 0.25, zero, device, BF16)
    assert torch.equal(layer.dequantize().cpu(), (codes - zero) * 0.25)
    assert torch.equal(layer(torch.eye(4, IN, device=device, dtype=BF16)).cpu().float(), (codes.T[:4] - zero) * 0.25)


@pytest.mark.parametrize("zero", [-1, 16])
def test_a_zero_point_shifted_out_of_range_is_refused(zero):
    codes, scales = torch.zeros(8, 128, dtype=torch.uint8), torch.ones(8, 1)
    with pytest.raises(ValueError, match=r"zeros must lie in \[0, 15\]"):
        QuantLinear.from_quantized(codes, scales, torch.full((8, 1), zero), bits=4, group_size=128)
