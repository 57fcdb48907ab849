"""Saving, loading, copying, moving and swapping the buffers of both kinds of layer."""

import copy
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.func import functional_call

from dqgemm import QuantExperts, QuantizedWeight, QuantLinear, prepack, unpack
from dqgemm.quant.header import packed_state
from dqgemm.quant.layout import LAYOUT_VERSION
from tests.layers import BF16, IN, OUT, assert_same_state, randn, random_layer, snapshot


class Linear:
    last = ""  # the prefix of the last packed weight's buffers

    def random(self, device="cpu", **options):
        return random_layer(device, **options)

    def empty(self, in_features=IN, dtype=BF16, **options):
        return QuantLinear(in_features, OUT, dtype=dtype, **options)

    def inputs(self, device="cpu"):
        return (randn(3, IN, device=device),)


class Experts:
    last = "down_"

    def random(self, device="cpu", dtype=BF16, **options):
        weights = randn(2, 2 * IN, OUT, device=device, dtype=dtype), randn(2, OUT, IN, device=device, dtype=dtype)
        return QuantExperts.from_float(*weights, **options)

    def empty(self, in_features=IN, dtype=BF16, **options):
        return QuantExperts(2, OUT, in_features, dtype=dtype, **options)

    def inputs(self, device="cpu"):
        return randn(3, OUT, device=device), torch.randint(2, (3, 2), device=device), randn(3, 2, device=device)


@pytest.fixture(params=[Linear(), Experts()], ids=["linear", "experts"])
def kind(request):
    return request.param


def assert_same_layer(kind, a, b, device="cpu"):
    inputs = kind.inputs(device)
    assert_same_state(a.state_dict(), b.state_dict())
    assert torch.equal(a(*inputs), b(*inputs))


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def act_order_layer(group_size=128):
    codes, g_idx = torch.randint(16, (OUT, IN), dtype=torch.uint8), torch.randperm(IN) // group_size
    scales = torch.randn(OUT, int(g_idx.max()) + 1)
    return QuantLinear.from_quantized(codes, scales, bits=4, group_size=group_size, g_idx=g_idx, bias=randn(OUT))


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
def test_round_trip_keeps_the_buffers_in_place(kind, device, through):
    source, target = kind.random(device), kind.empty(device=device)
    addresses = [buffer.data_ptr() for buffer in target.buffers()]
    target.load_state_dict(through(source.state_dict()))
    assert_same_layer(kind, source, target, device)
    assert [buffer.data_ptr() for buffer in target.buffers()] == addresses


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("options", [{"symmetric": True}, {"dtype": torch.float16}], ids=str)
def test_the_state_decides_scale_dtype_and_zero_points(kind, options, assign):
    source, target = kind.random(**options).to(BF16), kind.empty()
    target.load_state_dict(source.state_dict(), assign=assign)
    assert_same_layer(kind, source, target)


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_decides_act_order(assign):
    target = Linear().empty()
    for source in (act_order_layer(), act_order_layer(), random_layer(), act_order_layer(group_size=20)):
        target.load_state_dict(source.state_dict(), assign=assign)
        assert_same_layer(Linear(), source, target)
        assert target.group_size == source.group_size


def test_a_meta_layer_loads_by_assignment(kind, device):
    source, target = kind.random(device), kind.empty(device="meta")
    target.load_state_dict(source.state_dict(), assign=True)
    assert_same_layer(kind, source, target, device)


def test_a_meta_layer_loads_after_to_empty(kind, device):
    source, target = kind.random(device), kind.empty(device="meta").to_empty(device=device)
    assert torch.equal(target.state_dict()[kind.last + "header"], source.state_dict()[kind.last + "header"])
    target.load_state_dict(source.state_dict())
    assert_same_layer(kind, source, target, device)


def test_misaligned_tensors_can_be_assigned(kind):
    source, target = kind.random(), kind.empty(device="meta")
    state = {key: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape) for key, t in source.state_dict().items()}
    target.load_state_dict(state, assign=True)
    assert_same_layer(kind, source, target)


def assert_refused(target, state, message):
    model, before = nn.ModuleDict({"block": target}), snapshot(target)
    for assign in (False, True):
        with pytest.raises(RuntimeError, match=f"cannot load the state of block: .*{message}"):
            model.load_state_dict({f"block.{key}": value for key, value in state.items()}, strict=False, assign=assign)
        assert_same_state(target.state_dict(), before)


class TestRefusedStatesChangeNothing:
    def test_newer_layout(self, kind):
        state = snapshot(kind.random(symmetric=True))
        state[kind.last + "header"][0] += 1
        assert_refused(kind.random(), state, f"layout version {LAYOUT_VERSION + 1}.*upgrade")

    @pytest.mark.parametrize(("field", "value"), [("bits", 8), ("group_size", 64), ("in_features", IN - 1)])
    def test_other_format(self, kind, field, value):
        assert_refused(kind.random(), kind.empty(**{field: value}).state_dict(), f"{field}={value}, but the layer")

    @pytest.mark.parametrize("name", ["header", "words", "records", "exponent"])
    def test_missing_tensor(self, kind, name):
        state = kind.random().state_dict()
        del state[kind.last + name]
        assert_refused(kind.random(), state, f"lacks {kind.last}{name}")

    @pytest.mark.parametrize("name", ["header", "words", "records"])
    @pytest.mark.parametrize("damage", [torch.Tensor.half, lambda tensor: tensor[:-1]], ids=["cast", "cut"])
    def test_damaged_tensor(self, kind, name, damage):
        state = kind.random().state_dict()
        state[kind.last + name] = damage(state[kind.last + name])
        assert_refused(kind.random(), state, name)

    def test_other_bias(self):
        assert_refused(random_layer(), {**random_layer().state_dict(), "bias": randn(3)}, "bias has shape")

    def test_columns_out_of_range(self):
        state = act_order_layer().state_dict()
        state["columns"][0] = IN
        assert_refused(random_layer(), state, "out of range")


def test_experts_refuse_act_order_however_it_arrives():
    experts, inputs = Experts().random(), Experts().inputs()
    shuffled = unpack(experts.packed[1])
    shuffled = prepack(
        QuantizedWeight(shuffled.codes, shuffled.scales, shuffled.zeros, 4, 128, torch.randperm(IN) // 128)
    )
    assert_refused(experts, experts.state_dict() | packed_state("down_", shuffled), "cannot have act-order")
    order = {"down_columns": shuffled.columns, "down_g_idx": shuffled.g_idx}
    with pytest.raises(ValueError, match="cannot have act-order"):
        functional_call(experts, order, inputs)
    experts._set_packed("down_", shuffled)
    with pytest.raises(ValueError, match="cannot have act-order"):
        pickle.loads(pickle.dumps(experts))


def test_a_state_of_adapters_alone_leaves_the_weight(kind):
    layer = kind.random()
    before = snapshot(layer)
    assert set(layer.load_state_dict({}, strict=False).missing_keys) == before.keys()
    assert_same_state(layer.state_dict(), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_are_equal_and_independent(kind, device, clone):
    source = kind.random(device)
    source(*kind.inputs(device))
    before, twin = snapshot(source), clone(source)
    assert_same_layer(kind, source, twin, device)
    twin.load_state_dict(kind.random(device).state_dict())
    assert_same_state(source.state_dict(), before)


CASTS = {
    "half": nn.Module.half,
    "double": nn.Module.double,
    "to": lambda module: module.to("cpu", torch.float32),
    "type": lambda module: module.type(torch.float16),
    "channels_last": lambda module: module.to(memory_format=torch.channels_last),
    "channels_last_3d": lambda module: module.to(memory_format=torch.channels_last_3d),
    "share_memory": nn.Module.share_memory,
}


@pytest.mark.parametrize("cast", CASTS)
def test_casts_pass_the_packed_data_by(kind, cast):
    layer = kind.random()
    before = copy.deepcopy(layer)
    CASTS[cast](nn.Sequential(layer))
    assert_same_state(dict(layer.named_buffers()), dict(before.named_buffers()))
    assert all(buffer.is_contiguous() for buffer in layer.buffers())
    assert all(buffer.is_shared() == (cast == "share_memory") for buffer in layer.buffers())


def test_functional_call_uses_the_given_buffers(kind, device):
    layer, other, inputs = kind.random(device), kind.random(device), kind.inputs(device)
    own = layer(*inputs)
    assert torch.equal(functional_call(layer, other.state_dict(), inputs, strict=True), other(*inputs))
    assert torch.equal(layer(*inputs), own)


def test_swapped_buffers_of_another_format_are_refused(kind):
    with pytest.raises(RuntimeError, match="only load_state_dict can change"):
        functional_call(kind.random(), kind.random(dtype=torch.float16).state_dict(), kind.inputs())
    layer = kind.random()
    layer._buffers.update(kind.random(dtype=torch.float16).named_buffers())
    with pytest.raises(RuntimeError, match="only load_state_dict can change"):
        layer.to("meta")


def test_offloading_frees_the_weights_between_calls(kind, device):
    layer, inputs = kind.random(device), kind.inputs(device)
    expected, stored = layer(*inputs), {key: buffer.cpu().clone() for key, buffer in layer.named_buffers()}
    for _ in range(2):
        words = weakref.ref(layer.get_buffer(kind.last + "words"))
        layer._buffers.update({key: buffer.to("meta") for key, buffer in stored.items()})  # as accelerate's hooks do
        expected = expected.detach()  # its autograd graph holds the weight
        assert words() is None
        layer._buffers.update({key: buffer.to(device, copy=True) for key, buffer in stored.items()})
        assert torch.equal(layer(*inputs), expected)
