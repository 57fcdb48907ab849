"""The `gpu` fixture of every launch_cases.py. test_launch.py runs those in a process whose driver is mock_driver.cpp.

CPU tensors pass for GPU tensors, so a public function runs all the way to the driver, which records its launches.
"""

import ctypes
import json
import struct
from typing import NamedTuple

import pytest
import torch

from dqgemm import _C
from dqgemm.runtime import Kernel, clear_plans, device_facts, launch

HOPPER, AMPERE = 3, 1
STREAM = 77

driver = ctypes.CDLL("libcuda.so.1")
driver.mock_launch.restype = ctypes.c_char_p
ctypes.c_int.in_dll(driver, "mock_static_shared").value = 0  # test_build.py checks the real kernels' own
_loaded: list[Kernel] = []  # a kernel's symbol is its index here


class Map(NamedTuple):
    """A tensor map. Its sizes list the innermost dimension first."""

    base: int
    dims: list[int]
    strides: list[int]
    box: list[int]


class Launched(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    threads: int
    shared_bytes: int
    cluster: int
    arguments: dict  # by field; a nested struct is a dict too, and a null pointer is None
    maps: list[Map]


class Gpu:
    def __init__(self):
        self.index = HOPPER
        self.made = {}  # by address, the tensors that new_empty and new_zeros have made
        self._seen = driver.mock_launch_count()

    @property
    def device(self):
        return device_facts(self.index)

    def launches(self):
        """Those since the last call."""
        first, self._seen = self._seen, driver.mock_launch_count()
        return [_decode(json.loads(driver.mock_launch(number))) for number in range(first, self._seen)]


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()

    def recording(make):
        def recorded(*arguments, **options):
            tensor = make(*arguments, **options)
            gpu.made[tensor.data_ptr()] = tensor
            return tensor

        return recorded

    for name in ("new_empty", "new_zeros"):
        monkeypatch.setattr(torch.Tensor, name, recording(getattr(torch.Tensor, name)))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: gpu.index)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    monkeypatch.setattr(launch, "load", _load_without_compiling)
    monkeypatch.delenv("DQGEMM_KERNELS", raising=False)
    clear_plans()
    return gpu


def _load_without_compiling(kernel, index):
    """A real build asserts that the kernel's struct has the layout of `kernel.arguments`."""
    ctypes.c_int.in_dll(driver, "mock_struct_bytes").value = ctypes.sizeof(kernel.arguments.layout)
    _loaded.append(kernel)
    return _C.Function(b"\x7fELF", str(len(_loaded) - 1), index)


def _decode(seen):
    assert seen["stream"] == STREAM
    kernel, words = _loaded[int(seen["symbol"])], seen["words"]
    maps = [seen[name] for name in seen if name.startswith("map") and seen[name]]
    return Launched(
        kernel=kernel,
        grid=tuple(seen["grid"][:2]),
        threads=seen["block"][0],
        shared_bytes=seen["shared"],
        cluster=seen.get("cluster", [1])[0],
        arguments=_fields(kernel.arguments.layout.from_buffer_copy(struct.pack(f"{len(words)}Q", *words))),
        maps=[Map(base, dims, strides, box) for base, _, dims, strides, box, *_ in maps],
    )


def _fields(structure):
    values = {name: getattr(structure, name) for name, _ in structure._fields_}
    return {name: _fields(value) if isinstance(value, ctypes.Structure) else value for name, value in values.items()}
