"""A checkpoint is data: however it was saved it reads the same, and whatever is wrong with it is named."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import dqgemm
from dqgemm.checkpoints import Checkpoint, CheckpointError, Folder, config
from dqgemm.checkpoints.formats import read_config
from dqgemm.cli import main
from dqgemm.integrations.calibration import calibration_tokens
from dqgemm.integrations.transformers.source import Source
from tests.checkpoints import writers as w
from tests.checkpoints.writers import AWQ, GPTQ, assert_same_model, compressed_config

LAYER = "model.layers.1.mlp.down_proj"
SHAPE = (64, 104)
FORMATS = {"gptq": (w.gptq, GPTQ), "awq": (w.awq, AWQ), "compressed": (w.compressed, compressed_config())}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("originals")
    twins = {name: w.quantized_checkpoint(root / name, *format) for name, format in FORMATS.items()}
    twins["experts"] = w.quantized_checkpoint(root / "experts", kind="qwen3_moe")
    w.quantized_checkpoint(root / "act-order", config=GPTQ | {"desc_act": True}, scheme=lambda _: {"shuffled": True})
    dqgemm.from_pretrained(root / "act-order").save_pretrained(root / "native")
    w.float_checkpoint(root / "float")
    return root, twins


@pytest.fixture
def copy(originals, tmp_path):
    def copy(name):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
        return shutil.copytree(originals[0] / name, tmp_path / name)

    return copy


def refused(folder, message, **options):
    with pytest.raises(CheckpointError, match=message) as caught:
        dqgemm.from_pretrained(folder, **options)
    assert str(folder) in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf(copy, originals, encoding):
    folder = copy("gptq")
    w.split_into_shards(folder)
    w.write_json(folder / "generation_config.json", {"eos_token_id": [2, 7]})
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    model = dqgemm.from_pretrained(folder)
    assert_same_model(model, originals[1]["gptq"])
    assert model.generation_config.eos_token_id == [2, 7]


def shouted(value):
    if isinstance(value, dict):
        return {key.upper(): shouted(item) for key, item in value.items()}
    return value.upper() if isinstance(value, str) else value


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gptq", {"quantization_config": shouted(GPTQ | {"format": "gptq"}), "model_type": "LLaMA"}),
        (
            "gptq",
            {"architectures": ["LLaMAForCausalLM"], "dtype": None, "torch_dtype": "Float32", "hidden_act": "SiLU"},
        ),
        ("awq", {"quantization_config": {"quant_method": "AWQ", "w_bit": 4, "q_group_size": 32, "version": "GEMM"}}),
        ("compressed", {"quantization_config": None, "compression_config": shouted(compressed_config())}),
    ],
)
def test_other_spellings(copy, originals, name, changes):
    folder = copy(name)
    w.edit_config(folder, **changes)
    assert_same_model(dqgemm.from_pretrained(folder), originals[1][name])


def test_settings_in_the_text_model_s_section(tmp_path):
    w.write_json(tmp_path / "config.json", {"text_config": {"quantization_config": AWQ}})
    rest, reader = read_config(Folder(tmp_path))
    assert rest == {"text_config": {}} and type(reader).__name__ == "AwqReader"


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        ({"load_in_4bit": True}, "quant_method is missing"),
        ("gptq", "expected a JSON object"),
        (GPTQ | {"bits": 3}, "bits must be 4 or 8"),
        (GPTQ | {"bits": "4"}, "bits must be of type int"),
        (GPTQ | {"group_size": 0}, "group_size must be"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "contradicts"),
        (AWQ | {"version": "gemv"}, "'gemv' is not supported"),
        (compressed_config({"type": "float", "num_bits": 6}), "bits must be 8 for fp8"),
        (compressed_config({"type": "float", "group_size": 128}), "group_size must be 32 for mxfp4"),
        (compressed_config({"strategy": "block"}), "block_structure is missing"),
        (compressed_config() | {"format": "marlin-24"}, "'marlin-24' is not supported"),
        (compressed_config() | {"config_groups": {}}, "describes no weights"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2' is not supported"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "two positive integers"),
        ({"quant_method": "modelopt"}, "quant_algo is missing"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'nvfp4_awq' is not supported"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size must be 16"),
        (compressed_config() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (compressed_config() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_other_formats_are_refused(copy, section, message):
    folder = copy("gptq")
    w.edit_config(folder, quantization_config=section)
    refused(folder, f"config.json: .*{message}")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"quantization_config": None}, "no quantization config"),
        ("gptq", {"quantization_config": AWQ}, "qweight has shape"),
        ("gptq", {"quantization_config": GPTQ | {"group_size": 64}}, "scales has shape"),
        ("gptq", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("gptq", {"num_hidden_layers": 10**9}, "num_hidden_layers is"),
        ("gptq", {"text_config": {"decoder_layers": 10**9}}, "decoder_layers is"),
        ("gptq", {"num_labels": 10**8}, "num_labels is"),
        ("experts", {"num_local_experts": 10**8}, "num_local_experts is"),
        ("gptq", {"hidden_size": "wide"}, "config.json"),
        ("gptq", {"hidden_act": "swoosh"}, "config.json: 'swoosh' is not known"),
        ("gptq", {"model_type": "unheard_of"}, "no model_type 'unheard_of'"),
        ("float", {"quantization_config": GPTQ}, "no layer has qweight"),
        ("compressed", {"intermediate_size": 100}, "weight_shape says"),
        ("compressed", {"quantization_config": compressed_config({"actorder": "group"})}, "weight_g_idx is missing"),
        ("native", {"intermediate_size": 100}, "header says"),
    ],
)
def test_a_config_must_describe_the_tensors(copy, name, changes, message):
    folder = copy(name)
    w.edit_config(folder, **changes)
    refused(folder, message)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("gptq", f"{LAYER}.qweight", None, f"model.safetensors: {LAYER}: qweight is missing"),
        ("act-order", f"{LAYER}.g_idx", None, "g_idx is missing"),
        ("awq", f"{LAYER}.qzeros", None, "qzeros is missing"),
        ("compressed", f"{LAYER}.weight_zero_point", None, "weight_zero_point is missing"),
        ("native", f"{LAYER}.records", None, "records is missing"),
        ("native", f"{LAYER}.columns", None, "both columns and g_idx"),
        ("gptq", "model.norm.weight", None, "lacks model.norm.weight"),
        ("float", "lm_head.weight", None, "lacks lm_head.weight"),
        ("float", f"{LAYER}.weight", None, f"lacks {LAYER}.weight"),
        ("gptq", f"{LAYER}.scales", lambda t: t[:, 1:], rf"{LAYER}: scales has shape \[4, 63\], not \[4, 64\]"),
        ("gptq", f"{LAYER}.scales", lambda t: t / 0, f"{LAYER}: scales contain NaN"),
        ("gptq", f"{LAYER}.qweight", lambda t: t.float(), f"{LAYER}: packed tensors must be torch.int32"),
        ("gptq", f"{LAYER}.g_idx", lambda t: t + 1, f"{LAYER}: g_idx must lie in"),
        ("act-order", f"{LAYER}.g_idx", lambda t: t * 0, f"{LAYER}: g_idx puts 104 columns in one group"),
        ("compressed", f"{LAYER}.weight_g_idx", lambda _: torch.arange(104) // 64, "but the group size is 32"),
        ("gptq", f"{LAYER}.bias", lambda _: torch.ones(64), "has no bias"),
        ("gptq", f"{LAYER}.weight", lambda _: torch.ones(SHAPE), "both a quantized and a float"),
        ("compressed", f"{LAYER}.input_scale", lambda _: torch.ones(1), "does not know how to apply"),
        ("awq", "model.layers.0.nothing.scales", lambda _: torch.ones(64), "does not know how to apply"),
        ("native", f"{LAYER}.columns", lambda t: t + 1, "columns are out of range"),
        ("native", f"{LAYER}.g_idx", lambda t: t * 0, "g_idx contradicts its header"),
        ("native", f"{LAYER}.records", lambda t: t | 255, "scales or zero points are out of range"),
        ("native", f"{LAYER}.words", lambda t: t[:, 1:], "words must have shape"),
        ("gptq", "model.norm.weight", lambda t: t[:1], r"model.norm.weight: it has shape \[1\], not \[64\]"),
        ("float", f"{LAYER}.weight", lambda t: t / 0, f"{LAYER}.weight: weight contains NaN"),
        ("float", f"{LAYER}.weight", lambda t: t.to(torch.float8_e4m3fn), "it is torch.float8"),
    ],
)
def test_a_damaged_tensor_is_named(copy, name, key, change, message):
    folder = copy(name)
    w.edit_tensors(
        folder, lambda tensors: tensors.update({key: change(tensors.get(key))}) if change else tensors.pop(key)
    )
    refused(folder, message)


def test_a_missing_expert_is_named(copy):
    folder = copy("experts")
    w.edit_tensors(folder, lambda tensors: [tensors.pop(key) for key in list(tensors) if "experts.2.up" in key])
    refused(folder, "lacks model.layers.0.mlp.experts.2.up_proj")


def test_a_tokenizer_s_damaged_file_is_named(copy):
    folder = copy("float")
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 8,}')
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json is not valid JSON"):
        Source(folder).tokenizer()


def test_damaged_files_are_named(copy):
    folder = copy("gptq")
    w.split_into_shards(folder)
    shard = folder / "part-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    refused(folder, "part-1.safetensors: ")
    shutil.copy(folder / "part-0.safetensors", shard)
    refused(folder, "is also in part-0")
    shard.unlink()
    refused(folder, "part-1.safetensors is missing")


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "not valid JSON"), ("[]", "JSON object"), ('{"a":' * 33 + "1" + "}" * 33, "nested"), ("[" * 9999, "nested")],
    ids=["empty", "list", "deep", "very-deep"],
)
def test_limits_on_a_config(copy, text, message):
    folder = copy("gptq")
    (folder / "config.json").write_text(text)
    refused(folder, f"config.json: .*{message}")
    with open(folder / "config.json", "wb") as file:
        file.truncate(config.MAX_BYTES + 1)
    refused(folder, "larger than the limit")


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n"


def with_vocabulary(folder):
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nfox\n")
    w.write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    return folder


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "vocab.txt"])
def test_a_git_lfs_pointer_is_named(copy, tmp_path, capsys, name):
    folder = with_vocabulary(copy("float"))
    (folder / name).write_text(POINTER)
    refused(folder, f"{name} is a git-lfs pointer", calibration=["fox"])
    assert main(["prepack", str(folder), str(tmp_path / "out")]) == 1
    assert f"{name} is a git-lfs pointer" in capsys.readouterr().err


def test_files_that_are_not_read_may_be_pointers_or_dangling_links(copy):
    folder = with_vocabulary(copy("float"))
    (folder / "pytorch_model.bin").write_text(POINTER)
    (folder / "LICENSE").symlink_to("../LICENSE")
    assert Source(folder).tokenizer()("fox")["input_ids"] == [2, 5, 3]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer_config.json"])
def test_an_unreadable_file_is_named(copy, monkeypatch, name):
    """The refusal is simulated, because permissions do not stop the root user."""
    folder, open_path = with_vocabulary(copy("float")), Path.open

    def refuse(path, *args, **options):
        if path == folder / name:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return open_path(path, *args, **options)

    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(PermissionError, match=name):
        dqgemm.from_pretrained(folder, calibration=["fox"])


def test_a_full_temporary_folder_is_named(copy, monkeypatch):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    source = Source(folder := with_vocabulary(copy("float")))
    monkeypatch.setattr(Path, "write_bytes", full)
    for read in (source.tokenizer, lambda: Source(folder)):
        with pytest.raises(OSError, match=r"temporary folder \(TMPDIR\): No space"):
            read()


def test_only_the_start_of_a_long_calibration_text_is_tokenized():
    def tokenizer(text, verbose):
        assert len(text) == 2 * 4 * 32
        return {"input_ids": list(text.encode())}

    tokenizer.bos_token_id = None
    stream = iter(["abcdefgh" * 2**20, "unread"])
    samples = calibration_tokens(stream, tokenizer, samples=2, length=4)
    assert [bytes(sample.tolist()) for sample in samples] == [b"abcd", b"efgh"] and list(stream) == ["unread"]
    with pytest.raises(TypeError, match="all text or all token ids"):
        calibration_tokens([" ", [1, 2]], tokenizer)
    with pytest.raises(ValueError, match="samples >= 1"):
        calibration_tokens(["text"], tokenizer, samples=-1)


def test_an_index_cannot_leave_its_folder(copy, tmp_path):
    folder, outside = copy("float"), tmp_path / "outside.safetensors"
    (folder / "model.safetensors").rename(outside)
    (folder / "link.safetensors").symlink_to(outside)
    for name in ("../outside.safetensors", str(outside), "link.safetensors"):
        index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(outside), name)}
        w.write_json(folder / "model.safetensors.index.json", index)
        refused(folder, "inside the folder|outside the folder")
        with pytest.raises(ValueError, match=r"inside|outside"):
            w.transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=dqgemm.DqgemmConfig())


def test_a_hub_cache_s_links_work(copy, originals, tmp_path):
    repository = tmp_path / "hub" / "models--someone--tiny"
    snapshot = repository / "snapshots" / "0123"
    snapshot.mkdir(parents=True)
    w.split_into_shards(blobs := copy("gptq").rename(repository / "blobs"))
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert_same_model(dqgemm.from_pretrained(snapshot), originals[1]["gptq"])


def test_a_pickle_is_read_only_on_request_and_only_for_its_tensors(copy, originals):
    folder = copy("gptq")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    refused(folder, "allow_pickle=True")
    w.write_json(folder / "model.safetensors.index.json", {"weight_map": {"a": "pytorch_model.bin"}})
    refused(folder, "allow_pickle=True")
    assert_same_model(dqgemm.from_pretrained(folder, allow_pickle=True), originals[1]["gptq"])
    torch.save({"a": json.JSONDecoder}, folder / "pytorch_model.bin")
    refused(folder, "Weights only load failed", allow_pickle=True)


CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_model_s_own_code_runs_only_on_request(copy, originals, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = copy("gptq")
    (folder / "own.py").write_text(CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    w.edit_config(folder, auto_map=classes, _attn_implementation_internal="not-a-kernel")
    model = dqgemm.from_pretrained(folder)
    assert type(model).__name__ == "LlamaForCausalLM" and model.config._attn_implementation == "sdpa"
    w.edit_config(folder, model_type="own")
    refused(folder, "trust_remote_code=True")
    model = dqgemm.from_pretrained(folder, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    assert_same_model(model, originals[1]["gptq"])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 130) | st.just(2**70) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.uint32, torch.float16, torch.float8_e5m2]


def read_layer(folder):
    """It may give any weight, but may raise only a CheckpointError."""
    try:
        files = Folder(folder)
        weight = Checkpoint(files.weight_files(False), read_config(files)[1]).weights.get(f"{LAYER}.weight")
        if hasattr(weight, "reader"):
            assert dqgemm.dequantize(weight.load(SHAPE, torch.device("cpu"))).shape == SHAPE
    except CheckpointError:
        pass


@settings(max_examples=80)
@given(name=st.sampled_from([*FORMATS, "native"]), data=st.data())
def test_fuzzed_settings(copy, name, data):
    folder = copy(name)
    section = w.read_json(folder / "config.json")["quantization_config"]
    target = data.draw(st.sampled_from(list(config.sections(section))))
    target[data.draw(st.sampled_from([*target, "dynamic", "pack_dtype", "sparsity_config"]))] = data.draw(JSON)
    w.edit_config(folder, quantization_config=section)
    read_layer(folder)


@settings(max_examples=80)
@given(name=st.sampled_from([*FORMATS, "native"]), data=st.data())
def test_fuzzed_tensors(copy, name, data):
    def damage(tensors):
        key = data.draw(st.sampled_from(sorted(key for key in tensors if key.startswith(LAYER))))
        tensor, how = tensors[key], data.draw(st.sampled_from(["shape", "dtype", "value"]))
        if how == "shape":
            tensors[key] = tensor.new_ones(data.draw(st.lists(st.integers(0, 4), max_size=3)))
        elif how == "dtype":
            tensors[key] = tensor.to(data.draw(st.sampled_from(DTYPES)))
        else:
            octets = tensor.flatten().view(torch.uint8)
            octets[data.draw(st.integers(0, len(octets) - 1))] = data.draw(st.integers(0, 255))

    w.edit_tensors(folder := copy(name), damage)
    read_layer(folder)


@settings(max_examples=40)
@given(
    file=st.sampled_from(["config.json", "model.safetensors"]), start=st.integers(0, 2000), noise=st.binary(max_size=4)
)
def test_fuzzed_bytes(copy, file, start, noise):
    path = copy("gptq") / file
    content = path.read_bytes()
    path.write_bytes(content[:start] + noise + content[start + 2 :])
    read_layer(path.parent)
