"""Tests of dqgemm._C on mock_driver.cpp. test_launch.py runs them in a process that has no other driver."""

import ctypes
import importlib.util
import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

driver = ctypes.CDLL(os.environ["MOCK_DRIVER"])
driver.mock_last_launch.restype = ctypes.c_char_p

spec = importlib.util.spec_from_file_location("_C", os.environ["EXTENSION"])  # without importing torch
_C = importlib.util.module_from_spec(spec)
spec.loader.exec_module(_C)

HOPPER, AMPERE = 0, 1
CONTEXT = {HOPPER: 100, AMPERE: 101}


def set_mock(name, value):
    ctypes.c_int.in_dll(driver, f"mock_{name}").value = value


def last_launch():
    return json.loads(driver.mock_last_launch())


def load(device=HOPPER):
    return _C.Function(b"\x7fELF", "kernel", device)


def make_launch(device=HOPPER, **changes):
    plain = dict(grid=(8, 2, 3), threads=128, shared_bytes=0, cluster=1, overlap=False, tail=bytes(32), maps=[])
    return _C.Launch(load(device), **plain | changes)


def make_map(**changes):
    plain = dict(pointer=0, element_bytes=2, dims=[100, 7], strides_bytes=[208], box=[64, 8], swizzle_bytes=128)
    return _C.TensorMap(**plain | changes)


@pytest.fixture(scope="module", autouse=True)
def driver_that_starts_on_the_third_try():
    """A driver that has started stays started, so its failures must be seen before any test."""
    set_mock("version", 12060)
    with pytest.raises(RuntimeError, match=r"supports CUDA 12\.6.*driver 570"):
        _C.Device(0)
    set_mock("version", 12080)
    set_mock("init_result", 100)
    with pytest.raises(RuntimeError, match="could not start: no device"):
        _C.Device(0)
    set_mock("init_result", 0)


def test_unknown_device():
    with pytest.raises(RuntimeError, match="open GPU 7"):
        _C.Device(7)


def test_struct_is_pointers_then_tail():
    make_launch(tail=struct.pack("<qq", 9, 0), shared_bytes=98 << 10)(77, 2**63 + 16, 0)
    assert last_launch() == {
        "symbol": "kernel",
        "context": CONTEXT[HOPPER],
        "stream": 77,
        "grid": [8, 2, 3],
        "block": [128, 1, 1],
        "shared": 98 << 10,
        "words": [2**63 + 16, 0, 9, 0],
        "map0": [],
        "map1": [],
        "map2": [],
        "map3": [],
    }


@pytest.mark.parametrize("cluster", [1, 2, 8])
@pytest.mark.parametrize("overlap", [False, True])
def test_attributes(cluster, overlap):
    make_launch(cluster=cluster, overlap=overlap)(0)
    assert last_launch().get("cluster") == ([cluster, 1, 1] if cluster > 1 else None)
    assert last_launch().get("overlap") == (1 if overlap else None)


def test_overlap_is_dropped_before_hopper():
    make_launch(AMPERE, overlap=True)(0)
    assert "overlap" not in last_launch()


def test_maps_follow_each_calls_pointers():
    flat = make_map(element_bytes=4, dims=[2**32], strides_bytes=[], box=[4], swizzle_bytes=0)
    launch = make_launch(tail=bytes(16), maps=[make_map(pointer=1), flat])
    launch(0, 1024, 2048)
    assert last_launch()["map0"] == [2048, 1, [100, 7], [208], [64, 8], [1, 1], 3]
    assert last_launch()["map1"] == [1024, 2, [2**32], [], [4], [1], 0]
    launch(0, 4096, 0)
    assert last_launch()["map0"] == []
    assert last_launch()["map1"][0] == 4096


@pytest.mark.parametrize(
    ("callers", "used", "is_green"),
    [(100, 101, False), (201, 201, True), (200, 101, True), (301, 101, False)],
    ids=["another device's", "a green one", "another device's green one", "another library's"],
)
def test_the_context_of_a_launch(callers, used, is_green):
    driver.cuCtxPushCurrent_v2(ctypes.c_void_p(callers))
    try:
        make_launch(AMPERE)(0)
        assert (last_launch()["context"], driver.mock_current_context(), _C.is_green(0)) == (used, callers, is_green)
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def test_threads_without_a_context_share_a_launch():
    launch = make_launch(tail=bytes(24), maps=[make_map()])

    def work(number):
        launch(number, 16 * number)
        seen = last_launch()
        return seen["stream"], seen["words"][0], seen["map0"][0], driver.mock_current_context()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 400))) == [(n, 16 * n, 16 * n, 0) for n in range(1, 400)]


def test_load_during_capture():
    set_mock("capturing", 1)
    try:
        load()
    finally:
        set_mock("capturing", 0)
    assert driver.mock_capture_mode() == 0


def test_failed_load_leaves_the_thread_as_it_was():
    with pytest.raises(RuntimeError, match="load kernel on Mock 90: refused"):
        _C.Function(b"junk", "kernel", HOPPER)
    assert (driver.mock_current_context(), driver.mock_capture_mode()) == (0, 0)


def test_failed_launch_raises_and_restores_the_context():
    set_mock("launch_result", 1)
    try:
        with pytest.raises(RuntimeError, match=r"launch kernel: refused \(CUDA_ERROR_MOCK\)"):
            make_launch()(0)
    finally:
        set_mock("launch_result", 0)
    assert driver.mock_current_context() == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": (0, 1, 1)}, "empty or too large"),
        ({"grid": (1, 65536, 1)}, "empty or too large"),
        ({"threads": 2048}, "1 to 1024 threads"),
        ({"shared_bytes": 99 << 10}, "Mock 90 offers 100352"),
        ({"cluster": 3}, "divides the grid"),
        ({"cluster": 0}, "1 to 8 blocks"),
        ({"cluster": 16, "grid": (16, 1, 1)}, "1 to 8 blocks"),
        ({"cluster": 2, "device": AMPERE}, "has no clusters"),
        ({"maps": [make_map()] * 9}, "at most 8 tensor maps"),
    ],
)
def test_bad_launch(changes, message):
    with pytest.raises(ValueError, match=message):
        make_launch(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"element_bytes": 3}, "element_bytes"),
        ({"swizzle_bytes": 16}, "swizzle_bytes"),
        ({"dims": [1] * 6}, "1 to 5 dims"),
        ({"dims": [0, 7]}, "dims must be in"),
        ({"strides_bytes": []}, "1 strides"),
        ({"strides_bytes": [200]}, "multiples of 16"),
        ({"box": [64, 257]}, "box sizes"),
        ({"box": [4, 8]}, "multiple of 16 bytes"),
        ({"box": [128, 8]}, "exceed the swizzle"),
    ],
)
def test_bad_map(changes, message):
    with pytest.raises(ValueError, match=message):
        make_map(**changes)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((), ValueError, "takes a stream"),
        ((0,) * 34, ValueError, "at most 32 pointers"),
        ((0, 16, 16, 16), ValueError, "3 pointers and a tail of 16 bytes are not the 32-byte parameter"),
        ((0, 16), ValueError, "1 pointers and a tail of 16 bytes are not the 32-byte parameter"),
        ((0, 16, 8), ValueError, "aligned to 16 bytes"),
        ((0, 16, None), TypeError, "integer"),
    ],
)
def test_bad_call(arguments, error, message):
    with pytest.raises(error, match=message):
        make_launch(tail=bytes(16), maps=[make_map(pointer=1)])(*arguments)
    assert driver.mock_current_context() == 0


def test_a_map_needs_its_pointer():
    with pytest.raises(ValueError, match="needs pointer 1"):
        make_launch(tail=bytes(24), maps=[make_map(pointer=1)])(0, 16)
