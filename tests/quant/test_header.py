"""A packed weight as it is stored, and what is refused when it comes back."""

import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dqgemm.quant import dequantize, empty_packed, prepack, quantize
from dqgemm.quant.formats import WEIGHT_TYPES
from dqgemm.quant.header import TENSORS, checked_weight, flatten_weight, packed_state, read_header, unflatten_weight
from dqgemm.quant.shards import stack
from tests.quant.weights import (
    assert_same_packing,
    float_weight_arguments,
    random_float_weight,
    random_weight,
    weight_arguments,
)

every_type = pytest.mark.parametrize("weight_type", WEIGHT_TYPES)


def load(state):
    return checked_weight(read_header(state["header"]), [state.get(name) for name in TENSORS])


def state_of(weight_type, rows=70, columns=100):
    return packed_state("", prepack(quantize(torch.randn(rows, columns).bfloat16(), weight_type=weight_type)))


@given(weight_arguments(), float_weight_arguments())
def test_a_weight_survives_its_state_and_operator_arguments(integer_arguments, float_arguments):
    for weight in (random_weight(**integer_arguments), random_float_weight(**float_arguments)):
        packed, file = prepack(weight), io.BytesIO()
        torch.save(packed_state("", packed), file)
        assert_same_packing(load(torch.load(io.BytesIO(file.getvalue()))), packed)
        assert_same_packing(unflatten_weight(*flatten_weight(packed)), packed)


@pytest.mark.parametrize(
    ("weight_type", "header"),
    [
        ("int", [1, 70, 100, 4, 128, 1, 1, 128, 128]),
        ("fp8", [1, 70, 100, 8, 128, 1, 0, 128, 128, 1]),
        ("mxfp4", [1, 70, 100, 4, 32, 1, 0, 64, 128, 2]),
        ("nvfp4", [1, 70, 100, 4, 16, 1, 0, 64, 128, 3]),
    ],
)
def test_the_stored_numbers_stay_as_they_are(weight_type, header):
    assert state_of(weight_type)["header"].tolist() == header


@pytest.mark.parametrize("tail", [[len(WEIGHT_TYPES)], [1, 0]])
def test_a_newer_type_or_field_asks_for_an_upgrade(tail):
    with pytest.raises(ValueError, match="upgrade dqgemm"):
        read_header(torch.cat([state_of("int")["header"], torch.tensor(tail, dtype=torch.int32)]))


@every_type
@given(field=st.integers(0, 8), value=st.sampled_from([-2, -1, 0, 1, 2, 3, 4, 8, 16, 32, 64, 128, 2**31 - 1]))
def test_a_damaged_header_is_refused_or_still_describes_the_tensors(weight_type, field, value):
    state = state_of(weight_type)
    state["header"][field] = value
    try:
        packed = load(state)
    except (TypeError, ValueError):
        return
    assert dequantize(packed).shape == tuple(state["header"][1:3].tolist())


@every_type
@pytest.mark.parametrize("change", [-1, 1, 1000])
def test_a_damaged_exponent_is_refused(weight_type, change):
    state = state_of(weight_type)
    state["exponent"] += change
    with pytest.raises(ValueError, match="its exponent is"):
        load(state)


@every_type
def test_an_exponent_of_zero_passes_only_in_a_new_weight(weight_type):
    new = empty_packed(70, 100, 4, 128, False, torch.bfloat16, weight_type=weight_type)
    assert_same_packing(load(packed_state("", new)), new)
    used = prepack(quantize(torch.randn(70, 100) / 1000, weight_type=weight_type))
    assert used.exponent != 0
    with pytest.raises(ValueError, match="its exponent is 0"):
        load(packed_state("", used) | {"exponent": new.exponent})


@every_type
def test_a_stack_with_an_all_zero_part_loads(weight_type):
    parts = [prepack(quantize(torch.randn(70, 100).bfloat16() * size, weight_type=weight_type)) for size in (0, 1e-3)]
    for packed in (parts[0], stack(parts)):
        assert_same_packing(load(packed_state("", packed)), packed)


@pytest.mark.parametrize(
    ("weight_type", "name", "dtype", "index", "value", "message"),
    [
        ("fp8", "words", torch.uint8, 5, 0x7F, "codes contain NaN"),
        ("fp8", "words", torch.uint8, -1, 0xFF, "codes contain NaN"),
        ("fp8", "records", torch.bfloat16, 3, math.nan, "scales .* out of range"),
        ("mxfp4", "records", torch.uint8, 3, 255, "scales .* out of range"),
        ("nvfp4", "records", torch.uint8, 3, 0x7F, "scales .* out of range"),
        ("nvfp4", "records", torch.uint8, 3, 0x81, "not negative"),
        ("nvfp4", "records", torch.float64, -1, math.nan, "global scales contain NaN"),
    ],
)
def test_a_stored_value_that_is_no_number_is_refused(weight_type, name, dtype, index, value, message):
    state = state_of(weight_type)
    state[name].view(dtype).view(-1)[index] = value
    with pytest.raises(ValueError, match=message):
        load(state)
