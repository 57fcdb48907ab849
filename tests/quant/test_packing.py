import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from dqgemm.quant import blocks, check_packed, dequantize, prepack, quantize, unpack
from tests.quant.weights import assert_same_packing, exact_values, moved, random_weight, weight_arguments


def read_as_documented(packed):
    """code - zero and the scale of every stored element, padding included, by docs/layout.md's formulas."""
    format = packed.format
    n, k = torch.arange(format.panels * 64)[:, None], torch.arange(format.stored_columns)
    panel, strip, h, r = n // 64, n % 64 // 16, n % 16 // 8, n % 8
    lane, j, e = 4 * r + k % 8 // 2, 2 * (k % 16 // 8) + h, k % 2
    if format.bits == 4:
        codes = packed.words[panel, k // 64, strip, lane, k % 64 // 16] >> 4 * (j + 4 * e) & 15
    else:
        codes = packed.words[panel, k // 32, strip, lane, 2 * (k % 32 // 16) + j // 2] >> 8 * (j % 2 + 2 * e) & 255
    where = panel, k // format.record_span if format.record_span else k * 0, 16 * strip + 2 * r + h
    scale_bytes = 64 * format.scale_dtype.itemsize
    scales = packed.records[..., :scale_bytes].contiguous().view(format.scale_dtype)[where]
    zeros = packed.records[..., scale_bytes:][where] if format.has_zeros else 2 ** (format.bits - 1)
    return codes - zeros, scales.double()


@settings(max_examples=100)
@given(weight_arguments())
def test_unpack_inverts_prepack(device, arguments):
    weight = random_weight(**arguments, device=device)
    packed = prepack(weight)
    check_packed(packed)
    assert unpack(packed) == weight
    assert torch.equal(dequantize(packed), exact_values(weight).float())


@settings(max_examples=100)
@given(weight_arguments())
def test_the_layout_is_as_documented(arguments):
    weight = random_weight(**arguments)
    packed = prepack(weight)
    rows, columns = weight.codes.shape
    steps, scales = read_as_documented(packed)
    sources = torch.arange(packed.format.stored_columns) if packed.columns is None else packed.columns
    real = (sources >= 0) & (sources < columns)
    assert sources[real].tolist() == weight.column_groups().argsort(stable=True).tolist()
    assert torch.equal((steps * scales)[:rows, real], exact_values(weight)[:, sources[real]])
    for padding in (steps[rows:], steps[:, ~real], scales[rows:]):
        assert not padding.any()


@pytest.mark.gpu
@given(weight_arguments())
def test_the_gpu_packs_the_same_bits(arguments):
    weight = random_weight(**arguments)
    assert_same_packing(prepack(moved(weight, "cuda")), prepack(weight))


@pytest.mark.parametrize(
    ("group_size", "span", "records"),
    [(-1, 0, 1), (32, 32, 12), (64, 64, 6), (96, 32, 12), (192, 64, 6), (256, 128, 3)],
)
def test_records_of_contiguous_groups(group_size, span, records):
    packed = prepack(random_weight(64, 260, group_size=group_size, zeros=False))
    assert (packed.format.record_span, packed.format.stored_columns, packed.records.shape[1]) == (span, 320, records)
    assert not packed.records[:, -(-260 // span) if span else 1 :].any()


@pytest.mark.parametrize(
    ("sizes", "span", "stored_columns"),
    [([128, 128, 100], 128, 384), ([64, 128], 64, 192), ([33, 31, 5], 32, 128), ([0, 0, 20, 0, 1], 32, 192)],
)
def test_act_order_takes_the_widest_span_that_costs_no_padding(sizes, span, stored_columns):
    g_idx = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    weight = random_weight(5, sum(sizes), group_size=128, g_idx=g_idx)
    packed = prepack(weight)
    assert (packed.format.record_span, packed.format.stored_columns) == (span, stored_columns)
    assert unpack(packed) == weight


@pytest.mark.parametrize(("largest", "exponent"), [(0.0, 0), (1.0, 1), (-0.75, 0), (65504.0, 16), (2.0**-140, -139)])
def test_exponent_bounds_every_scale(largest, exponent):
    weight = replace(random_weight(1, 96), scales=torch.tensor([[largest / 4, largest, 0]]))
    assert prepack(weight).exponent.tolist() == [exponent]


@pytest.mark.parametrize("g_idx", [None, torch.arange(100) % 4])
def test_blocks_strides_and_context_change_nothing(monkeypatch, g_idx):
    weight = random_weight(150, 100, g_idx=g_idx)
    expected = prepack(weight)
    monkeypatch.setattr(blocks, "CPU_BLOCK_ELEMENTS", 1)
    transposed = {name: getattr(weight, name).T.contiguous().T for name in ("codes", "scales", "zeros")}
    with torch.autocast("cpu"), torch.device("meta"):
        packed = prepack(replace(weight, **transposed))
        unpacked, values = unpack(packed), dequantize(packed)
    assert_same_packing(packed, expected)
    assert unpacked == weight
    assert torch.equal(values, exact_values(weight).float())


def test_packing_and_unpacking_share_no_memory():
    weight = random_weight(64, 64, 8, g_idx=torch.arange(64, dtype=torch.int32) % 2)
    packed = prepack(weight)
    fields = itertools.chain(vars(weight).values(), packed, vars(unpack(packed)).values())
    storages = [field.untyped_storage().data_ptr() for field in fields if torch.is_tensor(field)]
    assert len(set(storages)) == len(storages)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_int4_in_groups_of_128_holds_under_4_3_bits_per_weight(dtype):
    weight = torch.randn(256, 512).to(dtype)
    packed = prepack(quantize(weight))
    assert 8 * sum(tensor.nbytes for tensor in packed[1:] if tensor is not None) / weight.numel() < 4.3


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_meta_weights_give_meta_results(dtype, symmetric):
    weight = torch.randn(70, 300).to(dtype)
    quantized = quantize(weight.to("meta"), symmetric=symmetric)
    packed = prepack(quantized)
    check_packed(packed)
    assert packed.words.is_meta
    assert packed.format == prepack(quantize(weight, symmetric=symmetric)).format
    assert unpack(packed) == quantized
    for values in (dequantize(packed), dequantize(quantized)):
        assert (values.is_meta, values.shape, values.dtype) == (True, weight.shape, torch.float32)


def test_act_order_cannot_be_packed_on_meta():
    weight = quantize(torch.empty(4, 64, device="meta"), group_size=32)
    with pytest.raises(ValueError, match="values in g_idx"):
        prepack(replace(weight, g_idx=torch.empty(64, dtype=torch.int32, device="meta")))


@pytest.mark.parametrize("function", [prepack, unpack, dequantize])
def test_a_float_weight_is_refused(function):
    with pytest.raises(TypeError, match="not Tensor"):
        function(torch.ones(4, 64))


@pytest.mark.gpu
def test_quantizing_and_packing_never_hold_a_float32_copy():
    weight = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    prepack(quantize(weight, symmetric=True))
    assert torch.cuda.max_memory_allocated() - before < 4 * weight.numel()
