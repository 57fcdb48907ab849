"""Exported models give our logits in other people's readers: transformers with compressed-tensors, and vLLM's own."""

from importlib.util import find_spec

import pytest
import torch

import dqgemm
from tests.checkpoints import writers as w
from tests.vllm_plugin.models import EXPERTS, SIZES, assert_close

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed: run make test-vllm")
CT = "compressed-tensors"
# Every token takes every expert, each with its own weight, so that rounding cannot tip a choice between two.
MIXTURE = EXPERTS | {"num_experts_per_tok": 4}


def rounded(*rounds, dtype=torch.float16, **sizes):
    """Each round has the options of one `quantize_model`, for the layers that the earlier ones skipped."""

    def build():
        model = w.tiny_model(**SIZES | {"intermediate_size": 192} | sizes).to(dtype)
        for options in rounds:
            dqgemm.quantize_model(model, **{"symmetric": True} | options)
        return model

    return build


CALIBRATED = {"calibration": torch.randint(48, (4, 32), generator=torch.Generator().manual_seed(0))}
INT8_AND_HEAD = {"layer_bits": {"q_proj": 8, "k_proj": 8, "v_proj": 8}, "skip": "layers.0.mlp"}
FP8 = {"weight_type": "fp8", "group_size": -1}
MODELS = {
    "dense": rounded(CALIBRATED),
    "mixture": rounded(CALIBRATED, **MIXTURE),
    "mixtral": rounded({"group_size": 64}, kind="mixtral", num_experts_per_tok=3),
    "zero-points": rounded(CALIBRATED | {"symmetric": False}),
    "experts-with-zero-points": rounded({"symmetric": False}, **MIXTURE),
    "float-experts": rounded({"skip": ["layers.0.mlp", "lm_head"]}, **MIXTURE),
    "int8-and-output-layer": rounded(INT8_AND_HEAD, vocab_size=64),
    "int4-and-fp8": rounded({"skip": ["self_attn", "lm_head"]}, FP8),
    "fp8-groups": rounded({"weight_type": "fp8"}),
    "mxfp4": rounded({"weight_type": "mxfp4"}, dtype=torch.bfloat16),
    "nvfp4": rounded({"weight_type": "nvfp4"}, dtype=torch.bfloat16),
}


def exported(name, format, folder):
    """The model, as a float32 one on our layers."""
    model = MODELS[name]()
    dqgemm.export(model, folder, format)
    return str(model.dtype).removeprefix("torch."), model.float()


@pytest.mark.parametrize("name", [name for name in MODELS if name != "experts-with-zero-points"])
@torch.no_grad()
def test_transformers_gives_our_logits(name, tmp_path):
    dtype, model = exported(name, CT, tmp_path / "out")
    theirs, report = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and not w.quantized_layers(theirs)
    assert_close(theirs(w.IDS).logits.flatten(0, 1).float(), model, dtype)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *((name, CT) for name in MODELS if name not in ("mixtral", "fp8-groups", "mxfp4")),
        *((name, "gptq") for name in ("dense", "mixture", "float-experts", "int8-and-output-layer")),
    ],
)
def test_vllm_gives_our_logits_without_our_plugin(name, format, stock, tmp_path):
    dtype, model = exported(name, format, tmp_path / "out")
    ((logits, methods),) = stock.call("logits", tmp_path / "out", w.IDS, dtype)
    assert ("CompressedTensorsLinearMethod" if format == CT else "AutoGPTQLinearMethod") in methods
    assert stock.call("has_imported_dqgemm") == [False]
    # vLLM dequantizes experts to bfloat16, whatever the model's dtype.
    assert_close(logits, model, "bfloat16" if model.config.model_type == "qwen3_moe" else dtype)
