"""dqgemm.save and dqgemm.load: a module comes back bit for bit, and a failure changes neither file nor skeleton."""

import copy
import json
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import dqgemm
from dqgemm import QuantExperts, QuantLinear
from dqgemm.checkpoints.config import sections
from dqgemm.convert import tensor_file
from tests.checkpoints import writers as w
from tests.integrations import mixtures as m
from tests.integrations.twins import TRAINED_FAMILIES, skeleton_of, tiny
from tests.kernel_checks import random_weight
from tests.layers import assert_same_state, snapshot

RELEASED = Path(__file__).parents[1] / "data" / "release-0.1"
GATE = dqgemm.Gate(up_limit=0.5)


class Counter(nn.Identity):
    seen = None

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class Net(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embedding, self.head = nn.Embedding(48, width), nn.Linear(width, 48, bias=False)
        self.head.weight = self.embedding.weight
        shared = nn.Linear(width, width)
        self.layers = nn.Sequential(shared, nn.Linear(width, width), nn.Linear(width, width, False), shared, Counter())
        self.experts = QuantExperts(2, width, 40, gate=GATE)
        self.recurrent, self.norm = nn.GRU(width, width), nn.BatchNorm1d(6)
        self.register_buffer("table", torch.randn(width, 6).T, persistent=False)
        self.register_buffer("cache", None)
        self.mask = torch.rand(width) < 0.8

    def forward(self, ids):
        x = self.layers(self.embedding(ids) + self.table) * self.mask
        x = x + self.experts(x, ids[..., None] % 2, x[..., :1])
        return self.head(self.norm(self.recurrent(x)[0]))


def meta(make=Net, *arguments):
    with torch.device("meta"):
        return make(*arguments).eval()


@pytest.fixture
def net():
    net = Net()
    net.layers[1] = QuantLinear.from_float(net.layers[1], weight_type="nvfp4")
    net.layers[2] = QuantLinear.from_packed(random_weight(64, 64, act_order=True, device="cpu"))
    net.experts = QuantExperts.from_float(torch.randn(2, 80, 64), torch.randn(2, 64, 40), weight_type="fp8", gate=GATE)
    net.layers[4].seen, net.cache = {"steps": 3}, torch.ones(())
    dqgemm.quantize_model(net, bits=8, group_size=-1, symmetric=True)(w.IDS)  # moves the norm's statistics
    return net.eval()


@pytest.fixture
def file(net, tmp_path):
    dqgemm.save(net, tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


def tensors(module):
    return {key: value for key, value in module.state_dict().items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("skeleton", [meta, Net, lambda: dqgemm.quantize_model(Net())], ids=["meta", "float", "packed"])
def test_a_module_comes_back(net, file, skeleton):
    skeleton = skeleton().eval()
    assert dqgemm.load(skeleton, str(file)) is skeleton
    file.write_bytes(bytes(file.stat().st_size))  # the module must not depend on the file
    assert_same_state(tensors(skeleton), tensors(net))
    assert torch.equal(skeleton(w.IDS), net(w.IDS))
    assert skeleton.head.weight is skeleton.embedding.weight and skeleton.layers[0] is skeleton.layers[3]
    assert skeleton.layers[4].seen == {"steps": 3} and repr(skeleton) == repr(net)
    assert not any(module.training for module in skeleton.modules())


def test_the_file_holds_each_tensor_once_and_loading_makes_no_float_weight(tmp_path):
    def make():
        return nn.Sequential(*[nn.Linear(512, 512)] * 3)

    dqgemm.save(dqgemm.quantize_model(make()), file := tmp_path / "new" / "file")
    assert sorted(load_file(file)) == ["0.bias", "0.exponent", "0.header", "0.records", "0.words"]
    with torch.profiler.profile(profile_memory=True) as profile:
        dqgemm.load(meta(make), file)
    assert max(event.cpu_memory_usage for event in profile.events()) < 512 * 512  # a byte for each weight


def test_dtypes_come_from_the_file_and_the_device_from_the_caller(net, tmp_path, device):
    net.layers[4].seen = torch.arange(3)
    dqgemm.save(net.to(device, torch.bfloat16), tmp_path / "file")
    for loaded in (
        dqgemm.load(meta(), tmp_path / "file", device=device),
        dqgemm.load(Net().to(device).eval(), tmp_path / "file"),
    ):
        assert_same_state(tensors(loaded), tensors(net))
        assert {tensor.device.type for tensor in (*loaded.parameters(), *loaded.buffers())} == {device}
        assert loaded.layers[1].weight.dtype == torch.bfloat16


def test_a_lone_layer(tmp_path):
    dqgemm.save(layer := QuantLinear.from_float(nn.Linear(64, 8), weight_type="mxfp4"), tmp_path / "file")
    for skeleton in (nn.Linear(64, 8, device="meta"), QuantLinear(64, 8, device="meta")):
        assert_same_state(dqgemm.load(skeleton, tmp_path / "file").state_dict(), layer.state_dict())


def assert_comes_back(model, file):
    dqgemm.save(model, file)
    loaded = dqgemm.load(skeleton_of(model), file)
    assert_same_state(loaded.state_dict(), model.state_dict())
    w.assert_same_logits(loaded, model, tolerance=0)


@pytest.mark.parametrize("family", TRAINED_FAMILIES)
def test_mixtures_come_back(tmp_path, family):
    assert_comes_back(dqgemm.quantize_model(tiny(family)), tmp_path / "file")


@pytest.mark.parametrize("kind", ["gpt2", "falcon", "qwen2"])
def test_dense_models_come_back(tmp_path, kind):
    assert_comes_back(dqgemm.from_pretrained(w.float_checkpoint(tmp_path, kind)), tmp_path / "file")


@pytest.mark.parametrize("name", ["act-order", "awq"])
def test_modules_that_only_checkpoints_need_come_back(tmp_path, name):
    assert_comes_back(dqgemm.from_pretrained(RELEASED / name), tmp_path / "file")


def test_experts_of_two_formats_come_back(tmp_path):
    m.mixture_checkpoint(tmp_path / "model", "nemotron-h", m.mixed, "singles")
    assert_comes_back(dqgemm.from_pretrained(tmp_path / "model"), tmp_path / "file")


def assert_refused(skeleton, file, message):
    modules, parameters, before = list(skeleton.modules()), list(skeleton.parameters()), tensors(skeleton)
    before = {key: tensor.clone() for key, tensor in before.items()}
    with pytest.raises(ValueError, match=f"cannot load {file}: .*{message}"):
        dqgemm.load(skeleton, file)
    assert list(skeleton.modules()) == modules and list(map(id, skeleton.parameters())) == list(map(id, parameters))
    assert_same_state(tensors(skeleton), before)


def hooked():
    layer = nn.Linear(64, 64)
    layer.register_forward_hook(print)
    return layer


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("layers.1", lambda: nn.Linear(64, 32), "layers.1: it has out_features=64 in the file, but 32"),
        ("layers.2", lambda: nn.Linear(64, 64), "layers.2: it has bias=False in the file"),
        ("layers.1", nn.ReLU, "QuantLinear in the file, which cannot replace the skeleton's ReLU"),
        ("layers.1", hooked, "hooks or state of its own"),
        ("layers", nn.Identity, "layers.0: the skeleton has no such layer"),
        ("layers.4", nn.Identity, "the skeleton lacks layers.4._extra_state"),
        ("experts", lambda: QuantExperts(2, 64, 40), "experts: it has gate="),
        ("head", lambda: QuantLinear(64, 48, bias=False), "head is quantized in the skeleton, but not in the file"),
        ("norm", lambda: nn.BatchNorm1d(7), r"norm.weight has shape \[6\] in the file, but \[7\]"),
        ("norm", nn.Identity, "the skeleton lacks norm.bias and 4 more"),
        ("more", lambda: nn.LayerNorm(3), "the file lacks more.bias and 1 more"),
    ],
)
def test_a_wrong_skeleton_is_refused_and_unchanged(file, name, make, message):
    skeleton = Net()
    skeleton.set_submodule(name, make())
    assert_refused(skeleton, file, message)


def test_a_skeleton_may_not_share_what_the_file_keeps_apart(tmp_path):
    dqgemm.save(nn.Sequential(nn.LayerNorm(3), nn.LayerNorm(3)), tmp_path / "file")
    assert_refused(nn.Sequential(*[nn.LayerNorm(3)] * 2), tmp_path / "file", "are one in the skeleton")


def test_a_damaged_file_is_refused_and_the_skeleton_unchanged(file):
    whole, skeleton = file.read_bytes(), Net()
    middle = len(whole) // 2
    for damaged in (
        b"",
        whole[:100],
        whole[:-1],
        whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :],
        whole.replace(b"swiglu", b"swigl_"),
        whole.replace(b'"F32"', b'"I32"', 1),
        b"version https://git-lfs.github.com/spec/v1",
    ):
        file.write_bytes(damaged)
        assert_refused(skeleton, file, "it is damaged")
    for metadata, message in ((None, "dqgemm.save did not write it"), ({"dqgemm": "2"}, "upgrade dqgemm")):
        save_file({"x": torch.ones(1)}, file, metadata)
        assert_refused(skeleton, file, message)


def contents(file):
    with safe_open(file, "pt") as opened:
        manifest = json.loads(opened.metadata()["manifest"])
    return {name: tensor.clone() for name, tensor in load_file(file).items()}, manifest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, manifest: manifest.pop("other"), "its manifest lacks a dict named other"),
        (lambda _, manifest: manifest["layers"]["layers.1"].update(dtype="nn"), "layers.1: its dtype .*'nn'"),
        (lambda _, manifest: manifest["layers"]["layers.1"].update(table="layers.0"), "no quantized embedding"),
        (lambda _, manifest: manifest["state"].pop("layers.1.words"), "layers.1: the file lacks its words"),
        (lambda _, manifest: manifest["state"].update({"layers.1.g_idx": "mask"}), "the file lacks its columns"),
        (lambda stored, _: stored.pop("norm.bias"), "no tensor for norm.bias"),
        (lambda stored, _: stored.update({"layers.1.words": torch.ones(1)}), "layers.1: .*words"),
    ],
)
def test_a_file_that_was_edited_and_has_true_checksums_is_checked_too(file, change, message):
    change(*(parts := contents(file)))
    tensor_file.write(file, *parts)
    assert_refused(Net(), file, message)


def test_fuzzed_manifests(file, net):
    stored, original = contents(file)

    @settings(max_examples=30)
    @given(data=st.data())
    def check(data):
        manifest = copy.deepcopy(original)
        section = data.draw(st.sampled_from(list(sections(manifest))))
        key = data.draw(st.sampled_from(list(section)))
        section[key] = data.draw(st.sampled_from([None, -1, "x", [], {}]))
        tensor_file.write(file, stored, manifest)
        try:
            loaded = dqgemm.load(meta(), file)
        except ValueError as error:
            assert str(error).startswith(f"cannot load {file}: ")
        else:
            assert_same_state(tensors(loaded), tensors(net))

    check()


def test_bad_arguments_raise(net, file):
    with pytest.raises(FileNotFoundError, match="absent"):
        dqgemm.load(meta(), file.with_name("absent"))
    with pytest.raises(IsADirectoryError, match="from_pretrained"):
        dqgemm.load(meta(), file.parent)
    with pytest.raises(FileExistsError, match="is not a file"):
        dqgemm.save(net, file.parent)
    for function in (dqgemm.save, dqgemm.load):
        with pytest.raises(TypeError, match="a module and then a file"):
            function(file, net)
    with pytest.raises(ValueError, match="on the meta device"):
        dqgemm.save(meta(), file)
    net.layers[4].seen = {1: (2, 3)}
    with pytest.raises(TypeError, match=r"layers\.4\._extra_state"):
        dqgemm.save(net, file)


def test_a_full_disk_keeps_the_old_file(net, file):
    before, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            dqgemm.save(net, file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_keeps_the_old_file(file, monkeypatch):
    def die_while_writing(tensors, path, metadata):
        path.write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    before, module = file.read_bytes(), nn.Identity()
    monkeypatch.setattr(tensor_file, "save_file", die_while_writing)
    if (child := os.fork()) == 0:
        try:
            dqgemm.save(module, file)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert file.read_bytes() == before


def test_a_replaced_file_keeps_its_mode_and_its_links(file):
    (ordinary := file.with_name("ordinary")).touch()
    assert file.stat().st_mode == ordinary.stat().st_mode
    file.chmod(0o640)
    (link := file.with_name("link")).symlink_to(file)
    dqgemm.save(module := nn.LayerNorm(3), link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o640
    assert_same_state(load_file(file), snapshot(module))
