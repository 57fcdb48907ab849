"""`input_bits` reaches every layer from each way of making a model, and a saved folder remembers it."""

from functools import partial
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import dqgemm
from dqgemm.checkpoints import CheckpointError
from dqgemm.checkpoints.formats import choose_reader
from dqgemm.cli import main
from tests.checkpoints import row_major_writers as r
from tests.checkpoints import writers as w
from tests.checkpoints.test_row_major import CT_FP8, FP8, ct, modelopt
from tests.decoder.models import float_model
from tests.integrations import mixtures


def input_bits(model):
    return {layer.input_bits for layer in w.quantized_layers(model).values()}


def mixed(*algorithms):
    return modelopt("MIXED_PRECISION") | {"quantized_layers": {name: {"quant_algo": name} for name in algorithms}}


def with_attention_group(config):
    return config | {"config_groups": config["config_groups"] | {"attention": {"input_activations": {"num_bits": 8}}}}


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        (w.GPTQ, 16),
        (FP8, 8),
        ({"quant_method": "fp8"}, 16),
        ({"quant_method": "mxfp4"}, 16),
        (ct("float-quantized", CT_FP8, activations={"num_bits": 8}), 8),
        (ct("float-quantized", CT_FP8, activations={"num_bits": 16}), 16),
        (with_attention_group(ct("float-quantized", CT_FP8)), 16),
        *((modelopt(name), 8) for name in ("FP8", "NVFP4", "W4A8_MXFP4_FP8")),
        (mixed("FP8_PB_WO", "W4A16_NVFP4"), 16),
        (mixed("FP8", "W4A16_NVFP4"), 8),
        ({"quant_method": "dqgemm", "format_version": 1}, 16),
    ],
)
def test_what_settings_declare(section, expected):
    assert choose_reader(Path("config.json"), section, {}).input_bits == expected


@pytest.mark.parametrize("calibration", [None, w.IDS])
def test_a_float_model(calibration, tmp_path):
    folder = w.float_checkpoint(tmp_path / "float", "qwen3_moe")
    options = {"input_bits": 8, "calibration": calibration}
    assert input_bits(dqgemm.quantize_model(AutoModelForCausalLM.from_pretrained(folder), **options)) == {8}
    assert input_bits(dqgemm.from_pretrained(folder, **options)) == {8}
    assert input_bits(dqgemm.from_pretrained(folder, calibration=calibration)) == {16}


def test_tied_tables_keep_the_setting_through_every_way_of_saving(tmp_path):
    def skeleton():
        return float_model("llama", tie_word_embeddings=True)

    model = dqgemm.quantize_model(skeleton(), input_bits=8, embedding_bits=8)
    model.save_pretrained(tmp_path / "first")
    dqgemm.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    dqgemm.save(model, tmp_path / "file")
    for again in (dqgemm.from_pretrained(tmp_path / "second"), dqgemm.load(skeleton(), tmp_path / "file")):
        assert input_bits(again) == {again.lm_head.input_bits} == {8}


def test_a_declaration_survives_prepacking_unless_it_is_overruled(tmp_path):
    source = tmp_path / "source"
    r.checkpoint(
        source,
        ct("int-quantized", ("int", 8, "channel", {}), activations={"num_bits": 8}),
        lambda _: r.unpacked_integers,
    )
    assert input_bits(dqgemm.from_pretrained(source)) == {8}
    for flags, stored, other in (([], 8, 16), (["--input-bits", "16"], 16, 8)):
        out = tmp_path / str(stored)
        assert main(["--traceback", "prepack", str(source), str(out), *flags]) == 0
        assert input_bits(dqgemm.from_pretrained(out)) == {stored}
        assert input_bits(dqgemm.from_pretrained(out, input_bits=other)) == {other}
        for asked in (None, other):
            with pytest.warns(UserWarning, match="already has a `quantization_config`"):
                config = dqgemm.DqgemmConfig(input_bits=asked)
                model = AutoModelForCausalLM.from_pretrained(out, quantization_config=config)
            assert input_bits(model) == {asked or stored}


def test_saving_records_8_only_if_every_layer_allows_it(tmp_path):
    mixtures.tiny_mixture("gpt-oss").save_pretrained(tmp_path / "float")
    config = dqgemm.DqgemmConfig(input_bits=8)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
    for expected in (8, 16):
        model.model.layers[0].mlp.experts.input_bits = expected
        model.save_pretrained(tmp_path / "saved")
        for loader in (dqgemm, AutoModelForCausalLM):
            assert input_bits(loader.from_pretrained(tmp_path / "saved")) == {expected}
    assert config.input_bits == 8


def test_experts_that_stay_separate(tmp_path):
    mixtures.mixture_checkpoint(tmp_path / "source", "llama-4", mixtures.act_order, "singles")
    assert input_bits(dqgemm.from_pretrained(tmp_path / "source", input_bits=8)) == {8}


@pytest.mark.parametrize("value", [0, 4, 8.0, "8", True])
def test_bad_values_are_refused_first(value):
    model = w.tiny_model()
    for call in (partial(dqgemm.quantize_model, model), partial(dqgemm.from_pretrained, "/none"), dqgemm.DqgemmConfig):
        with pytest.raises(ValueError, match="input_bits must be 8 or 16"):
            call(input_bits=value)
    assert not input_bits(model)


def test_a_bad_stored_value_is_blamed_on_the_config(tmp_path):
    dqgemm.quantize_model(w.tiny_model()).save_pretrained(tmp_path)
    w.edit_config(tmp_path, quantization_config={"quant_method": "dqgemm", "format_version": 1, "input_bits": 4})
    for loader in (dqgemm, AutoModelForCausalLM):
        with pytest.raises(CheckpointError, match=r"config.*input_bits must be 8 or 16"):
            loader.from_pretrained(tmp_path)
