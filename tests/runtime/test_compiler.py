import logging
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dqgemm.runtime import CompileError, Kernel, compile_all, compile_kernel, compiler, toolchain
from dqgemm.runtime.machine_code import instructions

FILL = Kernel("fill.cuh", "fill<0>")
ATOMS = str(Path(__file__).parent / "atoms.cuh")


def test_compiles_once_and_logs_it(sandbox, caplog):
    with caplog.at_level(logging.DEBUG, "dqgemm"):
        compiled = compile_kernel(FILL, "sm_80")
        assert compile_kernel(FILL, "sm_80") is compiled
        sandbox.restart()
        assert compile_kernel(FILL, "sm_80") == compiled
    assert compiled.cubin.startswith(b"\x7fELF")
    assert compiled.symbol == "_Z4fillILi0EEvPi"
    assert "0 bytes spill stores" in compiled.log
    assert sandbox.builds == 1
    assert caplog.text.count("compiled fill<0> for sm_80") == 1


def test_variant_architecture_and_flags_are_in_the_key(sandbox, monkeypatch):
    built = [
        compile_kernel(*job) for job in [(FILL, "sm_80"), (FILL, "sm_120"), (FILL._replace(entry="fill<1>"), "sm_80")]
    ]
    monkeypatch.setenv("DQGEMM_NVRTC_FLAGS", "-lineinfo")
    built.append(compile_kernel(FILL, "sm_80"))
    assert len({compiled.cubin for compiled in built}) == len(sandbox.entries()) == 4


def test_an_included_files_contents_count_and_its_timestamp_does_not(sandbox):
    header = sandbox.sources / "value.cuh"
    before = compile_kernel(FILL, "sm_80")
    os.utime(header, (0, 0))
    sandbox.restart()
    assert compile_kernel(FILL, "sm_80") == before
    assert sandbox.builds == 1

    header.write_text("constexpr int kValue = 2;\n")
    os.utime(header, (0, 0))
    sandbox.restart()
    assert compile_kernel(FILL, "sm_80").cubin != before.cubin


def test_an_edit_under_a_running_program_is_not_cached_as_the_old_source(sandbox):
    assert compiler.find_kernel(FILL, "sm_80") is None
    (sandbox.sources / "value.cuh").write_text("constexpr int kValue = 2;\n")
    with pytest.raises(CompileError, match=r"value\.cuh has changed since this program started"):
        compile_kernel(FILL, "sm_80")
    assert sandbox.entries() == []


def test_the_included_part_of_cutlass_is_in_the_key(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "PRECOMPILED", [])
    cutlass = tmp_path / "site" / toolchain.CUTLASS.folder / "cutlass"
    cutlass.mkdir(parents=True)
    (cutlass / "version.h").touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    (cutlass / "outer.h").write_text('#include "inner.h"\n')
    (sandbox.sources / "value.cuh").write_text("#include <cutlass/outer.h>\nconstexpr int kValue = 1;\n")
    for name, contents, builds in [("inner.h", "// one", 1), ("inner.h", "// two", 2), ("unused.h", "// three", 2)]:
        (cutlass / name).write_text(contents)
        sandbox.restart()
        compile_kernel(FILL, "sm_80")
        assert sandbox.builds == builds


def test_a_file_that_is_not_included_is_not_in_the_key(sandbox):
    compiler.export([(FILL, "sm_80")], sandbox.prebuilt)
    shutil.rmtree(sandbox.cache)
    (sandbox.sources / "other.cuh").write_text("// new\n")
    sandbox.restart()
    compile_kernel(FILL, "sm_80")
    assert sandbox.builds == 1


def test_a_precompiled_header_is_used_and_changes_no_instruction(sandbox, monkeypatch):
    """Warnings in a header are printed when it is parsed, and so show whether it was."""
    (sandbox.sources / "noisy.h").write_text("#pragma once\n#warning parsed\n")
    (sandbox.sources / "value.cuh").write_text("#include <cute/config.hpp>\nconstexpr int kValue = 1;\n")
    monkeypatch.setattr(compiler, "PRECOMPILED", ["noisy.h"])
    with_header = compile_kernel(FILL, "sm_80")
    monkeypatch.setattr(compiler, "END_OF_PRECOMPILED", "")
    without = compile_kernel(FILL, "sm_80")
    assert ["parsed" in compiled.log for compiled in (with_header, without)] == [False, True]
    assert instructions(with_header) == instructions(without) != []


def test_a_miscompiled_copy_is_compiled_again_without_its_hint(sandbox, monkeypatch):
    (sandbox.sources / "value.cuh").write_text(
        "#ifndef DQ_NO_COPY_HINT\n#warning hinted\n#endif\nconst int kValue = 1;\n"
    )
    assert "hinted" in compile_kernel(FILL, "sm_90a").log
    monkeypatch.setattr(compiler, "has_miscompiled_copy", lambda compiled: True)
    assert "hinted" not in compile_kernel(Kernel("fill.cuh", "fill<1>"), "sm_90a").log


def test_the_compiler_is_in_the_key(sandbox, monkeypatch):
    compile_kernel(FILL, "sm_80")
    newer = toolchain.find_compiler()._replace(minor=99)
    monkeypatch.setattr(toolchain, "find_compiler", lambda: newer)
    sandbox.restart()
    compile_kernel(FILL, "sm_80")
    assert sandbox.builds == 2


def test_failure_carries_the_compilers_text_and_is_not_cached(sandbox):
    (sandbox.sources / "value.cuh").write_text("constexpr int kValue = misspelt;\n")
    for _ in range(2):
        with pytest.raises(CompileError, match=r'(?s)fill<0> for sm_80.*value.cuh\(1\).*"misspelt" is undefined'):
            compile_kernel(FILL, "sm_80")
    assert (sandbox.builds, sandbox.entries()) == (2, [])


@pytest.mark.parametrize(
    ("kernel", "arch", "error", "message"),
    [
        (FILL, "compute_80", ValueError, "arch must be like"),
        (FILL, "sm_999", CompileError, "gpu-architecture"),
        (Kernel("absent.cuh", "fill<0>"), "sm_80", CompileError, "absent.cuh does not exist"),
        (Kernel("fill.cuh", "absent"), "sm_80", CompileError, '"absent" is undefined'),
    ],
)
def test_bad_request(sandbox, kernel, arch, error, message):
    with pytest.raises(error, match=message):
        compile_kernel(kernel, arch)


def test_cutlass_atoms_build_with_the_declared_packages_alone(sandbox, monkeypatch):
    monkeypatch.setenv("CI", "true")
    sandbox.restart()
    assert "0 bytes spill stores" in compile_kernel(Kernel(ATOMS, "probe::multiply<false>"), "sm_90a").log
    assert "cutlass_cppgen" not in sys.modules


def test_serialized_wgmma_fails(sandbox):
    with pytest.raises(CompileError, match=r"(?s)serialized the wgmma.*C751"):
        compile_kernel(Kernel(ATOMS, "probe::multiply<true>"), "sm_90a")
    assert sandbox.entries() == []


@pytest.mark.parametrize("headers", toolchain.HEADERS, ids=lambda headers: headers.name)
def test_missing_headers_name_their_package(headers, monkeypatch):
    monkeypatch.setenv("CI", "true")
    toolchain.find_compiler()
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(CompileError) as error:
        toolchain.find_headers(headers)
    assert f"pip install '{headers.requirement}" in str(error.value)


def test_compile_all_keeps_order_and_fills_the_cache(sandbox):
    jobs = [(Kernel("fill.cuh", f"fill<{index}>"), "sm_89") for index in (2, 1, 2)]
    built = compile_all(iter(jobs), workers=2)
    sandbox.restart()
    assert built == [compile_kernel(*job) for job in jobs]
    assert [compiled.symbol for compiled in built] == [f"_Z4fillILi{index}EEvPi" for index in (2, 1, 2)]
    assert (sandbox.builds, len(sandbox.entries())) == (2, 2)
    assert compile_all([]) == []


def test_compile_all_raises_a_childs_failure(sandbox):
    with pytest.raises(CompileError, match='"absent" is undefined'):
        compile_all([(FILL, "sm_80"), (Kernel("fill.cuh", "absent"), "sm_80")], workers=2)


def test_prebuilt_kernels_need_no_compiler(sandbox, monkeypatch):
    compiler.export([(FILL, "sm_80")], sandbox.prebuilt)
    expected = compile_kernel(FILL, "sm_80")
    shutil.rmtree(sandbox.cache)
    sandbox.restart()
    monkeypatch.setattr(toolchain, "_libraries", list)

    assert compile_kernel(FILL, "sm_80") == expected
    assert not sandbox.cache.exists()
    with pytest.raises(CompileError, match="no suitable NVRTC found: pip install"):
        compile_kernel(FILL, "sm_86")


def test_prebuilt_kernels_of_other_sources_are_ignored(sandbox):
    compiler.export([(FILL, "sm_80")], sandbox.prebuilt)
    (sandbox.sources / "value.cuh").write_text("constexpr int kValue = 2;\n")
    sandbox.restart()
    compile_kernel(FILL, "sm_80")
    assert sandbox.builds == 2


def test_cccl_may_be_installed_apart_from_cudas_headers(sandbox, tmp_path, monkeypatch):
    cuda_headers = toolchain.find_headers(toolchain.CUDART)
    apart = tmp_path / "site" / toolchain.CUDA_INCLUDES[toolchain.find_compiler().major]
    apart.mkdir(parents=True)
    for entry in cuda_headers.iterdir():
        if entry.name != "cccl":
            (apart / entry.name).symlink_to(entry)
    monkeypatch.syspath_prepend(tmp_path / "site")
    sandbox.restart()
    (sandbox.sources / "cute.cuh").write_text("#include <cute/util/type_traits.hpp>\n__global__ void nothing() {}\n")
    assert compile_kernel(Kernel("cute.cuh", "nothing"), "sm_80").cubin


@pytest.mark.parametrize(("built_by", "pytorch", "used"), [("13.0", "12.8", False), ("12.8", "13.0", True)])
def test_prebuilt_kernels_are_used_only_if_pytorchs_driver_loads_them(sandbox, monkeypatch, built_by, pytorch, used):
    shipped = compile_kernel(FILL, "sm_80")._replace(compiler=built_by, log="shipped")
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "compile_kernel", lambda *job: shipped)
        compiler.export([(FILL, "sm_80")], sandbox.prebuilt)
    compiler._in_memory.clear()
    monkeypatch.setattr(torch.version, "cuda", pytorch)
    assert (compile_kernel(FILL, "sm_80") == shipped) == used


@pytest.mark.parametrize(
    ("pytorch", "installed", "outcome"),
    [
        ("12.8", ["13.0", "12.8"], "12.8"),
        ("13.0", ["12.6", "13.2"], "13.2"),
        (None, ["12.9"], "12.9"),
        ("12.8", ["13.0"], "pip install 'cuda-toolkit[nvrtc,cudart]==12.8.*'"),
        ("12.6", ["12.6"], "install one for CUDA 12.8 or later"),
        (None, ["12.6"], "pip install 'cuda-toolkit[nvrtc,cudart]==13.0.*'"),
    ],
)
def test_the_compiler_suits_pytorch(monkeypatch, pytorch, installed, outcome):
    monkeypatch.setattr(torch.version, "cuda", pytorch)
    monkeypatch.setattr(toolchain, "_libraries", lambda: installed)
    monkeypatch.setattr(toolchain, "Nvrtc", lambda name: SimpleNamespace(version=lambda: map(int, name.split("."))))
    if outcome in installed:
        assert toolchain.find_compiler.__wrapped__().version == outcome
    else:
        with pytest.raises(CompileError, match=re.escape(outcome)):
            toolchain.find_compiler.__wrapped__()
