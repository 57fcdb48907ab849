"""FP8, FP4 and unpacked integer checkpoints give exactly the weights that were written, and name their faults."""

import contextlib
import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import dqgemm
from dqgemm.checkpoints import Checkpoint, CheckpointError, Quantized
from dqgemm.checkpoints.config import sections
from dqgemm.checkpoints.formats import choose_reader
from dqgemm.cli import main
from tests.checkpoints import row_major_writers as r
from tests.checkpoints import writers as w
from tests.checkpoints.test_formats import both_ways
from tests.checkpoints.writers import assert_same_model
from tests.integrations import mixtures

CPU, E8M0, ONE = torch.device("cpu"), torch.float8_e8m0fnu, torch.ones(1)
LAYER = "model.layers.1.mlp.down_proj"
FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
BLOCKS = FP8 | {"weight_block_size": [32, 32]}
ct = r.compressed_config
CT_FP8, CT_NVFP4 = ("float", 8, "channel", {}), ("float", 4, "tensor_group", {"group_size": 16})
CT_MXFP4, CT_INT4 = ("float", 4, "group", {"group_size": 32}), ("int", 4, "group", {"group_size": 32})


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


per_tensor = partial(r.fp8, block=(None, None), respell=torch.squeeze)
FORMATS = {
    "fp8-tensor": (FP8, per_tensor),
    "fp8-mistral": (FP8, partial(per_tensor, scale="weight_scale_inv", dtype=torch.bfloat16)),
    "fp8-block": (BLOCKS, partial(r.fp8, block=(32, 32), scale="weight_scale_inv")),
    "fp8-oblong": (FP8 | {"weight_block_size": [24, 16]}, partial(r.fp8, block=(24, 16), scale="weight_scale_inv")),
    "fp8-ue8m0": (BLOCKS, partial(r.fp8, block=(32, 32), scale="scale", dtype=E8M0)),
    "fp8-fp4-experts": (BLOCKS, partial(r.mxfp4, scale="scale", dtypes=(torch.int8, E8M0))),
    "mxfp8": ({"quant_method": "mxfp8"}, partial(r.fp8, block=(1, 32), scale="weight_scale_inv", dtype=torch.uint8)),
    "modelopt-tensor": (modelopt("FP8"), per_tensor),
    "modelopt-channel": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), partial(r.fp8, respell=torch.flatten)),
    "modelopt-block": (modelopt("FP8_PB_WO"), partial(r.fp8, block=(128, 128), respell=lambda t: t[:, None, :, None])),
    "modelopt-mxfp8": (modelopt("MXFP8"), partial(r.fp8, block=(1, 32), dtype=torch.uint8)),
    "modelopt-mxfp4": (modelopt("MXFP4"), r.mxfp4),
    "modelopt-nvfp4": (modelopt("NVFP4"), r.nvfp4),
    "ct-channel": (ct("float-quantized", CT_FP8), partial(r.fp8, dtype=torch.float16)),
    "ct-tensor": (ct("naive-quantized", ("float", 8, "tensor", {})), partial(per_tensor, respell=torch.flatten)),
    "ct-block": (
        ct("float-quantized", ("float", 8, "block", {"block_structure": [16, 64]})),
        partial(r.fp8, block=(16, 64)),
    ),
    "ct-mxfp8": (
        ct("mxfp8-quantized", ("float", 8, "group", {"group_size": 32})),
        partial(r.fp8, block=(1, 32), dtype=torch.uint8),
    ),
    "ct-mxfp4": (ct("mxfp4-pack-quantized", CT_MXFP4), partial(r.mxfp4, codes="weight_packed")),
    "ct-nvfp4": (ct("nvfp4-pack-quantized", CT_NVFP4), partial(r.nvfp4, divides=True)),
    "ct-int8": (ct("int-quantized", ("int", 8, "channel", {})), r.unpacked_integers),
    "ct-int4-zeros": (
        ct("int-quantized", ("int", 4, "group", {"group_size": 32, "symmetric": False})),
        partial(r.unpacked_integers, bits=4, block=(1, 32), symmetric=False),
    ),
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def reader_of(config):
    return choose_reader(Path("config.json"), config, {})


def weights_of(tmp_path, config, tensors):
    w.save_tensors(tmp_path / "model.safetensors", tensors)
    return Checkpoint([tmp_path / "model.safetensors"], reader_of(config)).weights


def one_layer(tmp_path, config, parts):
    return weights_of(tmp_path, config, {f"{LAYER}.{name}": part for name, part in parts.items()})[f"{LAYER}.weight"]


def write(folder, name, kind="llama", **options):
    config, layer = FORMATS[name]
    return r.checkpoint(folder, config, lambda _: layer, kind, **options)


def types_of(model):
    return {name.rpartition(".")[2]: layer.weight_type for name, layer in w.quantized_layers(model).items()}


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=8)
@given(shape=st.tuples(st.integers(1, 140), st.integers(1, 270)))
def test_any_size(name, shape):
    config, make = FORMATS[name]
    layer, reader = make(shape), reader_of(config)
    packed, scheme = reader.read(layer.parts, shape), reader.scheme(layer.parts, shape)
    assert torch.equal(dqgemm.dequantize(packed), layer.weight())
    format = packed.format
    assert scheme == (format.bits, format.group_size, packed.g_idx is not None, format.weight_type)


@pytest.mark.parametrize("name", ["fp8-block", "ct-channel", "modelopt-nvfp4"])
def test_codes_and_scales_keep_their_bits(name):
    config, make = FORMATS[name]
    parts = make((40, 64)).parts
    weight = dqgemm.unpack(reader_of(config).read(parts, (40, 64)))
    codes = w.words(weight.codes.long(), weight.bits, width=8)
    assert torch.equal(codes, parts["weight"].view(torch.int8))
    scales = parts.get("weight_scale_inv", parts.get("weight_scale"))
    assert torch.equal(weight.scales[0].double(), scales[0].double())
    assert weight.scales.dtype == (torch.bfloat16 if name == "modelopt-nvfp4" else scales.dtype)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("fp8-block", "qwen3_moe"),
        ("fp8-oblong", "qwen2"),
        ("fp8-fp4-experts", "mixtral"),
        ("modelopt-nvfp4", "qwen3_moe"),
        ("ct-int4-zeros", "gpt2"),
    ],
)
def test_a_sharded_model(folder, name, kind):
    twin = write(folder, name, kind)
    w.split_into_shards(folder)
    for model in both_ways(folder):
        assert_same_model(model, twin)
        assert not [layer for layer in model.base_model.modules() if type(layer) is torch.nn.Linear]


def by_projection(**layers):
    return lambda name: layers.get(name.rpartition(".")[2].removesuffix("_proj"))


def test_compressed_tensors_with_every_format_in_one_model(folder):
    layers = {"q": r.fp8, "k": r.unpacked_integers, "v": r.packed_integers, "up": FORMATS["ct-nvfp4"][1]}
    config = ct("mixed-precision", CT_FP8, ("int", 8, "channel", {}), CT_INT4, CT_NVFP4, CT_MXFP4)
    twin = r.checkpoint(folder, config, by_projection(**layers, down=FORMATS["ct-mxfp4"][1]))
    for model in both_ways(folder):
        assert_same_model(model, twin)
        assert list(types_of(model).values()) == ["fp8", "int", "int", "nvfp4", "mxfp4"]


def test_unpacked_integers_that_fit_two_widths_take_the_wider():
    layer = r.unpacked_integers((8, 32))
    packed = reader_of(ct("int-quantized", CT_INT4, ("int", 8, "channel", {}))).read(layer.parts, (8, 32))
    assert torch.equal(dqgemm.dequantize(packed), layer.weight())


def test_modelopt_s_mixed_precision_with_only_its_own_settings_file(folder):
    twin = r.checkpoint(folder, None, by_projection(q=per_tensor, down=r.nvfp4), extra={"input_scale": ONE[0]})
    layers = {
        "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
        LAYER: {"quant_algo": "NVFP4", "group_size": 16},
    }
    section = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    w.write_json(folder / "hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": section})
    w.edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.self_attn.k_proj.k_scale": ONE}))
    for model in both_ways(folder):
        assert_same_model(model, twin)
        assert types_of(model) == {"q_proj": "fp8", "down_proj": "nvfp4"}
    assert not Path(f"{folder}-packed", "hf_quant_config.json").exists()

    w.edit_config(folder, quantization_config=modelopt("FP8"))
    with pytest.raises(CheckpointError, match=r"config.json and .*hf_quant_config.json: quant_algo='FP8' contradicts"):
        dqgemm.from_pretrained(folder)


@pytest.mark.parametrize(
    ("config", "layer", "scales"),
    [
        (FP8, per_tensor, ["input_scale", "activation_scale", "output_scale", "k_scale", "kv_scale"]),
        (
            ct("nvfp4-pack-quantized", CT_NVFP4, activations={"num_bits": 4}),
            FORMATS["ct-nvfp4"][1],
            ["input_global_scale", "input_zero_point", "q_scale"],
        ),
    ],
)
def test_the_scales_of_activations_are_left_out(tmp_path, config, layer, scales):
    parts = layer((8, 32)).parts | dict.fromkeys(scales, ONE)
    assert weights_of(tmp_path, config, {f"x.{name}": part for name, part in parts.items()}).keys() == {"x.weight"}


def test_a_scale_beside_a_float_weight_is_the_model_s_own(tmp_path):
    layer = {f"x.{name}": part for name, part in FORMATS["fp8-ue8m0"][1]((8, 32)).parts.items()}
    own = {"router.weight": torch.ones(4, 8), "router.scale": ONE, "norm.scale": ONE}
    assert weights_of(tmp_path, BLOCKS, layer | own).keys() == {"x.weight", *own}


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
        {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": {"a": 1}},
    ],
)
def test_a_model_with_only_a_quantized_cache_is_a_float_one(folder, config):
    twin = dqgemm.from_pretrained(w.float_checkpoint(folder))
    w.edit_config(folder, quantization_config=config)
    w.edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.self_attn.k_scale": ONE}))
    assert_same_model(dqgemm.from_pretrained(folder), twin)


def with_byte(value):
    def change(tensor):
        tensor.view(torch.uint8)[-1, -1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("fp8-block", "weight", with_byte(0x7F), "codes contain NaN"),
        ("ct-channel", "weight", with_byte(0xFF), "codes contain NaN"),
        ("fp8-block", "weight_scale_inv", lambda t: t * torch.nan, "scales contain NaN"),
        ("fp8-ue8m0", "scale", with_byte(255), "scales contain NaN"),
        ("ct-mxfp4", "weight_scale", with_byte(255), "scales contain NaN"),
        ("ct-nvfp4", "weight_scale", with_byte(0x7F), "scales contain NaN"),
        ("ct-nvfp4", "weight_global_scale", lambda t: t * 0, "global scales contain NaN"),
        ("modelopt-nvfp4", "weight_scale_2", lambda t: t * torch.nan, "global scales contain NaN"),
        ("modelopt-nvfp4", "weight_scale_2", lambda _: torch.ones(3), "global_scales must be 1 or 40"),
        ("modelopt-nvfp4", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("modelopt-mxfp4", "weight_scale_2", lambda _: ONE, "it has a weight_scale_2"),
        ("modelopt-nvfp4", "pre_quant_scale", lambda _: torch.rand(96), "it has a pre_quant_scale"),
        ("mxfp8", "weight_scale_inv", lambda t: t.bfloat16(), "mxfp8 scales must be powers of two"),
        ("modelopt-mxfp8", "weight_scale", lambda t: t.float(), "mxfp8 scales must be powers of two"),
        ("fp8-block", "weight_scale_inv", None, "weight_scale_inv is missing"),
        ("fp8-block", "weight", None, "weight is missing"),
        ("fp8-block", "weight_scale", lambda _: ONE, "it has both weight_scale_inv and weight_scale"),
        ("fp8-block", "weight_scale_inv", lambda t: t.T, r"weight_scale_inv has shape \[3, 2\], not \[2, 3\]"),
        ("fp8-block", "weight_scale_inv", lambda _: ONE, r"weight_scale_inv has shape \[1\].*blocks of 32x32"),
        (
            "fp8-block",
            "weight",
            lambda t: t.view(torch.float8_e5m2),
            "weight is torch.float8_e5m2, not torch.float8_e4",
        ),
        ("ct-channel", "weight", lambda t: t.bfloat16(), "weight is torch.bfloat16"),
        ("ct-channel", "weight_zero_point", lambda _: ONE, "fp8 has no zero points"),
        ("ct-mxfp4", "weight", lambda _: torch.ones(40, 96), "it has both weight_packed and weight"),
        ("ct-int4-zeros", "weight", with_byte(8), r"codes must lie in \[0, 15\]"),
        ("ct-int4-zeros", "weight", with_byte(256 - 9), r"codes must lie in \[0, 15\]"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, name, part, change, message):
    config, make = FORMATS[name]
    parts = make((40, 96)).parts
    parts.update({part: change(parts.get(part))}) if change else parts.pop(part)
    with pytest.raises(CheckpointError, match=f"model.safetensors: {LAYER}: {message}"):
        one_layer(tmp_path, config, parts).load((40, 96), CPU)


def test_mxfp8_s_scales_may_be_stored_as_floats():
    config, make = FORMATS["mxfp8"]
    layer = make((8, 64))
    parts = layer.parts | {"weight_scale_inv": layer.parts["weight_scale_inv"].view(E8M0).bfloat16()}
    assert torch.equal(dqgemm.dequantize(reader_of(config).read(parts, (8, 64))), layer.weight())


SIZES = st.sampled_from([-1, 0, 1, 4, 16, 32, 2**70, 32.0, True, "32", None])
MIXED = modelopt("MIXED_PRECISION") | {"quantized_layers": {LAYER: {"quant_algo": "NVFP4", "group_size": 16}}}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "extra_config": {LAYER: {"bits": 4}}}


def auto_round_layer(shape):
    layer = w.integers(shape)
    return r.Layer({name: part for name, part in w.gptq(layer).items() if name != "g_idx"}, layer.weight())


@pytest.mark.parametrize(("original", "make"), [FORMATS["fp8-block"], (MIXED, r.nvfp4), (AUTO_ROUND, auto_round_layer)])
@settings(max_examples=40)
@given(data=st.data())
def test_fuzzed_settings_give_the_weight_or_a_checkpoint_error(original, make, data):
    config, layer = copy.deepcopy(original), make((40, 96))
    section, key = data.draw(st.sampled_from([(section, key) for section in sections(config) for key in section]))
    section[key] = data.draw(SIZES | st.lists(SIZES, max_size=3) | st.dictionaries(st.just("bits"), SIZES))
    with contextlib.suppress(CheckpointError):
        weight = Quantized([], LAYER, reader_of(config), layer.parts).load((40, 96), CPU)
        assert torch.equal(dqgemm.dequantize(weight), layer.weight())


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.float16, torch.float64, r.E4M3, E8M0]


@settings(max_examples=150)
@given(name=st.sampled_from(list(FORMATS)), data=st.data())
def test_fuzzed_tensors(tmp_path, name, data):
    """Any weight may result, but no error other than a CheckpointError."""
    config, make = FORMATS[name]
    parts = make((4, 64)).parts
    part = data.draw(st.sampled_from(sorted(parts)))
    shape = data.draw(st.just(parts[part].shape) | st.lists(st.integers(0, 4), max_size=3))
    parts[part] = torch.ones(shape).to(data.draw(st.sampled_from([parts[part].dtype, *DTYPES])))
    try:
        weight = one_layer(tmp_path, config, parts)
        if hasattr(weight, "reader"):
            assert dqgemm.dequantize(weight.load((4, 64), CPU)).shape == (4, 64)
    except CheckpointError:
        pass


def stacked(layers, name_of, transposed=False):
    parts = {name: torch.stack([layer.parts[name] for layer in layers]) for name in layers[0].parts}
    return {name_of(name): part.mT if transposed and part.dim() == 3 else part for name, part in parts.items()}


@pytest.mark.parametrize("shape", [(96, 64), (64, 64), (32, 64)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("name", "prefix"), [("fp8-block", ""), ("modelopt-nvfp4", "_weight"), ("fp8-tensor", "")])
def test_stacked_experts_are_read_one_by_one(tmp_path, name, prefix, transposed, shape):
    config, make = FORMATS[name]
    layers = [make(shape) for _ in range(3)]
    tensors = stacked(
        layers, lambda part: "e.down_proj" + part.replace("weight", prefix * (part != "weight")), transposed
    )
    weights = weights_of(tmp_path, config, tensors | {"e.down_proj_bias": ONE, "e.down_proj_input_scale": ONE})
    assert weights.keys() == {"e.down_proj", "e.down_proj_bias"} and weights["e.down_proj"].expert_count == 3
    for index, layer in enumerate(layers):
        weight = weights["e.down_proj"].expert(index, shape, transposed).load(shape, CPU)
        assert torch.equal(dqgemm.dequantize(weight), layer.weight())


def test_faults_in_stacked_experts_are_named(tmp_path):
    tensors = stacked([r.mxfp4((32, 64), "blocks", "scales") for _ in range(3)], "e.down_proj_{}".format)
    tensors["e.down_proj_blocks"] = tensors["e.down_proj_blocks"].unflatten(2, (2, 16))
    tensors["e.down_proj_scales"][2, 5, 1] = 255
    with pytest.raises(CheckpointError, match=r"e\.down_proj, expert 2: scales contain NaN"):
        weights_of(tmp_path, {"quant_method": "mxfp4"}, tensors)["e.down_proj"].expert(2, (32, 64)).load((32, 64), CPU)
    tensors["e.down_proj_scales"] = tensors["e.down_proj_scales"][:2]
    with pytest.raises(CheckpointError, match=r"e\.down_proj: scales has shape \[2, 32, 2\], but there are 3 experts"):
        weights_of(tmp_path, {"quant_method": "mxfp4"}, tensors)["e.down_proj"].expert(0, (32, 64))


def test_gpt_oss_as_it_is_released(folder):
    """Its experts are not transposed as the float model's are, and gate and up rows alternate."""
    mixtures.tiny_mixture("gpt-oss").save_pretrained(folder)
    floats, stored = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}, {}
    for key, tensor in floats.items():
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored[key] = tensor
            continue
        layers = [r.mxfp4(matrix.T.shape, "blocks", "scales") for matrix in tensor]
        tensor.copy_(torch.stack([layer.weight().T for layer in layers]))
        stored |= stacked(layers, f"{key}_{{}}".format)
        stored[f"{key}_blocks"] = stored[f"{key}_blocks"].unflatten(2, (-1, 16))
    w.save_tensors(folder / "model.safetensors", floats)
    twin = copy.deepcopy(w.transformers.AutoModelForCausalLM.from_pretrained(folder))
    w.save_tensors(folder / "model.safetensors", stored)
    w.edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["*.self_attn"]})
    for model in both_ways(folder):
        w.assert_same_logits(model, twin)
        assert types_of(model) == {"experts": "mxfp4"}


class LargestFloatTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.itemsize > 1 and result.is_cpu:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("name", ["fp8-block", "ct-mxfp4", "modelopt-nvfp4"])
def test_prepacking_makes_no_float_copy_of_a_weight(folder, name):
    write(folder, name, intermediate_size=512, num_hidden_layers=1)
    with LargestFloatTensor() as largest:
        assert main(["prepack", str(folder), f"{folder}-packed"]) == 0
    assert 0 < largest.elements <= 512 * 64 // 8
