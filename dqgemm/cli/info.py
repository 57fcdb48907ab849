"""`dqgemm info`: what was found and what is missing."""

import argparse
import functools
import importlib.metadata
import os
import platform
from collections.abc import Callable
from pathlib import Path

import torch

from dqgemm import _C
from dqgemm.runtime import cache, compiler, device_facts, toolchain


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    subparsers.add_parser("info", help="show what was found and what is missing").set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    rows: dict[str, Callable[[], object]] = {
        "dqgemm": lambda: f"{package_version('dqgemm', 'not installed')} in {toolchain.PACKAGE}",
        "Python": platform.python_version,
        "PyTorch": lambda: (
            f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA")
        ),
        "transformers": lambda: package_version("transformers", "missing: loading and prepacking models needs it"),
        "CPU kernels": describe_cpu,
        "GPUs": describe_gpus,
        "NVRTC": lambda: "{0.version} in {0.library}".format(toolchain.find_compiler()),
        **{headers.name: functools.partial(toolchain.find_headers, headers) for headers in toolchain.HEADERS},
        "Kernel sources": lambda: toolchain.SOURCES,
        "Prebuilt kernels": lambda: count_kernels(compiler.PREBUILT) if compiler.PREBUILT.is_dir() else "none",
        "Cache": describe_cache,
        "Settings": describe_settings,
    }
    width = max(map(len, rows)) + 2
    for name, describe in rows.items():
        try:
            text = str(describe())
        except (OSError, RuntimeError) as error:
            text = f"unavailable: {error}"
        print(name.ljust(width) + text.replace("\n", "\n" + " " * width))


def package_version(name: str, otherwise: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return otherwise


def describe_cpu() -> str:
    threads = torch.get_num_threads() if _C.cpu_is_threaded() else "1 (no OpenMP runtime found)"
    return f"{', '.join(_C.cpu_kernels())}; threads: {threads}"


def describe_gpus() -> str:
    major, minor = divmod(_C.driver_version() // 10, 100)
    return "\n".join([f"driver for CUDA {major}.{minor}", *map(describe_gpu, range(_C.device_count()))])


def describe_gpu(index: int) -> str:
    try:
        facts = device_facts(index)
    except RuntimeError as error:
        return f"{index}: {error}"
    return (
        f"{index}: {_C.Device(index).name}, {facts.arch}, {facts.sm_count} SMs, "
        f"{facts.shared_per_block >> 10} KiB of shared memory a block, {facts.l2_bytes >> 20} MiB of L2"
    )


def count_kernels(folder: Path) -> str:
    sizes = [entry.stat().st_size for entry in folder.glob("*" + cache.SUFFIX)]
    return f"{len(sizes)} kernels ({sum(sizes) / 2**20:.1f} MiB) in {folder}"


def describe_cache() -> str:
    folder = cache.folder()
    if not folder.exists():
        return f"{folder}, not created yet"
    cache.check_private(folder)
    return count_kernels(folder) + ("" if os.access(folder, os.W_OK) else ", read-only")


def describe_settings() -> str:
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("DQGEMM_")]
    return "\n".join(settings) or "defaults"
