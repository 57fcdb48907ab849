"""The real tools' checkpoints, which tests/checkpoints/test_real.py describes, through vLLM's loader."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.test_real import FOLDERS, ROOT, ROUNDING
from tests.checkpoints.writers import read_json
from tests.vllm_plugin.models import prepacked, weights

pytestmark = pytest.mark.skipif(not ROOT, reason="DQGEMM_TEST_CHECKPOINTS names no folder of real checkpoints")

MERGED = {"q": "qkv", "k": "qkv", "v": "qkv", "gate": "gate_up", "up": "gate_up"}


def weight(one_rank, key, config):
    """A checkpoint's matrix, out of the layer that vLLM merged it into."""
    owner, expert, projection = re.fullmatch(r"(.*?)(?:\.experts\.(\d+))?\.(\w+)_proj\.weight", key).groups()
    if expert:
        gate_up, down = (stack[int(expert)] for stack in one_rank.call("expert_weights", owner)[0])
        gate, up = gate_up.chunk(2)
        return {"gate": gate, "up": up, "down": down, "gate_up": torch.stack([gate, up], 1).flatten(0, 1)}[projection]
    (whole,) = weights(one_rank, f"{owner}.{MERGED.get(projection, projection)}_proj")
    if projection in ("gate", "up"):
        return whole.chunk(2)[projection == "up"]
    if projection in ("q", "k", "v"):
        heads = whole.unflatten(0, (config["num_attention_heads"] + 2 * config["num_key_value_heads"], -1))
        split = heads.split([config["num_attention_heads"], *[config["num_key_value_heads"]] * 2])
        return split["qkv".index(projection)].flatten(0, 1)
    return whole


@pytest.mark.parametrize("folder", FOLDERS or [None], ids=lambda folder: getattr(folder, "name", "none"))
def test_weights_are_exact_and_logits_match(folder, ranks, tmp_path):
    assert folder, f"{ROOT} holds no checkpoints"
    config = read_json(folder / "config.json")
    if config["model_type"] == "gpt_oss" and config["num_key_value_heads"] < ranks.count:
        pytest.skip("vLLM's gpt-oss needs a KV head for each rank")
    expected = load_file(folder / "expected.safetensors")
    input_ids, exact_logits = expected.pop("input_ids"), expected.pop("logits").flatten(0, 1)
    # vLLM reads every safetensors file in a folder.
    direct = shutil.copytree(folder, tmp_path / "direct", ignore=shutil.ignore_patterns("expected.*"))
    for path in (direct, prepacked(direct)):
        dtype = ranks.call("load", path)[0]
        distance = float((ranks.call("logits", input_ids)[0] - exact_logits).norm() / exact_logits.norm())
        print(f"{folder.name}, {path.name}, on {ranks.count} rank(s), {dtype}: relative error {distance:.5f}")
        assert distance < 2 * ROUNDING[dtype]
        assert all(len(layers) >= 2 for layers in ranks.call("layers"))
        for key, exact in expected.items() if ranks.count == 1 else ():
            assert torch.equal(weight(ranks, key, config).to(exact.dtype), exact), key
