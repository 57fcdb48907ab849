"""Calibrating experts, the float weight types, and models that take more than token ids."""

import copy

import pytest
import torch
import transformers
from torch import nn

import dqgemm
from dqgemm import QuantExperts, QuantLinear, quantize_model
from dqgemm.cli import main
from dqgemm.convert.expert_fitting import Routes, fitted_matrices
from dqgemm.convert.fused_experts import experts_form
from dqgemm.integrations.transformers import pretrained
from tests.checkpoints import writers as w
from tests.layers import assert_same_state
from tests.nn.families import FAMILIES, VISION, tiny_family


def error_ratio(original, batch, calibration=None, **options):
    """The calibrated model's error in the logits, over that of rounding to nearest."""
    models = [
        quantize_model(copy.deepcopy(original), calibration=each, **options) for each in (calibration or [batch], None)
    ]
    assert repr(models[0]) == repr(models[1])
    with torch.no_grad():
        exact = original(**batch).logits
        # The median leaves out the few tokens that go to other experts.
        fitted, nearest = ((model(**batch).logits - exact).norm(dim=-1).median() for model in models)
    return fitted / nearest


@pytest.mark.filterwarnings("error:No calibration data")
@pytest.mark.parametrize("family", [*FAMILIES, "gpt-oss", "deepseek-v4", "llama-4", "nemotron-h"])
def test_every_family_comes_nearer_than_by_rounding(family):
    assert error_ratio(*tiny_family(family)) < 0.9


@pytest.mark.parametrize("family", ["gpt-oss", "llama-4"])
def test_experts_alone_come_nearer(family):
    assert error_ratio(*tiny_family(family), skip=lambda _, layer: isinstance(layer, nn.Linear)) < 0.9


@pytest.mark.parametrize("weight_type", ["fp8", "mxfp4", "nvfp4"])
def test_float_types_come_nearer(weight_type):
    model = w.tiny_model("qwen3_moe", num_hidden_layers=1)
    assert error_ratio(model, {"input_ids": torch.randint(48, (8, 16))}, weight_type=weight_type) < 0.9


def test_experts_that_few_tokens_reach_beat_rounding_on_unseen_tokens():
    module = w.tiny_model("mixtral").model.layers[0].mlp.experts
    x, unseen = (torch.randn(1500, 64) @ (torch.randn(64, 64) * torch.logspace(0, -2, 64)[:, None])).split(1000)
    index = (torch.arange(1000) < 3).long()[:, None]  # expert 1 gets three tokens, and expert 2 none
    with torch.no_grad():
        matrices = list(fitted_matrices(module, experts_form(module), Routes(x, index, torch.ones(1000, 1)), {}))
    assert len(matrices) == 9
    for _, expert, rows, fitted in (each for each in matrices if each[0] == "gate_up_"):
        weight = module.gate_up_proj[expert, rows].detach()
        errors = [(unseen @ (dqgemm.dequantize(q) - weight).T).norm() for q in (fitted, dqgemm.quantize(weight))]
        assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize(("family", "weight_type"), [("gpt-oss", "int"), ("nemotron-h", "nvfp4")])
def test_prepack_stores_the_calibrated_experts(family, weight_type, tmp_path, monkeypatch):
    (model, batch), source, out = tiny_family(family, 2), tmp_path / "float", tmp_path / "out"
    model.save_pretrained(source)
    monkeypatch.setattr(pretrained, "read_calibration", lambda *_: batch)
    assert main(["prepack", str(source), str(out), "--calibration=text", f"--weight-type={weight_type}"]) == 0
    quantize_model(model, weight_type=weight_type, calibration=batch)
    assert any(isinstance(module, QuantExperts) for module in model.modules())
    assert_same_state(dqgemm.from_pretrained(out).state_dict(), model.state_dict())


def test_what_the_padding_holds_makes_no_difference():
    original, ids = w.tiny_model("mixtral"), torch.randint(48, (4, 16))
    mask = (torch.arange(16) < torch.tensor([16, 9, 4, 12])[:, None]).long()
    batches = [{"input_ids": each, "attention_mask": mask, "labels": each} for each in (ids, ids * mask)]
    first, second = (quantize_model(copy.deepcopy(original), calibration=batch) for batch in batches)
    assert_same_state(first.state_dict(), second.state_dict())


def test_padding_is_found_where_the_length_comes_first():
    class LengthFirst(nn.Sequential):
        def forward(self, x, attention_mask):
            return super().forward(x.transpose(0, 1))

    original, x, mask = LengthFirst(nn.Linear(32, 8)), torch.randn(4, 16, 32), torch.arange(16).expand(4, 16) < 9
    batches = [{"x": each, "attention_mask": mask} for each in (x, x * mask[..., None])]
    first, second = (quantize_model(copy.deepcopy(original), calibration=batch) for batch in batches)
    assert_same_state(first.state_dict(), second.state_dict())


@pytest.mark.filterwarnings("error:No calibration data")
@pytest.mark.parametrize(("family", "key"), [("whisper", "input_features"), ("t5", "input_ids")])
def test_a_decoder_without_inputs_reads_its_own_answers(family, key):
    model, batch = tiny_family(family, 2)
    model.generation_config.eos_token_id = list(range(2, 24))  # so that T5 stops early
    nearest = quantize_model(copy.deepcopy(model)).get_decoder()
    fitted = quantize_model(model, calibration=batch[key] if family == "t5" else {key: batch[key]}).get_decoder()
    pairs = [pair for pair in zip(fitted.modules(), nearest.modules(), strict=True) if type(pair[0]) is QuantLinear]
    assert len(pairs) == 20 and not any(torch.equal(a.dequantize(), b.dequantize()) for a, b in pairs)


SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL_TEXT = SMALL | {"vocab_size": 48, "max_position_embeddings": 16, "bos_token_id": 1, "eos_token_id": 2}


@pytest.mark.filterwarnings("error:No calibration data")
def test_a_model_with_two_towers():
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=SMALL_TEXT, vision_config=VISION | SMALL))
    batch = {"input_ids": torch.randint(48, (2, 8)), "pixel_values": torch.randn(2, 3, 16, 16)}
    assert isinstance(quantize_model(model, calibration=batch).text_projection, QuantLinear)


@pytest.mark.filterwarnings("error:No calibration data")
@pytest.mark.parametrize("answers", [{}, {"decoder_input_ids": torch.full((2, 4), 47)}], ids=["own", "given"])
def test_a_decoder_has_its_own_context_and_vocabulary(answers):
    encoder, decoder = (transformers.BertConfig(**SMALL_TEXT | {"vocab_size": size}) for size in (8, 48))
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder, decoder_start_token_id=1)
    model = transformers.EncoderDecoderModel(config)
    model.generation_config.suppress_tokens = [2]  # so that no answer ends early
    quantize_model(model, skip="pooler", calibration={"input_ids": torch.randint(8, (2, 4))} | answers)
    assert isinstance(model.decoder.bert.encoder.layer[0].crossattention.self.query, QuantLinear)


def test_images_are_cast_to_the_models_dtype():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).bfloat16()
    x = torch.randn(64, 32)
    first, second = (quantize_model(copy.deepcopy(model), calibration={"input": y}) for y in (x, x.bfloat16()))
    assert_same_state(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("family", "calibration", "error", "message"),
    [
        ("vit", w.IDS, TypeError, "takes pixel_values: calibrate it on batches from its processor"),
        ("whisper", "self", TypeError, "generates text from text"),
        ("t5", {"input_ids": [[1, 2]]}, TypeError, "batch 0 has no tensors: make it with return_tensors='pt'"),
        ("t5", [{"input_ids": w.IDS}, {"input_ids": w.IDS[0]}], ValueError, r"batch 1 must be a \[samples, length\]"),
        ("t5", {"input_ids": w.IDS, "decoder_input_ids": w.IDS + 8}, ValueError, "vocabulary has 48"),
        ("t5", {"input_ids": w.IDS, "labels": w.IDS + 48}, ValueError, "vocabulary has 48"),
    ],
)
def test_inputs_of_another_kind_are_refused(family, calibration, error, message):
    with pytest.raises(error, match=message):
        quantize_model(tiny_family(family)[0], calibration=calibration)
