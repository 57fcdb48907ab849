"""pip resolves our requirements against empty packages that depend on each other as the real ones do."""

import json
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = Path(__file__).parents[2] / "pyproject.toml"
PYTORCH = {
    "2.11.0+cu128": ["cuda-toolkit[cudart,nvrtc]==12.8.1", "cuda-bindings>=12.9.4,<13"],
    "2.11.0+cu130": ["cuda-toolkit[cudart,nvrtc]==13.0.2", "cuda-bindings>=13.0.3,<14"],
    "2.15.0": ["cuda-toolkit[cudart,nvrtc]==13.2.1", "cuda-bindings>=13.0.3,<14"],
}
INDEX = [
    ("torch", "2.15.0", PYTORCH["2.15.0"]),
    *(("cuda-toolkit", version, []) for version in ("12.8.1", "13.0.2", "13.2.1", "13.5.1")),
    *(("cuda-bindings", version, []) for version in ("12.9.4", "13.5.1")),
    *(("cuda-python", version, [f"cuda-bindings~={version}"]) for version in ("12.9.4", "13.5.1")),
    ("nvidia-cutlass", "4.2.0.0", ["cuda-python>=11.8.0"]),
    ("nvidia-cuda-cccl", "13.0.85", []),
]


def describe(name, version, requirements):
    """The name of a package's folder of metadata, and its METADATA file."""
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += ["Provides-Extra: cudart", "Provides-Extra: nvrtc", *(f"Requires-Dist: {each}" for each in requirements)]
    return f"{name.replace('-', '_')}-{version}.dist-info", "\n".join(lines)


def write_wheel(folder, *package):
    info, metadata = describe(*package)
    with zipfile.ZipFile(folder / info.replace(".dist-info", "-py3-none-any.whl"), "w") as wheel:
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\n")


@pytest.mark.parametrize("version", PYTORCH)
def test_installing_keeps_pytorch_and_its_compiler(version, tmp_path):
    ours = pytest.importorskip("tomllib").loads(PROJECT.read_text())["project"]["dependencies"]
    others = {Requirement(each).name for each in ours} - {name for name, *_ in INDEX}
    for package in [("dqgemm", "1", ours), *INDEX, *((name, "99", []) for name in others)]:
        write_wheel(tmp_path, *package)
    venv.create(tmp_path / "venv", symlinks=True)
    toolkit = PYTORCH[version][0].partition("==")[2]
    for info, metadata in (describe("torch", version, PYTORCH[version]), describe("cuda-toolkit", toolkit, [])):
        folder = next(tmp_path.glob("venv/lib/*/site-packages")) / info
        folder.mkdir()
        (folder / "METADATA").write_text(metadata)

    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "--dry-run", "--quiet"]
    options = ["--no-index", "--find-links", tmp_path, "--report", tmp_path / "report.json"]
    subprocess.run([*pip, *options, "dqgemm"], env={"PIP_CONFIG_FILE": "/dev/null"}, cwd=tmp_path, check=True)
    installed = {each["metadata"]["name"] for each in json.loads((tmp_path / "report.json").read_text())["install"]}
    assert "nvidia-cutlass" in installed and not installed & {"torch", "cuda-toolkit"}
