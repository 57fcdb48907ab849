import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dqgemm import _C
from dqgemm.experts import cpu as experts_cpu
from dqgemm.experts.mixture import Mixture
from dqgemm.gemm import cpu
from dqgemm.gemm.activations import ACTIVATIONS, activate, output_width
from dqgemm.quant import QuantizedWeight, dequantize, empty_packed, prepack, quantize
from dqgemm.quant.formats import WEIGHT_TYPES
from tests.gemm.reference import reference_experts, reference_linear
from tests.quant.weights import FLOAT_SCHEMES, random_float_weight

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
HALF_DTYPES = DTYPES[1:]
LOOP_DTYPES = [torch.float32, torch.bfloat16]  # bfloat16 has its own inner loops in avx512_bf16


@pytest.fixture(params=["avx512_bf16", "avx512", "avx2", "portable"])
def kernel(request, monkeypatch):
    if request.param not in _C.cpu_kernels():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("DQGEMM_CPU_KERNEL", request.param)
    cpu.chosen_kernel.cache_clear()
    assert _C.cpu_kernels()[cpu.chosen_kernel()] == request.param
    yield
    cpu.chosen_kernel.cache_clear()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def random_weight(n, k, bits=4, group_size=128, symmetric=False, scale_dtype=torch.float16, act_order=False):
    groups = 1 if group_size == -1 else math.ceil(k / group_size)
    codes = torch.randint(2**bits, (n, k), dtype=torch.uint8)
    scales = (torch.randn(n, groups) / 2**bits / k**0.5 * 4).to(scale_dtype)
    zeros = None if symmetric else torch.randint(2**bits, (n, groups), dtype=torch.uint8)
    g_idx = torch.randint(groups, (k,)) if act_order and group_size != -1 else None
    return prepack(QuantizedWeight(codes, scales, zeros, bits, group_size, g_idx))


def run(x, packed, bias=None, activation=None, residual=None, dtype=None):
    shape = (*x.shape[:-1], output_width(packed.format.out_features, activation))
    out = torch.full(shape, math.nan, dtype=dtype or x.dtype)
    cpu.run(x, packed, bias, activation, residual, out, False)
    return out


def assert_rounded_once(got, expected):
    """Within half a unit in the last place, plus float32's error on sums of about 1."""
    torch.testing.assert_close(got.double(), expected, rtol=torch.finfo(got.dtype).eps / 2, atol=1e-5)


def assert_decodes_exactly(packed):
    expected = dequantize(packed).T
    for dtype in LOOP_DTYPES:
        identity = torch.eye(len(expected), dtype=dtype)
        assert torch.equal(run(identity, packed, dtype=torch.float32), expected)
        assert torch.equal(run(identity[-2:], packed, dtype=torch.float32), expected[-2:])


@pytest.mark.usefixtures("kernel")
class TestEveryKernel:
    @pytest.mark.parametrize("bits", [4, 8])
    @pytest.mark.parametrize("group_size", [32, 64, 96, 128, 256, -1])
    @pytest.mark.parametrize("symmetric", [False, True])
    def test_decodes_every_weight_exactly(self, bits, group_size, symmetric):
        for scale_dtype in DTYPES:
            assert_decodes_exactly(random_weight(70, 550, bits, group_size, symmetric, scale_dtype))

    @given(
        tokens=st.sampled_from([1, 2, 3, 4, 5, 7, 23, 49, 200]),
        n=st.integers(1, 200),
        k=st.integers(1, 1200),
        bits=st.sampled_from([4, 8]),
        group_size=st.sampled_from([32, 64, 128, 384, -1]),
        symmetric=st.booleans(),
        scale_dtype=st.sampled_from(DTYPES),
        act_order=st.booleans(),
        dtype=st.sampled_from(DTYPES),
    )
    def test_matches_the_reference(self, tokens, n, k, bits, group_size, symmetric, scale_dtype, act_order, dtype):
        packed = random_weight(n, k, bits, group_size, symmetric, scale_dtype, act_order)
        x = torch.randn(tokens, k).to(dtype)
        assert_rounded_once(run(x, packed), reference_linear(x, packed))

    @pytest.mark.parametrize("bits", [4, 8])
    @pytest.mark.parametrize("group_size", [32, 64, 128, -1])
    @pytest.mark.parametrize("dtype", LOOP_DTYPES)
    def test_a_row_does_not_depend_on_its_batch(self, bits, group_size, dtype):
        packed = random_weight(130, 1100, bits, group_size, scale_dtype=torch.float32)
        x, bias = torch.randn(203, 1100).to(dtype), torch.randn(130)
        whole = run(x, packed, bias, "swiglu", dtype=torch.float32)
        assert_rounded_once(run(x, packed, dtype=torch.float32), reference_linear(x, packed))
        for count in (*range(1, 28), 50):
            assert torch.equal(run(x[-count:], packed, bias, "swiglu", dtype=torch.float32), whole[-count:])

    @pytest.mark.parametrize("dtype", LOOP_DTYPES)
    def test_the_result_does_not_depend_on_the_threads(self, set_threads, dtype):
        packed, x = random_weight(700, 600), torch.randn(203, 600).to(dtype)
        results = []
        for threads in (1, 2, 5):
            set_threads(threads)
            results.append(run(x, packed, activation="gelu", dtype=torch.float32))
        assert_rounded_once(results[0], reference_linear(x, packed, activation="gelu"))
        assert all(torch.equal(result, results[0]) for result in results)

    @pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
    @pytest.mark.parametrize("power", [-100, 108])
    def test_tiny_and_huge_bfloat16_activations(self, weight_type, power):
        packed = prepack(quantize(torch.randn(70, 300) / 16, weight_type=weight_type))
        x = torch.randn(9, 300).bfloat16()
        assert_rounded_once(run(x * 2.0**power, packed, dtype=torch.float32) / 2.0**power, reference_linear(x, packed))

    @pytest.mark.parametrize("tokens", [1, 25])
    @pytest.mark.parametrize("bits", [4, 8])
    @pytest.mark.parametrize("dtype", LOOP_DTYPES)
    def test_an_outlier_times_a_zero_weight_adds_nothing(self, tokens, bits, dtype):
        weight, x = torch.randn(64, 256) / 16, torch.randn(tokens, 256).to(dtype)
        weight[:, 5], x[:, 5] = 0, 1e30
        packed = prepack(quantize(weight, bits=bits))
        assert_rounded_once(run(x, packed), reference_linear(x, packed))

    @pytest.mark.parametrize("act_order", [False, True])
    @pytest.mark.parametrize("dtype", LOOP_DTYPES)
    def test_nan_stays_in_its_row(self, act_order, dtype):
        packed, x = random_weight(40, 100, group_size=32, act_order=act_order), torch.randn(8, 100).to(dtype)
        x[3, 0] = math.nan
        assert run(x, packed).isnan().sum(1).tolist() == [0, 0, 0, 40, 0, 0, 0, 0]


@pytest.mark.usefixtures("kernel")
class TestFloatFormats:
    @pytest.mark.parametrize("group_size", [32, 64, 96, 128, 256, -1])
    def test_decodes_fp8_exactly(self, group_size):
        for dtype in DTYPES:
            assert_decodes_exactly(prepack(random_float_weight("fp8", 70, 300, group_size, dtype=dtype)))

    @pytest.mark.parametrize(("weight_type", "scale_bytes"), [("mxfp4", 253), ("nvfp4", 127)])
    def test_decodes_fp4_exactly_with_every_scale(self, weight_type, scale_bytes):
        weight = random_float_weight(weight_type, 70, 550)
        scales = (torch.randperm(weight.scales.numel()) % scale_bytes).byte().view(70, -1)
        assert_decodes_exactly(prepack(replace(weight, scales=scales)))

    @pytest.mark.parametrize("weight_type", FLOAT_SCHEMES)
    def test_small_codes_survive_flushing_denormals(self, weight_type):
        torch.set_flush_denormal(True)
        try:
            assert_decodes_exactly(prepack(random_float_weight(weight_type, 64, 128)))
        finally:
            torch.set_flush_denormal(False)

    @given(
        weight_type=st.sampled_from(list(FLOAT_SCHEMES)),
        tokens=st.sampled_from([1, 2, 3, 5, 23, 49, 200]),
        n=st.integers(1, 200),
        k=st.integers(1, 1200),
        act_order=st.booleans(),
        dtype=st.sampled_from(DTYPES),
    )
    def test_matches_the_reference(self, weight_type, tokens, n, k, act_order, dtype):
        packed = prepack(random_float_weight(weight_type, n, k, g_idx=torch.randint(5, (k,)) if act_order else None))
        x = torch.randn(tokens, k).to(dtype)
        assert_rounded_once(run(x, packed), reference_linear(x, packed))

    @pytest.mark.parametrize("weight_type", FLOAT_SCHEMES)
    @pytest.mark.parametrize("dtype", LOOP_DTYPES)
    def test_a_row_does_not_depend_on_its_batch(self, weight_type, dtype):
        packed, x = prepack(random_float_weight(weight_type, 130, 1100)), torch.randn(60, 1100).to(dtype)
        whole = run(x, packed, dtype=torch.float32)
        assert_rounded_once(whole, reference_linear(x, packed))
        for count in (1, 2, 3, 7, 21, 50):
            assert torch.equal(run(x[-count:], packed, dtype=torch.float32), whole[-count:])

    @pytest.mark.parametrize("act_order", [False, True])
    def test_a_format_without_a_reader_still_runs(self, act_order, monkeypatch):
        monkeypatch.delitem(cpu._FORMATS, "nvfp4")
        packed = prepack(random_float_weight("nvfp4", 70, 600, g_idx=torch.randint(9, (600,)) if act_order else None))
        x, bias = torch.randn(30, 600).bfloat16(), torch.randn(70)
        whole = run(x, packed, bias, "swiglu")
        assert_rounded_once(whole, reference_linear(x, packed, bias, "swiglu"))
        assert torch.equal(run(x[:1], packed, bias, "swiglu"), whole[:1])


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_epilogues(activation, weight_type, dtype):
    packed = prepack(quantize(torch.randn(1110, 96) / 10, weight_type=weight_type))
    x = torch.randn(5, 96).to(dtype)
    residual = torch.randn(5, output_width(1110, activation)).to(dtype)
    for bias_dtype in DTYPES:
        bias = torch.randn(1110).to(bias_dtype)
        expected = reference_linear(x, packed, bias, activation, residual)
        assert_rounded_once(run(x, packed, bias, activation, residual), expected)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_of_extreme_values(activation):
    bias = torch.tensor([-3e38, -1e15, -200, -9, 0, 9, 200, 1e15, 3e38])
    got = run(torch.zeros(1, 32), random_weight(9, 32), bias, activation)
    assert_rounded_once(got[0], activate(bias.double(), activation))


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def through_bias(values, dtype):
    """The kernel's conversion of values to dtype: they are added to a product of zero."""
    packed = empty_packed(len(values), 32, 4, -1, True, torch.float32, "cpu")
    return run(torch.zeros(32), packed, values, dtype=dtype)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_reads_every_16_bit_value(dtype):
    values = every_value(dtype)
    torch.testing.assert_close(through_bias(values, torch.float32), values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_rounds_like_pytorch_at_every_tie(dtype):
    exact = every_value(dtype).double()
    ties = ((exact + exact.roll(1)) / 2).float()
    overflows = torch.tensor([65519.996, 65520, 1e10, 3.4e38, -3.4e38])
    for values in (exact.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), overflows):
        torch.testing.assert_close(through_bias(values, dtype), values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0, 1:101],
        lambda x: x[0, :, 3:103],
        lambda x: x[:, 1:6:2, :200:2],
        lambda x: x[0, :1, :100].expand(7, 100),
        lambda x: x.view(-1, 7)[:100].T,
    ],
)
def test_any_strides_of_x_and_nothing_beside_it(view, act_order):
    packed = random_weight(50, 100, group_size=32, act_order=act_order)
    x = view(torch.full((2, 7, 210), math.nan, dtype=torch.bfloat16))
    for row in x.reshape(1, -1) if x.dim() == 1 else x:
        row.copy_(torch.randn(row.shape))
    assert_rounded_once(run(x, packed), reference_linear(x, packed))


def test_adds_in_place_to_a_slice_and_writes_nothing_else():
    packed, x = random_weight(70, 64), torch.randn(200, 64)
    buffer = torch.randn(202, 75)
    expected, out = buffer.double(), buffer[1:-1, 3:73]
    expected[1:-1, 3:73] = reference_linear(x, packed, residual=out)
    cpu.run(x, packed, None, None, out, out, False)
    assert_rounded_once(buffer, expected)


def test_offsets_past_32_bits():
    packed, stride = random_weight(64, 64), 2**31 + 64
    buffer = torch.empty(stride + 128, dtype=torch.float16)  # only two pages are ever touched
    x, out = buffer.as_strided((2, 128), (stride, 1)).split(64, 1)
    x.copy_(torch.randn(2, 64))
    cpu.run(x, packed, None, None, None, out, False)
    assert_rounded_once(out, reference_linear(x, packed))


def test_corrupt_columns_read_nothing_outside_x():
    packed = random_weight(64, 128, group_size=32, act_order=True)
    packed.columns.fill_(2**31 - 1)
    assert not run(torch.ones(1, 128), packed).any()


def test_refuses_a_weight_that_contradicts_its_format():
    packed = random_weight(128, 128)
    with pytest.raises(ValueError, match="words"):
        run(torch.ones(1, 128), packed._replace(words=packed.words[:1]))


def test_refuses_an_unknown_kernel(monkeypatch):
    monkeypatch.setenv("DQGEMM_CPU_KERNEL", "avx9000")
    with pytest.raises(ValueError, match=r"DQGEMM_CPU_KERNEL.*portable"):
        cpu.chosen_kernel.__wrapped__()


def test_several_python_threads_at_once():
    jobs = [(torch.randn(tokens, 512), random_weight(256, 512)) for tokens in (1, 3, 20, 70)]
    expected = [run(*job) for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: run(*job), jobs * 10))
    assert all(map(torch.equal, results, expected * 10))


@pytest.mark.skipif(not (torch.backends.openmp.is_available() and os.path.isdir("/proc")), reason="needs OpenMP, Linux")
def test_shares_pytorchs_threads():
    script = """
import os, torch
from dqgemm import _C
from dqgemm.experts.mixture import Mixture
from dqgemm.gemm import cpu
from dqgemm.quant import empty_packed

torch.set_num_threads(3)
packed, x = empty_packed(512, 512, 4, 128, True, torch.float16, "cpu"), torch.ones(1024, 512).exp()
before = set(os.listdir("/proc/self/task"))
cpu.run(x, packed, None, None, None, torch.empty_like(x), False)
assert _C.cpu_is_threaded() and set(os.listdir("/proc/self/task")) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def random_experts(experts, hidden, intermediate):
    def padded(rows):
        return math.ceil(rows / 64) * 64

    gate_up = torch.zeros(experts, 2, padded(intermediate), hidden)
    gate_up[:, :, :intermediate].normal_(std=hidden**-0.5)
    down = torch.zeros(experts, padded(hidden), intermediate)
    down[:, :hidden].normal_(std=intermediate**-0.5)
    return [prepack(quantize(weight.flatten(0, -2), group_size=32)) for weight in (gate_up, down)]


@pytest.mark.parametrize("activation", ["swiglu", "geglu"])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_experts_match_the_reference(activation, index_dtype):
    weights, x = random_experts(5, 100, 70), torch.randn(30, 100)
    index = torch.randint(-1, 7, (30, 3), dtype=index_dtype)  # repeats, and experts that do not exist
    routing = torch.rand(30, 3).masked_fill((index < 0) | (index >= 5), math.nan)
    got = experts_cpu.run(x, Mixture(*weights, activation), index, routing)
    assert_rounded_once(got, reference_experts(x, Mixture(*weights, activation), index, routing))


def test_experts_treat_a_token_alike_in_any_batch():
    weights, x = random_experts(4, 64, 64), torch.randn(20, 64).bfloat16()
    index, routing = torch.randint(4, (20, 3)), torch.rand(20, 3).bfloat16()
    whole = experts_cpu.run(x, Mixture(*weights, "swiglu"), index, routing)
    assert whole.dtype == torch.bfloat16
    assert torch.equal(experts_cpu.run(x[:1], Mixture(*weights, "swiglu"), index[:1], routing[:1]), whole[:1])


def test_experts_with_no_routed_token():
    weights, index = random_experts(2, 64, 64), torch.full((3, 2), -1)
    assert not experts_cpu.run(torch.randn(3, 64), Mixture(*weights, "swiglu"), index, torch.ones(3, 2)).any()
