"""Checkpoints written by the real tools, from the folder that DQGEMM_TEST_CHECKPOINTS names.

Each of its subfolders holds a model and expected.safetensors, with input_ids, logits, and some layers' `weight` as
the tool itself dequantizes them.
"""

import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dqgemm
from dqgemm.cli import main
from tests.checkpoints.test_export import assert_same_bits, export
from tests.checkpoints.writers import float_state, read_json

ROOT = os.environ.get("DQGEMM_TEST_CHECKPOINTS")
FOLDERS = sorted(path.parent for path in Path(ROOT).glob("*/expected.safetensors")) if ROOT else []
# How far the tools' 16-bit logits are from exact ones. Ours may be as far again.
ROUNDING = {torch.float16: 0.001, torch.bfloat16: 0.006}

pytestmark = pytest.mark.skipif(not ROOT, reason="DQGEMM_TEST_CHECKPOINTS names no folder of real checkpoints")


def weight(state, key):
    if not (match := re.fullmatch(r"(.*)\.(\d+)\.(gate|up|gate_up|down)_proj\.weight", key)):
        return state[key]
    owner, expert, projection = match.groups()
    if projection == "down":
        return state[f"{owner}.down_proj"][int(expert)]
    gate, up = state[f"{owner}.gate_up_proj"][int(expert)].chunk(2)
    if projection == "gate_up":  # gpt-oss stores their rows alternately
        return torch.stack([gate, up], dim=1).flatten(0, 1)
    return up if projection == "up" else gate


@pytest.mark.parametrize("folder", FOLDERS or [None], ids=lambda folder: getattr(folder, "name", "none"))
@torch.no_grad()
def test_weights_are_exact_and_logits_match(folder, device, tmp_path):
    assert folder, f"{ROOT} holds no checkpoints"
    expected = load_file(folder / "expected.safetensors")
    input_ids, logits = expected.pop("input_ids").to(device), expected.pop("logits")

    def distance(model):
        return (model(input_ids).logits.float().cpu() - logits).norm() / logits.norm()

    assert main(["--traceback", "prepack", str(folder), str(tmp_path / "packed")]) == 0
    for path in (folder, tmp_path / "packed"):
        model = dqgemm.from_pretrained(path, device=device)
        state, rounding = float_state(model), ROUNDING[model.dtype]
        for key, exact in expected.items():
            assert torch.equal(weight(state, key).cpu().to(exact.dtype), exact), key
        assert distance(model) < 2 * rounding
        if device == "cpu":
            assert distance(dqgemm.from_pretrained(path, dtype=torch.float32)) < rounding


@pytest.mark.parametrize("folder", FOLDERS or [None], ids=lambda folder: getattr(folder, "name", "none"))
def test_an_export_has_the_same_weights_and_the_tool_s_own_tensors(folder, tmp_path):
    settings = read_json(folder / "config.json").get("quantization_config", {})
    method, layout = settings.get("quant_method"), settings.get("checkpoint_format", settings.get("format"))
    if method == "mxfp4":
        pytest.skip("gpt-oss's quantized experts are not exported")
    export(folder, tmp_path / "out", "--format", "gptq" if method == "gptq" else "compressed-tensors")
    theirs, ours = (float_state(dqgemm.from_pretrained(path)) for path in (folder, tmp_path / "out"))
    if "NVFP4" in str(settings.get("quant_algo")):  # the global scale's reciprocal is rounded, and then the product
        torch.testing.assert_close(ours, theirs, rtol=3 * 2**-24, atol=0)
    else:
        assert_same_bits(ours, theirs)
    if method in ("gptq", "compressed-tensors") and layout not in ("gptq_v2", "int-quantized"):
        stored = load_file(next(folder.glob("*model*.safetensors")))
        stored = {key: tensor for key, tensor in stored.items() if not key.endswith(".input_global_scale")}
        assert_same_bits(load_file(tmp_path / "out" / "model.safetensors"), stored)
