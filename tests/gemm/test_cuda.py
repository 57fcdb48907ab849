"""The GPU backend as the planner drives it: awkward shapes and values, and launches that overlap."""

import math
from itertools import pairwise

import pytest
import torch
from kernel_checks import BF16, DEFAULT, F16, F32, assert_right, integer, random_weight, run_and_check

import dqgemm
from dqgemm.quant import QuantizedWeight, prepack
from dqgemm.runtime import clear_plans

pytestmark = pytest.mark.gpu
TOKENS = [1, 24, 96, 700]


def activations(*shape, dtype=BF16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (5, 31), (576, 1536), (1000, 7392), (4096, 4096), (50257, 768)])
def test_shapes(family, n, k):
    packed = random_weight(n, k)
    for tokens in (1, 3, 16, 48, 128, 200, 700):
        run_and_check(dqgemm.linear, packed, tokens, BF16, extras=tokens % 3 == 0)


def test_unaligned_operands(family):
    packed = random_weight(512, 1024)
    for tokens in TOKENS:
        run_and_check(dqgemm.linear, packed, tokens, BF16, margin=3)


@pytest.mark.parametrize("k", [333, 4096, 130_000])
def test_act_order(family, k):
    packed = random_weight(192, k, act_order=True)
    for tokens in (1, 96):
        run_and_check(dqgemm.linear, packed, tokens, BF16)


@pytest.mark.parametrize("width", [100, 3072])
def test_gated(family, width):
    packed = random_weight(2 * width, 1024)
    for tokens in (*TOKENS, 2048):
        run_and_check(dqgemm.linear, packed, tokens, BF16, "swiglu")


def test_residual_in_place(family):
    packed = random_weight(4096, 512)
    for tokens in (*TOKENS, 2048):
        x, residual = activations(tokens, 512), activations(tokens, 4096)
        out = residual.clone()
        assert_right(dqgemm.linear(x, packed, residual=out, out=out), x, packed, residual=residual)


@pytest.mark.parametrize(("scale_dtype", "magnitude"), [(F16, 1e7), (F32, 1e7), (F32, 1e-6)])
def test_float16_holds_weights_outside_its_range(family, scale_dtype, magnitude):
    packed = random_weight(256, 512, integer(F16, 8, scale_dtype, True, 128), magnitude=magnitude)
    for tokens in (1, 128):
        x = activations(tokens, 512, dtype=F16) * (5e-4 if magnitude > 1 else 1e4)  # the outputs fit float16
        assert_right(dqgemm.linear(x, packed), x, packed)


def test_float16_scales_are_not_rounded_to_bfloat16(family):
    """This scale lies halfway between two bfloat16 values: rounding it first would move every weight by 0.4%."""
    codes = torch.randint(9, 16, (128, 4096), dtype=torch.uint8, device="cuda")
    scales = torch.full((128, 32), 1 + 2**-8, dtype=F16, device="cuda")
    packed = prepack(QuantizedWeight(codes, scales, None, 4, 128))
    weights = (codes.float() - 8) * (1 + 2**-8)
    for tokens in (1, 128):
        x = torch.eye(tokens, 4096, device="cuda", dtype=BF16)
        assert torch.equal(dqgemm.linear(x, packed), weights.T[:tokens].to(BF16))


def test_a_nan_stays_in_its_row(family):
    packed = random_weight(256, 1000)
    x = activations(40, 1000)
    x[7, 0] = float("nan")
    assert dqgemm.linear(x, packed).isnan().all(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (28672, 1024), (576, 1536), (1001, 3000)])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_batch_invariant(family, n, k, activation):
    packed, x, bias = random_weight(n, k), activations(4200, k), activations(n)
    whole = dqgemm.linear(x, packed, bias, activation=activation, batch_invariant=True)
    assert_right(whole, x, packed, bias, activation)
    for start, tokens in [(0, 1), (5, 3), (9, 16), (77, 31), (100, 64), (3, 130), (1000, 700), (2000, 2200)]:
        part = dqgemm.linear(x[start : start + tokens], packed, bias, activation=activation, batch_invariant=True)
        assert torch.equal(part, whole[start : start + tokens])


@pytest.mark.parametrize("tokens", TOKENS)
def test_a_chain_of_layers_gives_the_synchronized_result(family, tokens):
    """In a graph the launches overlap. Each call also reuses memory that an earlier one read."""
    sizes = [1024, 4096, 520, 2048, 1024]
    layers = [random_weight(n, k, act_order=k == 2048) for k, n in pairwise(sizes)] * 5
    x = activations(tokens, 1024)

    def chain(between):
        y = x
        for packed in layers:
            y = dqgemm.linear(y, packed)
            between()
        return y

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    for _ in range(10):
        x.normal_()
        graph.replay()
        expected = chain(torch.cuda.synchronize)
        assert expected.isfinite().all()
        assert torch.equal(replayed, expected)
        assert torch.equal(chain(lambda: None), expected)


@pytest.mark.parametrize("tokens", TOKENS)
def test_a_weight_written_by_the_kernel_before(family, tokens):
    """The writer is one of our own kernels, which lets the reader start long before the weight is complete."""
    packed, x = random_weight(1024, 1024), activations(tokens, 1024)
    writer, source = random_weight(256, 16384), activations(1024, 16384)
    as_output = packed.words.view(BF16).view(1024, 256)

    def overwrite_and_multiply():
        dqgemm.linear(source, writer, out=as_output)
        return dqgemm.linear(x, packed)

    overwrite_and_multiply()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = overwrite_and_multiply()
    for _ in range(5):
        source.normal_()
        graph.replay()
        torch.cuda.synchronize()
        assert torch.equal(out, dqgemm.linear(x, packed))
    assert_right(out, x, packed)


@pytest.mark.parametrize("span", [32, 64, 128])
@pytest.mark.parametrize("tokens", TOKENS)
def test_what_an_earlier_kernel_left_in_shared_memory_is_harmless(family, tokens, span):
    """The spoilt weight fills every SM's stages with NaN. The next call, with its ragged K, does not cover them all."""
    spoilt, packed = random_weight(32768, 4096), random_weight(4096, 64 * 5, integer(span=span))
    for tensor in (spoilt.words, spoilt.records):
        tensor.view(torch.uint8).fill_(0xFF)
    nans, x = torch.full_like(activations(16, 4096), math.nan), activations(tokens + 1, 64 * 5)
    dqgemm.linear(x, packed)  # loads its kernel, so that nothing comes between the next two
    dqgemm.linear(nans, spoilt)
    assert_right(dqgemm.linear(x, packed), x, packed)


def test_stages_are_not_reused_early(family):
    """Thousands of laps of every ring, on a busy GPU."""
    packed = random_weight(8192, 16384)
    for tokens in TOKENS:
        x = activations(tokens, 16384)
        first = dqgemm.linear(x, packed)
        assert_right(first, x, packed)
        assert all(torch.equal(out, first) for out in [dqgemm.linear(x, packed) for _ in range(50)])


def needs_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


@pytest.mark.parametrize("width", [256, 255])
def test_activations_past_32_bit_offsets(family, width):
    needs_memory(12)
    packed, x = random_weight(width, 256), activations(2**23 + 2**16 + 3, 256)
    out = dqgemm.linear(x, packed)
    for rows in (slice(100), slice(2**22 - 50, 2**22 + 50), slice(-100, None)):
        assert_right(out[rows], x[rows], packed)
    del x, out
    torch.cuda.empty_cache()


def test_weights_past_32_bit_offsets(family):
    needs_memory(8)
    small, last = random_weight(2048, 16384), random_weight(2048, 16384)
    copies = 260
    large = small._replace(
        format=small.format._replace(out_features=2048 * (copies + 1)),
        words=torch.cat([small.words] * copies + [last.words]),
        records=torch.cat([small.records] * copies + [last.records]),
    )
    for tokens in (1, 256):
        x = activations(tokens, 16384)
        assert_right(dqgemm.linear(x, large)[:, -2048:], x, last)
    del large
    torch.cuda.empty_cache()


def test_an_unknown_family_is_refused(monkeypatch):
    monkeypatch.setenv("DQGEMM_KERNELS", "fastest")
    clear_plans()
    with pytest.raises(ValueError, match="DQGEMM_KERNELS"):
        dqgemm.linear(activations(1, 64), random_weight(64, 64, DEFAULT))
