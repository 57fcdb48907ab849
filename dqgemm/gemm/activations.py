"""The activations that a GEMM can apply to its result, and what each one means."""

import math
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
    "relu2": lambda y: F.relu(y).square(),
}

_GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "relu2": lambda grad, y: 2 * grad * F.relu(y),
}


class Activation(NamedTuple):
    function: str  # a key of FUNCTIONS
    gated: bool  # the weight is [gate; up], and the result is function(gate) * up: half as wide


ACTIVATIONS = {
    "silu": Activation("silu", gated=False),
    "gelu": Activation("gelu", gated=False),
    "gelu_tanh": Activation("gelu_tanh", gated=False),
    "relu2": Activation("relu2", gated=False),
    "swiglu": Activation("silu", gated=True),
    "geglu": Activation("gelu", gated=True),
    "geglu_tanh": Activation("gelu_tanh", gated=True),
}


class Gate(NamedTuple):
    """How some mixtures depart from function(gate) * up. They compute

    min(function(min(gate, input_limit)), output_limit) * (clamp(up, -up_limit, up_limit) + up_offset)
    """

    input_limit: float = math.inf
    output_limit: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0
    slope: float = 1.0  # for SiLU only, which becomes gate * sigmoid(slope * gate)


PLAIN_GATE = Gate()


def kernel_function(activation: str | None) -> int:
    """The number by which kernels know the activation's function."""
    return _C.Activation.__members__[ACTIVATIONS[activation].function if activation else "none"].value


def is_gated(activation: str | None) -> bool:
    return activation is not None and ACTIVATIONS[activation].gated


def output_width(out_features: int, activation: str | None) -> int:
    return out_features // 2 if is_gated(activation) else out_features


def activate(y: Tensor, activation: str | None, gate: Gate = PLAIN_GATE) -> Tensor:
    """Apply an activation along the last dimension, in plain PyTorch."""
    if activation is None:
        return y
    function, gated = ACTIVATIONS[activation]
    if not gated:
        return FUNCTIONS[function](y)
    opening, up = _gate_factors(y, function, gate)
    return opening * up


def activation_gradient(grad: Tensor, y: Tensor, activation: str, gate: Gate = PLAIN_GATE) -> Tensor:
    """The gradient of y, given that of activate(y, activation, gate)."""
    function, gated = ACTIVATIONS[activation]
    if not gated:
        return _GRADIENTS[function](grad, y)
    (gate_sums, up_sums), (opening, up) = y.chunk(2, dim=-1), _gate_factors(y, function, gate)
    if gate == PLAIN_GATE:
        return torch.cat([_GRADIENTS[function](grad * up, gate_sums), grad * opening], dim=-1)
    is_free = (gate_sums <= gate.input_limit) & (opening < gate.output_limit)
    grad_gate = _GRADIENTS[function](grad * up, gate_sums * gate.slope) * is_free
    return torch.cat([grad_gate, grad * opening * (up_sums.abs() <= gate.up_limit)], dim=-1)


def _gate_factors(y: Tensor, function: str, gate: Gate) -> tuple[Tensor, Tensor]:
    gate_sums, up = y.chunk(2, dim=-1)
    if gate == PLAIN_GATE:
        return FUNCTIONS[function](gate_sums), up
    opening = FUNCTIONS[function](gate_sums.clamp(max=gate.input_limit) * gate.slope) / gate.slope
    return opening.clamp(max=gate.output_limit), up.clamp(-gate.up_limit, gate.up_limit) + gate.up_offset
