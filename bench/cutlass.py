"""The unfused baseline: dequantize the whole weight, then run a stock CUTLASS GEMM.

The GEMM is built on first use and kept in build/bench. This command builds it ahead of time, with no GPU.
"""

import argparse
import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from dqgemm.quant import PackedWeight
from dqgemm.runtime.toolchain import CUTLASS, find_headers

HERE = Path(__file__).resolve().parent
EMITTER, WRAPPER = HERE / "cutlass_emit.py", HERE / "cutlass_gemm.cu"
BUILT = HERE.parent / "build" / "bench"
ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}


def library_path(capability: int, dtype: torch.dtype) -> Path:
    sources = hashlib.sha256(EMITTER.read_bytes() + WRAPPER.read_bytes()).hexdigest()[:12]
    return BUILT / f"cutlass-sm{capability}-{ELEMENTS[dtype]}-{sources}.so"


def build(capability: int, dtype: torch.dtype) -> Path:
    library = library_path(capability, dtype)
    if library.is_file():
        return library
    if not (nvcc := shutil.which("nvcc")):
        raise FileNotFoundError("nvcc is not on PATH")
    print(f"# building {library.name}, once", flush=True)
    hopper = capability == 90
    arch = "90a" if hopper else str(capability)
    BUILT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILT) as folder:
        # Other GPUs get Ada's kernel, whose shared memory fits them all.
        emit = [sys.executable, str(EMITTER), str(capability if capability in (80, 90) else 89), ELEMENTS[dtype]]
        Path(folder, "emitted.h").write_text(output_of(emit, folder))
        flags = ["-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", f"-DCUTLASS_API={3 if hopper else 2}"]
        flags += ["-shared", "-Xcompiler=-fPIC,-fvisibility=hidden", f"-gencode=arch=compute_{arch},code=sm_{arch}"]
        paths = ["-I.", f"-I{find_headers(CUTLASS)}", f"-L{Path(nvcc).resolve().parents[1] / 'lib'}"]
        output_of([nvcc, *flags, *paths, str(WRAPPER), "-o", "gemm.so"], folder)
        Path(folder, "gemm.so").replace(library)
    return library


def output_of(command: list[str], folder: str) -> str:
    import_path = os.pathsep.join(map(os.path.abspath, sys.path))  # relative entries would be lost in `folder`
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": import_path}, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed: {done.stderr[-300:]}")
    return done.stdout


@cache
def load(dtype: torch.dtype) -> Callable[..., bytes | None] | Exception:
    """The library's entry point, or the reason why there is none, so that a failed build is not repeated."""
    major, minor = torch.cuda.get_device_capability()
    try:
        gemm = ctypes.CDLL(str(build(10 * major + minor, dtype))).gemm
    except (OSError, RuntimeError) as error:
        return error
    gemm.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int] * 3 + [ctypes.c_void_p]
    gemm.restype = ctypes.c_char_p
    return gemm


def dequantize_then_gemm(packed: PackedWeight, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    from dqgemm.gemm.cuda import dequantize

    gemm = load(dtype)
    if isinstance(gemm, Exception):
        raise gemm

    def linear(x: Tensor) -> Tensor:
        dense = dequantize(packed, dtype).contiguous()
        y, stream = x.new_empty(len(x), len(dense)), torch.cuda.current_stream().cuda_stream
        if error := gemm(x.data_ptr(), dense.data_ptr(), y.data_ptr(), len(x), *dense.shape, stream):
            raise RuntimeError(f"CUTLASS: {error.decode()}")
        return y

    return linear


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cutlass", description=__doc__)
    parser.add_argument("--capability", type=int, default=90, help="80 for an A100, 90 for an H100, and so on")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    args = parser.parse_args()
    print(build(args.capability, getattr(torch, args.dtype)))


if __name__ == "__main__":
    main()
