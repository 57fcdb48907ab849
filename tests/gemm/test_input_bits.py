"""8-bit activations on the GPU, against a reference that rounds them in the same way."""

from functools import partial

import pytest
import torch
from kernel_checks import (
    BF16,
    BYTE_ENCODINGS,
    DEFAULT,
    E4M3,
    F16,
    F32,
    assert_right,
    fp4,
    fp8,
    integer,
    name,
    random_weight,
    run_and_check,
)

import dqgemm
from bench.rounding import rounded_inputs
from dqgemm.experts import cuda as experts_backend
from dqgemm.experts.operators import run_experts
from dqgemm.gemm.activations import ACTIVATIONS, activate
from dqgemm.gemm.cuda import backend
from dqgemm.gemm.cuda.plan import candidates, tiles_for
from dqgemm.gemm.cuda.problem import Encoding, Gemm
from dqgemm.gemm.cuda.rounding import rounded_type
from dqgemm.gemm.cuda.stream import StreamTile
from dqgemm.gemm.cuda.tile import GemmPlan
from dqgemm.quant.formats import Mxfp4, Nvfp4
from dqgemm.runtime import clear_plans, device_facts, typical_device
from tests.decoder.models import quantized
from tests.experts.test_mixture import EXPERTS, KINDS, random_mixture, routed

pytestmark = pytest.mark.gpu
linear = partial(dqgemm.linear, input_bits=8)
USUAL = [Encoding.of(e.codec, BF16, dtype) for e in (DEFAULT, fp8(), fp4(Mxfp4)) for dtype in e.codec.byte_types]


def all_tiles(encoding):
    families = (True,) if encoding.input == torch.int8 else (False, True)
    return [tile for multistage in families for tile in tiles_for(encoding, typical_device("sm_90a"), multistage)]


def variants():
    """Every tile with the usual formats, and every encoding in every family."""
    chosen = [(tile, encoding) for encoding in USUAL for tile in all_tiles(encoding)]
    for family in ("stream", "persistent", "multistage"):
        for i, encoding in enumerate(BYTE_ENCODINGS):
            if tiles := [tile for tile in all_tiles(encoding) if tile.family == family]:
                chosen.append((tiles[(i + i // len(tiles) + i // 7) % len(tiles)], encoding))
    return list(dict.fromkeys(chosen))


@pytest.fixture
def check_plans(force_rounding, monkeypatch):
    """Checks each plan that the planner could make of a tile for a shape, and returns how many there were."""

    def check(tile, encoding, n, k, tokens, activation=None):
        if tile not in tiles_for(encoding, device_facts(0), tile.family == "multistage"):
            pytest.skip("this GPU cannot run the tile")
        packed, dtype = random_weight(n, k, encoding), force_rounding(encoding.input)
        gemm = Gemm(packed.format, encoding.output, tokens, activation, rounded_to=dtype)
        plans = [plan for plan in candidates(gemm, device_facts(0), tile.family == "multistage") if plan.tile == tile]
        for plan in plans:
            monkeypatch.setattr(backend, "plan", lambda *_, plan=plan: plan)
            clear_plans()
            run_and_check(linear, packed, tokens, encoding.output, activation, rounded_to=dtype)
        return len(plans)

    return check


@pytest.mark.parametrize(("tile", "encoding"), variants(), ids=name)
def test_variant(check_plans, tile, encoding):
    """The first K laps every ring, and ends inside a step where the format allows that."""
    chunks = 19 * tile.chunks - (not encoding.codec.has_nan_codes)
    assert check_plans(tile, encoding, 2 * tile.rows + 72, 64 * chunks, 2 * tile.tokens - 1)
    assert check_plans(tile, encoding, 8, 64 * tile.chunks - 24 if encoding.codec.has_nan_codes else 40, 1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_in_every_tile(check_plans, activation):
    for tile in all_tiles(USUAL[0]):
        tried = check_plans(tile, USUAL[0], 640, 576, 2 * tile.tokens - 1, activation)
        assert bool(tried) == (tile.can_gate or not ACTIVATIONS[activation].gated)


@pytest.mark.parametrize("tokens", [65, 161, 700, 2111])
def test_persistent_waves_and_tails(check_plans, tokens):
    for tile in all_tiles(USUAL[0]):
        for n in (3584, 18944 + 8) if tile.family == "persistent" else ():
            assert check_plans(tile, USUAL[0], n, 320, tokens)


@pytest.mark.parametrize("act_order", [False, True])
def test_any_shape_and_alignment(rounded_to, act_order):
    """The last K is longer than the rounding kernel keeps in registers."""
    for n, k, activation, margin in ((70, 33, None, 1), (200, 1000, "geglu", 4), (512, 40000, "swiglu", 8)):
        packed = random_weight(n, k, act_order=act_order)
        run_and_check(linear, packed, 150, BF16, activation, margin=margin, rounded_to=rounded_to)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_token_touches_no_other(rounded_to, dtype):
    packed, x = random_weight(256, 512, integer(dtype, 4, dtype)), torch.randn(300, 512, device="cuda", dtype=dtype)
    clean = linear(x, packed)
    x[3, 7], x[4, 500], x[5], x[6, 1] = torch.nan, torch.inf, 0, torch.finfo(dtype).max / 64
    x[7] *= 1e-25 if dtype == BF16 else 1e-4
    out = linear(x, packed)
    assert torch.equal(out[:3], clean[:3]) and torch.equal(out[8:], clean[8:])
    assert not out[3:5].isfinite().any() and not out[5].any()
    assert_right(out[6:8], x[6:8], packed, rounded_to=rounded_to)


@pytest.mark.parametrize("magnitude", [1e-25, 1e25])
def test_mxfp4_scales_far_outside_the_range_of_e5m2(force_rounding, magnitude):
    packed = random_weight(200, 448, fp4(Mxfp4), magnitude=magnitude)
    run_and_check(linear, packed, 300, BF16, extras=False, rounded_to=force_rounding(E4M3))


def test_long_sums_of_one_sign_lose_nothing(rounded_to):
    """A sum of 13 bits would stop growing long before the end of this K."""
    codes, scales = torch.randint(9, 16, (128, 65536), device="cuda"), torch.full((128, 1), 2.0**-16, device="cuda")
    packed = dqgemm.prepack(dqgemm.QuantizedWeight(codes, scales.bfloat16(), None, 4, -1))
    x = torch.rand(130, 65536, device="cuda", dtype=BF16)
    expected = rounded_inputs(x, rounded_to) @ dqgemm.dequantize(packed).double().T
    assert ((linear(x, packed) - expected).abs() <= (2.0**-8 + 2.0**-9) * expected).all()


@pytest.mark.parametrize("kind", KINDS)
def test_experts(rounded_to, kind):
    check_experts(rounded_to, kind, 400)


def test_mxfp4_experts(force_rounding, family):
    check_experts(force_rounding(E4M3), "gpt-oss", 400, fp4(Mxfp4))


def test_mxfp4_experts_on_the_persistent_kernel(persistent_experts, force_rounding):
    check_experts(force_rounding(E4M3), "weights-on-input", 170, fp4(Mxfp4))


@pytest.mark.parametrize("kind", ["weights-on-input", "no-gate"])
def test_experts_on_the_persistent_kernel(persistent_experts, force_rounding, kind, monkeypatch):
    """With many waves of tiles it must also give the bits of a streaming tile that adds in the same order."""
    check_experts(force_rounding(E4M3), kind, 170)
    mixture = random_mixture("cuda", sizes=(600, 1100), input_bits=8, **KINDS[kind])
    x, index, weights = routed(4000, "cuda", hidden=600)
    persistent = run_experts(x, mixture, index, weights)
    tile = StreamTile(128, 64, 2, teams_n=2, teams_k=1, scale_sums=True)
    monkeypatch.setattr(experts_backend, "plan_experts", lambda *_: [GemmPlan(tile, 1, 3)] * 2)
    clear_plans()
    assert torch.equal(run_experts(x, mixture, index, weights), persistent)


def check_experts(rounded_to, kind, tokens, encoding=None):
    """The hidden activations may round to a neighbouring code, so the reference leaves room for a few of those."""
    first = encoding or (integer(span=64) if kind == "gpt-oss" else DEFAULT)
    second = fp8() if kind == "no-gate" and rounded_to == E4M3 else first
    mixture = random_mixture("cuda", first, sizes=(264, 632), input_bits=8, **KINDS[kind])
    mixture = mixture._replace(down=random_mixture("cuda", second, sizes=(264, 632)).down)
    x, index, weights = routed(tokens, "cuda", hidden=264)
    index[::7, 0] = EXPERTS
    expected, inputs = torch.zeros(x.shape, dtype=torch.float64, device="cuda"), rounded_inputs(x, rounded_to)
    for expert in range(EXPERTS):
        rows, slots = torch.where(index == expert)
        before, after = (weights[rows, slots, None], 1)[:: 1 if mixture.weights_on_input else -1]
        first, second = (weight.double() for weight in mixture.dequantize_expert(expert))
        first_bias, second_bias = (0 if bias is None else bias[expert] for bias in mixture.biases)
        hidden = activate((inputs[rows] * before) @ first.T + first_bias, mixture.activation, mixture.gate)
        expected.index_add_(0, rows, (rounded_inputs(hidden.to(BF16), rounded_to) @ second.T + second_bias) * after)
    error = (run_experts(x, mixture, index, weights) - expected) / expected.square().mean(1, keepdim=True).sqrt()
    assert error.abs().max() < 0.1 and error.square().mean().sqrt() < 0.012


def test_long_prompts_are_rounded_and_decoding_is_not(family):
    packed, x = random_weight(4096, 4096), torch.randn(2048, 4096, device="cuda", dtype=BF16)
    assert_right(
        linear(x, packed), x, packed, rounded_to=rounded_type(DEFAULT.codec, device_facts(0), family != "auto")
    )
    for tokens in (1, 64):
        assert torch.equal(linear(x[:tokens], packed), dqgemm.linear(x[:tokens], packed))
    assert torch.equal(linear(x, packed, batch_invariant=True), dqgemm.linear(x, packed, batch_invariant=True))


@pytest.mark.parametrize("encoding", [fp4(Nvfp4), integer(span=32), integer(bits=8, scale_dtype=F32)], ids=name)
def test_formats_that_cannot_gain_keep_16_bits(encoding):
    packed, x = random_weight(4096, 1024, encoding), torch.randn(2048, 1024, device="cuda", dtype=BF16)
    assert torch.equal(linear(x, packed), dqgemm.linear(x, packed))


def test_gradients_graphs_and_compilation(rounded_to):
    layer = dqgemm.QuantLinear.from_packed(random_weight(256, 512), input_bits=8)
    x, grad = (
        torch.randn(200, 512, device="cuda", dtype=BF16, requires_grad=True),
        torch.randn(200, 256).to("cuda", BF16),
    )
    out = layer(x)
    assert_right(out, x, layer.packed, rounded_to=rounded_to)
    assert torch.equal(*(torch.autograd.grad(y, x, grad)[0] for y in (out, dqgemm.linear(x, layer.packed))))
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), out)
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = layer(x)
    graph.replay()
    assert torch.equal(replayed, out)


@torch.no_grad()
def test_a_decoder_rounds_its_prompts(rounded_to):
    """Exact e4m3 rounding moves this model's logits by up to 10%. A misplaced scale or column would ruin them."""
    model, ids = quantized("llama", "cuda", BF16), torch.randint(100, (2, 90), device="cuda")
    unrounded = dqgemm.Decoder(model, max_batch=2, max_length=96).prefill(ids).float()
    for layer in model.modules():
        if isinstance(layer, dqgemm.QuantLinear):
            layer.input_bits = 8
    rounded = dqgemm.Decoder(model, max_batch=2, max_length=96).prefill(ids).float()
    assert 0 < (rounded - unrounded).norm() < 0.2 * unrounded.norm()
