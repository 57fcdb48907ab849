"""The GEMM as registered operators, for tracers and autograd. Arguments arrive checked."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from dqgemm import quant
from dqgemm.gemm import cpu, cuda
from dqgemm.gemm.activations import activation_gradient, output_width
from dqgemm.gemm.autocast import compute_dtype, without_autocast
from dqgemm.quant.header import decode_format, unflatten_weight
from dqgemm.runtime.tracing import needs_operator, refuse_forward_mode


def dense_weight(packed: quant.PackedWeight, dtype: torch.dtype) -> Tensor:
    """[out_features, in_features]. No tracer sees this: `dequantize_op` is for those."""
    if packed.words.is_cuda and dtype in (torch.float16, torch.bfloat16):
        return cuda.dequantize(packed, dtype).contiguous()
    return quant.dequantize(packed).to(dtype).contiguous()


def _dequantize(format: list[int], weight: list[Tensor], dtype: torch.dtype) -> Tensor:
    return dense_weight(unflatten_weight(format, weight), dtype)


dequantize_op = torch.library.custom_op("dqgemm::dequantize", _dequantize, mutates_args=())


@dequantize_op.register_fake
def _empty_weight(format: list[int], weight: list[Tensor], dtype: torch.dtype) -> Tensor:
    decoded = decode_format(format)
    return weight[0].new_empty((decoded.out_features, decoded.in_features), dtype=dtype)


def _linear(
    x: Tensor,
    format: list[int],
    weight: list[Tensor],
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    batch_invariant: bool,
    input_bits: int = 16,
) -> Tensor:
    out = _empty_result(x, format, weight, bias, activation, residual, batch_invariant)
    if out.numel():
        # A compiler may have changed the strides since the call was traced.
        bias, residual = (None if tensor is None else tensor.contiguous() for tensor in (bias, residual))
        backend = cuda if x.is_cuda else cpu
        backend.run(x, unflatten_weight(format, weight), bias, activation, residual, out, batch_invariant, input_bits)
    return out


def _empty_result(
    x: Tensor,
    format: list[int],
    weight: list[Tensor],
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    batch_invariant: bool,
    input_bits: int = 16,
) -> Tensor:
    return x.new_empty((*x.shape[:-1], output_width(decode_format(format).out_features, activation)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.format, weight, bias, ctx.activation, _, *ctx.options = inputs
    # Autograd refuses to save a layer that was made under inference_mode, so such tensors are only referred to.
    layer = (bias, *weight)
    ctx.unsaved = [tensor if tensor is not None and tensor.is_inference() else None for tensor in layer]
    saved = (tensor if unsaved is None else None for tensor, unsaved in zip(layer, ctx.unsaved, strict=True))
    # Only an activation's gradient depends on x. The weight is kept packed.
    ctx.save_for_backward(None if ctx.activation is None else x, *saved)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """Rounding x to 8 bits counts as the identity."""
    x, *saved = ctx.saved_tensors
    bias, *weight = (tensor if unsaved is None else unsaved for tensor, unsaved in zip(saved, ctx.unsaved, strict=True))
    needs_x, _, _, needs_bias, _, needs_residual, *for_options = ctx.needs_input_grad
    dtype = compute_dtype(grad)
    grad_x = grad_bias = None
    grad_y = grad.to(dtype)
    if ctx.activation is not None and (needs_x or needs_bias):
        y = call_linear(x.to(dtype), ctx.format, weight, bias, None, None, *ctx.options)
        grad_y = activation_gradient(grad_y, y, ctx.activation)
    if needs_x:
        dense = (dequantize_op if needs_operator(grad) else _dequantize)(ctx.format, weight, dtype)
        with without_autocast(grad) if torch._C._is_any_autocast_enabled() else nullcontext():
            grad_x = (grad_y @ dense).to(grad.dtype)
    if needs_bias:
        grad_bias = grad_y.reshape(-1, grad_y.shape[-1]).sum(0, dtype=torch.float32).to(bias.dtype)
    return (
        grad_x,
        None,
        [None] * len(weight),
        grad_bias,
        None,
        grad if needs_residual else None,
        *(None for _ in for_options),
    )


def _batched(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
    """vmap's dimension is one more leading dimension."""
    x, format, weight, bias, activation, residual, *options = inputs
    x_dim, _, weight_dims, bias_dim, _, residual_dim, *_ = dims
    if any(dim is not None for dim in (*weight_dims, bias_dim)):
        raise NotImplementedError("dqgemm.linear can be mapped over x and residual, but not over weights or biases")

    def lead(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    residual = None if residual is None else lead(residual, residual_dim)
    return linear_op(lead(x, x_dim), format, weight, bias, activation, residual, *options), 0


linear_op = torch.library.custom_op("dqgemm::linear", _linear, mutates_args=())
linear_op.register_fake(_empty_result)
linear_op.register_autograd(_backward, setup_context=_save)
linear_op.register_vmap(_batched)


class LinearFunction(torch.autograd.Function):
    """The operator's gradient again, for eager mode, where this costs far less host time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = TransformableLinear.forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        grad_x, _, _, *rest = _backward(ctx, *grads)
        return grad_x, None, None, *rest


class TransformableLinear(torch.autograd.Function):
    """The same for torch.func, which needs a `setup_context`. With one, PyTorch inspects a signature at every call."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    backward = staticmethod(LinearFunction.backward)

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        x, _, _, bias, _, residual, *_ = inputs
        return linear_op(*inputs) if needs_operator(x, bias, residual) else _linear(*inputs)


def call_linear(x: Tensor, *inputs: Any) -> Tensor:
    """Run the GEMM so that autograd and any tracer see it."""
    refuse_forward_mode()
    if not is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
        return TransformableLinear.apply(x, *inputs)
    return linear_op(x, *inputs) if needs_operator(x) else LinearFunction.apply(x, *inputs)
