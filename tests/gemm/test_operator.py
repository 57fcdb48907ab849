import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import dqgemm
from dqgemm.gemm import cpu, cuda
from dqgemm.gemm.activations import ACTIVATIONS, output_width
from dqgemm.gemm.operators import dequantize_op, linear_op
from dqgemm.quant import to_device
from dqgemm.quant.header import flatten_weight
from tests.gemm.reference import reference_linear
from tests.layers import BF16, IN, OUT, Wrapped, assert_close, negative_view, randn, random_packed


@pytest.fixture
def no_launches(monkeypatch):
    for backend in (cpu, cuda):
        monkeypatch.setattr(backend, "run", lambda *_: pytest.fail("a kernel was launched"))


def operands(device, activation=None, lead=(5,), dtype=BF16):
    """x, packed, bias and residual."""
    shapes = (*lead, IN), (OUT,), (*lead, output_width(OUT, activation))
    x, bias, residual = (randn(*shape, device=device, dtype=dtype) for shape in shapes)
    return x, random_packed(device), bias, residual


def reference_gradients(grad, x, packed, bias, activation, residual):
    x, bias, residual = (tensor.detach().double().requires_grad_() for tensor in (x, bias, residual))
    y = reference_linear(x, packed, bias, activation, residual)
    return torch.autograd.grad(y, (x, bias, residual), grad.double())


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_epilogues(device, activation):
    x, packed, bias, residual = operands(device, activation)
    y = dqgemm.linear(x, packed, bias, activation=activation, residual=residual)
    assert_close(y, reference_linear(x, packed, bias, activation, residual))


@pytest.mark.parametrize("lead", [(), (1,), (2, 3), (2, 1, 3)])
def test_any_leading_shape(device, lead):
    x, packed, bias, residual = operands(device, lead=lead)
    y = dqgemm.linear(x, packed, bias, residual=residual)
    assert y.is_contiguous()
    assert_close(y, reference_linear(x, packed, bias, None, residual))


@pytest.mark.parametrize("dtype", [torch.float16, BF16, torch.float32])
def test_bias_of_any_float_dtype_and_stride(device, dtype):
    x, packed, _, _ = operands(device)
    bias = randn(2 * OUT + 1, device=device, dtype=dtype)[1::2]
    assert_close(dqgemm.linear(x, packed, bias), reference_linear(x, packed, bias))


RESIDUALS = {
    "padded rows": lambda device: randn(6, OUT + 3, device=device)[:, 1 : OUT + 1],
    "transposed": lambda device: randn(OUT, 6, device=device).T,
    "expanded": lambda device: randn(OUT, device=device).expand(6, OUT),
    "permuted": lambda device: randn(3, 2, OUT, device=device).transpose(0, 1),
}


@pytest.mark.parametrize("layout", RESIDUALS)
def test_residual_of_any_strides(device, layout):
    residual = RESIDUALS[layout](device)
    x, packed, _, _ = operands(device, lead=residual.shape[:-1])
    assert_close(dqgemm.linear(x, packed, residual=residual), reference_linear(x, packed, residual=residual))


@pytest.mark.parametrize("lead", [(0,), (3, 0), (0, 3)])
def test_empty_batches_have_gradients_and_launch_nothing(device, lead, no_launches):
    x, packed, bias, residual = operands(device, "swiglu", lead)
    assert dqgemm.linear(x, packed, bias, activation="swiglu", residual=residual).shape == (*lead, OUT // 2)
    dqgemm.linear(x.requires_grad_(), packed, bias.requires_grad_(), activation="swiglu").sum().backward()
    assert x.grad.shape == x.shape and not bias.grad.any()


def test_meta_tensors_give_a_meta_result(no_launches):
    x, packed, bias, residual = operands("meta", "geglu", (2, 3))
    y = dqgemm.linear(x, packed, bias, activation="geglu", residual=residual)
    assert (y.is_meta, y.shape, y.dtype) == (True, (2, 3, OUT // 2), BF16)
    assert dqgemm.linear(x, packed, activation="geglu", out=residual) is residual


class TestOut:
    @pytest.mark.parametrize(
        "window",
        [
            lambda b: b[1:6, 3 : OUT + 3],
            lambda b: b[:5, : 2 * OUT : 2],
            lambda b: b.view(-1)[1 : 5 * OUT + 1].view(5, -1),
        ],
        ids=["padded rows", "strided columns", "misaligned"],
    )
    def test_writes_its_window_and_nothing_else(self, device, window):
        x, packed, bias, residual = operands(device)
        buffer = torch.full((7, 2 * OUT + 1), math.nan, device=device, dtype=BF16)
        out = window(buffer)
        assert dqgemm.linear(x, packed, bias, residual=residual, out=out) is out
        assert_close(out, reference_linear(x, packed, bias, None, residual))
        assert (~buffer.isnan()).sum() == out.numel()

    def test_may_be_the_residual(self, device):
        x, packed, _, residual = operands(device)
        expected = dqgemm.linear(x, packed, residual=residual)
        assert torch.equal(dqgemm.linear(x, packed, residual=residual, out=residual), expected)

    @pytest.mark.parametrize("shared", ["x", "bias", "residual"])
    def test_may_overlap_an_input(self, device, shared, monkeypatch):
        inputs = dict(zip(("x", "packed", "bias", "residual"), operands(device), strict=True))
        buffer = randn(5 * IN + 8, device=device)
        inputs[shared] = buffer[8 : 8 + inputs[shared].numel()].view_as(inputs[shared])
        expected = dqgemm.linear(**inputs)

        backend = cuda if device == "cuda" else cpu
        run = backend.run

        def poison_then_run(*arguments):
            arguments[5].fill_(math.nan)  # a kernel may write any result before it reads any input
            run(*arguments)

        monkeypatch.setattr(backend, "run", poison_then_run)
        assert torch.equal(dqgemm.linear(**inputs, out=buffer[: 5 * OUT].view(5, OUT)), expected)

    def test_must_not_overlap_itself(self):
        x, packed, _, _ = operands("cpu")
        with pytest.raises(RuntimeError, match="single memory location"):
            dqgemm.linear(x, packed, out=randn(OUT).expand(5, OUT))

    @pytest.mark.parametrize("name", ["x", "bias", "residual", "out"])
    def test_is_refused_when_a_gradient_is_needed(self, name):
        inputs = dict(zip(("x", "packed", "bias", "residual"), operands("cpu"), strict=True), out=randn(5, OUT))
        inputs[name].requires_grad_()
        with pytest.raises(RuntimeError, match="does not support autograd"):
            dqgemm.linear(**inputs)
        with torch.no_grad():
            dqgemm.linear(**inputs)

    def test_autograd_notices_that_a_saved_tensor_was_overwritten(self):
        x, packed, _, saved = operands("cpu")
        loss = (randn(5, OUT).requires_grad_() * saved).sum()
        dqgemm.linear(x, packed, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_works_in_inference_mode(self):
        with torch.inference_mode():
            x, packed, _, out = operands("cpu")
            assert_close(dqgemm.linear(x, packed, out=out), reference_linear(x, packed))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": randn(5, IN + 1)}, ValueError, rf"x must have shape \[\.\.\., {IN}\]"),
        ({"x": randn()}, ValueError, "x must have shape"),
        ({"x": randn(5, IN, dtype=torch.float64)}, TypeError, "but is torch.float64"),
        ({"x": randn(5, IN, dtype=torch.int32)}, TypeError, "but is torch.int32"),
        ({"x": randn(5, IN, device="meta")}, ValueError, "x is on meta, but the weight is on cpu"),
        ({"packed": randn(OUT, IN)}, TypeError, "must come from dqgemm.prepack"),
        ({"bias": randn(OUT - 1)}, ValueError, "bias must have shape"),
        ({"bias": randn(OUT, dtype=torch.float64)}, TypeError, "bias must be"),
        ({"bias": randn(OUT, device="meta")}, ValueError, "bias is on meta"),
        ({"activation": "relu"}, ValueError, "one of silu, .* but is 'relu'"),
        ({"activation": "swiglu", "residual": randn(5, OUT)}, ValueError, "residual must have the result's shape"),
        ({"residual": randn(5, OUT, dtype=torch.float32)}, TypeError, "residual must have x's dtype"),
        ({"residual": randn(5, OUT, device="meta")}, ValueError, "residual is on meta"),
        ({"out": randn(4, OUT)}, ValueError, "out must have the result's shape"),
        ({"out": randn(5, OUT, dtype=torch.float16)}, TypeError, "out must have x's dtype"),
        ({"out": randn(5, OUT, device="meta")}, ValueError, "out is on meta"),
    ],
)
def test_bad_arguments_raise_before_any_launch(change, error, message, no_launches):
    with pytest.raises(error, match=message):
        dqgemm.linear(**{"x": randn(5, IN), "packed": random_packed(), **change})


def test_a_gated_activation_needs_even_rows(no_launches):
    with pytest.raises(ValueError, match="7 rows are odd"):
        dqgemm.linear(randn(5, IN), random_packed(out_features=7), activation="swiglu")


@pytest.mark.gpu
def test_cuda_refuses_float32_and_cpu_tensors(no_launches):
    x, packed, bias, _ = operands("cuda")
    with pytest.raises(TypeError, match="float16 or bfloat16 on CUDA"):
        dqgemm.linear(x.float(), packed)
    with pytest.raises(ValueError, match="the weight is on cpu"):
        dqgemm.linear(x, to_device(packed, "cpu"))
    with pytest.raises(ValueError, match="bias is on cpu"):
        dqgemm.linear(x, packed, bias.cpu())


def test_autocast_casts_x_and_residual_and_gives_float32_gradients(device):
    x, packed, bias, residual = operands(device, dtype=torch.float32)
    leaves = [tensor.requires_grad_() for tensor in (x, bias, residual)]
    with torch.autocast(device, dtype=BF16):
        y = dqgemm.linear(x, packed, bias, residual=residual)
    assert torch.equal(y, dqgemm.linear(x.to(BF16), packed, bias, residual=residual.to(BF16)))
    grad = torch.randn_like(y)
    expected = reference_gradients(grad, x, packed, bias, None, residual)
    for got, wanted in zip(torch.autograd.grad(y, leaves, grad), expected, strict=True):
        assert got.dtype == torch.float32
        assert_close(got.to(BF16), wanted)


class TestGradients:
    @pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
    def test_match_the_reference(self, device, activation):
        dtype = BF16 if device == "cuda" else torch.float32
        x, packed, bias, residual = operands(device, activation, (2, 3), dtype)
        plain = dqgemm.linear(x, packed, bias, activation=activation, residual=residual)
        leaves = [tensor.requires_grad_() for tensor in (x, bias, residual)]
        y = dqgemm.linear(x, packed, bias, activation=activation, residual=residual)
        assert torch.equal(y, plain)
        grad = torch.randn_like(y)
        expected = reference_gradients(grad, x, packed, bias, activation, residual)
        for got, wanted in zip(torch.autograd.grad(y, leaves, grad), expected, strict=True):
            assert_close(got, wanted, roundings=2)

    @pytest.mark.parametrize("only", range(3), ids=["x", "bias", "residual"])
    def test_of_one_input_alone(self, only):
        x, packed, bias, residual = operands("cpu", "swiglu", (), torch.float32)
        leaf = (x, bias, residual)[only].requires_grad_()
        y = dqgemm.linear(x, packed, bias, activation="swiglu", residual=residual)
        y.sum().backward()
        assert_close(leaf.grad, reference_gradients(torch.ones_like(y), x, packed, bias, "swiglu", residual)[only])

    def test_keep_no_float_tensor_alive(self):
        x, packed, _, _ = operands("cpu")
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
            dqgemm.linear(x.requires_grad_(), packed)
        assert saved and not any(tensor.is_floating_point() for tensor in saved)

    def test_second_order(self):
        x, packed, _, _ = operands("cpu", dtype=torch.float32)

        def curvature(function, x):
            (grad,) = torch.autograd.grad(function(x.requires_grad_(), packed).square().sum(), x, create_graph=True)
            return torch.autograd.grad(grad.sum(), x)[0]

        assert_close(curvature(dqgemm.linear, x), curvature(reference_linear, x.double()))

    def test_per_sample_with_torch_func(self):
        x, packed, bias, residual = operands("cpu", "silu", dtype=torch.float32)

        def loss(x):
            return dqgemm.linear(x, packed, bias, activation="silu", residual=residual[0]).sum()

        expected = reference_gradients(torch.ones(5, OUT), x, packed, bias, "silu", residual)[0]
        assert_close(torch.func.vmap(torch.func.grad(loss), in_dims=1)(x.T), expected)

    def test_forward_mode_raises_instead_of_dropping_the_tangent(self):
        x, packed, _, _ = operands("cpu")
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            dqgemm.linear(forward_ad.make_dual(x, x.clone()), packed)


class TestTracing:
    def test_operators_obey_the_rules_of_torch_library(self):
        x, packed, bias, residual = operands("cpu", "swiglu", dtype=torch.float32)
        x, bias, residual = (tensor.requires_grad_() for tensor in (x, bias, residual))
        torch.library.opcheck(linear_op, (x, *flatten_weight(packed), bias, "swiglu", residual, False))
        torch.library.opcheck(dequantize_op, (*flatten_weight(packed), BF16))

    def test_compiles_with_every_option(self, device):
        def step(x, packed, bias, residual):
            dqgemm.linear(x, packed, bias, activation="swiglu", residual=residual, out=residual, batch_invariant=True)
            return residual * 2

        compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
        for rows in (3, 5):
            x, packed, bias, residual = operands(device, "swiglu", (rows,))
            twin = residual.clone()
            assert torch.equal(compiled(x, packed, bias, residual), step(x, packed, bias, twin))
            assert torch.equal(residual, twin)

    @pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
    @pytest.mark.parametrize("trace", [lambda f, x: make_fx(f)(x), torch.jit.trace], ids=["make_fx", "jit"])
    def test_tracers_of_real_tensors_record_the_call(self, trace):
        x, packed, bias, _ = operands("cpu")
        traced = trace(lambda x: dqgemm.linear(x, packed, bias), torch.zeros_like(x))
        assert torch.equal(traced(x), dqgemm.linear(x, packed, bias))

    def test_eager_calls_skip_the_dispatcher(self):
        x, packed, bias, _ = operands("cpu")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            dqgemm.linear(x, packed, bias)
        assert {event.name for event in profile.events()} == {"aten::new_empty", "aten::empty"}


@pytest.mark.parametrize("disguise", [Wrapped, negative_view])
@pytest.mark.parametrize("name", ["x", "bias", "residual", "out"])
def test_tensors_whose_memory_is_not_their_values(device, name, disguise):
    x, packed, bias, residual = operands(device)
    arguments = {"x": x, "bias": bias, "residual": residual, "out": torch.full_like(residual, math.nan)}
    arguments[name] = disguise(arguments[name])
    assert dqgemm.linear(packed=packed, **arguments) is arguments["out"]
    assert_close(arguments["out"].clone(), reference_linear(x, packed, bias, None, residual))


def test_a_subclass_residual_under_autograd(device):
    x, packed, bias, residual = operands(device)
    y = dqgemm.linear(x.requires_grad_(), packed, bias, residual=Wrapped(residual))
    assert_close(y.detach(), reference_linear(x.detach(), packed, bias, None, residual))


@pytest.mark.parametrize("name", ["x", "bias", "residual"])
def test_numpy_arrays_are_refused(name):
    x, packed, bias, residual = operands("cpu", dtype=torch.float32)
    arguments = {"x": x, "bias": bias, "residual": residual}
    with pytest.raises(TypeError, match=f"{name} must be a torch.Tensor, but is a ndarray"):
        dqgemm.linear(packed=packed, **arguments | {name: arguments[name].numpy()})
