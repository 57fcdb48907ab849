import ctypes
import json
import os
import subprocess
from pathlib import Path

import pytest

from dqgemm.runtime import toolchain

HERE = Path(__file__).parent


def build(source, target, *flags):
    """Against the declared packages' headers. A header in this folder takes the place of the kernels' own."""
    includes = [f"-I{HERE}", f"-I{toolchain.SOURCES}", *(f"-isystem{path}" for path in toolchain.include_folders())]
    compiler = [*os.environ.get("CXX", "g++").split(), "-std=c++20", "-fno-strict-aliasing"]
    subprocess.run([*compiler, *flags, *includes, HERE / source, "-o", target], check=True)
    return target


@pytest.fixture(scope="session")
def run_program(tmp_path_factory):
    """Builds a C++ file of this folder, and returns the JSON lines that it prints."""

    def run(name):
        program = build(f"{name}.cpp", tmp_path_factory.mktemp("host") / name)
        output = subprocess.run([program], check=True, stdout=subprocess.PIPE).stdout
        return [json.loads(line) for line in output.splitlines()]

    return run


@pytest.fixture(scope="session")
def load_library(tmp_path_factory):
    """Builds a C++ file as a library, and loads it."""

    def load(source, *flags):
        return ctypes.CDLL(str(build(source, tmp_path_factory.mktemp("host") / "host.so", "-shared", "-fPIC", *flags)))

    return load


@pytest.fixture(scope="session")
def instructions(run_program):
    """CuTe's A and accumulator layouts for each MMA instruction, as [thread][value] -> [row, column]."""
    return {instruction["name"]: instruction for instruction in run_program("fragments")}
