"""What an export refuses, what else its folder gets, and that a failure loses nothing."""

import errno
import os

import pytest
import torch
from torch import nn

import dqgemm
from dqgemm.checkpoints import writer
from dqgemm.cli import main
from dqgemm.nn.packed_module import PackedModule
from tests.checkpoints import writers as w
from tests.checkpoints.test_export import CT, ROUNDING, SMALL, assert_comes_back, export

DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def source(tmp_path):
    return w.float_checkpoint(tmp_path / "source", **SMALL)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def quantized(**options):
    return dqgemm.quantize_model(w.tiny_model(**SMALL | options), **ROUNDING)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("kind", "size", "options", "message"),
    [
        (
            "llama",
            96,
            "--format gptq --weight-type fp8",
            "self_attn.o_proj and 3 more: it holds only integers, not fp8",
        ),
        ("llama", 100, "--format gptq", f"mlp.up_proj, {DOWN}: both sizes of a weight must be multiples of 8"),
        ("llama", 104, "", f"cannot hold {DOWN}: in groups, a row's length must be a multiple of 32"),
        (
            "mixtral",
            104,
            "--weight-type nvfp4",
            "hold model.layers.0.mlp.experts: in groups, a row's length must be a multiple of 16",
        ),
        ("gpt2", 96, "--calibration self", "h.0.mlp.c_proj: it has no quantized Conv1D"),
    ],
)
def test_layers_are_refused_before_anything_is_written(kind, size, options, message, tmp_path, capsys):
    source = w.float_checkpoint(tmp_path / "source", kind, **SMALL | {"intermediate_size": size})
    assert main(["export", str(source), str(tmp_path / "new" / "out"), *options.split()]) == 1
    assert message in capsys.readouterr().err and os.listdir(tmp_path) == ["source"]


class PackedTable(PackedModule):
    def __init__(self, weight):
        super().__init__()
        self._set_packed("", dqgemm.prepack(dqgemm.quantize(weight, 4, 32)))


def with_two_global_scales(layer):
    halves = [dqgemm.quantize(torch.randn(32, 96) * scale, 4, 16, weight_type="nvfp4") for scale in (1, 9)]
    return dqgemm.QuantLinear.from_packed(dqgemm.join(map(dqgemm.prepack, halves)))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.embed_tokens", lambda table: PackedTable(table.weight), "embed_tokens: only .* not PackedTable"),
        (DOWN, nn.Sequential, f"{DOWN}.0: other readers build the model from its config"),
        (DOWN, lambda _: dqgemm.QuantLinear(96, 128, bias=False), f"{DOWN}: .* other sizes"),
        ("model.norm", lambda norm: nn.Sequential(norm), "model.norm.0.weight: other readers"),
        (DOWN, lambda layer: layer.to("meta"), f"{DOWN}.header.* offloaded"),
        (DOWN, with_two_global_scales, f"{DOWN}: compressed-tensors needs one global scale"),
    ],
)
def test_a_model_that_no_reader_could_rebuild_is_refused(name, change, message, tmp_path, out):
    model = quantized()
    model.set_submodule(name, change(model.get_submodule(name)))
    with pytest.raises(ValueError, match=message):
        dqgemm.export(model, out)
    assert not os.listdir(tmp_path)


def test_wrong_arguments_are_named(source, out):
    with pytest.raises(TypeError, match="must be a transformers model, but is a PosixPath"):
        dqgemm.export(source, out)
    with pytest.raises(ValueError, match="no quantized layers"):
        dqgemm.export(w.tiny_model(), out)
    with pytest.raises(ValueError, match="compressed-tensors, gptq, not 'awq'"):
        dqgemm.export(quantized(), out, "awq")
    with pytest.raises(ValueError, match="overlaps the source"):
        dqgemm.export(dqgemm.from_pretrained(source), source, force=True)


def test_the_tokenizer_and_generation_settings_come_along(source, tmp_path, caplog):
    files = {"tokenizer.json": b"{}", "chat_template.jinja": b"{{ messages }}", "LICENSE": b"Ours"}
    for name, content in (files | {"extra.safetensors": b"other"}).items():
        (source / name).write_bytes(content)
    export(source, tmp_path / "command")
    assert contents(tmp_path / "command")["generation_config.json"] == contents(source)["generation_config.json"]
    index = w.read_json(tmp_path / "command" / "model.safetensors.index.json")  # it hides extra.safetensors from vLLM
    assert set(index["weight_map"].values()) == {"model.safetensors"}

    model = dqgemm.from_pretrained(source)
    model.generation_config.max_new_tokens = 7
    dqgemm.export(model, tmp_path / "function")
    assert dqgemm.from_pretrained(tmp_path / "function").generation_config.max_new_tokens == 7
    for name in ("command", "function"):
        assert files.items() <= contents(tmp_path / name).items()
    assert "no tokenizer" not in caplog.text
    dqgemm.export(quantized(), tmp_path / "from-scratch")
    assert "no tokenizer" in caplog.text


def test_force_replaces_the_model_and_a_full_disk_does_not(source, out, tmp_path, monkeypatch, capsys):
    export(source, out, "--format", "gptq")
    (out / "notes.txt").write_text("mine")
    before, model = contents(out), quantized()
    with pytest.raises(FileExistsError):
        dqgemm.export(model, out)

    def full_disk(tensors, path, **options):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writer, "save_file", full_disk)
        assert main(["export", str(source), str(out), "--force"]) == 1
        with pytest.raises(OSError, match="No space"):
            dqgemm.export(model, out, force=True)
    assert "No space" in capsys.readouterr().err
    assert contents(out) == before and sorted(os.listdir(tmp_path)) == ["out", "source"]

    dqgemm.export(model, out, CT, force=True)
    assert contents(out)["notes.txt"] == b"mine" and "quantize_config.json" not in contents(out)
    assert_comes_back(model, out)


def test_a_shard_is_written_before_the_next_layers_are_quantized(source, out, monkeypatch):
    events = []

    def noting(event, function):
        return lambda *args, **options: events.append(event) or function(*args, **options)

    monkeypatch.setattr(writer, "SHARD_BYTES", 4000)
    monkeypatch.setattr(writer, "save_file", noting("w", writer.save_file))
    monkeypatch.setattr("dqgemm.integrations.transformers.steps.quantize", noting("q", dqgemm.quantize))
    export(source, out, "--group-size", "32")
    assert events.count("q") == 7 and "qqqq" not in "".join(events)
    assert_comes_back(dqgemm.from_pretrained(source, group_size=32), out)
