"""Builds dqgemm._C and puts the kernels inside the package. The metadata is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build import build


class BuildWithKernels(build):
    """Ships the kernels' sources, and their binaries too if DQGEMM_PRECOMPILE holds `dqgemm precompile` arguments."""

    def run(self) -> None:
        super().run()
        package = Path(self.build_lib, "dqgemm").resolve()
        for left_by_last_build in ("_kernels", "_prebuilt"):
            shutil.rmtree(package / left_by_last_build, ignore_errors=True)
        shutil.copytree("csrc/kernels", package / "_kernels")
        if arguments := shlex.split(os.environ.get("DQGEMM_PRECOMPILE", "")):
            precompile = [sys.executable, "-B", "-m", "dqgemm", "precompile", "--output", str(package / "_prebuilt")]
            subprocess.run([*precompile, *arguments], cwd=package.parent, check=True)


def cuda_include() -> list[str]:
    """cuda.h, for the driver's types, comes from a build requirement. Nothing of CUDA is linked."""
    folders = (Path(entry, "nvidia", "cu13", "include") for entry in sys.path)
    return [str(folder) for folder in folders if (folder / "cuda.h").is_file()][:1]


extension = Pybind11Extension(
    "dqgemm._C",
    sorted(glob("csrc/runtime/*.cpp") + glob("csrc/cpu/*.cpp")),
    depends=sorted(glob("csrc/runtime/*.h") + glob("csrc/cpu/**/*.h", recursive=True) + glob("csrc/kernels/*/*.h")),
    include_dirs=["csrc", *cuda_include()],
    libraries=["dl"],
    cxx_std=20,
    extra_compile_args=["-O3"],
    extra_link_args=[],
)

with ParallelCompile("MAX_JOBS"):
    setup(license="Apache-2.0", ext_modules=[extension], cmdclass={"build": BuildWithKernels})
