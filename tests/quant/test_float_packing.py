"""Building, packing, joining and slicing FP8, MXFP4 and NVFP4 weights: no bit of a code or scale may change."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dqgemm.quant import QuantizedWeight, dequantize, join, prepack, quantize, slice_columns, slice_rows, unpack
from dqgemm.quant.shards import stack
from tests.quant.weights import (
    CODE_VALUES,
    E4M3,
    FLOAT_SCHEMES,
    assert_same_packing,
    draw_range,
    exact_values,
    float_weight_arguments,
    moved,
    random_float_weight,
)

every_type = pytest.mark.parametrize("weight_type", FLOAT_SCHEMES)
FP4_BITS = torch.tensor([[0, 1, 2, 9], [4, 5, 6, 13], [10, 11, 12, 19], [14, 7, 8, 15]])


def read_as_documented(packed):
    """The value of every stored element, padding included, by docs/layout.md's formulas."""
    format = packed.format
    n, k = torch.arange(format.panels * 64)[:, None], torch.arange(format.stored_columns)
    panel, strip, h, r = n // 64, n % 64 // 16, n % 16 // 8, n % 8
    lane, j, e, position = 4 * r + k % 8 // 2, 2 * (k % 16 // 8) + h, k % 2, 16 * strip + 2 * r + h
    if format.weight_type == "fp8":
        codes = packed.words[panel, k // 32, strip, lane, 2 * (k % 32 // 16) + j // 2] >> 8 * (j % 2 + 2 * e) & 255
        record = k // format.record_span if format.record_span else k * 0
        return E4M3[codes] * packed.records.view(format.scale_dtype)[panel, record, position].double()

    words = packed.words[panel, k // 64, strip, lane, k % 64 // 16]
    codes = sum((words >> (FP4_BITS[j, bit] + 16 * e) % 32 & 1) << bit for bit in range(4))
    groups, g = 64 // format.group_size, k % 64 // format.group_size
    scales = packed.records[panel, k // 64, 2 * groups * (8 * strip + r) + 4 * (g // 2) + 2 * h + g % 2].long()
    values = CODE_VALUES[format.weight_type][codes]
    if format.weight_type == "mxfp4":
        return values * 2 ** (scales - 127).double()
    return values * E4M3[scales] * packed.records[:, -2:].flatten(1).view(torch.float64)[panel, position]


@settings(max_examples=60)
@given(float_weight_arguments())
def test_unpack_inverts_prepack(device, arguments):
    weight = random_float_weight(**arguments)
    packed = prepack(moved(weight, device))
    assert moved(unpack(packed), "cpu") == weight
    assert torch.equal(dequantize(packed).cpu(), exact_values(weight).float())
    assert_same_packing(packed, prepack(weight))


@settings(max_examples=60)
@given(float_weight_arguments())
def test_the_layout_is_as_documented(arguments):
    weight = random_float_weight(**arguments)
    packed, (rows, columns) = prepack(weight), weight.codes.shape
    values = read_as_documented(packed)
    sources = torch.arange(packed.format.stored_columns) if packed.columns is None else packed.columns
    real = (sources >= 0) & (sources < columns)
    assert torch.equal(values[:rows, real], exact_values(weight)[:, sources[real]])
    assert not values[rows:].any()
    assert not values[:, ~real].any()
    assert packed.exponent.item() == math.frexp(weight.scales.abs().max())[1]


@pytest.mark.parametrize(
    ("block_rows", "group_size"), [(200, -1), (1, -1), (1, 64), (128, 128), (32, 32)], ids=lambda size: str(size)
)
def test_float32_fp8_scales_per_tensor_channel_group_or_block_keep_their_bits(block_rows, group_size):
    codes, width = (torch.randn(200, 300) * 50).to(torch.float8_e4m3fn), 300 if group_size == -1 else group_size
    shape = (math.ceil(200 / block_rows), math.ceil(300 / width))
    stored = torch.rand(shape) * 2.0 ** torch.randint(-140, 110, shape)
    scales = stored.repeat_interleave(block_rows, 0)[:200]
    packed = prepack(QuantizedWeight(codes, stored, None, 8, group_size, weight_type="fp8"))
    assert torch.equal(unpack(packed).codes, codes.view(torch.uint8))
    assert torch.equal(unpack(packed).scales.view(torch.int32), scales.view(torch.int32))
    assert torch.equal(dequantize(packed), codes.float() * scales.repeat_interleave(width, 1)[:, :300])


@pytest.mark.parametrize(("shape", "group_size"), [((), -1), ((1,), -1), ((3,), -1), ((1, 2), 32), ((3, 2), 32)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu])
def test_fp8_scales_as_checkpoints_shape_them(shape, group_size, dtype):
    codes, scales = torch.randn(3, 64).to(torch.float8_e4m3fn), 2.0 ** torch.randint(-100, 100, shape)
    weight = QuantizedWeight(codes, scales.to(dtype), None, 8, group_size, weight_type="fp8")
    expected = codes.float() * (scales.reshape(-1, 1) if group_size == -1 else scales.repeat_interleave(32, 1))
    assert torch.equal(dequantize(prepack(weight)), expected)


@pytest.mark.parametrize(
    ("weight_type", "scale_type", "count"), [("mxfp4", torch.float8_e8m0fnu, 255), ("nvfp4", torch.float8_e4m3fn, 127)]
)
def test_every_fp4_scale_is_kept_however_it_is_given(weight_type, scale_type, count):
    weight, stored = random_float_weight(weight_type, count, 16), torch.arange(count).byte()[:, None]
    values = stored.view(scale_type).float()
    for scales in (stored, stored.view(scale_type), values, values.bfloat16()):
        assert torch.equal(unpack(prepack(replace(weight, scales=scales))).scales.float(), values)


def test_a_reciprocal_global_scale_gives_the_quotient():
    weight, divisor = random_float_weight("nvfp4", 64, 512), torch.tensor([12345.678])
    products = exact_values(replace(weight, global_scales=torch.tensor(1.0))).float()
    assert torch.equal(dequantize(prepack(replace(weight, global_scales=1 / divisor.double()))), products / divisor)


@given(float_weight_arguments(), st.lists(st.sampled_from([1, 17, 64, 100]), min_size=1, max_size=3))
def test_joined_and_stacked_parts_keep_their_own_scales(device, arguments, heights):
    weights = [random_float_weight(**arguments | {"rows": rows}) for rows in heights]
    parts, values = [prepack(moved(weight, device)) for weight in weights], [exact_values(w).float() for w in weights]
    assert torch.equal(dequantize(join(parts)).cpu(), torch.cat(values))
    padded = [torch.cat([part, part.new_zeros(-len(part) % 64, part.shape[1])]) for part in values]
    stacked = stack(parts)
    assert torch.equal(dequantize(stacked).cpu(), torch.cat(padded))
    assert_same_packing(stacked, prepack(unpack(stacked)))


@given(float_weight_arguments(), st.data())
def test_row_slices_join_into_the_original(arguments, data):
    packed = prepack(random_float_weight(**arguments))
    edges = sorted({0, *draw_range(data, arguments["rows"]), arguments["rows"]})
    assert_same_packing(join(slice_rows(packed, start, stop) for start, stop in itertools.pairwise(edges)), packed)


@settings(max_examples=60)
@given(float_weight_arguments(), st.data())
def test_a_column_slice_keeps_its_codes_and_values(arguments, data):
    weight = random_float_weight(**arguments)
    start, stop = draw_range(data, arguments["columns"])
    shard = unpack(slice_columns(prepack(weight), start, stop))
    assert torch.equal(shard.codes, weight.codes[:, start:stop])
    assert torch.equal(exact_values(shard), exact_values(weight)[:, start:stop])


def test_join_refuses_two_types_of_one_width():
    parts = [prepack(quantize(torch.randn(4, 64), group_size=32, weight_type=name)) for name in ("int", "mxfp4")]
    with pytest.raises(ValueError, match=r"weight_type differ \(int and mxfp4\)"):
        join(parts)


def with_last(tensor, value, dtype):
    tensor = torch.ones_like(tensor, dtype=dtype)
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("weight_type", "field", "value", "dtype", "message"),
    [
        ("fp8", "codes", 0x7F, torch.uint8, "codes contain NaN"),
        ("fp8", "codes", 0xFF, torch.uint8, "codes contain NaN"),
        ("fp8", "codes", math.nan, torch.float8_e4m3fn, "codes contain NaN"),
        ("fp8", "scales", math.nan, torch.float32, "scales contain NaN"),
        ("mxfp4", "codes", 16, torch.uint8, r"codes must lie in \[0, 15\]"),
        ("mxfp4", "scales", 255, torch.uint8, "scales contain NaN"),
        ("mxfp4", "scales", 3, torch.float32, "must be values of torch.float8_e8m0fnu"),
        ("mxfp4", "scales", 1 + 2**-20, torch.float32, "must be values of"),
        ("mxfp4", "scales", 0, torch.float32, "must be values of"),
        ("mxfp4", "scales", -2, torch.float32, "not negative"),
        ("nvfp4", "scales", 0x7F, torch.uint8, "scales contain NaN"),
        ("nvfp4", "scales", 0xFF, torch.uint8, "scales contain NaN"),
        ("nvfp4", "scales", 480, torch.float32, "must be values of torch.float8_e4m3fn"),
        ("nvfp4", "scales", -1, torch.float8_e4m3fn, "not negative"),
        ("nvfp4", "global_scales", math.nan, torch.float32, "global scales contain NaN"),
        ("nvfp4", "global_scales", 1e300, torch.float64, "global scales contain NaN or infinite"),
    ],
)
def test_a_value_that_the_format_cannot_hold_is_refused(weight_type, field, value, dtype, message):
    weight = random_float_weight(weight_type, 3, 64)
    with pytest.raises(ValueError, match=message):
        replace(weight, **{field: with_last(getattr(weight, field), value, dtype)})


@pytest.mark.parametrize(
    ("weight_type", "change", "error", "message"),
    [
        ("fp8", {"zeros": torch.zeros(3, 1)}, ValueError, "fp8 has no zero points"),
        (
            "fp8",
            {"codes": torch.ones(3, 32).to(torch.float8_e5m2)},
            TypeError,
            "float8_e4m3fn .* not torch.float8_e5m2",
        ),
        ("fp8", {"scales": torch.ones(2, 1)}, ValueError, r"scales must have shape \[3, 1\] .* not \[2, 1\]"),
        ("fp8", {"scales": torch.full((3, 1), math.nan).to(torch.float8_e8m0fnu)}, ValueError, "scales contain NaN"),
        ("mxfp4", {"scales": torch.ones(1, 1)}, ValueError, r"scales must have shape \[3, 1\]"),
        ("mxfp4", {"global_scales": torch.ones(1)}, ValueError, "mxfp4 takes no global_scales"),
        ("mxfp4", {"group_size": 64}, ValueError, "group_size must be 32 for mxfp4"),
        ("mxfp4", {"scales": torch.ones(3, 1).to(torch.float8_e4m3fn)}, TypeError, "float8_e8m0fnu"),
        ("nvfp4", {"global_scales": None}, ValueError, "nvfp4 needs global_scales"),
        ("nvfp4", {"global_scales": torch.ones(2)}, ValueError, "must be 1 or 3 floats"),
        ("nvfp4", {"global_scales": 1.0}, TypeError, "global_scales must be a tensor"),
    ],
)
def test_a_field_of_another_format_is_refused(weight_type, change, error, message):
    with pytest.raises(error, match=message):
        replace(random_float_weight(weight_type, 3, 32), **change)


@every_type
def test_packing_and_unpacking_share_no_memory(weight_type):
    weight = random_float_weight(weight_type, 64, 64)
    packed = prepack(weight)
    fields = itertools.chain(vars(weight).values(), packed, vars(unpack(packed)).values())
    storages = [field.untyped_storage().data_ptr() for field in fields if torch.is_tensor(field)]
    assert len(set(storages)) == len(storages)
