import errno
import os
import signal
import subprocess
import sys

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

import dqgemm
from dqgemm.checkpoints import writer
from dqgemm.cli import main
from tests.checkpoints import writers as w
from tests.layers import assert_same_state


@pytest.fixture
def source(tmp_path):
    return w.float_checkpoint(tmp_path / "source", "qwen2")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def prepack(*arguments):
    return main(["prepack", *map(str, arguments)])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_writes_what_loading_would_give_and_reports_the_worst_layers(source, out, capsys, monkeypatch):
    worst = "model.layers.1.mlp.up_proj"
    w.edit_tensors(source, lambda tensors: tensors[f"{worst}.weight"][:, ::32].mul_(30))
    (source / "tokenizer.json").write_text("{}")
    (source / "notes.txt").write_text("private")
    before = contents(source)
    monkeypatch.setattr(writer, "SHARD_BYTES", 40_000)
    assert prepack(source, out, "--bits=8", "--group-size=32", "--symmetric") == 0
    report, progress = capsys.readouterr()

    direct = dqgemm.from_pretrained(source, bits=8, group_size=32, symmetric=True)
    for load in (dqgemm.from_pretrained, w.transformers.AutoModelForCausalLM.from_pretrained):
        assert_same_state(load(out).state_dict(), direct.state_dict())
    assert contents(source) == before and sorted(os.listdir(out.parent)) == ["out", "source"]
    assert {"tokenizer.json", "generation_config.json", "model.safetensors.index.json"} <= contents(out).keys()
    assert "notes.txt" not in contents(out) and len({path.stat().st_mode for path in out.iterdir()}) == 1

    original = load_file(source / "model.safetensors")[f"{worst}.weight"]
    error = (direct.get_submodule(worst).dequantize() - original).norm() / original.norm()
    assert report.splitlines()[2].split() == [f"{error:.2%}", worst]
    assert "14 quantized layers" in report and "MB ->" in report and "Prepacking: 100%" in progress


def test_every_kind_of_tokenizer_is_copied(source, out):
    files = dict.fromkeys(["tekken.json", "source.spm", "target_vocab.json", "bpe.codes", "normalizer.json"], b"{}\r\n")
    for name, content in files.items():
        (source / name).write_bytes(content)
    assert prepack(source, out) == 0 and files.items() <= contents(out).items()


def test_tied_weights_in_a_pickle(source, out):
    model = w.transformers.AutoModelForCausalLM.from_pretrained(source)
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    assert prepack(source, out) == 1 and prepack(source, out, "--allow-pickle") == 0
    loaded = dqgemm.from_pretrained(out)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    w.assert_same_model(loaded, dqgemm.quantize_model(model))


def test_it_replaces_a_folder_only_with_force(source, out, capsys):
    out.mkdir()
    assert prepack(source, out) == 0
    (out / "stale.safetensors").touch()
    before = contents(out)
    assert prepack(source, out, "--bits=8") == 1
    assert "--force" in capsys.readouterr().err and contents(out) == before
    assert prepack(source, out, "--bits=8", "--force") == 0
    assert "stale.safetensors" not in contents(out) and dqgemm.from_pretrained(out, bits=8)
    (out / "photos").mkdir()
    assert prepack(source, out, "--force") == 1 and (out / "photos").exists()


def test_force_replaces_nothing_but_a_model(source, out, capsys):
    out.mkdir()
    (out / "thesis.txt").touch()
    assert prepack(source, out, "--force") == 1
    assert "no model" in capsys.readouterr().err and (out / "thesis.txt").exists()


def test_it_asks_for_transformers(source, out, capsys, monkeypatch):
    monkeypatch.setattr("dqgemm.cli.options.find_spec", lambda name: None)
    assert prepack(source, out) == 1 and "pip install 'transformers" in capsys.readouterr().err


def test_it_never_touches_its_source(source, tmp_path, capsys):
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    for out in (source, source / "inner", source / "config.json", tmp_path, tmp_path / "link"):
        assert prepack(source, out, "--force") == 1
        assert "overlaps the source" in capsys.readouterr().err
    assert contents(source) == before


@pytest.mark.parametrize(
    ("failure", "status"),
    [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 1), (SafetensorError("No space"), 1)],
    ids=["ctrl-c", "full-disk", "full-disk-in-safetensors"],
)
def test_a_failure_leaves_things_as_they_were(source, out, tmp_path, monkeypatch, failure, status):
    save_file = writer.save_file

    def fail_after_one_shard(tensors, path, **options):
        if list(path.parent.glob("*.part")):
            raise failure
        save_file(tensors, path, **options)

    assert prepack(source, out) == 0
    before = contents(tmp_path)
    monkeypatch.setattr(writer, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(writer, "save_file", fail_after_one_shard)
    assert prepack(source, out, "--bits=8", "--force") == status and prepack(source, tmp_path / "new") == status
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()


KILLED_WHILE_WRITING = """
import os, signal, sys
from dqgemm.checkpoints import writer
from dqgemm.cli import main
save_file = writer.save_file
writer.save_file = lambda *args, **options: (save_file(*args, **options), os.kill(os.getpid(), signal.SIGKILL))
main(sys.argv[1:])
"""


def test_a_kill_leaves_no_model_and_the_next_run_clears_up(source, out, tmp_path):
    process = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, "prepack", source, out], capture_output=True)
    assert process.returncode == -signal.SIGKILL, process.stderr
    assert not out.exists() and list(tmp_path.rglob("config.json")) == [source / "config.json"]
    assert prepack(source, out) == 0 and sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_two_runs_cannot_write_one_folder(source, out, capsys):
    with writer.staged(out, force=False) as folder:
        (folder / "first").touch()
        assert prepack(source, out) == 1
    assert "another process" in capsys.readouterr().err and os.listdir(out) == ["first"]
