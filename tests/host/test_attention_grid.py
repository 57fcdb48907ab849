"""The attention kernels' own tile order, splits and masks, run on the host with the real planner's arguments.

Over a whole launch, every query must meet each key that it may see exactly once, and no other.
"""

import ctypes
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dqgemm.attention.call import Keys, Queries, Scores, Splits, Store
from dqgemm.attention.cuda.arguments import Attention
from dqgemm.attention.cuda.launch import attention_arguments
from dqgemm.attention.cuda.plan import plan
from dqgemm.attention.cuda.signature import NewRows, signature_of
from dqgemm.runtime import ceil_div, typical_device

FEATURES = 128
ARCHS = st.sampled_from(["sm_80", "sm_90a"])
WINDOWS = st.tuples(*2 * [st.sampled_from([-1, -1, 0, 5, 64, 150])])


@pytest.fixture(scope="module")
def kernels(load_library):
    kernels = load_library("attention_grid.cpp", "-O1")
    kernels.merged_place.restype = ctypes.c_bool
    return kernels


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def address(tensor):
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def empty(*shape):
    return torch.empty(*shape, FEATURES, dtype=torch.bfloat16)


class Launch:
    """`rows` and `places` say, for each request, which result rows are its queries and which store rows its keys."""

    def __init__(self, kernels, arch, queries, keys, rows, places, window=(-1, -1), splits=None):
        self.kernels, self.rows, self.places, self.window = kernels, rows, places, window
        device, splits = typical_device(arch), splits or Splits()
        signature = signature_of(queries, keys, Scores(1.0, *window), splits)
        self.plan = plan(signature.workload(), device)
        outer, inner, heads, _ = queries.q.shape
        self.out, self.lse = torch.ones(outer * inner, heads, FEATURES).bfloat16(), torch.ones(heads, outer * inner)
        self.store_rows = keys.k.data.shape[:2].numel()

        tail = attention_arguments(signature, self.plan, NewRows(), device).tail()
        self.arguments = Attention.layout.from_buffer_copy(tail.rjust(ctypes.sizeof(Attention.layout), b"\0"))
        self.tensors = {"q_offsets": queries.offsets, "lengths": keys.lengths, "k_offsets": keys.offsets}
        self.tensors |= {"table": keys.table, "slots": keys.slots, "left_pad": keys.left_pad}
        self.tensors |= {"split_counts": splits.each, "out": self.out, "lse": self.lse}
        self.tensors["partial_out"] = self.out if self.plan.slots else None  # it is only compared with null
        for name, tensor in self.tensors.items():
            setattr(self.arguments, name, address(tensor))

    def expected_visits(self):
        visits, (left, right) = torch.zeros(len(self.out), self.store_rows, dtype=torch.int32), self.window
        for rows, places in zip(self.rows, self.places, strict=True):
            for position, row in enumerate(rows, start=len(places) - len(rows)):
                first, end = 0 if left < 0 else position - left, len(places) if right < 0 else position + right + 1
                visits[row, places[max(first, 0) : max(end, 0)]] = 1
        return visits[:, None].expand(-1, len(self.lse), -1)

    def check(self):
        """Returns each request's parts as {index: blocks of keys}."""
        expected, tile = self.expected_visits(), self.plan.tile
        visits, records = torch.zeros(expected.shape, dtype=torch.int32), int32([[0] * 5] * self.plan.tiles)
        sizes = ceil_div(tile.rows, 16), tile.keys
        count = self.kernels.run_grid(ctypes.byref(self.arguments), *sizes, address(visits), address(records))
        assert torch.equal(visits, expected)

        parts, owners = [{} for _ in self.rows], {}
        for request, index, _, slot, blocks in records[:count].tolist():
            parts[request][index] = blocks
            if self.plan.slots:
                assert slot < self.plan.slots and owners.setdefault(slot, (request, index)) == (request, index)
        assert [bool(own) for own in parts] == [bool(rows) for rows in self.rows]
        for request, _, count_of_parts, *_ in records[:count].tolist() if self.plan.most_splits > 1 else ():
            assert sorted(parts[request]) == list(range(count_of_parts))
        return parts

    def check_spare_rows(self):
        self.kernels.run_clearing(ctypes.byref(self.arguments), self.plan.tiles, 3)
        spare = torch.ones(len(self.out), dtype=torch.bool)
        spare[[row for rows in self.rows for row in rows]] = False
        assert not self.out[spare].any() and self.lse[:, spare].isneginf().all()
        assert (self.out[~spare] == 1).all() and (self.lse[:, ~spare] == 1).all()


def packed(kernels, arch, queries, keys, group, before=0, after=0, window=(-1, -1)):
    q_offsets, k_offsets = list(accumulate(queries, initial=before)), list(accumulate(keys, initial=0))
    q = empty(1, q_offsets[-1] + after, 2 * group)
    store = Store(empty(1, k_offsets[-1] + 1, 2))
    rows, places = ([range(*ends) for ends in pairwise(offsets)] for offsets in (q_offsets, k_offsets))
    call = Queries(q, max(*queries, 1), int32(q_offsets)), Keys(store, store, max(keys), offsets=int32(k_offsets))
    return Launch(kernels, arch, *call, rows, [torch.tensor(own, dtype=torch.int64) for own in places], window)


@settings(max_examples=40)
@given(st.data(), ARCHS, WINDOWS, st.sampled_from([1, 3, 20]), st.sampled_from([1, 1, 3, 140]), st.integers(0, 3))
def test_packed_requests(kernels, data, arch, window, group, most_queries, before):
    requests = st.tuples(st.integers(0, most_queries), st.integers(0, 300))
    queries, keys = zip(*data.draw(st.lists(requests, min_size=1, max_size=4)), strict=True)
    launch = packed(kernels, arch, queries, keys, group, before, data.draw(st.integers(1, 3)), window)
    launch.check()
    launch.check_spare_rows()


@settings(max_examples=40)
@given(st.data(), ARCHS, WINDOWS, st.sampled_from([1, 2, 70]), st.sampled_from([3, 16, 48]), st.booleans())
def test_caches(kernels, data, arch, window, length, page_size, paged):
    batch, width = data.draw(st.integers(1, 3)), 600 // page_size
    capacity = width * page_size
    ends = [data.draw(st.integers(0, capacity + 9)) for _ in range(batch)]  # too long a length is cut
    firsts = [data.draw(st.integers(0, min(end, capacity))) for end in ends] if data.draw(st.booleans()) else None
    table, slots = (torch.randperm(batch * width).view(batch, width), None) if paged else (None, torch.randperm(batch))
    store = Store(empty(batch * width, page_size, 1) if paged else empty(batch, capacity, 1))
    rows_of_store = torch.arange(batch * capacity).view(store.data.shape[:2])[table if paged else slots].flatten(1)
    places = [rows_of_store[r, firsts[r] if firsts else 0 : ends[r]] for r in range(batch)]
    indices = {"table": table.int()} if paged else {"slots": slots.int()}
    keys = Keys(store, store, capacity, int32(ends), left_pad=firsts and int32(firsts), **indices)
    counts = int32([data.draw(st.integers(0, 9)) for _ in ends])
    splits = data.draw(st.sampled_from([Splits(), Splits(), Splits(3), Splits(7, counts)]))
    rows = [range(r * length, (r + 1) * length) for r in range(batch)]
    Launch(kernels, arch, Queries(empty(batch, length, 2), length), keys, rows, places, window, splits).check()


@pytest.mark.parametrize(("longest", "way"), [(60, "whole"), (900, "cluster"), (20_000, "balanced")])
def test_a_packed_decode_step_finds_its_rows_and_splits_its_keys(kernels, longest, way):
    launch = packed(kernels, "sm_90a", [0, 1, 0, 1], [0, longest // 8, longest, longest], group=3, after=2)
    assert (launch.plan.cluster > 1, launch.plan.split_target > 0) == (way == "cluster", way == "balanced")
    parts = launch.check()
    launch.check_spare_rows()
    assert (len(parts[3]) > 1) == (way != "whole")
    assert max(parts[3].values()) - min(parts[3].values()) <= 1
    assert way != "balanced" or len(parts[3]) > 4 * len(parts[1])

    place, arguments = (ctypes.c_int64 * 2)(), ctypes.byref(launch.arguments)
    found = [tuple(place) if kernels.merged_place(arguments, request, 5, place) else None for request in range(4)]
    assert found == [None, (0 * 6 + 5, 5 * 4 + 0), None, (1 * 6 + 5, 5 * 4 + 1)]


def test_more_requests_than_a_warp_has_lanes_share_the_parts(kernels):
    launch = packed(kernels, "sm_80", [1, 1, 0] * 15, [70] * 40 + [9000] + [0] * 4, group=1, after=300)
    parts = launch.check()
    launch.check_spare_rows()
    assert launch.plan.split_target and len(parts[40]) > 10 * len(parts[0])
