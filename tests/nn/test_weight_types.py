"""FP8 and FP4 weights in QuantLinear and QuantExperts, and the experts' biases, gates and input weights."""

import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import dqgemm
from dqgemm import Gate, QuantExperts, QuantLinear
from tests.layers import BF16, IN, OUT, assert_close, assert_layer_is_right, assert_same_state, randn, snapshot

SCHEMES = {"fp8": (8, 128), "mxfp4": (4, 32), "nvfp4": (4, 16)}
each_type = pytest.mark.parametrize("weight_type", SCHEMES)


def float_experts(halves=2):
    """The experts' magnitudes are far apart, so one global scale could not serve them all."""
    magnitudes = torch.tensor([1e-6, 1, 30])[:, None, None]
    return torch.randn(3, halves * OUT, IN) * magnitudes, torch.randn(3, IN, OUT) / magnitudes


@each_type
def test_a_linear_layer(weight_type, device):
    linear = nn.Linear(IN, OUT).to(device, BF16)
    layer, weight = QuantLinear.from_float(linear, weight_type=weight_type), linear.weight.cpu()
    assert (layer.weight_type, layer.bits, layer.group_size) == (weight_type, *SCHEMES[weight_type])
    assert f"weight_type={weight_type}" in repr(layer)
    assert torch.equal(layer.dequantize().cpu(), dqgemm.dequantize(dqgemm.quantize(weight, weight_type=weight_type)))
    assert torch.equal(layer.weight + 0, layer.dequantize().to(BF16))
    assert_layer_is_right(layer, randn(3, IN, device=device))


def test_fp8_honours_the_group_size_and_fp4_warns_of_it():
    assert QuantLinear.from_float(nn.Linear(IN, OUT), weight_type="fp8", group_size=-1).group_size == -1
    with pytest.warns(UserWarning, match="always has groups of 32") as caught:
        model = dqgemm.quantize_model(nn.Sequential(nn.Linear(IN, IN), nn.Linear(IN, OUT)), 4, 64, weight_type="mxfp4")
    assert len(caught) == 1 and model[1].group_size == 32


def test_from_quantized_takes_a_global_scale():
    codes, scales = torch.full((2, 32), 7, dtype=torch.uint8), torch.tensor([[1.0, 2], [3, 4]]).to(torch.float8_e4m3fn)
    options = {"bits": 4, "group_size": 16, "weight_type": "nvfp4", "global_scales": torch.tensor(0.25)}
    expected = 6 * 0.25 * scales.float().repeat_interleave(16, dim=1)
    assert torch.equal(QuantLinear.from_quantized(codes, scales, **options).dequantize(), expected)


@each_type
def test_each_matrix_of_the_experts_is_rounded_on_its_own(weight_type):
    gate_up, down = float_experts()
    stacks = QuantExperts.from_float(gate_up, down, weight_type=weight_type).dequantize()
    for got, matrices in zip(stacks, (gate_up.view(6, OUT, IN), down), strict=True):
        each = [dqgemm.dequantize(dqgemm.quantize(matrix, weight_type=weight_type)) for matrix in matrices]
        assert torch.equal(got.view(matrices.shape), torch.stack(each))


@each_type
@pytest.mark.parametrize("assign", [False, True])
def test_states_and_pickles(weight_type, assign):
    def empty(**options):
        return nn.ModuleList([QuantLinear(IN, OUT, **options), QuantExperts(3, IN, OUT, bias=True, **options)])

    biases = {"gate_up_bias": torch.randn(3, 2 * OUT), "down_bias": torch.randn(3, IN)}
    experts = QuantExperts.from_float(*float_experts(), weight_type=weight_type, **biases)
    layers = nn.ModuleList([QuantLinear.from_float(nn.Linear(IN, OUT), weight_type=weight_type), experts])
    state = safetensors.torch.load(safetensors.torch.save(layers.state_dict()))
    loaded = empty(weight_type=weight_type, device="meta" if assign else "cpu")
    loaded.load_state_dict(state, assign=assign)
    for each in (loaded, pickle.loads(pickle.dumps(layers))):
        assert_same_state(each.state_dict(), state)
        assert [layer.weight_type for layer in each] == [weight_type] * 2
    loaded.load_state_dict(empty(weight_type=weight_type).state_dict())  # a layer of zeros is a valid state too

    before = snapshot(other := empty(bits=experts.bits, group_size=32))
    with pytest.raises(RuntimeError, match=f"it has weight_type={weight_type}, but the layer has weight_type=int"):
        other.load_state_dict(state)
    assert_same_state(other.state_dict(), before)


@pytest.mark.parametrize(
    ("weight_type", "buffer", "byte", "message"),
    [
        ("fp8", "words", 0x7F, "NaN"),
        ("mxfp4", "records", 0xFF, "out of range"),
        ("nvfp4", "records", 0x7F, "out of range"),
    ],
)
def test_nan_in_a_state_is_refused_by_layer_name(weight_type, buffer, byte, message):
    model = dqgemm.quantize_model(nn.ModuleDict({"fc": nn.Linear(IN, OUT)}), weight_type=weight_type)
    state = snapshot(model)
    state[f"fc.{buffer}"].view(torch.uint8).flatten()[0] = byte
    with pytest.raises(RuntimeError, match=f"state of fc: .*{message}"):
        model.load_state_dict(state)


def clamped(y):
    gate, up = y.chunk(2, dim=-1)
    return gate.clamp(max=1) * torch.sigmoid(1.7 * gate.clamp(max=1)) * (up.clamp(-1, 1) + 1)


@pytest.mark.parametrize("weights_on_input", [False, True])
@pytest.mark.parametrize(
    ("halves", "function", "options"),
    [
        (2, clamped, {"gate": Gate(input_limit=1, up_limit=1, up_offset=1, slope=1.7)}),
        (1, lambda y: F.relu(y) ** 2, {"activation": "relu2"}),
    ],
)
def test_experts_with_biases_and_other_activations(halves, function, options, weights_on_input):
    weights = torch.randn(3, halves * OUT, IN) / 8, torch.randn(3, IN, OUT)
    first_bias, second_bias = torch.randn(3, halves * OUT), torch.randn(3, IN)
    options = options | {"weights_on_input": weights_on_input}
    made = QuantExperts.from_float(*weights, gate_up_bias=first_bias, down_bias=second_bias, **options)
    layer = QuantExperts(3, IN, OUT, bias=True, **options)
    layer.load_state_dict(made.state_dict())

    x, index, shares = torch.randn(5, IN), torch.randint(3, (5, 2)), torch.rand(5, 2)
    before, after = (shares[..., None], 1) if weights_on_input else (1, shares[..., None])
    gate_up, down = (stack.double()[index] for stack in layer.dequantize())
    inputs = (x[:, None] * before).double().expand(5, 2, IN)
    hidden = function(torch.einsum("tkih,tkh->tki", gate_up, inputs) + first_bias[index])
    expected = ((torch.einsum("tkhi,tki->tkh", down, hidden) + second_bias[index]) * after).sum(1)
    assert_close(layer(x, index, shares), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"down_bias": torch.zeros(IN)}, r"bias must have shape \[3, 200\]"),
        ({"gate": (7.0,)}, r"must be a dqgemm\.Gate"),
        ({"gate": Gate(slope=2), "activation": "geglu"}, "only swiglu takes a slope"),
        ({"activation": "relu2"}, r"for relu2, gate_up must be \[E, I, H\]"),
    ],
)
def test_bad_options_for_experts(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        QuantExperts.from_float(*float_experts(), **options)
