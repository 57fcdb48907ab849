import copy
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dqgemm
from dqgemm.cli import main
from dqgemm.cli.generate import _fastest_generator
from dqgemm.gemm import cpu, cuda
from tests.decoder import models
from tests.gemm.reference import reference_linear
from tests.layers import assert_close, float_twin, from_hub

PYTHIA, SMOLLM = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), ("cpu", torch.float16), pytest.param("cuda", torch.float16, marks=pytest.mark.gpu)],
    ids=str,
)
@torch.no_grad()
def test_pythia_generates_like_its_dequantized_twin(device, dtype, monkeypatch):
    original = from_hub(AutoModelForCausalLM, PYTHIA, dtype=dtype).to(device)
    prompt = from_hub(AutoTokenizer, PYTHIA)("The capital of France is", return_tensors="pt").to(device)
    model = dqgemm.quantize_model(copy.deepcopy(original), group_size=32)
    backend = cuda if device == "cuda" else cpu
    run, launches, steps = backend.run, [], 12

    def run_and_check(x, packed, bias, activation, residual, out, *options):
        run(x, packed, bias, activation, residual, out, *options)
        assert_close(out, reference_linear(x, packed, bias))
        launches.append(packed.format)

    monkeypatch.setattr(backend, "run", run_and_check)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(**prompt, min_new_tokens=steps, max_new_tokens=steps, **options)
    assert len(launches) == steps * 4 * model.config.num_hidden_layers

    def logits(model):
        return model(result.sequences[:, :-1]).logits[0, -steps:].double()

    # This model's attention magnifies rounding, so the yardstick is the twin's own error in the same dtype.
    unquantized = logits(copy.deepcopy(original).double())
    exact = logits(float_twin(copy.deepcopy(original).double(), model))
    error, noise = torch.cat(result.logits) - exact, logits(float_twin(original, model)) - exact
    assert error.abs().median() < 3 * noise.abs().median()
    assert error.abs().max() < 10 * noise.abs().max()  # in float16, a few logits move far more than the rest
    assert error.norm() < (unquantized - exact).norm() / 2


def test_continues_a_prompt_and_reports_memory_and_speed(device, capsys):
    from_hub(AutoModelForCausalLM, PYTHIA)
    assert main(["generate", PYTHIA, "Once upon a", "--device", device, "--max-new-tokens=5", "--group-size=32"]) == 0
    answer, report = capsys.readouterr()
    assert answer.strip() and "Once upon" not in answer
    assert "Loading weights: 100%" in report and re.search(r"MB saved \([1-9]\d*%\)", report)
    assert re.search(rf"5 tokens in .* tokens/s on {device}", report)
    assert re.search("Generating with dqgemm.Decoder, on the model's own forward.*GPTNeoXForCausalLM", report)


def test_a_chat_model_answers_sensibly(capsys):
    from_hub(AutoTokenizer, SMOLLM)
    assert main(["generate", SMOLLM, "What is the capital of France?", "--device=cpu", "--max-new-tokens=12"]) == 0
    answer, report = capsys.readouterr()
    assert "Paris" in answer and "dqgemm.Decoder, on the fused step" in report


def test_transformers_generates_what_a_decoder_cannot(capsys):
    model = models.quantized()
    model.generation_config.num_beams = 2
    assert _fastest_generator(model, length=64) is model
    assert "Generating with transformers: Decoder.generate does not implement num_beams" in capsys.readouterr().err


def test_the_decoder_example_answers_a_padded_batch(capsys):
    from_hub(AutoTokenizer, SMOLLM)
    runpy.run_path(str(EXAMPLES / "decoder.py"))
    assert re.search("Paris.*Jupiter", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("prompt", "message"), [("", "is empty"), ("word " * 3000, "context is 2048")], ids=["0", "3k"]
)
def test_a_prompt_must_fit_the_model(prompt, message, capsys):
    from_hub(AutoModelForCausalLM, PYTHIA)
    assert main(["generate", PYTHIA, prompt, "--device=cpu"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "option", ["--bits=3", "--weight-type=fp6", "--group-size=48", "--max-new-tokens=0", "--device=cuda:99"]
)
def test_bad_options_are_refused_before_loading(option, capsys):
    with pytest.raises(SystemExit):
        main(["generate", "no-model", "Hello", option])
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err


def test_a_folder_without_a_model_is_named(tmp_path, capsys):
    assert main(["generate", str(tmp_path), "Hello"]) == 1
    assert f"cannot load {tmp_path}" in capsys.readouterr().err


def test_says_how_to_get_transformers(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["generate", PYTHIA, "Hello"]) == 1
    assert "pip install 'transformers" in capsys.readouterr().err


@pytest.mark.parametrize(("example", "line"), [("from_float", "same bits: True"), ("fused_mlp", "float32: 0.")])
def test_examples_run(example, line, capsys):
    runpy.run_path(str(EXAMPLES / f"{example}.py"))
    assert line in capsys.readouterr().out
