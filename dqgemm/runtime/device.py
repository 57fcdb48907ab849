"""The GPUs: their facts, and kernels loaded on them."""

import functools
import logging
from typing import NamedTuple

from dqgemm import _C
from dqgemm.runtime import cache
from dqgemm.runtime.compiler import compile_kernel, find_kernel, may_compile
from dqgemm.runtime.kernel import Kernel

OLDEST_CAPABILITY = 80

# Kilobytes of shared memory in an SM, where it is not 100. No GPU is at hand to ask when compiling ahead of time.
SHARED_KB = {"sm_80": 164, "sm_87": 164, "sm_90a": 228, "sm_100": 228, "sm_103": 228, "sm_110": 228}


class Device(NamedTuple):
    arch: str  # what its kernels are compiled for
    sm_count: int
    shared_per_block: int  # bytes, for a kernel that opts in
    shared_per_sm: int
    l2_bytes: int

    @property
    def capability(self) -> int:
        return int(self.arch.strip("sm_af"))


def arch_name(capability: int) -> str:
    """The target for a compute capability such as 89. Hopper's wgmma exists only in sm_90a."""
    if capability < OLDEST_CAPABILITY:
        raise ValueError(f"dqgemm needs sm_{OLDEST_CAPABILITY} (Ampere) or later, not sm_{capability}")
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def typical_device(arch: str) -> Device:
    """Stands in for a GPU of this architecture. Which kernels exist depends on its shared memory alone."""
    shared = SHARED_KB.get(arch, 100) * 1024
    return Device(arch, sm_count=132, shared_per_block=shared - 1024, shared_per_sm=shared, l2_bytes=40 << 20)


@functools.cache
def device_facts(index: int) -> Device:
    """Raises RuntimeError if the driver is missing or too old, or the GPU is."""
    gpu = _C.Device(index)
    try:
        arch = arch_name(10 * gpu.major + gpu.minor)
    except ValueError as error:
        raise RuntimeError(f"cannot use {gpu.name}: {error}") from None
    return Device(arch, gpu.sm_count, gpu.shared_per_block, gpu.shared_per_sm, gpu.l2_bytes)


@functools.cache
def load(kernel: Kernel, index: int) -> _C.Function:
    """Compiles the kernel if need be, and loads it on a GPU. Safe while a CUDA graph is being captured."""
    arch = device_facts(index).arch
    if not find_kernel(kernel, arch) and may_compile():
        _explain_wait()
    compiled = compile_kernel(kernel, arch)
    return _C.Function(compiled.cubin, compiled.symbol, index)


@functools.cache
def _explain_wait() -> None:
    logging.getLogger("dqgemm").warning(
        "Compiling dqgemm's GPU kernels on first use, into %s; dqgemm.warm_up(model) does all of it at once",
        cache.folder(),
    )
