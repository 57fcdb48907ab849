"""Compiles, caches and loads the CUDA kernels."""

from dqgemm.runtime.arguments import Int64, Struct
from dqgemm.runtime.compiler import compile_kernel
from dqgemm.runtime.device import Device, device_facts, load, typical_device
from dqgemm.runtime.kernel import Compiled, CompileError, Kernel
from dqgemm.runtime.launch import (
    addresses,
    bind_kernel,
    ceil_div,
    clear_plans,
    current_stream,
    in_green_context,
    plan_cache,
    wants_multistage,
)
from dqgemm.runtime.parallel import compile_ahead, compile_all, compiles_ahead, load_all

__all__ = [
    "CompileError",
    "Compiled",
    "Device",
    "Int64",
    "Kernel",
    "Struct",
    "addresses",
    "bind_kernel",
    "ceil_div",
    "clear_plans",
    "compile_ahead",
    "compile_all",
    "compile_kernel",
    "compiles_ahead",
    "current_stream",
    "device_facts",
    "in_green_context",
    "load",
    "load_all",
    "plan_cache",
    "typical_device",
    "wants_multistage",
]
