import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from dqgemm import _C
from dqgemm.cli import main, precompile
from dqgemm.experts import kernels as experts
from dqgemm.gemm.cuda import variants
from dqgemm.runtime import Kernel, compile_kernel, toolchain


@pytest.fixture
def requests(monkeypatch):
    """Swaps the real variants, which take minutes to compile, for two small kernels, and records what was asked."""
    requests = []

    def kernels(*request):
        requests.append(request)
        return [Kernel("fill.cuh", "fill<0>"), Kernel("fill.cuh", "fill<1>")]

    monkeypatch.setattr(variants, "kernels", kernels)
    monkeypatch.setattr(variants, "routed_kernels", lambda *_: [])
    monkeypatch.setattr(experts, "kernels", lambda dtypes: [])
    return requests


def test_import_has_no_side_effects(tmp_path):
    script = (
        "import sys; sys.modules['transformers'] = None; import dqgemm.runtime;"
        "assert not [name for name in sys.modules if name.startswith('cutlass')];"
        "assert not dqgemm.runtime.toolchain.find_compiler.cache_info().misses"
    )
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "DQGEMM_CACHE_DIR"), str(tmp_path))
    environment = {**os.environ, **places, "PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert not list(tmp_path.iterdir())


def test_info_says_what_was_found_and_writes_nothing(sandbox, capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    for found in (toolchain.find_compiler().library, *toolchain.include_folders(), "portable", "not created yet"):
        assert str(found) in output
    assert not sandbox.cache.exists()


def test_info_says_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(toolchain, "HEADERS", [toolchain.CUTLASS._replace(folder="nowhere")])
    assert main(["info"]) == 0
    assert "unavailable: CUTLASS not found: pip install" in capsys.readouterr().out


def test_precompile_fills_the_cache_with_the_default_format(sandbox, requests, capsys):
    assert main(["precompile", "--arch", "8.9", "sm_90", "sm_90a", "--jobs", "2"]) == 0
    both = [torch.float16, torch.bfloat16]
    assert requests == [(arch, both, [4], [128], [False], both, ["int"], 16) for arch in ("sm_89", "sm_90a")]
    assert "4 kernels are ready" in capsys.readouterr().out
    sandbox.restart()
    compile_kernel(Kernel("fill.cuh", "fill<1>"), "sm_90a")
    assert (sandbox.builds, len(sandbox.entries())) == (4, 4)


def test_precompile_filters_and_output(sandbox, requests):
    options = "--arch sm_120 --dtype bfloat16 --bits 4 8 --group-size -1 32 --symmetric --input-bits 8 --jobs 1"
    assert main(["precompile", *options.split(), "--output", str(sandbox.prebuilt)]) == 0
    assert requests == [
        ("sm_120", [torch.bfloat16], [4, 8], [-1, 32], [True], [torch.bfloat16, torch.float16], ["int"], 8)
    ]
    assert len(list(sandbox.prebuilt.iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arch sm_75", "needs sm_80"),
        ("--arch hopper", "not an architecture"),
        ("--group-size 48", "multiple of 32"),
        ("--jobs 0", "positive"),
    ],
)
def test_precompile_refuses_bad_options(options, message, capsys):
    with pytest.raises(SystemExit):
        main(["precompile", *options.split()])
    assert message in capsys.readouterr().err


def test_precompile_without_a_gpu_asks_for_an_architecture(monkeypatch, capsys):
    def no_driver():
        raise RuntimeError("no NVIDIA driver")

    monkeypatch.setattr(_C, "device_count", no_driver)
    assert main(["precompile"]) == 1
    assert "--arch" in capsys.readouterr().err
    for arguments in (["--traceback", "precompile"], ["precompile", "--traceback"]):
        with pytest.raises(RuntimeError, match="no NVIDIA driver"):
            main(arguments)


def test_precompile_stops_at_once_if_it_cannot_save(sandbox, requests, capsys):
    sandbox.cache.parent.write_text("a file is in the way")
    assert main(["precompile", "--arch", "sm_80", "--jobs", "1"]) == 1
    assert str(sandbox.cache) in capsys.readouterr().err
    assert sandbox.builds == 0


@pytest.mark.parametrize(
    ("options", "scale_dtypes"),
    [([], [torch.bfloat16, torch.float16]), (["--scale-dtype", "float32"], [torch.float32])],
)
def test_precompile_takes_the_dtypes_of_scales(sandbox, requests, options, scale_dtypes):
    assert main(["precompile", "--arch", "sm_80", "--dtype", "bfloat16", *options]) == 0
    assert requests == [("sm_80", [torch.bfloat16], [4], [128], [False], scale_dtypes, ["int"], 16)]


def test_precompile_takes_the_group_size_that_a_weight_type_fixes(sandbox, monkeypatch, capsys):
    monkeypatch.setattr(precompile, "compile_all", lambda *_, **__: None)
    options = ["precompile", "--arch", "sm_80", "--group-size", "16"]
    assert main([*options, "--weight-type", "nvfp4"]) == 0
    assert main(options) == 1
    assert "multiple of 32" in capsys.readouterr().err


def test_precompile_refuses_a_cache_without_attention(sandbox, capsys):
    assert main(["precompile", "--arch", "sm_80", "--kv-bits", "4"]) == 1
    assert "--kv-bits needs MODEL or --head-size" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--skip=lm_head", "--layer-bits=down_proj=8", "--embedding-bits=8"])
def test_precompile_refuses_a_choice_of_layers_without_a_model(option, sandbox, capsys):
    assert main(["precompile", "--arch", "sm_80", option]) == 1
    assert "need MODEL" in capsys.readouterr().err


def test_version(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["--version"])
    assert stopped.value.code == 0 and capsys.readouterr().out == f"dqgemm {metadata.version('dqgemm')}\n"
