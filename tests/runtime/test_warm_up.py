"""launch_cases.py checks, without a GPU, that the lists of kernels are complete."""

from pathlib import Path

import pytest
import torch

import dqgemm
from dqgemm import warmup
from dqgemm.cli import main, precompile
from dqgemm.decoder.sampler import SAMPLE
from dqgemm.runtime import clear_plans, load, typical_device
from tests.checkpoints.writers import float_checkpoint
from tests.decoder.models import quantized
from tests.runtime.models import call_at_many_sizes, decode_at_many_sizes, tiny

RELEASE = Path(__file__).parents[1] / "data" / "release-0.1"


def test_a_model_on_the_cpu_needs_nothing(sandbox, capsys):
    model = quantized()
    dqgemm.warm_up(model)
    dqgemm.warm_up(dqgemm.Decoder(model, 1, 8))
    assert (sandbox.builds, capsys.readouterr().err) == (0, "")


def test_bad_arguments():
    with pytest.raises(TypeError, match="but is a str"):
        dqgemm.warm_up("HuggingFaceTB/SmolLM2-135M-Instruct")
    with pytest.raises(ValueError, match="dtype must be"):
        dqgemm.warm_up(torch.nn.Identity(), dtype=torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_no_call_loads_a_kernel_after_warm_up(family):
    model = tiny(family).cuda()
    clear_plans()
    load.cache_clear()
    dqgemm.warm_up(model)
    loaded = load.cache_info().misses
    call_at_many_sizes(model)
    assert load.cache_info().misses == loaded > 0


@pytest.mark.gpu
def test_a_decoder_warms_up_when_it_is_built(monkeypatch):
    monkeypatch.setenv("DQGEMM_COMPILE_AHEAD", "1")
    clear_plans()
    load.cache_clear()
    decoder = dqgemm.Decoder(quantized("qwen3-moe", "cuda", torch.bfloat16), max_batch=20, max_length=768)
    loaded = load.cache_info().misses
    decode_at_many_sizes(decoder)
    decoder.generate(torch.ones(1, 3).long(), 2)
    assert load.cache_info().misses == loaded > 0


@pytest.fixture
def precompiled(sandbox, monkeypatch):
    """Runs `dqgemm precompile`, and gives the kernels that it would compile."""

    def run(*arguments):
        jobs = []
        monkeypatch.setattr(precompile, "compile_all", lambda wanted, *_, **__: jobs.extend(wanted))
        assert main(["--traceback", "precompile", *map(str, arguments), "--arch", "sm_90a"]) == 0
        return {kernel for kernel, _ in jobs}

    return run


def needed(model, kv_bits=None):
    device = typical_device("sm_90a")
    kernels = {kernel for module in model.modules() for kernel in warmup.module_kernels(module, model.dtype, device)}
    if (decoder := dqgemm.Decoder(model, 1, 8, kv_bits=kv_bits)).is_fused:
        for sm_count in (78, 114, 132):
            kernels.update(decoder._runner.network.kernels(device._replace(sm_count=sm_count)))
    return kernels | {SAMPLE}


def test_precompile_a_float_model(precompiled, tmp_path):
    float_checkpoint(tmp_path / "model")
    model = dqgemm.from_pretrained(tmp_path / "model", bits=8, group_size=32, symmetric=True, dtype=torch.bfloat16)
    options = ["--bits", "8", "--group-size", "32", "--symmetric", "--kv-bits", "4"]
    assert precompiled(tmp_path / "model", *options) >= needed(model, kv_bits=4)


def test_precompile_follows_a_model_s_input_bits(precompiled, tmp_path):
    plain = dqgemm.from_pretrained(float_checkpoint(tmp_path / "float"), dtype=torch.bfloat16)
    model = dqgemm.from_pretrained(tmp_path / "float", input_bits=8, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "saved")
    assert precompiled(tmp_path / "saved") == precompiled(tmp_path / "float", "--input-bits", 8) >= needed(model)
    assert needed(plain) <= precompiled(tmp_path / "saved", "--input-bits", 16) < precompiled(tmp_path / "saved")


@pytest.mark.parametrize("name", ["act-order", "awq", "mixture"])
def test_precompile_a_quantized_model(precompiled, name):
    model = dqgemm.from_pretrained(RELEASE / name, dtype=torch.float16)
    assert precompiled(RELEASE / name, "--dtype", "float16") == needed(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [("--bits 4 8", "one value each"), ("--head-size 64", "omit --scale-dtype"), ("--bits 8", "never requantized")],
)
def test_precompile_refuses_options_that_contradict_the_model(sandbox, options, message, capsys):
    assert main(["precompile", str(RELEASE / "awq"), "--arch", "sm_80", *options.split()]) == 1
    assert message in capsys.readouterr().err
