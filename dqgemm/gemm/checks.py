"""Argument checks. They read no tensor values, and so never wait for the GPU."""

import math

import torch
from torch import Tensor

from dqgemm.gemm.activations import ACTIVATIONS, PLAIN_GATE, Gate, output_width
from dqgemm.quant.layout import FLOAT_DTYPES, HALF_DTYPES


def check_input_bits(input_bits: int) -> int:
    if not isinstance(input_bits, int) or input_bits not in (8, 16):
        raise ValueError(f"input_bits must be 8 or 16, not {input_bits!r}")
    return input_bits


def check_input(x: Tensor, in_features: int, device: torch.device) -> list[int]:
    """Check x against the weight that will multiply it, and return its shape."""
    if not isinstance(x, Tensor):
        raise _not_a_tensor("x", x)
    shape = [*x.shape]
    if not shape or shape[-1] != in_features:
        raise ValueError(f"x must have shape [..., {in_features}], but has {shape}")
    if x.device != device:
        raise ValueError(f"x is on {x.device}, but the weight is on {device}")
    if x.is_cuda:
        if x.dtype not in HALF_DTYPES:
            raise TypeError(
                f"x must be float16 or bfloat16 on CUDA, but is {x.dtype}: cast the model, or use torch.autocast"
            )
    elif not (x.is_cpu or x.is_meta):
        raise ValueError(f"dqgemm runs on CPU and CUDA devices, but x is on {x.device}")
    elif x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x must be float16, bfloat16 or float32, but is {x.dtype}")
    return shape


def check_bias(bias: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(bias, Tensor):
        raise _not_a_tensor("bias", bias)
    if bias.shape != shape:
        raise ValueError(f"bias must have shape {[*shape]}, but has {[*bias.shape]}")
    if bias.dtype not in FLOAT_DTYPES:
        raise TypeError(f"bias must be float16, bfloat16 or float32, but is {bias.dtype}")
    if bias.device != device:
        raise ValueError(f"bias is on {bias.device}, but the weight is on {device}")


def check_activation(activation: str, out_features: int) -> int:
    """Check that the activation suits the weight, and return the width of its result."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}, but is {activation!r}")
    if out_features % 2 and ACTIVATIONS[activation].gated:
        raise ValueError(f"{activation} needs a weight of [gate; up] rows, but its {out_features} rows are odd")
    return output_width(out_features, activation)


def check_like_result(name: str, tensor: Tensor, shape: list[int], x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise _not_a_tensor(name, tensor)
    if [*tensor.shape] != shape:
        raise ValueError(f"{name} must have the result's shape {shape}, but has {[*tensor.shape]}")
    if tensor.dtype != x.dtype:
        raise TypeError(f"{name} must have x's dtype {x.dtype}, but has {tensor.dtype}")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")


def check_experts_activation(activation: str, gate: Gate = PLAIN_GATE) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"the experts' activation must be one of {', '.join(ACTIVATIONS)}, but is {activation!r}")
    if gate != PLAIN_GATE and not ACTIVATIONS[activation].gated:
        raise ValueError(f"{activation} has no gate, so it cannot take {gate}")
    if gate.slope != 1 and activation != "swiglu":
        raise ValueError(f"only swiglu takes a slope, but the activation is {activation}")
    if not (gate.slope > 0 and gate.up_limit >= 0) or any(map(math.isnan, gate)):
        raise ValueError(f"a gate needs a positive slope, an up_limit of at least 0 and no NaN, but is {gate}")


def check_routing(x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> None:
    for name, tensor in (("top_k_index", top_k_index), ("top_k_weights", top_k_weights)):
        if not isinstance(tensor, Tensor):
            raise _not_a_tensor(name, tensor)
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")
    if top_k_index.dim() != x.dim() or top_k_index.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"top_k_index must have a row for each token of x {[*x.shape]}, but has shape {[*top_k_index.shape]}"
        )
    if top_k_weights.shape != top_k_index.shape:
        raise ValueError(
            f"top_k_weights must have top_k_index's shape {[*top_k_index.shape]}, but has {[*top_k_weights.shape]}"
        )
    if top_k_index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"top_k_index must be int32 or int64, but is {top_k_index.dtype}")
    if top_k_weights.dtype not in FLOAT_DTYPES:
        raise TypeError(f"top_k_weights must be float16, bfloat16 or float32, but is {top_k_weights.dtype}")


def _not_a_tensor(name: str, value: object) -> TypeError:
    return TypeError(f"{name} must be a torch.Tensor, but is a {type(value).__name__}")
