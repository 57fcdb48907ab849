"""The activations that a GEMM can apply to its result, and what each one means."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm import _C

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}

_GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


class Activation(NamedTuple):
    function: str  # a key of FUNCTIONS
    gated: bool  # the weight is [gate; up], and the result is function(gate) * up: half as wide


ACTIVATIONS = {
    "silu": Activation("silu", gated=False),
    "gelu": Activation("gelu", gated=False),
    "gelu_tanh": Activation("gelu_tanh", gated=False),
    "swiglu": Activation("silu", gated=True),
    "geglu": Activation("gelu", gated=True),
    "geglu_tanh": Activation("gelu_tanh", gated=True),
}


def kernel_function(activation: str | None) -> int:
    """The number by which kernels know the activation's function."""
    return _C.Activation.__members__[ACTIVATIONS[activation].function if activation else "none"].value


def is_gated(activation: str | None) -> bool:
    return activation is not None and ACTIVATIONS[activation].gated


def output_width(out_features: int, activation: str | None) -> int:
    return out_features // 2 if is_gated(activation) else out_features


def activate(y: Tensor, activation: str | None) -> Tensor:
    """Apply an activation along the last dimension, in plain PyTorch."""
    if activation is None:
        return y
    function, gated = ACTIVATIONS[activation]
    if not gated:
        return FUNCTIONS[function](y)
    gate, up = y.chunk(2, dim=-1)
    return FUNCTIONS[function](gate) * up


def activation_gradient(grad: Tensor, y: Tensor, activation: str) -> Tensor:
    """The gradient of y, given that of activate(y, activation)."""
    function, gated = ACTIVATIONS[activation]
    if not gated:
        return _GRADIENTS[function](grad, y)
    gate, up = y.chunk(2, dim=-1)
    return torch.cat([_GRADIENTS[function](grad * up, gate), grad * FUNCTIONS[function](gate)], dim=-1)
