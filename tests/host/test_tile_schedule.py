"""The persistent kernel's own schedule, run on the host with the planner's deal."""

import ctypes

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dqgemm.gemm.cuda.waves import deal


@pytest.fixture(scope="module")
def schedule(load_library):
    return load_library("tile_schedule.cpp")


@settings(max_examples=100)
@given(st.sampled_from([4, 7, 39, 57, 66]), st.integers(1, 4), st.integers(1, 120), st.integers(1, 70))
def test_every_unit_is_computed_once_and_as_the_planner_expects(schedule, workers, tile_units, channel_tiles, units):
    waves, shares = deal(workers, tile_units, channel_tiles, units)
    visits, pieces = [], torch.empty(channel_tiles * units, 4, dtype=torch.int32)
    for worker in range(workers):
        count = schedule.pieces_of(waves.tail(), channel_tiles, tile_units, worker, ctypes.c_void_p(pieces.data_ptr()))
        own = pieces[:count, :3].tolist()
        visits += [(tile, first + i) for tile, first, width in own for i in range(width)]
        assert all(1 <= width <= tile_units for *_, width in own)
        last_wave = tuple(width for *_, width in own[waves.whole_tiles // workers :])
        assert not last_wave or last_wave in shares
    assert sorted(visits) == [(tile, unit) for tile in range(channel_tiles) for unit in range(units)]
