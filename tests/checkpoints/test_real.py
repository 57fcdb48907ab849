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
from tests.checkpoints.writers import float_state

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
