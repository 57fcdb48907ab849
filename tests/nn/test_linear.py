import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from dqgemm import QuantLinear
from dqgemm.gemm import cpu
from tests.layers import BF16, IN, OUT, assert_close, assert_layer_is_right, randn, random_layer


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 128, -1])
@pytest.mark.parametrize("symmetric", [False, True])
def test_from_float_is_within_a_step_of_the_source(bits, group_size, symmetric):
    linear = nn.Linear(IN, OUT).eval()
    layer = QuantLinear.from_float(linear, bits, group_size, symmetric)
    assert (layer.in_features, layer.out_features, layer.bits, layer.group_size) == (IN, OUT, bits, group_size)
    assert f"bits={bits}, group_size={group_size}, symmetric={symmetric}" in repr(layer)
    assert (layer.dequantize() - linear.weight).abs().max() <= linear.weight.abs().max() / (2**bits - 3)
    assert torch.equal(layer.bias, linear.bias) and layer.bias.data_ptr() != linear.bias.data_ptr()
    assert not layer.training
    assert_layer_is_right(layer, torch.randn(3, IN))


def test_from_float_refuses_other_modules_and_meta_weights():
    with pytest.raises(TypeError, match="but got a Embedding"):
        QuantLinear.from_float(nn.Embedding(4, 4))
    with pytest.raises(ValueError, match="meta device"):
        QuantLinear.from_float(nn.Linear(4, 4, device="meta"))


def test_from_quantized_keeps_every_value(device):
    codes, zeros = torch.randint(16, (OUT, IN), dtype=torch.uint8), torch.randint(16, (OUT, 5), dtype=torch.uint8)
    scales, g_idx = randn(OUT, 5) / 64, torch.randperm(IN) // 40
    layer = QuantLinear.from_quantized(codes, scales, zeros, bits=4, group_size=40, g_idx=g_idx, bias=randn(OUT))
    assert torch.equal(layer.dequantize(), (codes.float() - zeros[:, g_idx]) * scales[:, g_idx].float())
    assert_layer_is_right(layer.to(device), randn(3, IN, device=device))


def test_from_quantized_refuses_a_bias_of_another_size():
    with pytest.raises(ValueError, match="bias must have shape"):
        QuantLinear.from_quantized(torch.ones(8, 32).byte(), torch.ones(8, 1), bits=4, group_size=32, bias=randn(7))


def test_a_new_layer_is_zero(device):
    layer = QuantLinear(IN, OUT, device=device, dtype=BF16)
    assert layer.bias.dtype == BF16 and not layer(randn(3, IN, device=device)).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"bits": 3}, "bits"), ({"group_size": 48}, "group_size"), ({"dtype": torch.float64}, "float64")],
)
def test_the_constructor_refuses_unknown_formats(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        QuantLinear(IN, OUT, **options)


def test_meta_construction():
    with torch.device("meta"):
        layer = QuantLinear(1 << 17, 1 << 17)
        assert layer(torch.empty(2, 3, 1 << 17)).shape == (2, 3, 1 << 17)
    assert all(tensor.is_meta for tensor in layer.state_dict().values())


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_holds_little_more_than_four_bits_a_weight(dtype):
    layer = random_layer(in_features=512, out_features=512, bias=False, dtype=dtype)
    layer(randn(1, 512, dtype=dtype))
    assert sum(buffer.untyped_storage().nbytes() for buffer in layer.buffers()) * 8 <= 4.3 * 512 * 512
    assert not list(layer.parameters())


def test_a_parametrized_bias_is_used():
    layer, x = random_layer(), randn(3, IN)
    parametrize.register_parametrization(layer, "bias", nn.Softplus())
    assert_layer_is_right(layer, x)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant):
    layer, x = random_layer(dtype=torch.float32), torch.randn(3, IN, requires_grad=True)
    checkpoint(layer, x, use_reentrant=use_reentrant).sum().backward()
    assert_close(x.grad, layer.dequantize().double().sum(0).expand(3, IN))
    assert (layer.bias.grad == 3).all()


def test_one_compiled_graph_serves_every_batch_forward_and_backward(device):
    torch.compiler.reset()
    layer, counter = random_layer(device, dtype=BF16).float(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for lead in ((2, 3), (3, 2), (2, 4)):
        x = torch.randn(*lead, IN, device=device, requires_grad=True)
        with torch.autocast(device, dtype=BF16):
            y, expected = compiled(x), layer(x)
        assert torch.equal(y, expected)
        grad, leaves = torch.randn_like(y), (x, layer.bias)
        torch.testing.assert_close(torch.autograd.grad(y, leaves, grad), torch.autograd.grad(expected, leaves, grad))
    assert counter.frame_count == 1


def test_inductor_compiles_a_model():
    model, x = nn.Sequential(random_layer(), random_layer(in_features=OUT, bits=8)), randn(3, IN)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, fullgraph=True, dynamic=True)(x), model(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(strict):
    layer, file = random_layer(), io.BytesIO()
    program = torch.export.export(layer, (randn(3, IN),), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict)
    torch.export.save(program, file)
    x = randn(5, IN)
    assert torch.equal(torch.export.load(file).module()(x), layer(x))


class TestWeight:
    def test_describes_the_layer_and_follows_casts(self, device):
        layer = random_layer(device, bias=False)
        assert (layer.weight.shape, layer.weight.dtype, layer.weight.device.type) == ((OUT, IN), BF16, device)
        assert layer.half().weight.dtype == torch.float16

    def test_reads_as_the_dequantized_weight(self, device):
        layer = random_layer(device)
        expected = layer.dequantize().to(BF16)
        assert torch.equal(layer.weight[3:9], expected[3:9])
        assert torch.equal(torch.cat([layer.weight.data, expected]), expected.repeat(2, 1))
        assert layer.weight.tolist() == expected.tolist()

    def test_functional_linear_runs_our_kernel(self, device):
        layer, x = random_layer(device), randn(3, IN, device=device)
        assert torch.equal(F.linear(x, layer.weight, layer.bias), layer(x))

    def test_passes_gradients_to_the_other_operand(self):
        layer, x = random_layer(dtype=torch.float32), torch.randn(3, IN, requires_grad=True)
        (x @ layer.weight.T).sum().backward()
        assert_close(x.grad, layer.dequantize().double().sum(0).expand(3, IN))

    @pytest.mark.parametrize(
        "write",
        [
            nn.init.normal_,
            lambda weight: weight.data.mul_(2),
            lambda weight: weight.__setitem__(0, 1),
            lambda weight: setattr(weight, "data", randn(OUT, IN)),
            lambda weight: torch.neg(randn(OUT, IN), out=weight),
        ],
    )
    def test_writes_raise_instead_of_being_lost(self, write):
        with pytest.raises(RuntimeError, match="read-only"):
            write(random_layer().weight)

    def test_compiles(self):
        layer, x = random_layer(), torch.randn(3, IN)
        compiled = torch.compile(lambda x: layer(x.to(layer.weight.dtype)), fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(x), layer(x.to(BF16)))


def test_batch_invariance_reaches_the_backend(monkeypatch):
    asked, run = [], cpu.run
    monkeypatch.setattr(cpu, "run", lambda *arguments: (asked.append(arguments[-2]), run(*arguments)))
    layer, x = QuantLinear.from_float(nn.Linear(IN, OUT)), torch.randn(70, IN)
    layer(x)
    layer.batch_invariant = True
    assert torch.equal(layer(x)[:1], layer(x[:1]))
    assert asked == [False, True, True]


@pytest.mark.parametrize("how", ["eager", "torch.func", "compiled"])
def test_a_layer_made_under_inference_mode_gives_input_gradients(how):
    source, x = nn.Linear(IN, OUT), torch.randn(3, IN, requires_grad=True)
    with torch.inference_mode():
        layer = QuantLinear.from_float(source)
    if how == "torch.func":
        grad = torch.func.grad(lambda x: layer(x).sum())(x)
    else:
        (torch.compile(layer, backend="aot_eager", fullgraph=True) if how == "compiled" else layer)(x).sum().backward()
        grad = x.grad
    assert_close(grad.detach(), layer.dequantize().double().sum(0).expand(3, IN))
