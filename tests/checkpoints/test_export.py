"""Exports hold the tensors that other tools write, and come back as they were.

tests/vllm_plugin/test_export.py gives them to other people's readers.
"""

import re
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

import dqgemm
from dqgemm.checkpoints import Checkpoint
from dqgemm.checkpoints.foreign_writer import Layer
from dqgemm.checkpoints.formats import WRITERS, choose_reader
from dqgemm.cli import main
from tests.checkpoints import row_major_writers as r
from tests.checkpoints import writers as w
from tests.checkpoints.test_formats import LAYERS
from tests.checkpoints.test_row_major import CT_FP8, CT_INT4, CT_MXFP4, FORMATS
from tests.integrations import mixtures

CT = "compressed-tensors"
SMALL = {"intermediate_size": 96, "num_hidden_layers": 1}
ROUNDING = {"group_size": 32, "symmetric": True}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def export(source, out, *options):
    assert main(["--traceback", "export", str(source), str(out), *options]) == 0


def tensors(folder):
    return load_file(folder / "model.safetensors")


def settings(folder):
    return w.read_json(folder / "config.json")["quantization_config"]


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert (ours[key].dtype, ours[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(ours[key].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), key


def assert_comes_back(model, out):
    assert_same_bits(dqgemm.from_pretrained(out).state_dict(), model.state_dict())


def assert_same_weights(model, out):
    """For exports whose scales are stored in another way."""
    assert_same_bits(w.float_state(dqgemm.from_pretrained(out)), w.float_state(model))


@pytest.mark.parametrize("name", ["compressed-tensors", "ct-fp8-dynamic", "ct-mxfp4", "ct-nvfp4", "gptq-v1-actorder"])
def test_a_layer_is_written_as_the_real_tool_wrote_it(name):
    config = w.read_json(path := LAYERS / f"{name}.json")
    checkpoint = Checkpoint([path.with_suffix(".safetensors")], choose_reader(path, config, {}))
    stored, shape = checkpoint.weights["layer.weight"], tuple(checkpoint.tensors["expected"].shape)
    weight = dqgemm.unpack(stored.load(shape, torch.device("cpu")))
    parts, _ = WRITERS[config["quant_method"]].encode(Layer("layer", "layer", shape, torch.float16), weight)
    assert_same_bits(parts, stored.parts)


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("llama", {}),
        ("qwen2", {"bits": 8, "group_size": -1, "symmetric": True}),
        ("llama", {"shuffled": True}),
        ("llama", {"group_size": 16}),
        ("mixtral", {"dtype": torch.bfloat16}),
        ("mixtral", {"shuffled": True}),
    ],
    ids=str,
)
def test_integers_move_between_the_formats_unchanged(kind, scheme, tmp_path):
    full = {"bits": 4, "group_size": 32, "symmetric": False, "shuffled": False} | scheme
    bits, size, symmetric, shuffled = (full[key] for key in ("bits", "group_size", "symmetric", "shuffled"))
    gptq = w.GPTQ | {"bits": bits, "group_size": size, "sym": symmetric, "desc_act": shuffled}
    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric}
    weights |= {"strategy": "channel"} if size == -1 else {"strategy": "group", "group_size": size}
    weights |= {"actorder": "group"} if shuffled else {}
    for format, write, config in (("gptq", w.gptq, gptq), (CT, w.compressed, w.compressed_config(weights))):
        torch.manual_seed(0)
        w.quantized_checkpoint(tmp_path / format, write, config, kind, lambda _: scheme, **SMALL)
    for theirs, format in ((CT, "gptq"), ("gptq", CT)):
        export(tmp_path / theirs, out := tmp_path / f"our-{format}", "--format", format)
        assert_same_bits(tensors(out), tensors(tmp_path / format))
        assert_comes_back(dqgemm.from_pretrained(tmp_path / theirs), out)
    assert gptq.items() <= settings(tmp_path / "our-gptq").items()
    assert w.read_json(tmp_path / "our-gptq" / "quantize_config.json") == settings(tmp_path / "our-gptq")
    assert settings(tmp_path / f"our-{CT}")["config_groups"]["group_0"]["weights"] == weights | {"dynamic": False}


SQUARE = r.compressed_config("float-quantized", ("float", 8, "block", {"block_structure": [64, 64]}))
FLOATS = {name: FORMATS[name] for name in ("ct-channel", "ct-mxfp8", "ct-mxfp4", "ct-nvfp4")} | {
    "tensor": (FORMATS["ct-tensor"][0] | {"format": "float-quantized"}, FORMATS["ct-tensor"][1]),
    "block": (SQUARE, partial(r.fp8, block=(64, 64))),
    "group": (r.compressed_config("float-quantized", ("float", 8, *CT_MXFP4[2:])), partial(r.fp8, block=(1, 32))),
}


@pytest.mark.parametrize("name", FLOATS)
def test_float_types_are_written_as_they_were_read(name, source, out):
    config, layer = FLOATS[name]
    r.checkpoint(source, config, lambda _: layer, "qwen3_moe", moe_intermediate_size=96, **SMALL)
    export(source, out)
    assert_same_bits(tensors(out), tensors(source))
    (group,) = settings(out)["config_groups"].values()
    assert settings(out)["format"] == group["format"] == config["format"]
    assert config["config_groups"]["group_0"]["weights"].items() <= group["weights"].items()
    assert_comes_back(dqgemm.from_pretrained(source), out)


def test_nvfp4_layers_share_their_global_scale_and_come_back(out, caplog):
    model = w.tiny_model(**SMALL)
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.data *= 10
    attention.v_proj.weight.data.zero_()
    dqgemm.export(dqgemm.quantize_model(model, weight_type="nvfp4"), out)
    assert {scale.item() for key, scale in tensors(out).items() if key.endswith("global_scale")} == {128}
    assert "vLLM" not in caplog.text
    assert_comes_back(model, out)


def test_an_unusual_global_scale_becomes_its_nearest_divisor(out, caplog):
    model = w.tiny_model(**SMALL)
    model.model.layers[0].self_attn.k_proj.weight.data[0, 0] = 22
    dqgemm.export(dqgemm.quantize_model(model, weight_type="nvfp4"), out)
    back = dqgemm.from_pretrained(out)
    for name, layer in w.quantized_layers(model).items():
        ours, theirs = dqgemm.unpack(layer.packed), dqgemm.unpack(back.get_submodule(name).packed)
        assert torch.equal(ours.codes, theirs.codes) and torch.equal(ours.scales, theirs.scales)
        torch.testing.assert_close(theirs.global_scales, ours.global_scales, rtol=2**-24, atol=0)
    assert re.search(r"vLLM gives the NVFP4 layers .*: model\.layers\.0\.self_attn\.q_proj", caplog.text)


def test_mixed_formats_and_float_layers_are_named_in_the_config(source, out):
    layers = {"q_proj": FORMATS["ct-channel"][1], "o_proj": None, "down_proj": FORMATS["ct-mxfp4"][1]}
    config = r.compressed_config("mixed-precision", CT_FP8, CT_MXFP4, CT_INT4)
    r.checkpoint(source, config, lambda name: layers.get(name.rpartition(".")[2], r.packed_integers), **SMALL)
    export(source, out)
    assert_same_bits(tensors(out), tensors(source))
    assert {group["format"]: group["targets"] for group in settings(out)["config_groups"].values()} == {
        "pack-quantized": ["Linear"],
        "float-quantized": ["model.layers.0.self_attn.q_proj"],
        "mxfp4-pack-quantized": ["model.layers.0.mlp.down_proj"],
    }
    assert settings(out)["format"] == "mixed-precision"
    assert settings(out)["ignore"] == ["model.layers.0.self_attn.o_proj", "lm_head"]
    assert_comes_back(dqgemm.from_pretrained(source), out)


@pytest.mark.parametrize("format", WRITERS)
def test_every_route_writes_the_same_calibrated_model(format, source, tmp_path):
    w.float_checkpoint(
        source, "qwen3_moe", torch.bfloat16, moe_intermediate_size=32, max_position_embeddings=8, **SMALL
    )
    options = ["--group-size", "32", "--layer-bits", "o_proj=8", "--skip", "lm_head,v_proj", "--calibration", "self"]
    export(source, tmp_path / "direct", "--format", format, *options)
    assert main(["prepack", str(source), str(tmp_path / "packed"), *options]) == 0
    export(tmp_path / "packed", tmp_path / "from-packed", "--format", format)
    model = dqgemm.from_pretrained(tmp_path / "packed")
    dqgemm.export(model, tmp_path / "from-memory", format)
    for name in ("direct", "from-packed", "from-memory"):
        assert_comes_back(model, tmp_path / name)
        assert settings(tmp_path / name) == settings(tmp_path / "direct")
    rounded = dqgemm.from_pretrained(source, group_size=32).model.layers[0].self_attn.q_proj
    assert not torch.equal(rounded.words, model.model.layers[0].self_attn.q_proj.words)


@pytest.mark.parametrize("family", [family for family in mixtures.FAMILIES if family != "gpt-oss"])
def test_each_family_s_experts_come_back(family, out):
    model = dqgemm.quantize_model(mixtures.tiny_mixture(family), group_size=-1)
    dqgemm.export(model, out)
    assert_same_weights(model, out)


def test_a_quantized_embedding_is_refused(out):
    with pytest.raises(ValueError, match=r"model\.embed_tokens.*not QuantEmbedding"):
        dqgemm.export(dqgemm.quantize_model(w.tiny_model(**SMALL), **ROUNDING, embedding_bits=8), out)


def test_experts_with_biases_are_exported_only_in_float(out):
    with pytest.raises(ValueError, match=r"mlp\.experts.*experts with biases.*--skip experts,lm_head"):
        dqgemm.export(dqgemm.quantize_model(mixtures.tiny_mixture("gpt-oss"), group_size=-1), out)
    assert not out.exists()
    model = dqgemm.quantize_model(mixtures.tiny_mixture("gpt-oss"), group_size=-1, skip=["experts", "lm_head"])
    dqgemm.export(model, out)
    assert_same_weights(model, out)


@pytest.mark.parametrize("format", WRITERS)
def test_a_wrapper_gets_the_names_of_its_released_checkpoints(format, source, out):
    vision = mixtures.VISION | {"model_type": "clip_vision_model", "image_size": 4}
    config = transformers.LlavaConfig(text_config=w.SIZES | SMALL, vision_config=vision)
    transformers.LlavaForConditionalGeneration(config).half().save_pretrained(source)
    export(source, out, "--format", format, "--group-size", "32", "--skip", "vision_tower,lm_head,linear_1")
    assert {key.rpartition(".")[0] for key in tensors(out)} == {key.rpartition(".")[0] for key in tensors(source)}
    assert f"language_model.model.layers.0.mlp.up_proj.{'qweight' if format == 'gptq' else 'weight_packed'}" in tensors(
        out
    )
    assert_comes_back(dqgemm.from_pretrained(source, group_size=32, skip=["vision_tower", "lm_head", "linear_1"]), out)


def test_conv1d_layers_go_into_gptq(out):
    model = dqgemm.quantize_model(w.tiny_model("gpt2"), **ROUNDING, skip="h.1.mlp")
    dqgemm.export(model, out, "gptq")
    assert tensors(out)["transformer.h.0.attn.c_attn.qweight"].shape == (64 // 8, 3 * 64)
    assert "lm_head.weight" not in tensors(out)
    assert_comes_back(model, out)


@pytest.mark.parametrize("format", WRITERS)
def test_a_quantized_output_layer_is_untied(format, out):
    model = dqgemm.quantize_model(w.tiny_model("qwen2", **SMALL), **ROUNDING)
    model.lm_head = dqgemm.QuantLinear.from_float(model.lm_head, 8, **ROUNDING)
    dqgemm.export(model, out, format)
    assert model.config.tie_word_embeddings and not w.read_json(out / "config.json")["tie_word_embeddings"]
    assert (
        settings(out)["lm_head"]
        if format == "gptq"
        else settings(out)["config_groups"]["group_1"]["targets"] == ["lm_head"]
    )
    assert_comes_back(model, out)


@pytest.mark.parametrize(("format", "weight_type"), [("gptq", "int"), (CT, "int"), (CT, "fp8")])
def test_groups_are_narrowed_until_they_divide_a_row(format, weight_type, out):
    model = w.tiny_model("mixtral", hidden_size=128, **SMALL | {"intermediate_size": 192})
    dqgemm.export(dqgemm.quantize_model(model, weight_type=weight_type), out, format)
    layer = dqgemm.from_pretrained(out).model.layers[0]
    assert [stack.format.group_size for stack in (layer.self_attn.q_proj.packed, *layer.mlp.experts.packed)] == [
        128,
        64,
        64,
    ]
    assert_same_weights(model, out)


@pytest.mark.parametrize(
    ("kind", "key"),
    [("qwen3_moe", "mlp.experts.down_proj"), ("mixtral", "block_sparse_moe.experts.2.w2.weight")],
)
def test_float_experts_are_stored_as_vllm_finds_them(kind, key, out):
    model = dqgemm.quantize_model(w.tiny_model(kind, **SMALL), **ROUNDING, skip=["experts", "lm_head"])
    dqgemm.export(model, out)
    assert f"model.layers.0.{key}" in tensors(out)
    assert r"re:model\.layers\.0\.mlp\.experts\." in settings(out)["ignore"]
    assert_same_weights(model, out)


@pytest.mark.parametrize(
    ("format", "options", "warning"),
    [
        (CT, {}, None),
        ("gptq", {}, None),
        ("gptq", {"symmetric": False}, "vLLM refuses GPTQ with zero points"),
        (CT, {"symmetric": False}, "cannot load experts with zero points"),
        (CT, {"layer_bits": {"layers.1": 8}}, r"all experts in one format.*: model.layers.1.mlp.experts$"),
        (CT, {"skip": "experts"}, "this family's float experts"),
        (CT, {"weight_type": "fp8"}, "vLLM refuses FP8 experts"),
        (CT, {"weight_type": "nvfp4", "group_size": 16}, "ignores the global scales"),
    ],
)
def test_what_a_reader_cannot_load_is_warned_of(format, options, warning, out, caplog):
    dqgemm.export(
        dqgemm.quantize_model(w.tiny_model("mixtral", intermediate_size=32), **ROUNDING | options), out, format
    )
    messages = [record.getMessage() for record in caplog.records if record.name.endswith(".exporter")]
    assert any(re.search(warning, message) for message in messages) if warning else not messages
