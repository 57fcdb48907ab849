"""Gets a kernel's binary from memory, the wheel, the disk cache or NVRTC, in that order. Needs no GPU."""

import logging
import os
import re
import shlex
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dqgemm.runtime import cache, helper, toolchain
from dqgemm.runtime.kernel import Compiled, CompileError, Kernel
from dqgemm.runtime.machine_code import has_miscompiled_copy
from dqgemm.runtime.nvrtc import END_OF_PRECOMPILED
from dqgemm.runtime.sources import digest, included_by

PREBUILT = toolchain.PACKAGE / "_prebuilt"
FLAGS = (
    "-std=c++20",
    "-default-device",
    "-DNDEBUG",
    "--ptxas-options=-v",
    "--pch-messages=false",
    # CCCL unrolls its type lists with macros, which by default takes NVRTC longer than a whole kernel does.
    "-D_CCCL_META_UNROLL_LIMIT=2",
)
# Every kernel that uses CUTLASS starts with the same headers, so that one precompiled copy serves them all.
PRECOMPILED = (
    "cuda_bf16.h",
    "cuda_fp16.h",
    "cutlass/arch/barrier.h",
    "cute/arch/mma_sm80.hpp",
    "cute/arch/mma_sm90_gmma.hpp",
    "cute/numeric/math.hpp",
)
SERIALIZED_WGMMA = re.compile(r"\(C751[0-5]\)")

Job = tuple[Kernel, str]  # with its architecture

logger = logging.getLogger("dqgemm")
_in_memory: dict[str, Compiled] = {}
_building: dict[str, threading.Lock] = {}
os.register_at_fork(after_in_child=_building.clear)  # the threads that held them stay with the parent


class _Request(NamedTuple):
    text: str
    flags: list[str]
    key: str  # covers dqgemm's own inputs, which are known on a machine without a compiler

    def prebuilt_key(self, cuda_major: int) -> str:
        return f"{self.key}.cu{cuda_major}"

    def cache_key(self) -> str:
        with_cutlass = included_by(self.text, (toolchain.SOURCES, toolchain.include_folders()[0]))
        return digest([self.key, toolchain.fingerprint(), with_cutlass.digest])


def is_switched_on(variable: str) -> bool:
    """An environment variable that is "1" by default."""
    choice = os.environ.get(variable) or "1"
    if choice not in ("0", "1"):
        raise ValueError(f"{variable} must be '0' or '1', not {choice!r}")
    return choice == "1"


def may_compile() -> bool:
    return is_switched_on("DQGEMM_COMPILE")


def find_kernel(kernel: Kernel, arch: str) -> Compiled | None:
    """The kernel's binary, if it needs no compiling."""
    return _find(_request(kernel, arch))


def compile_kernel(kernel: Kernel, arch: str) -> Compiled:
    """The kernel's binary for an architecture such as "sm_80" or "sm_90a". Of several threads, one compiles it."""
    request = _request(kernel, arch)
    with _building.setdefault(request.key, threading.Lock()):
        if not _find(request):
            _in_memory[request.key] = cache.get_or_build(request.cache_key(), lambda: _build(kernel, arch, request))
    return _in_memory[request.key]


def export(jobs: Iterable[Job], folder: Path) -> None:
    """Writes binaries under the names by which a wheel's PREBUILT folder is searched."""
    folder.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        compiled = compile_kernel(*job)
        cache.write(folder, _request(*job).prebuilt_key(int(compiled.compiler.partition(".")[0])), compiled)


def _request(kernel: Kernel, arch: str) -> _Request:
    if not re.fullmatch(r"sm_\d{2,3}[af]?", arch):
        raise ValueError(f"arch must be like 'sm_80' or 'sm_90a', not {arch!r}")
    text = kernel.text
    included = included_by(text, (toolchain.SOURCES,))
    if kernel.source in included.elsewhere:
        raise CompileError(f"the kernel source {toolchain.SOURCES / kernel.source} does not exist")
    if any(name.startswith(("cute/", "cutlass/")) for name in included.elsewhere):
        text = "".join(f"#include <{name}>\n" for name in PRECOMPILED) + END_OF_PRECOMPILED + text
    flags = [*FLAGS, f"-arch={arch}", *shlex.split(os.environ.get("DQGEMM_NVRTC_FLAGS", ""))]
    return _Request(text, flags, digest([included.digest, text, kernel.entry, *flags]))


def _find(request: _Request) -> Compiled | None:
    if request.key not in _in_memory:
        shipped = (cache.read(PREBUILT, request.prebuilt_key(major)) for major in toolchain.usable_majors())
        if found := next(filter(None, shipped), None) or cache.find(request.cache_key()):
            _in_memory.setdefault(request.key, found)
    return _in_memory.get(request.key)


def _build(kernel: Kernel, arch: str, request: _Request) -> Compiled:
    if not may_compile():
        raise CompileError(f"{kernel.entry} was not precompiled for {arch}, and DQGEMM_COMPILE=0 forbids compiling it")
    compiler = toolchain.find_compiler()
    above_cccl = toolchain.find_headers(toolchain.CCCL).parent  # CUTLASS spells its includes cccl/cuda/std/...
    flags = request.flags + [f"-I{folder}" for folder in (toolchain.SOURCES, *toolchain.include_folders(), above_cccl)]
    if (compiler.major, compiler.minor) >= (12, 9):
        flags.append("--no-cache")  # NVRTC's own cache starts the driver, and a hit skips ptxas, whose report we check
    start = time.perf_counter()
    compiled = Compiled(*helper.run(request.text, kernel.entry, flags), compiler.version)
    if compiled.cubin and arch.startswith("sm_90") and has_miscompiled_copy(compiled):
        compiled = Compiled(*helper.run(request.text, kernel.entry, [*flags, "-DDQ_NO_COPY_HINT"]), compiler.version)
    if not compiled.cubin:
        raise CompileError(f"could not compile {kernel.entry} for {arch}:\n{compiled.log}")
    if changed := included_by(request.text, (toolchain.SOURCES,)).changed_files():
        # The binary would be cached as that of the old sources.
        raise CompileError(f"{changed[0]} has changed since this program started: restart it")
    if SERIALIZED_WGMMA.search(compiled.log):
        raise CompileError(f"ptxas serialized the wgmma instructions of {kernel.entry} for {arch}:\n{compiled.log}")
    logger.debug("compiled %s for %s in %.1f s", kernel.entry, arch, time.perf_counter() - start)
    return compiled
