import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors import SafetensorError
from safetensors.torch import load_file

import dqgemm
from dqgemm.checkpoints import writer
from dqgemm.cli import main
from dqgemm.integrations.calibration import read_text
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


def fill(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def extras(folder):
    """The text of the files that a tiny model does not have by itself."""
    own = ("config.json", "generation_config.json", "model.safetensors")
    return {name: content.decode() for name, content in contents(folder).items() if name not in own}


def raising(error):
    def function(*args, **options):
        raise error

    return function


@pytest.mark.parametrize("is_on", [True, False])
def test_bars_show_in_a_terminal_unless_transformers_are_off(is_on, source, out, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(w.transformers.utils.logging, "_tqdm_active", is_on)
    assert prepack(source, out) == 0
    dqgemm.from_pretrained(source, calibration=w.IDS)
    shown = capsys.readouterr().err
    assert [bar in shown for bar in ("Prepacking: 100%", "Calibrating", "Quantizing to int4")] == [is_on] * 3


def test_it_writes_what_loading_would_give_and_reports_the_worst_layers(source, out, capsys, monkeypatch):
    worst = "model.layers.1.mlp.up_proj"
    w.edit_tensors(source, lambda tensors: tensors[f"{worst}.weight"][:, ::32].mul_(30))
    (source / "tokenizer.json").write_text("{}")
    (source / "notes.txt").write_text("notes")
    before = contents(source)
    monkeypatch.setattr(writer, "SHARD_BYTES", 40_000)
    assert prepack(source, out, "--bits=8", "--group-size=32", "--symmetric") == 0
    report, progress = capsys.readouterr()

    direct = dqgemm.from_pretrained(source, bits=8, group_size=32, symmetric=True)
    for load in (dqgemm.from_pretrained, w.transformers.AutoModelForCausalLM.from_pretrained):
        assert_same_state(load(out).state_dict(), direct.state_dict())
    assert contents(source) == before and sorted(os.listdir(out.parent)) == ["out", "source"]
    assert {"tokenizer.json", "generation_config.json", "model.safetensors.index.json"} <= contents(out).keys()
    assert contents(out)["notes.txt"] == b"notes" and len({path.stat().st_mode for path in out.iterdir()}) == 1

    original = load_file(source / "model.safetensors")[f"{worst}.weight"]
    error = (direct.get_submodule(worst).dequantize() - original).norm() / original.norm()
    assert report.splitlines()[2].split() == [f"{error:.2%}", worst]
    assert "14 quantized layers" in report and "MB ->" in report and "Prepacking" not in progress


@pytest.mark.parametrize("weight_type", ["fp8", "mxfp4", "nvfp4"])
def test_a_weight_type(tmp_path, out, capsys, weight_type):
    source = w.float_checkpoint(tmp_path / "source", "qwen3_moe", num_hidden_layers=1)
    assert prepack(source, out, f"--weight-type={weight_type}", *["--group-size=16"] * (weight_type == "nvfp4")) == 0
    model = dqgemm.from_pretrained(out)
    assert {layer.weight_type for layer in w.quantized_layers(model).values()} == {weight_type}
    assert_same_state(model.state_dict(), dqgemm.from_pretrained(source, weight_type=weight_type).state_dict())
    assert prepack(out, tmp_path / "again", "--weight-type=int") == 1
    assert "never requantized: omit weight_type" in capsys.readouterr().err


def test_every_kind_of_tokenizer_is_copied(source, out):
    files = dict.fromkeys(["tekken.json", "source.spm", "target_vocab.json", "bpe.codes", "normalizer.json"], b"{}\r\n")
    for name, content in files.items():
        (source / name).write_bytes(content)
    assert prepack(source, out) == 0 and files.items() <= contents(out).items()


CARRIED = {
    "modules.json": '[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"}]',
    "sentence_bert_config.json": "{}",
    "1_Pooling/config.json": "{}",
    "2_Dense/model.safetensors": "dense",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    **dict.fromkeys(["README.md", "modeling_own.py", "sparse_linear.pt", "assets/logo.svg"], "text"),
}
LEFT_OUT = dict.fromkeys(
    [
        *("pytorch_model.bin", "tf_model.h5", "rust_model.ot", "model.fp16.safetensors", "q4.gguf", "optimizer.pt"),
        *("onnx/model.onnx", "onnx/config.json", "original/consolidated.00.pth", "checkpoint-500/model.safetensors"),
        *(".git/config", ".gitattributes", "assets/.DS_Store", "__pycache__/own.pyc"),
    ],
    "text",
)


def test_everything_but_the_weights_is_carried_over(source, out):
    w.split_into_shards(fill(source, CARRIED | LEFT_OUT))
    assert prepack(source, out) == 0 and extras(out) == CARRIED
    assert prepack(source, out, "--force") == 0 and extras(out) == CARRIED


def test_a_source_s_quantization_settings_are_not_carried_over(tmp_path, out):
    w.quantized_checkpoint(source := tmp_path / "gptq")
    (source / "model.safetensors").rename(source / "gptq_model-4bit[32g].safetensors")
    assert prepack(fill(source, {"quantize_config.json": json.dumps(w.GPTQ)}), out) == 0 and not extras(out)


def test_links_are_followed_only_within_the_source(source, out, tmp_path, caplog, capsys):
    fill(tmp_path / "outside", {"key": "secret"})
    fill(source, {"assets/logo.svg": "logo"})
    followed = {"logo.svg": "assets/logo.svg", "images": "assets"}
    left_out = {"LICENSE": "gone", "key": "../outside/key", "data": "../outside", "assets/up": "..", "loop": "loop"}
    for name, target in (followed | left_out).items():
        (source / name).symlink_to(target)
    os.mkfifo(source / "pipe")
    assert prepack(source, out) == 0 and not any(path.is_symlink() for path in out.rglob("*"))
    assert extras(out) == dict.fromkeys(["assets/logo.svg", "images/logo.svg", "logo.svg"], "logo")
    assert "LICENSE is missing" in caplog.text

    fill(source, {"modules.json": '[{"path": "data"}]'})
    assert prepack(source, out, "--force") == 1 and "outside the folder" in capsys.readouterr().err
    (source / "modules.json").unlink()
    (source / "tokenizer.json").symlink_to("gone")
    assert prepack(source, out, "--force") == 1 and "tokenizer.json is missing" in capsys.readouterr().err


def test_what_is_unreadable_is_left_out_unless_the_model_needs_it(source, out, monkeypatch, caplog, capsys):
    """The refusals are simulated, because permissions do not stop the root user."""
    open_path, access = Path.open, os.access

    def refuse(path, *args, **options):
        if path.name in ("notes.txt", "vocab.txt"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return open_path(path, *args, **options)

    fill(source, {"notes.txt": "private", "lost+found/file": "private", "README.md": "card"})
    monkeypatch.setattr(Path, "open", refuse)
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "lost+found" and access(path, mode))
    assert prepack(source, out) == 0 and extras(out) == {"README.md": "card"}
    assert "notes.txt" in caplog.text and "lost+found cannot be read" in caplog.text
    (source / "vocab.txt").touch()
    assert prepack(source, out, "--force") == 1 and "Permission denied" in capsys.readouterr().err


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_hub_model_s_other_files_are_downloaded(source, out, tmp_path, monkeypatch, is_offline):
    remote, snapshot = contents(fill(source, CARRIED | LEFT_OUT)), fill(tmp_path / "snapshot", {})

    def download(name, allow_patterns, ignore_patterns, **options):
        wanted = list(filter_repo_objects(remote, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns))
        if is_offline and "README.md" in wanted:
            raise FileNotFoundError("README.md is not in the cache")
        for file in wanted:
            (snapshot / file).parent.mkdir(exist_ok=True)
            if not (snapshot / file).exists():
                shutil.copy(source / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    dqgemm.from_pretrained("someone/tiny")
    assert not extras(snapshot)
    assert prepack("someone/tiny", out) == 0 and extras(out) == extras(snapshot)
    assert extras(out).keys() == set([*CARRIED][:5] if is_offline else CARRIED)


def test_sentence_transformers_gives_the_same_embeddings(tmp_path, out):
    library = pytest.importorskip("sentence_transformers")
    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    w.transformers.BertModel(w.transformers.BertConfig(**sizes, num_hidden_layers=1)).save_pretrained(tmp_path / "bert")
    fill(tmp_path / "bert", {"vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nfox\nran\n"})
    stages = library.models.Transformer(str(tmp_path / "bert")), library.models.Pooling(64, "cls")
    stages += library.models.Dense(64, 16), library.models.Normalize()
    model = library.SentenceTransformer(modules=stages, device="cpu")
    model.save(str(tmp_path / "source"), create_model_card=False)
    assert prepack(tmp_path / "source", out, "--bits=8") == 0
    packed = library.SentenceTransformer(str(out), device="cpu")
    assert w.quantized_layers(packed)
    got, expected = (each.encode(["a fox", "a fox ran"], convert_to_tensor=True) for each in (packed, model))
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-3)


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


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"config.json": '{"lr": 1}', "train.py": "pass"},
        {"config.json": '{"lr": 1}', "model.safetensors": "weights"},
        {"config.json": '{"model_type": "llama"}'},
        {"config.json": "{", "model.safetensors": "weights"},
    ],
)
def test_force_replaces_nothing_but_a_model(source, out, capsys, files):
    before = contents(fill(out, {**files, "thesis.txt": "years of work"}))
    assert prepack(source, out, "--force") == 1
    assert "no model" in capsys.readouterr().err and contents(out) == before


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_force_keeps_every_file_that_is_no_part_of_the_model(source, out, monkeypatch, has_hard_links):
    fill(source, {"README.md": "card", "run.py": "same", "eval/scores.txt": "1"})
    assert prepack(source, out) == 0
    kept = {"thesis.tex": "1", ".env": "2", "tokenizer_notes.txt": "3", "eval/config.json": "4", "README.md.old": "5"}
    renamed = {"adapter_config.json": "6", "adapter_model.safetensors": "7", "NOTICE.md": "8"}
    old_model = {"vocab.txt": "a", "quantize_config.json": "{}", "2_Dense/model.safetensors": "dense"}
    fill(out, kept | renamed | old_model | {"modules.json": '[{"path": "2_Dense"}]', "README.md": "edited"})
    (out / "latest").symlink_to("nowhere")
    if not has_hard_links:
        monkeypatch.setattr(os, "link", raising(OSError(errno.EPERM, "no links")))
    assert prepack(source, out, "--force", "--bits=8") == 0
    expected = kept | {f"{name}.old": text for name, text in renamed.items()}
    expected |= {"README.md": "card", "README.md.old.old": "edited", "run.py": "same", "eval/scores.txt": "1"}
    assert extras(out) == expected and os.readlink(out / "latest") == "nowhere"
    assert dqgemm.from_pretrained(out, bits=8)


def test_a_private_destination_stays_private(source, out, monkeypatch):
    def mode(path):
        return path.stat().st_mode & 0o777

    fill(source, {"secret.txt": "1", "secrets/key": "2"})
    (source / "secret.txt").chmod(0o600)
    (source / "secrets").chmod(0o700)
    out.mkdir(0o700)
    assert prepack(source, out) == 0
    assert (mode(out), mode(out / "secret.txt"), mode(out / "secrets")) == (0o700, 0o600, 0o700)
    for name, private in ((".", 0o710), ("model.safetensors", 0o600), ("config.json", 0o640)):
        (out / name).chmod(private)
    monkeypatch.setattr(writer, "SHARD_BYTES", 40_000)
    assert prepack(source, out, "--force") == 0
    assert (mode(out), mode(out / "config.json")) == (0o710, 0o640)
    assert {mode(shard) for shard in out.glob("model-*.safetensors")} == {0o600}
    with writer.staged(out, force=True) as folder:
        assert mode(folder.parent) == 0o700


def test_a_tilde_is_the_home_folder(source, out, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(fill(tmp_path / "elsewhere", {}))
    assert prepack("~/source", "~/out") == 0 and prepack("~/source", "~/out", "--force") == 0
    assert dqgemm.from_pretrained("~/out").name_or_path == str(out) and not os.listdir()
    assert prepack("~/source", source / "inner") == 1 and "overlaps" in capsys.readouterr().err
    fill(tmp_path, {"text.txt": "words"})
    assert read_text("~/text.txt") == "words"


@pytest.mark.parametrize("option", ["--bits=8"])
def test_options_must_agree_with_a_quantized_source(tmp_path, out, capsys, option):
    w.quantized_checkpoint(source := tmp_path / "gptq")
    assert prepack(source, out, option) == 1 and "never requantized" in capsys.readouterr().err
    assert prepack(source, out) == 0 and prepack(source, out, "--force", "--bits=4", "--group-size=32") == 0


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


def states_while_replacing(home, copies, monkeypatch):
    """Copies of `home` as a kill would leave it: one before every change to the disk that replacing `out` makes."""
    states, is_copying = [], False

    def copying_first(function):
        def wrapper(*args, **options):
            nonlocal is_copying
            if not is_copying:
                is_copying = True
                states.append(shutil.copytree(home, copies / str(len(states))))
                is_copying = False
            return function(*args, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("rename", "unlink", "rmdir", "mkdir", "link", "fsync"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        with writer.staged(home / "out", force=True) as folder:
            fill(folder, NEW_MODEL)
    return states


OLD_MODEL = {"config.json": '{"model_type": "old"}', "model.safetensors": "old", "thesis.txt": "years of work"}
NEW_MODEL = {"config.json": '{"model_type": "new"}', "model.safetensors": "new"}


def test_after_a_kill_at_any_point_even_a_failing_run_leaves_a_whole_model(tmp_path, monkeypatch):
    home = fill(tmp_path / "home", {f"out/{name}": text for name, text in OLD_MODEL.items()})
    old = contents(home / "out")
    states = states_while_replacing(home, tmp_path / "first", monkeypatch)
    new = contents(home / "out")
    assert new == {name: text.encode() for name, text in (OLD_MODEL | NEW_MODEL).items()}
    (between_renames,) = [state for state in states if not (state / "out").exists()]
    for name in ("killed-again", "remade", "refilled"):
        shutil.copytree(between_renames, tmp_path / name)
    states += states_while_replacing(tmp_path / "killed-again", tmp_path / "second", monkeypatch)
    states.append(fill(tmp_path / "remade" / "out", {}).parent)
    for state in states:
        assert prepack(fill(tmp_path / "empty", {}), state / "out", "--force") == 1
        assert os.listdir(state) == ["out"] and contents(state / "out") in (old, new)
    assert contents(between_renames / "out") == contents(tmp_path / "remade" / "out") == old

    refilled = fill(tmp_path / "refilled" / "out", NEW_MODEL)
    with pytest.raises(FileExistsError, match="left the earlier"):
        writer.check_destination(refilled, home, force=True)
    assert contents(refilled.with_name(".out.partial") / "old") == old


def test_two_runs_cannot_write_one_folder(source, out, capsys):
    with writer.staged(out, force=False) as folder:
        (folder / "first").touch()
        assert prepack(source, out) == 1
    assert "another process" in capsys.readouterr().err and os.listdir(out) == ["first"]
