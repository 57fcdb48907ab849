import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dqgemm.quant import dequantize, join, prepack, slice_columns, slice_rows, to_device, unpack
from tests.quant.weights import assert_same_packing, draw_range, exact_values, random_weight, weight_arguments


@given(weight_arguments(), st.lists(st.sampled_from([1, 17, 64, 100]), min_size=1, max_size=3))
def test_join_stacks_the_rows(device, arguments, heights):
    weights = [random_weight(**arguments | {"rows": rows}, device=device) for rows in heights]
    joined = join([prepack(weight) for weight in weights])
    assert torch.equal(dequantize(joined), torch.cat([exact_values(weight) for weight in weights]).float())
    assert (joined.format.scale_dtype, joined.format.has_zeros) == (arguments["dtype"], arguments["zeros"])


@given(weight_arguments(), st.data())
def test_row_slices_join_into_the_original(device, arguments, data):
    packed = prepack(random_weight(**arguments, device=device))
    edges = sorted({0, *draw_range(data, arguments["rows"]), arguments["rows"]})
    parts = [slice_rows(packed, start, stop) for start, stop in itertools.pairwise(edges)]
    assert [part.format.out_features for part in parts] == torch.tensor(edges).diff().tolist()
    assert_same_packing(join(parts), packed)


@settings(max_examples=100)
@given(weight_arguments(), st.data())
def test_a_column_slice_keeps_its_values_and_only_its_groups(device, arguments, data):
    weight = random_weight(**arguments, device=device)
    start, stop = draw_range(data, arguments["columns"])
    shard = unpack(slice_columns(prepack(weight), start, stop))
    assert torch.equal(shard.codes, weight.codes[:, start:stop])
    assert torch.equal(exact_values(shard), exact_values(weight)[:, start:stop])
    assert shard.scales.shape[1] == len(weight.column_groups()[start:stop].unique())


@pytest.mark.parametrize(
    ("group_size", "start", "stop", "gathers"),
    [(128, 128, 300, False), (128, 130, 250, False), (-1, 7, 300, False), (128, 64, 300, True)],
)
def test_only_a_slice_that_shifts_group_boundaries_needs_a_gather(group_size, start, stop, gathers):
    shard = slice_columns(prepack(random_weight(4, 384, group_size=group_size)), start, stop)
    assert (shard.columns is not None) == gathers


def test_join_widens_mixed_parts_exactly():
    weights = [random_weight(5, 64, zeros=False), random_weight(70, 64, dtype=torch.bfloat16)]
    joined = join([prepack(weight) for weight in weights])
    assert (joined.format.scale_dtype, joined.format.has_zeros) == (torch.float32, True)
    assert torch.equal(dequantize(joined).double(), torch.cat([exact_values(weight) for weight in weights]))


@pytest.mark.parametrize("cut", [slice_rows, slice_columns])
def test_numpy_integers_and_generators(cut):
    packed = prepack(random_weight(200, 256))
    shard = cut(packed, np.int64(70), np.uint8(200))
    assert_same_packing(shard, cut(packed, 70, 200))
    assert not any(isinstance(field, np.generic) for field in shard.format)
    assert_same_packing(join(shard for _ in range(2)), join([shard, shard]))


def test_join_ignores_autocast(device):
    parts = [prepack(random_weight(5, 64, device=device)) for _ in range(2)]
    with torch.autocast(device, torch.bfloat16):
        joined = join(parts)
    assert_same_packing(joined, join(parts))


def test_meta_weights_join_and_slice():
    real = prepack(random_weight(70, 128))
    for operation in (lambda p: join([p, p]), lambda p: slice_rows(p, 3, 69), lambda p: slice_columns(p, 32, 100)):
        result = operation(to_device(real, "meta"))
        assert result.words.is_meta
        assert result.format == operation(real).format
    with pytest.raises(ValueError, match="meta device"):
        slice_columns(to_device(real, "meta"), 5, 100)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"columns": 96, "g_idx": None}, r"in_features differ \(64 and 96\)"),
        ({"bits": 8}, r"bits differ \(4 and 8\)"),
        ({"group_size": 64}, r"group_size differ \(32 and 64\)"),
        ({"g_idx": None}, "g_idx differ .only one"),
        ({"g_idx": torch.arange(64) // 2 % 2}, "g_idx differ .first at column 1"),
        ({"g_idx": None, "device": "meta"}, "devices differ"),
    ],
)
def test_join_names_the_difference(change, message):
    arguments = {"rows": 4, "columns": 64, "g_idx": torch.arange(64) % 2}
    first, other = prepack(random_weight(**arguments)), prepack(random_weight(**arguments | change))
    with pytest.raises(ValueError, match=f"weights 0 and 2: their {message}"):
        join([first, first, other])


def test_join_needs_a_sequence_of_packed_weights():
    weight = random_weight(4, 64)
    with pytest.raises(ValueError, match="at least one"):
        join([])
    with pytest.raises(TypeError, match="sequence"):
        join(prepack(weight))
    with pytest.raises(TypeError, match="not QuantizedWeight"):
        join([weight])


@pytest.mark.parametrize("function", [slice_rows, slice_columns])
@pytest.mark.parametrize(("start", "stop"), [(-1, 4), (4, 4), (5, 4), (0, 65), (0, None), (0.0, 4)])
def test_a_bad_range_is_refused(function, start, stop):
    with pytest.raises(ValueError, match="0 <= start < stop <= 64"):
        function(prepack(random_weight(64, 64)), start, stop)
