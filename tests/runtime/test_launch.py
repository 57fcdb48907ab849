import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dqgemm import _C
from dqgemm.runtime import CompileError, Kernel, compile_kernel, device, device_facts, in_green_context, load, toolchain
from tests.runtime.green import green_context

HERE = Path(__file__).parent
COUNT = 1000
PYTEST_ALONE = ["-m", "pytest", "-q", "--noconftest", "-c", os.devnull, "-p", "no:cacheprovider"]
WITHOUT_CUDA_TORCH = pytest.mark.skipif(bool(torch.version.cuda), reason="PyTorch would use the mock driver too")


@pytest.fixture(scope="module")
def mock_driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]
    include = f"-I{toolchain.find_headers(toolchain.CUDART)}"
    subprocess.run([os.environ.get("CXX", "c++"), *flags, include, HERE / "mock_driver.cpp", "-o", library], check=True)
    return library


def run_python(*arguments, **environment):
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    child = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=toolchain.PACKAGE.parent, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


def test_extension_on_a_mock_driver(mock_driver):
    output = run_python(
        *PYTEST_ALONE,
        HERE / "mock_driver_cases.py",
        MOCK_DRIVER=mock_driver,
        EXTENSION=_C.__file__,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
    )
    assert " passed" in output


@WITHOUT_CUDA_TORCH
def test_backends_on_a_mock_driver(mock_driver):
    cases = sorted(HERE.parent.glob("*/launch_cases.py"))
    options = ["--import-mode=importlib", "-p", "tests.runtime.mock_gpu"]
    environment = {"LD_LIBRARY_PATH": mock_driver.parent, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    assert cases and " passed" in run_python(*PYTEST_ALONE, *options, *cases, **environment)


@WITHOUT_CUDA_TORCH
def test_info_describes_each_gpu(mock_driver):
    output = run_python("-m", "dqgemm", "info", LD_LIBRARY_PATH=mock_driver.parent)
    assert "driver for CUDA 12.8" in output
    assert "0: Mock 90, sm_90a, 12 SMs, 99 KiB of shared memory a block, 6 MiB of L2" in output
    assert "1: Mock 86, sm_86" in output
    assert "2: cannot use Mock 75: dqgemm needs sm_80" in output


@WITHOUT_CUDA_TORCH
def test_importing_and_compiling_leave_the_driver_unstarted(mock_driver, tmp_path):
    """A process that has started the driver cannot fork workers that use a GPU."""
    script = f"""
import ctypes
from dqgemm.runtime import Kernel, compile_kernel, device_facts
starts = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "mock_init_calls")
compile_kernel({scale_kernel(3)!r}, "sm_80")
print(starts.value)
device_facts(0)
print(starts.value)
"""
    output = run_python("-c", script, LD_LIBRARY_PATH=mock_driver.parent, DQGEMM_CACHE_DIR=tmp_path)
    assert output.split() == ["0", "1"]


def test_a_gpu_before_ampere_is_refused_before_anything_compiles(sandbox, monkeypatch):
    monkeypatch.setattr(_C, "Device", lambda index: SimpleNamespace(name="Tesla T4", major=7, minor=5))
    unused_index = 1000  # the facts of real GPUs may be cached
    with pytest.raises(RuntimeError, match=r"cannot use Tesla T4: dqgemm needs sm_80 \(Ampere\) or later, not sm_75"):
        load(Kernel("fill.cuh", "fill<0>"), unused_index)
    assert sandbox.builds == 0


def test_a_user_who_waits_for_the_compiler_is_told_once(sandbox, monkeypatch, caplog):
    monkeypatch.setattr(device, "device_facts", lambda index: device.typical_device("sm_80"))
    monkeypatch.setattr(_C, "Function", lambda *arguments: None)
    device._explain_wait.cache_clear()
    kernels = [Kernel("fill.cuh", f"fill<{index}>") for index in range(3)]
    compile_kernel(kernels[0], "sm_80")
    with monkeypatch.context() as patch, pytest.raises(CompileError, match="forbids"):
        patch.setenv("DQGEMM_COMPILE", "0")  # nobody waits then
        load.__wrapped__(kernels[1], 0)
    told = []
    for kernel in kernels:
        load.__wrapped__(kernel, 0)
        told.append(len(caplog.messages))
    assert told == [0, 1, 1]
    assert "warm_up" in caplog.messages[0] and not {"<", "\n"} & set(caplog.messages[0])


def scale_kernel(factor):
    return Kernel(str(HERE / "kernels.cuh"), f"probe::scale<{factor}>")


def scale_launch(factor=3, index=0, shared_bytes=512, overlap=False):
    """out = in * factor + 1"""
    function = load(scale_kernel(factor), index)
    return _C.Launch(function, (8, 1, 1), 128, shared_bytes, 1, overlap, struct.pack("<ii", COUNT, 1), [])


def operands(where="cuda:0"):
    values = torch.randint(-100, 100, (COUNT,), dtype=torch.int32, device=where)
    return values, torch.full_like(values, -12345)


def stream():
    return torch.cuda.current_stream().cuda_stream


def require_hopper():
    if device_facts(0).arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")


@pytest.mark.gpu
class TestOnGpu:
    def test_facts_agree_with_torch(self):
        facts, known = device_facts(0), torch.cuda.get_device_properties(0)
        assert facts.arch.removesuffix("a") == f"sm_{known.major}{known.minor}"
        assert (facts.sm_count, facts.l2_bytes) == (known.multi_processor_count, known.L2_cache_size)
        assert facts.shared_per_block == known.shared_memory_per_block_optin
        assert facts.shared_per_sm == known.shared_memory_per_multiprocessor

    def test_all_the_shared_memory(self):
        values, out = operands()
        facts = device_facts(0)
        scale_launch(shared_bytes=facts.shared_per_block)(stream(), values.data_ptr(), out.data_ptr())
        assert torch.equal(out, values * 3 + 1)

    def test_side_stream(self):
        values, out = operands()
        launch = scale_launch()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)  # a launch on any other stream would run before the fill
            values.fill_(2)
            launch(stream(), values.data_ptr(), out.data_ptr())
            assert (out == 7).all()

    def test_fresh_thread(self):
        values, out = operands()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: scale_launch(factor=4)(0, values.data_ptr(), out.data_ptr())).result()
        assert torch.equal(out, values * 4 + 1)

    def test_device_that_is_not_current(self):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        values, out = operands("cuda:1")
        scale_launch(index=1)(0, values.data_ptr(), out.data_ptr())
        assert torch.cuda.current_device() == 0
        assert torch.equal(out, values * 3 + 1)

    def test_first_load_inside_a_graph_capture(self):
        values, out = operands()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            scale_launch(factor=5)(stream(), values.data_ptr(), out.data_ptr())
        values.add_(7)
        graph.replay()
        assert torch.equal(out, values * 5 + 1)

    @pytest.mark.parametrize("through", ["context", "stream"])
    def test_a_green_context_confines_the_kernels_and_keeps_their_order(self, through):
        values, out = operands()
        sm_ids = torch.full((4096,), -1, dtype=torch.int32, device="cuda")
        function = load(Kernel(str(HERE / "kernels.cuh"), "probe::sm_ids"), 0)
        scale = scale_launch()
        with green_context(through, sms=16):
            assert in_green_context(0)
            torch.cuda._sleep(10_000_000)
            values.fill_(2)
            scale(stream(), values.data_ptr(), out.data_ptr())
            _C.Launch(function, (4096, 1, 1), 1024, 0, 1, False, bytes(8), [])(stream(), 0, sm_ids.data_ptr())
        assert not in_green_context(0)
        assert (out == 7).all()
        assert sm_ids.min() >= 0 and len(sm_ids.unique()) <= 16 + 2  # the driver may lend two more

    def test_overlapped_chain(self):
        values, _ = operands()
        expected = values.clone()
        launch = scale_launch(overlap=True)
        for _ in range(10):
            launch(stream(), values.data_ptr(), values.data_ptr())
        for _ in range(10):
            expected = expected * 3 + 1
        assert torch.equal(values, expected)

    @pytest.mark.parametrize("cluster", [1, 2, 8])
    def test_clusters(self, cluster):
        require_hopper()
        _, out = operands()
        function = load(Kernel(str(HERE / "kernels.cuh"), "probe::cluster_ranks"), 0)
        _C.Launch(function, (16, 1, 1), 1, 0, cluster, False, bytes(8), [])(stream(), 0, out.data_ptr())
        assert out[:16].tolist() == [block % cluster for block in range(16)]

    def test_tensor_map_fills_with_zeros(self):
        require_hopper()
        values, out = operands()
        function = load(Kernel(str(HERE / "atoms.cuh"), "probe::copy_box"), 0)
        recipe = _C.TensorMap(0, 4, [27, 5], [40 * 4], [32, 8], 0)
        _C.Launch(function, (1, 1, 1), 256, 0, 1, False, b"", [recipe])(stream(), values.data_ptr(), out.data_ptr())
        expected = torch.zeros(8, 32, dtype=torch.int32, device="cuda")
        expected[:5, :27] = values.view(-1, 40)[:5, :27]
        assert torch.equal(out[:256].view(8, 32), expected)


@pytest.mark.parametrize(
    ("source", "entry"),
    [
        ("kernels.cuh", "probe::scale<3>"),
        ("kernels.cuh", "probe::cluster_ranks"),
        ("atoms.cuh", "probe::copy_box"),
        ("kernels.cuh", "probe::sm_ids"),
    ],
)
def test_the_gpu_tests_kernels_compile(source, entry):
    assert compile_kernel(Kernel(str(HERE / source), entry), "sm_90a").cubin.startswith(b"\x7fELF")
