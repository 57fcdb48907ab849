"""Finds the kernels' sources, NVRTC and the headers that go with it."""

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from dqgemm.runtime.kernel import CompileError
from dqgemm.runtime.nvrtc import Nvrtc
from dqgemm.runtime.sources import digest

OLDEST_CUDA = (12, 8)
PACKAGE = Path(__file__).resolve().parents[1]
SOURCES = PACKAGE / "_kernels" if (PACKAGE / "_kernels").is_dir() else PACKAGE.parent / "csrc" / "kernels"

# Where pip puts NVRTC and CUDA's own headers, for each major version of CUDA.
LIBRARIES = {13: "nvidia/cu13/lib/libnvrtc.so.13", 12: "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"}
CUDA_INCLUDES = {13: "nvidia/cu13/include", 12: "nvidia/cuda_runtime/include"}


class Headers(NamedTuple):
    name: str
    requirement: str  # what pip installs them by
    folder: str | None  # where that puts them; None for the folder that goes with NVRTC's version
    version_file: str
    toolkit_name: str | None  # cuda.pathfinder's name for a CUDA toolkit's copy


CUTLASS = Headers("CUTLASS", "nvidia-cutlass==4.2.*", "cutlass_library/source/include", "cutlass/version.h", None)
CCCL = Headers("CCCL", "nvidia-cuda-cccl==13.0.*", "nvidia/cu13/include/cccl", "cuda/std/__cccl/version.h", "cccl")
CUDART = Headers("CUDA headers", "cuda-toolkit[cudart]", None, "cuda_runtime_api.h", "cudart")
HEADERS = (CUTLASS, CCCL, CUDART)  # in include order


class Compiler(NamedTuple):
    major: int
    minor: int
    library: Path

    @property
    def version(self) -> str:
        return f"{self.major}.{self.minor}"


def usable_majors() -> list[int]:
    """The versions of CUDA whose binaries load wherever this PyTorch runs, newest first.

    A driver loads binaries of its own major version and older ones, and PyTorch needs a driver of at least its own.
    """
    newest = int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else max(LIBRARIES)
    return [major for major in LIBRARIES if major <= newest]


@functools.cache
def find_compiler() -> Compiler:
    """The first suitable NVRTC among pip's packages, or else the system's."""
    majors, rejected = usable_majors(), []
    for library in _libraries():
        try:
            found = Compiler(*Nvrtc(str(library)).version(), library)
        except OSError as error:
            rejected.append(str(error))
            continue
        if found.major in majors and found[:2] >= OLDEST_CUDA:
            return found
        rejected.append(f"{library} is NVRTC {found.version}")
    built_for = tuple(map(int, torch.version.cuda.split(".")[:2])) if torch.version.cuda else (majors[0], 0)
    if built_for < OLDEST_CUDA:
        advice = f"this PyTorch is for CUDA {torch.version.cuda}; install one for CUDA 12.8 or later"
    else:
        advice = "pip install 'cuda-toolkit[nvrtc,cudart]=={}.{}.*'".format(*built_for)
    raise CompileError("\n".join([f"no suitable NVRTC found: {advice}", *rejected]))


def _libraries() -> Iterator[Path]:
    for entry in sys.path:
        yield from (path.resolve() for name in LIBRARIES.values() if (path := Path(entry, name)).is_file())
    if _may_use_toolkit():
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

        try:
            yield Path(load_nvidia_dynamic_lib("nvrtc").abs_path)
        except DynamicLibNotFoundError:
            return


def _may_use_toolkit() -> bool:
    """In CI, a CUDA toolkit would hide a missing dependency."""
    return not os.environ.get("CI")


def find_headers(headers: Headers) -> Path:
    """Looks by path, since importing CUTLASS's Python package writes into the working directory."""
    relative = headers.folder or CUDA_INCLUDES[find_compiler().major]
    for entry in sys.path:
        folder = Path(entry, relative)
        if (folder / headers.version_file).is_file():
            return folder.resolve()
    if headers.toolkit_name and _may_use_toolkit():
        from cuda.pathfinder import find_nvidia_header_directory

        toolkit = find_nvidia_header_directory(headers.toolkit_name)
        if toolkit and Path(toolkit, headers.version_file).is_file():
            return Path(toolkit)
    version = "" if headers.folder else f"=={find_compiler().version}.*"
    raise CompileError(f"{headers.name} not found: pip install '{headers.requirement}{version}'")


@functools.cache
def include_folders() -> tuple[Path, ...]:
    return tuple(find_headers(headers) for headers in HEADERS)


@functools.cache
def fingerprint() -> str:
    """Identifies NVRTC and the releases of the headers."""
    compiler = find_compiler()
    patch_release = str(compiler.library.stat().st_size)  # NVRTC reports only major.minor
    versions = [(find_headers(headers) / headers.version_file).read_bytes() for headers in HEADERS]
    return digest([compiler.version, patch_release, *versions])
