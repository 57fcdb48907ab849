"""A model launches only kernels that were readied for it. mock_gpu.py says how these cases are run."""

import pytest
import torch

import dqgemm
from dqgemm import warmup
from dqgemm.runtime import parallel
from tests.decoder.models import quantized
from tests.runtime.mock_gpu import AMPERE, HOPPER
from tests.runtime.models import FAMILIES, call_at_many_sizes, decode_at_many_sizes, tiny


@pytest.fixture
def on_gpu(request, monkeypatch):
    """Starts the mock GPU. Models are built before that, on the CPU."""

    def start(index):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        gpu = request.getfixturevalue("gpu")
        gpu.index = index
        return gpu

    return start


def launched(gpu):
    kernels = {launch.kernel for launch in gpu.launches()}
    assert {kernel.source.partition("/")[0] for kernel in kernels} >= {"gemm", "attention"}
    return kernels


@pytest.mark.parametrize(("family", "index"), [*((family, HOPPER) for family in FAMILIES), ("deepseek_v3", AMPERE)])
def test_warm_up_and_a_first_call_each_cover_all_later_calls(family, index, on_gpu, monkeypatch):
    model, warmed, ahead = tiny(family), set(), set()
    gpu = on_gpu(index)
    monkeypatch.setenv("DQGEMM_COMPILE_AHEAD", "1")
    monkeypatch.setattr(warmup, "load_all", lambda kernels, index, progress: warmed.update(kernels))
    monkeypatch.setattr(warmup, "_load_mask_kernels", lambda index: None)  # it needs a real GPU
    monkeypatch.setattr(parallel._background, "add", lambda jobs: ahead.update(kernel for kernel, _ in jobs))
    dqgemm.warm_up(model)
    with torch.no_grad():
        model(torch.ones(1, 1, dtype=torch.long))
    after_first_call = set(ahead)
    call_at_many_sizes(model)
    assert launched(gpu) <= warmed == after_first_call


@pytest.mark.parametrize(("name", "kv_bits"), [("llama", None), ("llama-unmergeable", 8), ("qwen3-moe", 4)])
def test_a_decoder_lists_all_its_kernels(name, kv_bits, on_gpu):
    decoder = dqgemm.Decoder(quantized(name, dtype=torch.bfloat16), max_batch=20, max_length=768, kv_bits=kv_bits)
    gpu = on_gpu(HOPPER)
    decode_at_many_sizes(decoder)
    assert launched(gpu) <= set(decoder._runner.network.kernels(gpu.device))


@pytest.mark.parametrize(
    ("bias_dtype", "given", "expected"),
    [
        (torch.float16, None, [torch.float16]),
        (torch.float32, None, [torch.float16, torch.bfloat16]),
        (torch.float16, torch.bfloat16, [torch.bfloat16]),
    ],
)
def test_the_dtypes_that_are_warmed(bias_dtype, given, expected, on_gpu, monkeypatch):
    layer, warmed = dqgemm.QuantLinear(128, 128, dtype=bias_dtype), []
    gpu = on_gpu(AMPERE)
    monkeypatch.setattr(warmup, "load_all", lambda kernels, index, progress: warmed.append((set(kernels), index)))
    dqgemm.warm_up(layer, dtype=given)
    assert warmed == [({k for dtype in expected for k in warmup.module_kernels(layer, dtype, gpu.device)}, AMPERE)]
