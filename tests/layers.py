"""Small weights and layers for the tests of the Python interface. One shape and format keep GPU compiles few."""

import os

import pytest
import torch
from torch import nn

import dqgemm
from tests.gemm.reference import reference_linear

IN, OUT = 200, 72  # neither fills a tile or a group
BF16 = torch.bfloat16


def randn(*shape, device="cpu", dtype=BF16):
    return torch.randn(shape).to(device, dtype)


def random_packed(device="cpu", out_features=OUT, in_features=IN):
    weight = torch.randn(out_features, in_features) / in_features**0.5
    return dqgemm.prepack(dqgemm.quantize(weight.to(device, BF16)))


def random_layer(device="cpu", in_features=IN, out_features=OUT, bias=True, dtype=BF16, **format):
    linear = nn.Linear(in_features, out_features, bias).to(device, dtype)
    return dqgemm.QuantLinear.from_float(linear, **format)


def assert_close(got, expected, roundings=1):
    """Each element is within an ulp, plus the noise of rounding every weight to got's dtype."""
    eps = max(torch.finfo(got.dtype).eps, 2.5e-6) * roundings
    expected = expected.detach().double().to(got.device)
    typical = expected.square().mean().sqrt().item()
    torch.testing.assert_close(got.detach().double(), expected, rtol=eps, atol=4 * eps * typical)


def assert_layer_is_right(layer, x):
    y = layer(x)
    assert y.dtype == x.dtype
    assert_close(y, reference_linear(x, layer.packed, layer.bias))


def assert_same_state(a, b):
    assert a.keys() == b.keys()
    for key in a:
        assert a[key].dtype == b[key].dtype and torch.equal(a[key].cpu(), b[key].cpu()), key


def snapshot(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


def captured(function):
    """A CUDA graph of `function`, and the tensor that each replay fills."""
    function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def from_hub(loader, name, **options):
    try:
        return loader.from_pretrained(name, **options)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot load {name}: {error}")


def float_twin(original, quantized):
    """Give `original` the dequantized weights of its quantized copy."""
    for name, layer in quantized.named_modules():
        if isinstance(layer, dqgemm.QuantLinear):
            twin, weight = original.get_submodule(name), layer.dequantize()
            twin.weight.data.copy_(weight if isinstance(twin, nn.Linear) else weight.T)
    return original


class Wrapped(torch.Tensor):
    """Like the result of an asynchronous collective, it has no memory of its own."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = torch.utils._pytree.tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        return func(*args, **kwargs)


def negative_view(tensor):
    """The same values, over memory that holds the other sign."""
    return torch._neg_view(-tensor)
