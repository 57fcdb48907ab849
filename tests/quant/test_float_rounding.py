"""`quantize` for FP8, MXFP4 and NVFP4, against tables of their codes' values."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dqgemm.quant import blocks, dequantize, empty_packed, prepack, quantize, unpack
from dqgemm.quant.formats.minifloat import decode_e2m1, decode_e4m3, encode_e2m1, encode_e4m3
from tests.quant.weights import CODE_VALUES, E2M1, E4M3, FLOAT_SCHEMES, exact_steps, exact_values, moved

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_type = pytest.mark.parametrize("weight_type", FLOAT_SCHEMES)
every_code = pytest.mark.parametrize(
    ("table", "encode", "decode"),
    [(E2M1, encode_e2m1, decode_e2m1), (E4M3, encode_e4m3, decode_e4m3)],
    ids=["e2m1", "e4m3"],
)
RMS_ERRORS = {"fp8": 0.028, "mxfp4": 0.118, "nvfp4": 0.098}  # of rounding a Gaussian, relative, and a little more


def magnitudes_of(table):
    sizes = table[: len(table) // 2]
    return sizes[~sizes.isnan()]


@st.composite
def float_weights(draw):
    shape, exponent = (draw(st.integers(1, 70)), draw(st.integers(1, 300))), draw(st.integers(-26, 10))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    values, spread, chance = torch.randn(3, *shape, dtype=torch.float64, generator=generator)
    spread = spread[:, :1].clamp(max=1) * draw(st.sampled_from([0, 3]))
    return (values * 2 ** (exponent + spread) * (chance > -1)).to(draw(st.sampled_from(DTYPES)))


@every_code
def test_every_code_has_its_value(table, encode, decode):
    codes = torch.arange(len(table)).byte()
    torch.testing.assert_close(decode(codes).double(), table, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(encode(table[~table.isnan()]), codes[~table.isnan()])


@every_code
@pytest.mark.parametrize("sign", [1, -1])
def test_ties_go_to_the_even_code_and_nothing_else_does(table, encode, decode, sign, device):
    sizes, sign_bit = magnitudes_of(table), len(table) // 2 * (sign < 0)
    ties, below = (
        (sign * (sizes[:-1] + sizes[1:]) / 2).to(device, torch.float32),
        torch.arange(len(sizes) - 1) + sign_bit,
    )
    assert encode(ties).tolist() == (below + below % 2).tolist()
    assert encode(ties.nextafter(ties * 0)).tolist() == below.tolist()
    assert encode(ties.nextafter(ties * 2)).tolist() == (below + 1).tolist()


@every_code
def test_large_values_saturate(table, encode, decode):
    largest = magnitudes_of(table)[-1].item()
    values = torch.tensor([largest * 1.1, largest * 2, 1e38, math.inf])
    assert decode(encode(torch.cat([values, -values]))).tolist() == [largest] * 4 + [-largest] * 4


@every_type
@settings(max_examples=40)
@given(weight=float_weights(), group_size=st.sampled_from([-1, 32, 96, 128]))
def test_every_value_goes_to_its_nearest_code(weight_type, weight, group_size):
    original = weight.clone()
    quantized = quantize(weight, group_size=group_size if weight_type == "fp8" else 128, weight_type=weight_type)
    steps, size = exact_steps(quantized), weight.double().abs()
    least_errors = (steps[..., None] * magnitudes_of(CODE_VALUES[weight_type]) - size[..., None]).abs().amin(-1)
    # The slack is float32's rounding of value / scale.
    assert ((exact_values(quantized) - weight.double()).abs() <= least_errors + size * 2**-21).all()
    assert not exact_values(quantized)[weight == 0].any()
    assert torch.equal(weight, original)


@pytest.mark.gpu
@every_type
@given(weight=float_weights())
def test_the_gpu_rounds_to_the_same_bits(weight_type, weight):
    assert moved(quantize(weight.cuda(), weight_type=weight_type), "cpu") == quantize(weight, weight_type=weight_type)


@every_dtype
def test_an_fp8_scale_is_the_least_that_clips_nothing(dtype):
    weight = (torch.randn(50, 256) * torch.logspace(-7, 3, 50)[:, None]).to(dtype)
    scales, largest = quantize(weight, weight_type="fp8").scales, weight.double().abs().view(50, 2, 128).amax(-1)
    assert scales.dtype == (torch.float16 if dtype == torch.float16 else torch.bfloat16)
    assert (scales.double() * 448 >= largest).all()
    assert (scales.nextafter(scales * 0).double() * 448 < largest).all()


@pytest.mark.parametrize(
    ("largest", "scale"),
    [(3.5, 1), (4, 1), (6.99, 1), (7, 2), (3.49, 0.5), (2.0**100, 2.0**98), (2.0**-125, 2.0**-127), (0, 2.0**-127)],
)
def test_an_mxfp4_scale_puts_the_largest_value_between_3_5_and_7(largest, scale):
    assert quantize(torch.tensor([[largest / 3, -largest]]), weight_type="mxfp4").scales.tolist() == [[scale]]


@pytest.mark.parametrize(("largest", "is_usual"), [(0.01, False), (0.011, True), (21, True), (21.1, False)])
def test_nvfp4_scales_are_the_nearest_below_a_float32_global_scale(largest, is_usual):
    weight = torch.randn(40, 64) * torch.logspace(-7, 0, 40)[:, None]
    weight = weight / weight.abs().max() * largest
    quantized, ideal = quantize(weight, weight_type="nvfp4"), weight.double().abs().view(40, 4, 16).amax(-1) / 6
    overall = torch.tensor(2**-7 if is_usual else ideal.max().item() / 448).double()
    assert quantized.global_scales.tolist() == [overall.item()] * 40
    positive = magnitudes_of(E4M3)[1:]  # a scale of 0 would wipe out its group
    assert torch.equal(quantized.scales.double(), positive[(ideal[..., None] / overall - positive).abs().argmin(-1)])


@every_type
@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [(torch.float16, -14), (torch.float16, 13), (torch.bfloat16, -120), (torch.bfloat16, 125), (torch.float32, 0)],
    ids=str,
)
def test_tiny_and_huge_weights_keep_their_accuracy(weight_type, dtype, exponent):
    weight = (torch.randn(64, 512) * 2.0**exponent).to(dtype)
    error = dequantize(prepack(quantize(weight, weight_type=weight_type))).double() - weight.double()
    assert error.norm() / weight.double().norm() < RMS_ERRORS[weight_type]


@every_type
@every_dtype
def test_no_value_becomes_infinite(weight_type, dtype):
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    weight = (torch.linspace(-1, 1, 512, dtype=torch.float64).view(4, 128) * largest).to(dtype)
    values = dequantize(quantize(weight, weight_type=weight_type))
    assert values.to(dtype).isfinite().all()
    assert (values.double() - weight.double()).abs().max() <= largest / 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_nvfp4_keeps_a_weight_that_is_the_largest_of_its_dtype(dtype):
    weight = torch.tensor([[1, -1]], dtype=dtype) * torch.finfo(dtype).max
    assert torch.equal(dequantize(quantize(weight, weight_type="nvfp4")).to(dtype), weight)


@every_type
@every_dtype
def test_zero_rows_and_zero_weights(weight_type, dtype):
    weight = torch.randn(3, 200).to(dtype)
    weight[1] = 0
    assert dequantize(prepack(quantize(weight, weight_type=weight_type))).any(1).tolist() == [True, False, True]
    assert not dequantize(prepack(quantize(weight * 0, weight_type=weight_type))).any()


@every_type
def test_a_weight_on_the_grid_comes_back_unchanged(weight_type):
    once = dequantize(quantize(torch.randn(20, 256).clamp(-2.625, 2.625), weight_type=weight_type))
    assert torch.equal(dequantize(quantize(once, weight_type=weight_type)), once)


@every_type
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_weight_that_is_not_finite_is_refused(weight_type, value):
    with pytest.raises(ValueError, match="NaN or infinite"):
        quantize(torch.tensor([[1, value]]), weight_type=weight_type)


@every_type
def test_blocks_strides_and_context_change_nothing(weight_type, monkeypatch):
    weight = torch.randn(150, 100).half()
    expected = quantize(weight, weight_type=weight_type)
    monkeypatch.setattr(blocks, "CPU_BLOCK_ELEMENTS", 1)
    with torch.autocast("cpu"), torch.device("meta"):
        quantized = unpack(prepack(quantize(weight.T.contiguous().T.requires_grad_(), weight_type=weight_type)))
    assert quantized == expected


@every_type
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_meta_and_empty_weights_have_the_format_of_real_ones(weight_type, dtype):
    weight = torch.randn(70, 300).to(dtype)
    quantized = quantize(weight.to("meta"), weight_type=weight_type)
    meta, empty = prepack(quantized), empty_packed(70, 300, 4, 128, False, dtype, weight_type=weight_type)
    assert meta.format == empty.format == prepack(quantize(weight, weight_type=weight_type)).format
    assert unpack(meta) == quantized
    assert not dequantize(empty).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_type": "FP8"}, "one of int, fp8, mxfp4, nvfp4, not 'FP8'"),
        ({"weight_type": "mxfp4", "bits": 8}, "bits must be 4 for mxfp4"),
        ({"weight_type": "fp8", "bits": 6}, "bits must be 8 for fp8"),
        ({"weight_type": "fp8", "group_size": 16}, "multiple of 32"),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        quantize(torch.ones(4, 64), **options)


def test_fp4_warns_that_it_has_its_own_group_size():
    with pytest.warns(UserWarning, match="nvfp4 always has groups of 16, not 64"):
        assert quantize(torch.ones(4, 64), group_size=64, weight_type="nvfp4").group_size == 16
