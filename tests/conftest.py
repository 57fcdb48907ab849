import os
from contextlib import contextmanager

import pytest
import torch
from hypothesis import HealthCheck, settings

from dqgemm.experts import cuda as experts_backend
from dqgemm.gemm.cuda import backend as gemm_backend
from dqgemm.gemm.cuda.plan import candidates
from dqgemm.runtime import clear_plans, device_facts

os.environ["DQGEMM_COMPILE_AHEAD"] = "0"  # a test needs few of a format's kernels
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=25,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
# Workers with more threads than cores between them spend much of their time spinning.
torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def gpu_memory_returned():
    """Parallel workers share one GPU, and a few tests take many gigabytes."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


FAMILIES = [pytest.param(name, marks=pytest.mark.gpu) for name in ("multistage", "auto")]


@contextmanager
def using_family(name, monkeypatch):
    monkeypatch.setenv("DQGEMM_KERNELS", name)
    clear_plans()
    yield
    clear_plans()


@pytest.fixture(params=FAMILIES)
def family(request, monkeypatch):
    """Runs a test once for each GPU kernel family."""
    with using_family(request.param, monkeypatch):
        yield request.param


@pytest.fixture(params=["cpu", *FAMILIES])
def backend(request, monkeypatch):
    """Runs a test on the CPU and with each GPU kernel family, and gives the device."""
    on_cpu = request.param == "cpu"
    with using_family("auto" if on_cpu else request.param, monkeypatch):
        yield "cpu" if on_cpu else "cuda"


@pytest.fixture
def force_rounding(monkeypatch):
    """Makes calls round to a type, whether or not that is faster."""

    def force(dtype):
        if dtype == torch.float8_e4m3fn and device_facts(0).capability < 89:
            pytest.skip("this GPU has no e4m3")
        for module in (gemm_backend, experts_backend):
            monkeypatch.setattr(
                module, "rounded_if_faster", lambda gemms, *_: tuple(gemm.rounded(dtype) for gemm in gemms)
            )
        clear_plans()
        return dtype

    yield force
    clear_plans()


@pytest.fixture(
    params=[("auto", torch.float8_e4m3fn), ("multistage", torch.float8_e4m3fn), ("multistage", torch.int8)], ids=str
)
def rounded_to(request, force_rounding, monkeypatch):
    family, dtype = request.param
    with using_family(family, monkeypatch):
        yield force_rounding(dtype)


@pytest.fixture
def persistent_experts(monkeypatch):
    """Puts the experts' GEMMs on the persistent kernel wherever it can run them, with NaN in their scratch memory."""
    if device_facts(0).arch != "sm_90a":
        pytest.skip("only Hopper has this kernel")

    def plan_experts(first, second, device, multistage):
        plans = [[plan for plan in candidates(gemm, device) if plan.tile.tokens == 128] for gemm in (first, second)]
        chosen = [max(each, key=lambda plan: plan.tile.family == "persistent") for each in plans]
        assert chosen[0].tile.family == "persistent"
        return chosen

    make = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **options: make(*args, **options).fill_(255))
    monkeypatch.setattr(experts_backend, "plan_experts", plan_experts)
    with using_family("auto", monkeypatch):
        yield
