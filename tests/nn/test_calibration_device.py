"""Calibrating with one block at a time on a device. Without a GPU, a stand-in enforces a second device's rules."""

import copy
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

import dqgemm
from dqgemm.integrations.transformers import pretrained
from tests.checkpoints import writers as w
from tests.layers import assert_same_state, snapshot
from tests.nn.families import Sharing, tiny_family

OTHER = torch.device("cpu", 1)
NARROW = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 8}  # the stand-in is slow


class OtherDevice(TorchFunctionMode):
    """Tensors on OTHER carry a mark. As on a GPU, an operation that mixes them with the host's raises."""

    def __init__(self, model):
        super().__init__()
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.copies, self.held_together = weakref.WeakValueDictionary(), set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        leaves = flat([*args, *kwargs.values()])
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        places = {is_on_other(tensor) for tensor in tensors if tensor.dim() or is_on_other(tensor)}
        assert len(places) < 2 or name in ("to", "copy_"), f"{name} mixes devices"
        if function == torch.Tensor.device.__get__ and True in places:
            return OTHER
        named = [leaf == OTHER for leaf in leaves if isinstance(leaf, torch.device)]
        goes_home = name == "cpu" or any(isinstance(leaf, str) and leaf == "cpu" for leaf in leaves)
        goes_there = any(named or ([is_on_other(tensors[-1])] if name == "to" else places)) and not goes_home
        result = function(*args, **kwargs)
        if name in ("to", "cpu"):
            result = args[0] if result.dtype == args[0].dtype and goes_there == is_on_other(args[0]) else result.clone()
            if goes_there and (parameter := self.names.get(id(args[0]))):
                self.copies[parameter] = result
                self.held_together.add(frozenset(self.copies))
        for tensor in flat([result]) if goes_there else ():
            if isinstance(tensor, torch.Tensor):
                tensor.is_on_other = True
        return result


def is_on_other(tensor):
    return hasattr(tensor, "is_on_other")


def flat(values):
    return [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])]


def blocks_among(names):
    return {name.split(".")[2] for name in names if name.startswith("model.layers.")}


@pytest.mark.parametrize(("kind", "calibration"), [("qwen2", "self"), ("mixtral", "padded")])
def test_one_block_is_there_at_a_time_and_the_result_is_the_same(kind, calibration):
    model = w.tiny_model(kind, **NARROW)
    if calibration == "padded":
        calibration = {"input_ids": w.IDS, "attention_mask": (w.IDS < 30).long()}
    expected = dqgemm.quantize_model(copy.deepcopy(model), calibration=calibration)
    embedding = model.model.embed_tokens.weight
    with OtherDevice(model) as device:
        dqgemm.quantize_model(model, calibration=calibration, device=OTHER)
    assert_same_state(model.state_dict(), expected.state_dict())
    assert {frozenset(blocks_among(names)) for names in device.held_together} == set(map(frozenset, ("", "0", "1")))
    assert not device.copies and model.model.embed_tokens.weight is embedding
    assert not any(is_on_other(tensor) for tensor in (*model.parameters(), *model.buffers()))


def test_an_encoder_and_a_decoder_move_too():
    model, batch = tiny_family("whisper", d_model=16, encoder_ffn_dim=16, decoder_ffn_dim=16, decoder_layers=1)
    expected = dqgemm.quantize_model(copy.deepcopy(model), calibration=batch)
    with OtherDevice(model):
        dqgemm.quantize_model(model, calibration=batch, device=OTHER)
    assert_same_state(model.state_dict(), expected.state_dict())


def test_a_block_stays_while_one_inside_it_runs():
    model, batch = Sharing(), {"x": torch.randn(64, 32)}
    expected = dqgemm.quantize_model(copy.deepcopy(model), calibration=batch)
    with OtherDevice(model):
        dqgemm.quantize_model(model, calibration=batch, device=OTHER)
    assert_same_state(model.state_dict(), expected.state_dict())


def test_a_block_whose_parts_the_model_calls_moves_too():
    model = Sharing()
    model.forward = lambda x: model.blocks[1][1](model.shared[0](x))
    with OtherDevice(model), pytest.warns(UserWarning, match="rounded to nearest"):
        dqgemm.quantize_model(model, calibration={"x": torch.randn(64, 32)}, device=OTHER)


def test_an_error_gives_the_model_its_own_tensors_back():
    model = w.tiny_model(**NARROW)
    model.model.layers[1].mlp.act_fn.forward = lambda x: x * torch.inf
    before, parameters = snapshot(model), list(model.parameters())
    with OtherDevice(model), pytest.raises(ValueError, match="cannot calibrate"):
        dqgemm.quantize_model(model, calibration=w.IDS, device=OTHER)
    assert_same_state(model.state_dict(), before)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_device_needs_calibration():
    with pytest.raises(ValueError, match="needs calibration"):
        dqgemm.quantize_model(w.tiny_model(), device="cpu")


@pytest.mark.parametrize(("free_bytes", "has_room"), [(2**30, True), (2**18, False)])
def test_from_pretrained_moves_the_whole_model_only_if_there_is_room(free_bytes, has_room, tmp_path, monkeypatch):
    source = pretrained.Source(w.float_checkpoint(tmp_path / "float"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, 2**30))
    assert pretrained._has_room(torch.device("cuda"), source, torch.bfloat16) == has_room


@pytest.mark.gpu
def test_a_gpu_holds_far_less_than_the_model():
    model = w.tiny_model(hidden_size=512, intermediate_size=1024, num_hidden_layers=32).bfloat16()
    size, exact = sum(parameter.nbytes for parameter in model.parameters()), model(w.IDS).logits.float()
    nearest = dqgemm.quantize_model(copy.deepcopy(model))
    dqgemm.quantize_model(w.tiny_model().bfloat16(), calibration=w.IDS, device="cuda")  # for cuBLAS's workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    dqgemm.quantize_model(model, calibration=w.IDS, device="cuda")
    assert torch.cuda.max_memory_allocated() - before < size / 2
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"cpu"}
    assert (model(w.IDS).logits - exact).norm() < (nearest(w.IDS).logits - exact).norm()


@pytest.mark.gpu
def test_a_model_without_room_ends_up_on_the_gpu(tmp_path, monkeypatch):
    folder = w.float_checkpoint(tmp_path / "float", "mixtral", torch.bfloat16)
    whole = dqgemm.from_pretrained(folder, calibration=w.IDS, device="cuda")
    monkeypatch.setattr(pretrained, "MOST_FLOAT_SHARE", 0)
    model = dqgemm.from_pretrained(folder, calibration=w.IDS, device="cuda")
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"cuda"}
    torch.testing.assert_close(model(w.IDS.cuda()).logits, whole(w.IDS.cuda()).logits, rtol=0, atol=0.1)
