import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dqgemm.quant import QuantizedWeight, blocks, dequantize, quantize
from tests.quant.weights import exact_values, groups_of

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_scheme = pytest.mark.parametrize(("bits", "symmetric"), [(4, False), (4, True), (8, False), (8, True)])


def assert_nearest(weight, quantized):
    """Within half a stored step; the slack is float32's rounding of value / scale."""
    steps = quantized.scales[:, groups_of(quantized)].double()
    assert ((exact_values(quantized) - weight.double()).abs() <= steps * (0.5 + 2**-15)).all()


def ideal_scales(groups, bits, symmetric):
    low, high = groups.double().amin(-1).clamp(max=0), groups.double().amax(-1).clamp(min=0)
    return torch.maximum(-low, high) / (2 ** (bits - 1) - 1) if symmetric else (high - low) / (2**bits - 1)


@settings(max_examples=100)
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 400)),
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from([-1, 32, 96, 128]),
    symmetric=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    mean=st.sampled_from([0, 5, -5]),
    exponent=st.integers(-26, 12),
)
def test_every_value_goes_to_its_nearest_code(shape, bits, group_size, symmetric, dtype, mean, exponent):
    weight = ((torch.randn(shape) + mean) * 2.0**exponent * (torch.rand(shape) > 0.1)).to(dtype)
    original = weight.clone()
    quantized = quantize(weight, bits, group_size, symmetric)
    assert_nearest(weight, quantized)
    assert (exact_values(quantized)[weight == 0] == 0).all()
    assert (quantized.zeros is None) == symmetric
    assert torch.equal(weight, original)


@every_dtype
@every_scheme
def test_scales_are_no_coarser_than_the_range_needs(dtype, bits, symmetric):
    weight = torch.randn(50, 256).to(dtype)
    scales = quantize(weight, bits, 64, symmetric).scales
    ideal = ideal_scales(weight.view(50, 4, 64), bits, symmetric)
    torch.testing.assert_close(scales.double(), ideal, rtol=torch.finfo(scales.dtype).eps, atol=0)


@pytest.mark.parametrize(
    ("dtype", "magnitude", "expected"),
    [
        (torch.float16, 1e-6, torch.float16),
        (torch.bfloat16, 1.0, torch.bfloat16),
        (torch.float32, 0.02, torch.float16),
        (torch.float64, 0.02, torch.float16),
        (torch.float32, 1e-5, torch.bfloat16),
        (torch.float32, 1e6, torch.bfloat16),
        (torch.float32, 0.0, torch.float16),
    ],
)
def test_scale_dtype(dtype, magnitude, expected):
    weight = torch.randn(4, 128)
    weight[2] *= magnitude
    assert quantize(weight.to(dtype)).scales.dtype == expected


@every_dtype
@every_scheme
def test_zero_and_constant_groups(dtype, bits, symmetric):
    weight = torch.tensor([0.0, -0.0, 0.3, -0.3, 1000.0]).to(dtype)[:, None].expand(5, 70)
    values = dequantize(quantize(weight, bits, 32, symmetric))
    torch.testing.assert_close(values, weight.float(), rtol=2**-7, atol=0)


@every_dtype
@every_scheme
def test_huge_weights_stay_finite(device, dtype, bits, symmetric):
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    weight = torch.rand(300, 32, dtype=torch.float64) * 2 - 1
    weight[:100, 0], weight[50:150, 1], weight[150], weight[151] = 1, -1, 1, -1
    weight = (weight * largest).to(device, dtype)
    values = dequantize(quantize(weight, bits, 32, symmetric))
    assert values.to(dtype).isfinite().all()
    assert (values.double() - weight.double()).abs().max() <= largest / (12 if bits == 4 else 120)


@every_scheme
def test_huge_float16_weights_still_round_to_nearest(bits, symmetric):
    weight = ((torch.rand(300, 32) * 2.2 - 1.1).clamp(-1, 1) * 65504).half()
    assert_nearest(weight, quantize(weight, bits, 32, symmetric))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@every_scheme
def test_subnormal_weights_keep_their_relative_error(device, dtype, bits, symmetric):
    spacing = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    weight = (torch.randn(300, 32).double() * torch.logspace(-0.5, 3, 300)[:, None] * spacing).to(device, dtype)
    errors = (dequantize(quantize(weight, bits, 32, symmetric)).double() - weight.double()).abs()
    assert (errors.amax(1) <= ideal_scales(weight, bits, symmetric)).all()


@every_dtype
@pytest.mark.parametrize(("bits", "reach"), [*((4, reach) for reach in range(1, 8)), (8, 127)])
def test_a_weight_on_a_symmetric_grid_comes_back(dtype, bits, reach):
    steps = torch.randint(-reach, reach + 1, (20, 3, 32))
    steps[..., 0] = reach * torch.randn(20, 3).sign()
    scales = torch.randint(1, 32 if bits == 4 else 3, (20, 3, 1)) / 256  # so that bfloat16 holds every product
    weight = (steps * scales).flatten(1).to(dtype)
    assert torch.equal(dequantize(quantize(weight, bits, 32, symmetric=True)), weight.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_grid_rounded_to_16_bits_keeps_its_codes(dtype):
    codes = torch.randint(1, 16, (64, 512))
    original = QuantizedWeight(codes, (torch.rand(64, 4) + 0.5).to(dtype) / 1024, None, 4, 128)
    recovered = quantize(dequantize(original).to(dtype), symmetric=True)
    assert torch.equal(recovered.codes, original.codes)
    torch.testing.assert_close(recovered.scales, original.scales, rtol=torch.finfo(dtype).eps, atol=0)


@every_scheme
def test_blocks_strides_and_context_change_nothing(monkeypatch, bits, symmetric):
    weight = torch.randn(150, 200)
    expected = quantize(weight, bits, 64, symmetric)
    monkeypatch.setattr(blocks, "CPU_BLOCK_ELEMENTS", 1)
    transposed = torch.nn.Parameter(weight.T.contiguous()).T
    with torch.autocast("cpu"), torch.device("meta"):
        actual = quantize(transposed, bits, 64, symmetric)
    assert actual == expected


@pytest.mark.gpu
@every_dtype
@every_scheme
def test_the_gpu_gives_the_same_bits(dtype, bits, symmetric):
    limits = torch.finfo(torch.float32 if dtype == torch.float64 else dtype)
    magnitudes = torch.tensor([0, limits.tiny / 8, 0.02, 1, limits.max / 2], dtype=torch.float64).repeat(60)
    extreme = (torch.randn(300, 1000) * magnitudes[:, None]).clamp(-limits.max, limits.max)
    for weight in (extreme.to(dtype), torch.randn(300, 1000).to(dtype), torch.randint(-5, 6, (64, 128)).to(dtype)):
        on_cpu, on_gpu = quantize(weight, bits, 64, symmetric), quantize(weight.cuda(), bits, 64, symmetric)
        fields = [(each.codes, each.scales, each.zeros) for each in (on_gpu, on_cpu)]
        torch.testing.assert_close(*fields, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@every_dtype
def test_non_finite_weights_are_refused(device, dtype, value):
    weight = torch.randn(70, 100).to(device, dtype)
    weight[69, 99] = value
    with pytest.raises(ValueError, match="NaN or infinite"):
        quantize(weight, group_size=32)


@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        (torch.ones(4, 64), {"bits": 2}, ValueError, "bits"),
        (torch.ones(4, 64), {"group_size": 16}, ValueError, "multiple of 32"),
        (torch.ones(64), {}, ValueError, "shape"),
        (torch.ones(4, 0), {}, ValueError, "both positive"),
        (torch.ones(4, 64, dtype=torch.int8), {}, TypeError, "torch.int8"),
        (torch.nn.Identity(), {}, TypeError, "Identity"),
        (torch.full((4, 64), 1e300, dtype=torch.float64), {}, ValueError, "float32's range"),
    ],
)
def test_bad_arguments_are_named(weight, options, error, message):
    with pytest.raises(error, match=message):
        quantize(weight, **options)
