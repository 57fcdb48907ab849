"""What release 0.1 stored still loads and gives that release's results, and programs written for it still run."""

import copy
import inspect
import pickle
import pkgutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dqgemm
from dqgemm.attention import QuantizedKV
from tests.layers import BF16, assert_close, assert_same_state

DATA = Path(__file__).parent / "data" / "release-0.1"
EXPECTED = load_file(DATA / "expected.safetensors")
EMPTY_LAYERS = {
    "int4": lambda: dqgemm.QuantLinear(136, 24),
    "int8": lambda: dqgemm.QuantLinear(136, 24, bias=False, bits=8, group_size=-1, symmetric=True),
    "act-order": lambda: dqgemm.QuantLinear(136, 24, bias=False, group_size=32),
    "experts": lambda: dqgemm.QuantExperts(2, 64, 40, group_size=32),
}


def unpickled(name, device="cpu"):
    return torch.load(DATA / "pickles" / f"{name}.pt", map_location=device, weights_only=False)


def activation_dtype(device):
    return BF16 if device == "cuda" else torch.float32


@torch.no_grad()
def assert_same_output(name, module, device):
    dtype = activation_dtype(device)
    module.to(dtype)
    if "experts" in name:
        hidden, index, weights = (EXPECTED[key].to(device) for key in ("hidden", "index", "weights"))
        output = module(hidden.to(dtype), index, weights.to(dtype))
    else:
        output = module(EXPECTED["x"].to(device, dtype))
    assert_close(output, EXPECTED[f"{name}.output"], roundings=1 if isinstance(module, dqgemm.QuantLinear) else 3)


@pytest.mark.parametrize("name", ["mixture", "act-order", "awq"])
@torch.no_grad()
def test_a_prepacked_folder(name, device):
    from transformers import AutoModelForCausalLM

    dtype = torch.float16 if device == "cuda" else torch.float32
    model = dqgemm.from_pretrained(DATA / name, device=device, dtype=dtype)
    assert_close(model(EXPECTED["input_ids"].to(device)).logits, EXPECTED[f"{name}.logits"], roundings=4)
    assert_same_state(AutoModelForCausalLM.from_pretrained(DATA / name, dtype=dtype).state_dict(), model.state_dict())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", EMPTY_LAYERS)
def test_a_state_dict(name, assign, device):
    layer = EMPTY_LAYERS[name]().to("meta" if assign else device)
    layer.load_state_dict(torch.load(DATA / "states" / f"{name}.pt", map_location=device), assign=assign)
    assert_same_output(name, layer, device)


@pytest.mark.parametrize("name", [*EMPTY_LAYERS, "separate-experts", "scaled-activation"])
def test_a_pickled_module(name, device):
    assert_same_output(name, unpickled(name, device), device)
    assert_same_output(name, unpickled(name).to(device), device)


@pytest.mark.parametrize("name", EMPTY_LAYERS)
def test_a_pickled_layer_prints_and_saves_like_a_new_one(name):
    old, new = unpickled(name), EMPTY_LAYERS[name]()
    new.load_state_dict(old.state_dict())
    assert repr(old) == repr(new)
    assert_same_output(name, new, "cpu")


def test_pickled_weights(device):
    packed, quantized = unpickled("packed-weight", device), unpickled("quantized-weight", device)
    for weight in (packed, quantized, dqgemm.unpack(packed)):
        assert torch.equal(dqgemm.dequantize(weight).cpu(), EXPECTED["weight"])
    x = EXPECTED["x"].to(device, activation_dtype(device))
    for weight in (packed, dqgemm.prepack(quantized)):
        assert_close(dqgemm.linear(x, weight), EXPECTED["act-order.output"])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_pickled_cache(bits, device):
    cache, values = unpickled(f"kv{bits}", device), EXPECTED[f"kv{bits}.values"]
    assert isinstance(cache, QuantizedKV) and repr(cache).startswith(f"QuantizedKV(shape=[1, 5, 1, 64], bits={bits}")
    assert torch.equal(cache.dequantize().cpu(), values)
    assert torch.equal(cache[:, 2:].clone().dequantize().cpu(), values[:, 2:])


def test_a_pickled_decoder_continues_its_batch():
    model, ids = dqgemm.from_pretrained(DATA / "mixture", dtype=torch.float32), EXPECTED["input_ids"]

    class WithModel(pickle.Unpickler):
        def persistent_load(self, name):
            return model

    with (DATA / "pickles" / "decoder.pkl").open("rb") as file:
        old = WithModel(file).load()
    for decoder in (copy.deepcopy(old), old):
        assert_close(decoder.step(ids[:, -1]), EXPECTED["mixture.logits"][:, -1], roundings=4)
    assert torch.equal(old.generate(ids[:, :2], 4), dqgemm.Decoder(model, 2, 6).generate(ids[:, :2], 4))


def test_a_pickled_config():
    config, new = unpickled("config"), dqgemm.DqgemmConfig(8, 64, True, ["lm_head", "*.down_proj"])
    assert config.recipe().scheme == new.recipe().scheme and config.skip == new.skip
    assert dqgemm.DqgemmConfig.from_dict(config.to_dict()).to_dict() == new.to_dict()


def test_public_names_and_signatures():
    for line in (DATA / "interface.txt").read_text().splitlines():
        path, parenthesis, parameters = line.partition("(")
        current = pkgutil.resolve_name(path)
        if parenthesis:
            released = eval(f"lambda {parameters.removesuffix(')')}: None")
            assert_takes_the_same_calls(path, inspect.signature(current), inspect.signature(released))


def assert_takes_the_same_calls(path, current, released):
    """A new parameter needs a default, and may not move an old one. A default may become None, for "not given"."""
    for place, (name, old) in enumerate(released.parameters.items()):
        new = current.parameters.get(name)
        assert new and new.kind == old.kind and new.default in (old.default, None), (path, name)
        assert old.kind != old.POSITIONAL_OR_KEYWORD or list(current.parameters)[place] == name, (path, name)
    for name, new in current.parameters.items():
        is_optional = new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        assert name in released.parameters or is_optional, (path, name)


@pytest.mark.parametrize(
    "path",
    [
        "dqgemm.nn:QuantLinear",
        "dqgemm.nn:QuantExperts",
        "dqgemm.nn:quantize_model",
        "dqgemm.nn.linear:QuantLinear",
        "dqgemm.nn.experts:QuantExperts",
        "dqgemm.quant.packed:PackedWeight",
        "dqgemm.quant.quantized:QuantizedWeight",
        "dqgemm.integrations.quantizer:DqgemmConfig",
        "dqgemm.decoder:Decoder",
    ],
)
def test_longer_import_paths(path):
    assert pkgutil.resolve_name(path) is getattr(dqgemm, path.partition(":")[2])
