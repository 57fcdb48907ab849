"""Gets a kernel's binary from memory, the wheel, the disk cache or NVRTC, in that order. Needs no GPU."""

import logging
import os
import re
import shlex
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dqgemm.runtime import cache, nvrtc, toolchain
from dqgemm.runtime.kernel import Compiled, CompileError, Kernel

PREBUILT = toolchain.PACKAGE / "_prebuilt"
FLAGS = (
    "-std=c++20",
    "-default-device",
    "-DNDEBUG",
    "--ptxas-options=-v",
    # NVRTC's own cache starts the driver, which breaks forked workers, and a hit skips ptxas, whose report we check.
    "--no-cache",
)
SERIALIZED_WGMMA = re.compile(r"\(C751[0-5]\)")

Job = tuple[Kernel, str]  # with its architecture
Runner = Callable[[str, str, list[str]], nvrtc.Result]

logger = logging.getLogger("dqgemm")
_in_memory: dict[str, Compiled] = {}


def compile_kernel(kernel: Kernel, arch: str) -> Compiled:
    """The kernel's binary for an architecture such as "sm_80" or "sm_90a"."""
    return _find_or_build(kernel, arch, nvrtc.run)


def compile_all(jobs: Iterable[Job], workers: int | None = None) -> list[Compiled]:
    """compile_kernel for each job, in order, on `workers` processes (by default one per core)."""
    jobs = list(jobs)
    distinct = list(dict.fromkeys(jobs))
    workers = min(workers or len(os.sched_getaffinity(0)), len(distinct))
    if workers <= 1:
        return [compile_kernel(*job) for job in jobs]
    with ThreadPoolExecutor(workers) as pool:  # map cancels the remaining jobs when one fails
        results = pool.map(lambda job: _find_or_build(job[0], job[1], nvrtc.run_in_child), distinct)
        compiled = dict(zip(distinct, results, strict=True))
    return [compiled[job] for job in jobs]


def export(jobs: Iterable[Job], folder: Path) -> None:
    """Writes binaries under the names by which a wheel's PREBUILT folder is searched."""
    folder.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        cache.write(folder, _source_key(*job), compile_kernel(*job))


def _flags(arch: str) -> list[str]:
    return [*FLAGS, f"-arch={arch}", *shlex.split(os.environ.get("DQGEMM_NVRTC_FLAGS", ""))]


def _source_key(kernel: Kernel, arch: str) -> str:
    """Names a binary by dqgemm's own inputs, which are known on a machine without a compiler."""
    if not re.fullmatch(r"sm_\d{2,3}[af]?", arch):
        raise ValueError(f"arch must be like 'sm_80' or 'sm_90a', not {arch!r}")
    source = toolchain.SOURCES / kernel.source
    if not source.is_file():
        raise CompileError(f"the kernel source {source} does not exist")
    text = source.read_bytes()  # a test's kernel may lie outside SOURCES
    return toolchain.digest(
        [toolchain.folder_digest(toolchain.SOURCES), text, kernel.text, kernel.entry, *_flags(arch)]
    )


def _find_or_build(kernel: Kernel, arch: str, run: Runner) -> Compiled:
    key = _source_key(kernel, arch)
    if key not in _in_memory:
        _in_memory[key] = cache.read(PREBUILT, key) or cache.get_or_build(
            toolchain.digest([key, toolchain.fingerprint()]), lambda: _build(kernel, arch, run)
        )
    return _in_memory[key]


def _build(kernel: Kernel, arch: str, run: Runner) -> Compiled:
    above_cccl = toolchain.find_headers(toolchain.CCCL).parent  # CUTLASS spells its includes cccl/cuda/std/...
    includes = [f"-I{folder}" for folder in (toolchain.SOURCES, *toolchain.include_folders(), above_cccl)]
    start = time.perf_counter()
    compiled = Compiled(*run(kernel.text, kernel.entry, _flags(arch) + includes))
    if not compiled.cubin:
        raise CompileError(f"could not compile {kernel.entry} for {arch}:\n{compiled.log}")
    if SERIALIZED_WGMMA.search(compiled.log):
        raise CompileError(f"ptxas serialized the wgmma instructions of {kernel.entry} for {arch}:\n{compiled.log}")
    logger.info("compiled %s for %s in %.1f s", kernel.entry, arch, time.perf_counter() - start)
    return compiled
