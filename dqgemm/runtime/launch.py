"""What every family of kernels needs in order to launch."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from dqgemm import _C
from dqgemm.runtime.arguments import Struct
from dqgemm.runtime.device import load
from dqgemm.runtime.kernel import Kernel

Prepared = TypeVar("Prepared")

_plan_caches: list[Any] = []


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def addresses(*tensors: torch.Tensor | None) -> list[int]:
    """As a launch takes them: 0 for a tensor that is absent."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def in_green_context(index: int) -> bool:
    """Whether the current stream is confined to a part of the GPU's SMs."""
    return _C.is_green(current_stream(index))


def wants_multistage() -> bool:
    """Whether Hopper is to run the kernels of the other GPUs."""
    choice = os.environ.get("DQGEMM_KERNELS") or "auto"
    if choice not in ("auto", "multistage"):
        raise ValueError(f"DQGEMM_KERNELS must be 'auto' or 'multistage', not {choice!r}")
    return choice == "multistage"


def plan_cache(prepare: Callable[..., Prepared]) -> Callable[..., Prepared]:
    """Keeps the launches that `prepare` makes for each signature, until `clear_plans`."""
    _plan_caches.append(functools.lru_cache(maxsize=8192)(prepare))
    return _plan_caches[-1]


def clear_plans() -> None:
    """Makes a change of DQGEMM_KERNELS take effect."""
    for cache in _plan_caches:
        cache.cache_clear()


def bind_kernel(
    kernel: Kernel,
    index: int,
    grid: tuple[int, int],
    threads: int,
    arguments: Struct,
    shared_bytes: int = 0,
    cluster: int = 1,
    maps: Sequence[_C.TensorMap] = (),
) -> _C.Launch:
    """A launch that overlaps the one before it, where the GPU can. The kernel must wait for its inputs itself."""
    if type(arguments) is not kernel.arguments:
        raise TypeError(f"{kernel.entry} was not built for {type(arguments).__name__}")
    function = load(kernel, index)  # type: ignore[arg-type]  # mypy takes a class for unhashable
    return _C.Launch(function, (*grid, 1), threads, shared_bytes, cluster, True, arguments.tail(), maps)
