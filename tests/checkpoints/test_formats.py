"""Every format gives exactly the weights that were written, directly and after `dqgemm prepack`."""

from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import dqgemm
from dqgemm.checkpoints import Checkpoint, CheckpointError
from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.formats import READERS, choose_reader
from dqgemm.cli import main
from tests.checkpoints import writers as w
from tests.checkpoints.writers import AWQ, GPTQ, assert_same_logits, assert_same_model, quantized_checkpoint

LAYERS = Path(__file__).parents[1] / "data" / "layers"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def both_ways(folder):
    yield dqgemm.from_pretrained(folder)
    assert main(["--traceback", "prepack", str(folder), f"{folder}-packed"]) == 0
    yield dqgemm.from_pretrained(f"{folder}-packed")


def read(config, parts, shape):
    return dqgemm.dequantize(READERS[config["quant_method"]](Settings(config)).read(parts, shape))


@pytest.mark.parametrize("path", sorted(LAYERS.glob("*.json")), ids=lambda path: path.stem)
def test_a_layer_written_by_the_real_tool(path, device):
    checkpoint = Checkpoint([path.with_suffix(".safetensors")], choose_reader(path, w.read_json(path), {}))
    expected = checkpoint.tensors["expected"]
    shape = tuple(expected.shape)
    weight = checkpoint.weights.get("layer.weight") or checkpoint.weights["experts.down_proj"].expert(3, shape)
    packed = weight.load(shape, torch.device(device))
    assert torch.equal(dqgemm.dequantize(packed).to(expected), expected)
    assert checkpoint.weights.keys() <= {"expected", "layer.weight", "experts.down_proj", "experts.down_proj_bias"}


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 150)),
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from([-1, 16, 32, 48, 128]),
    symmetric=st.booleans(),
    shuffled=st.booleans(),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    width=st.sampled_from([8, 16, 32, 64]),
)
def test_any_size_and_scheme(shape, bits, group_size, symmetric, shuffled, dtype, width):
    layer = w.integers(shape, bits, group_size, symmetric, shuffled, dtype)
    for version, format in ((1, "gptq"), (2, "gptq_v2")):
        config = GPTQ | {"bits": bits, "group_size": group_size, "format": format, "pack_dtype": f"int{width}"}
        assert torch.equal(read(config, w.gptq(layer, version, width), shape), layer.weight())
    config = w.compressed_config({"num_bits": bits, "group_size": group_size, "symmetric": True})
    assert torch.equal(read(config, w.compressed(layer), shape), layer.weight())
    shape = (8 * shape[0], shape[1])
    layer = w.integers(shape, 4, group_size, symmetric, dtype=dtype)
    assert torch.equal(read(AWQ | {"group_size": group_size}, w.awq(layer), shape), layer.weight())


def test_compressed_tensors_of_early_versions():
    layer = w.integers((20, 64))
    early = {"weight_zero_point": (layer.zeros - 8).to(torch.int8), "weight_g_idx": torch.full((64,), -1)}
    assert torch.equal(read(w.compressed_config(), w.compressed(layer) | early, (20, 64)), layer.weight())


def test_a_g_idx_of_zeros_means_no_act_order():
    layer = w.integers((24, 96))
    unset = {"g_idx": torch.zeros(96, dtype=torch.int32)}
    assert torch.equal(read(GPTQ, w.gptq(layer) | unset, (24, 96)), layer.weight())


def test_compressed_tensors_with_one_scale():
    layer = w.integers((20, 64), group_size=-1)
    one = {"weight_scale": torch.tensor([0.5]), "weight_zero_point": torch.tensor([-3], dtype=torch.int8)}
    config = w.compressed_config({"strategy": "tensor", "group_size": None})
    assert torch.equal(read(config, w.compressed(layer) | one, (20, 64)), (layer.codes - 5) * 0.5)


def test_tensors_that_fit_two_schemes_are_not_guessed_at():
    config = w.compressed_config({"group_size": 96}, {"group_size": 128})
    with pytest.raises(ValueError, match="several"):
        read(config, w.compressed(w.integers((8, 160), group_size=96)), (8, 160))


@pytest.mark.parametrize(
    ("write", "config", "kind", "scheme"),
    [
        (w.gptq, GPTQ | {"desc_act": True}, "qwen2", {"shuffled": True}),
        (partial(w.gptq, version=2), GPTQ | {"checkpoint_format": "gptq_v2", "bits": 8}, "gpt2", {"bits": 8}),
        (w.gptq, GPTQ | {"group_size": 16}, "falcon", {"group_size": 16}),
        (w.awq, AWQ, "mixtral", {}),
        (w.compressed, w.compressed_config(), "qwen3_moe", {"dtype": torch.bfloat16}),
    ],
    ids=["gptq-tied-biases", "gptq_v2-conv1d", "gptq-small-groups", "awq-experts", "compressed-experts"],
)
def test_a_sharded_model(folder, write, config, kind, scheme):
    twin = quantized_checkpoint(folder, write, config, kind, lambda _: scheme)
    w.split_into_shards(folder)
    for model in both_ways(folder):
        assert_same_model(model, twin)
        assert not [layer for layer in model.base_model.modules() if type(layer) is torch.nn.Linear]
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == twin.config.tie_word_embeddings
        assert model.config.quantization_config.bits == config.get("bits", 4)


def mixed(name):
    return None if "o_proj" in name else {"bits": 8, "group_size": -1} if ".1.mlp" in name else {}


@pytest.mark.parametrize(
    ("write", "config"),
    [
        (w.gptq, GPTQ | {"dynamic": {r"-:.*o_proj": {}, r"+:.*\.1\.mlp": {"bits": 8, "group_size": -1}}}),
        (w.compressed, w.compressed_config({}, {"num_bits": 8, "strategy": "channel", "group_size": None})),
    ],
    ids=["gptq", "compressed"],
)
def test_mixed_precision_and_skipped_layers(folder, write, config):
    twin = quantized_checkpoint(folder, write, config, scheme=mixed)
    for model in both_ways(folder):
        assert_same_model(model, twin)
        assert [layer.mlp.up_proj.bits for layer in model.model.layers] == [4, 8]
        assert type(model.model.layers[0].self_attn.o_proj) is torch.nn.Linear


def test_experts_of_which_only_some_have_zero_points_are_stacked(folder):
    twin = quantized_checkpoint(folder, kind="mixtral", scheme=lambda name: {"symmetric": ".1.w" in name})
    w.edit_tensors(folder, spell_experts_as_qwen_does)
    for model in both_ways(folder):
        assert_same_model(model, twin)


def spell_experts_as_qwen_does(tensors):
    for key in list(tensors):
        new = key.replace("block_sparse_moe", "mlp").replace(".w1.", ".gate_proj.").replace(".w3.", ".up_proj.")
        tensors[new.replace(".w2.", ".down_proj.")] = tensors.pop(key)


@pytest.mark.parametrize("odd_one", [{"shuffled": True}, {"bits": 8}, None], ids=["act-order", "int8", "float"])
def test_experts_that_cannot_be_stacked_run_one_by_one(folder, odd_one):
    config = GPTQ | {"dynamic": {".*": {"bits": 8}}}
    twin = quantized_checkpoint(
        folder, w.gptq, config, "mixtral", lambda n: odd_one if "0.block" in n and ".2." in n else {}
    )
    for model in both_ways(folder):
        assert_same_logits(model, twin)
        first, second = (layer.mlp.experts for layer in model.model.layers)
        assert isinstance(first[0].up_proj, dqgemm.QuantLinear) and isinstance(second, dqgemm.QuantExperts)


def test_a_quantized_output_layer_is_untied_and_a_quantized_embedding_stays_packed(folder):
    exact = {"dtype": torch.float32}
    twin = quantized_checkpoint(folder, scheme=lambda _: exact, also=("lm_head", "model.embed_tokens"))
    w.edit_config(folder, tie_word_embeddings=True)
    for model in both_ways(folder):
        model.tie_weights()
        assert type(model.lm_head) is dqgemm.QuantLinear and type(model.model.embed_tokens) is dqgemm.QuantEmbedding
        assert_same_model(model, twin)


def test_awq_activation_scales_are_applied(folder):
    twin, scales = quantized_checkpoint(folder, w.awq, AWQ, "gpt_neox"), torch.rand(96) + 0.5
    w.edit_tensors(folder, lambda tensors: tensors.update({"gpt_neox.layers.1.mlp.act.scales": scales}))
    twin.gpt_neox.layers[1].mlp.dense_4h_to_h.weight.data /= scales
    for model in both_ways(folder):
        assert_same_logits(model, twin)


def test_an_autogptq_folder(folder):
    """It has its settings in a side file, its own name for the weights, and biases of zero."""
    twin = quantized_checkpoint(folder)
    w.edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.mlp.down_proj.bias": torch.zeros(64)}))
    w.edit_config(folder, quantization_config=None)
    w.write_json(folder / "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False})
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    for model in both_ways(folder):
        assert_same_model(model, twin)


def test_a_side_file_supplies_the_version_of_the_zero_points(folder):
    twin = quantized_checkpoint(folder, partial(w.gptq, version=2))
    w.write_json(folder / "quantize_config.json", GPTQ | {"checkpoint_format": "gptq_v2"})
    assert_same_model(dqgemm.from_pretrained(folder), twin)


def test_scales_keep_their_dtype_in_a_model_of_another(folder, device):
    twin = quantized_checkpoint(folder, kind="mixtral", scheme=lambda _: {"symmetric": True})
    model = dqgemm.from_pretrained(folder, dtype=torch.bfloat16, device=device)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    state = w.float_state(model)
    for key, expected in twin.state_dict().items():
        assert "_proj" not in key or torch.equal(state[key].cpu(), expected)


def test_quantized_weights_are_never_requantized(folder):
    quantized_checkpoint(folder)
    assert dqgemm.from_pretrained(folder, bits=4)
    with pytest.raises(ValueError, match="4-bit weights"):
        dqgemm.from_pretrained(folder, bits=8)
    with pytest.raises(ValueError, match="already quantized"):
        dqgemm.from_pretrained(folder, calibration="self")


@pytest.mark.parametrize("symmetric", [False, True])
def test_options_must_agree_with_a_quantized_source(folder, symmetric):
    quantized_checkpoint(folder, scheme=lambda _: {"symmetric": symmetric})
    assert main(["prepack", str(folder), f"{folder}-packed", "--group-size=32"]) == 0
    assert main(["prepack", str(folder), f"{folder}-other", "--group-size=128"]) == 1
    for path in (folder, f"{folder}-packed"):
        assert dqgemm.from_pretrained(path, group_size=32, symmetric=symmetric)
        with pytest.raises(ValueError, match=r"group_size=32, .*: omit group_size"):
            dqgemm.from_pretrained(path, group_size=128)
        refusal = pytest.raises(ValueError, match=r"symmetric=False, .*: omit symmetric")
        with pytest.warns(UserWarning, match="weights are symmetric") if symmetric else refusal:
            dqgemm.from_pretrained(path, symmetric=not symmetric)


@pytest.mark.parametrize(
    ("write", "config", "name", "side"),
    [
        (w.gptq, GPTQ | {"checkpoint_format": "gptq"}, "quantize_config.json", {"checkpoint_format": "gptq_v2"}),
        (w.gptq, GPTQ | {"checkpoint_format": "gptq_v2"}, "quantize_config.json", {"format": "gptq"}),
        (w.awq, AWQ, "quant_config.json", {"version": "GEMV"}),
    ],
)
def test_config_files_that_contradict_each_other(folder, write, config, name, side):
    quantized_checkpoint(folder, write, config)
    w.write_json(folder / name, side)
    with pytest.raises(CheckpointError, match=rf"/config\.json and .*/{name}: .* contradicts"):
        dqgemm.from_pretrained(folder)


@pytest.mark.parametrize(
    ("write", "config", "name", "side"),
    [
        (w.gptq, GPTQ, "quantize_config.json", {"desc_act": True}),
        (w.gptq, GPTQ, "quantize_config.json", {"group_size": 128}),
        (w.awq, AWQ, "quant_config.json", {"q_group_size": 128, "w_bit": "4"}),
    ],
)
def test_the_tensors_settle_a_contradiction_that_they_show(folder, caplog, write, config, name, side):
    twin = quantized_checkpoint(folder, write, config)
    w.write_json(folder / name, side)
    assert_same_model(dqgemm.from_pretrained(folder), twin)
    assert f"{folder / name} contradicts {folder / 'config.json'} on {next(iter(side))}" in caplog.text
    w.edit_config(folder, quantization_config=config | {"group_size": -1})
    with pytest.raises(CheckpointError, match="scales has shape"):
        dqgemm.from_pretrained(folder)


@pytest.mark.parametrize("write", [w.float_checkpoint, quantized_checkpoint])
def test_a_stray_modelopt_file_is_ignored(folder, caplog, write):
    write(folder)
    expected = dqgemm.from_pretrained(folder)
    for algorithm in ("NVFP4", "W4A8_AWQ"):
        w.write_json(folder / "hf_quant_config.json", {"quantization": {"quant_algo": algorithm}})
        assert_same_model(dqgemm.from_pretrained(folder), expected)
    assert "hf_quant_config.json: the weights are not ModelOpt's" in caplog.text


def test_a_side_file_may_spell_the_same_settings_differently(folder):
    twin = quantized_checkpoint(folder)
    w.write_json(folder / "quantize_config.json", {"bits": "4", "group_size": 32.0, "desc_act": "false"})
    assert_same_model(dqgemm.from_pretrained(folder), twin)


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False, "data_type": "int"}


@pytest.mark.parametrize(
    ("packing", "write", "bits"),
    [
        ({"packing_format": "auto_round:auto_gptq", "backend": "auto"}, w.gptq, 8),
        ({"packing_format": "auto_round:gptqmodel"}, partial(w.gptq, version=2), 8),
        ({"backend": "auto_round:auto_awq"}, w.awq, 4),
    ],
)
def test_auto_round(folder, packing, write, bits):
    wider = {"bits": bits, "group_size": 64}
    extra = {r".*\.down_proj": wider, "model.layers.1.self_attn.o_proj": {"bits": 16, "data_type": "fp"}}
    twin = quantized_checkpoint(
        folder,
        lambda weight: {name: part for name, part in write(weight).items() if name != "g_idx"},
        AUTO_ROUND | packing | {"extra_config": extra, "block_name_to_quantize": "model.layers", "act_bits": 8},
        scheme=lambda name: None if name in extra else wider if name.endswith("down_proj") else {},
    )
    for model in both_ways(folder):
        assert_same_model(model, twin)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_type": "mx_fp"}, "data_type 'mx_fp' is not supported"),
        ({"extra_config": {"lm_head": {"bits": 3}}}, "bits must be"),
        ({"packing_format": "auto_round:fp8"}, "packing_format 'auto_round:fp8' is not supported"),
    ],
)
def test_auto_round_s_other_schemes_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        READERS["auto-round"](Settings(AUTO_ROUND | change))


@pytest.mark.parametrize("scale", ["k_scale", "v_proj.output_scale"])
def test_the_scales_of_a_kv_cache_are_ignored(folder, scale):
    twin = quantized_checkpoint(folder, w.compressed, w.compressed_config() | {"kv_cache_scheme": {"num_bits": 8}})
    w.edit_tensors(folder, lambda tensors: tensors.update({f"model.layers.0.self_attn.{scale}": torch.ones(1)}))
    for model in both_ways(folder):
        assert_same_model(model, twin)


@pytest.mark.parametrize("newer", ["a.safetensors", "z.safetensors"])
def test_the_index_decides_between_two_shards(folder, newer):
    twin, key = dqgemm.from_pretrained(w.float_checkpoint(folder)), "model.layers.0.mlp.up_proj.weight"
    tensors = load_file(folder / "model.safetensors")
    w.save_tensors(folder / "older.safetensors", tensors | {key: -tensors[key]})
    w.save_tensors(folder / newer, {key: tensors[key]})
    places = dict.fromkeys(tensors, "older.safetensors") | {key: newer}
    w.write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    (folder / "model.safetensors").unlink()
    for model in (*both_ways(folder), type(twin).from_pretrained(folder, quantization_config=dqgemm.DqgemmConfig())):
        assert_same_model(model, twin)


def test_prepacked_experts_with_act_order_are_refused(folder):
    dqgemm.quantize_model(w.tiny_model("mixtral")).save_pretrained(folder)
    order = {f"model.layers.0.mlp.experts.gate_up_{name}": torch.randperm(64).int() for name in ("columns", "g_idx")}
    w.edit_tensors(folder, lambda tensors: tensors.update(order))
    with pytest.raises(CheckpointError, match="without act-order"):
        dqgemm.from_pretrained(folder)


def test_version_1_stays_readable():
    data = LAYERS.parent
    expected, model = load_file(data / "version-1-expected.safetensors"), dqgemm.from_pretrained(data / "version-1")
    with torch.no_grad():
        torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], rtol=1e-4, atol=1e-4)
    layer = dqgemm.QuantLinear(72, 20, bits=4, group_size=32)
    layer.load_state_dict(load_file(data / "version-1-state.safetensors"))
    assert torch.equal(layer.dequantize(), expected["state_weight"])


def test_a_newer_version_is_refused(folder):
    dqgemm.from_pretrained(LAYERS.parent / "version-1").save_pretrained(folder)
    w.edit_tensors(folder, lambda tensors: tensors["model.layers.0.self_attn.k_proj.header"][0].fill_(2))
    with pytest.raises(CheckpointError, match=r"k_proj: it has layout version 2.*upgrade dqgemm"):
        dqgemm.from_pretrained(folder)
    w.edit_config(folder, quantization_config={"quant_method": "dqgemm", "format_version": 2, "new": 1})
    for load in (dqgemm.from_pretrained, w.transformers.AutoModelForCausalLM.from_pretrained):
        with pytest.raises(CheckpointError, match=r"format version 2.*upgrade dqgemm"):
            load(folder)
