"""`dqgemm.linear`. A decode step is bound by host time, so the eager path here avoids every needless call."""

from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd.graph import increment_version

from dqgemm.gemm import cpu, cuda
from dqgemm.gemm.autocast import autocast
from dqgemm.gemm.checks import check_activation, check_bias, check_input, check_input_bits, check_like_result
from dqgemm.gemm.operators import call_linear
from dqgemm.quant import PackedWeight
from dqgemm.quant.header import flatten_weight
from dqgemm.runtime.tracing import needs_operator


def linear(
    x: Tensor,
    packed: PackedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    input_bits: int = 16,
) -> Tensor:
    """activation(x @ W.T + bias) + residual, accumulated in float32 and rounded once to x's dtype.

    Args:
        x: [..., in_features] with any strides; float16 or bfloat16, or float32 on the CPU.
        packed: W, from `prepack`, on x's device.
        bias: [out_features], in any of those three dtypes.
        activation: "silu", "gelu", "gelu_tanh" or "relu2"; or, for a weight of [gate; up] rows, "swiglu", "geglu"
            or "geglu_tanh", whose result is half as wide.
        residual: of the result's shape and dtype.
        out: receives the result. It may share memory with x or residual, and cannot be used with autograd.
        batch_invariant: make each row's bits independent of the rest of the batch.
        input_bits: 8 allows a GPU to round x to 8 bits, which it does only where that is faster.
    """
    if not isinstance(packed, PackedWeight):
        raise TypeError(f"packed must come from dqgemm.prepack, but is a {type(packed).__name__}")
    if input_bits != 16:
        check_input_bits(input_bits)
    if _is_any_autocast_enabled() and out is None:
        x, residual = autocast(x), None if residual is None else autocast(residual)

    format, device = packed.format, packed.words.device
    shape = check_input(x, format.in_features, device)
    out_features = format.out_features
    shape[-1] = out_features if activation is None else check_activation(activation, out_features)
    if bias is not None:
        check_bias(bias, (out_features,), device)
        bias = bias.contiguous()
    if residual is not None:
        check_like_result("residual", residual, shape, x)
    needs_grad = is_grad_enabled() and (
        x.requires_grad
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    )
    if out is not None:
        check_like_result("out", out, shape, x)
        if needs_grad or (is_grad_enabled() and out.requires_grad):
            raise RuntimeError("out= does not support autograd, but an argument requires grad: use torch.no_grad()")

    if needs_grad or needs_operator(x, bias, residual, out):
        result = call_linear(x, *flatten_weight(packed), bias, activation, residual, batch_invariant, input_bits)
        return result if out is None else out.copy_(result)

    if residual is not None and not _has_dense_rows(residual):
        residual = residual.contiguous()
    result = out if out is not None and _is_writable(out, x, bias, residual) else x.new_empty(*shape)
    if 0 not in shape:
        (cuda if x.is_cuda else cpu).run(x, packed, bias, activation, residual, result, batch_invariant, input_bits)
    if out is None:
        return result
    if result is not out:
        return out.copy_(result)
    increment_version(out)  # so that autograd notices if it had saved the old values
    return out


def _has_dense_rows(tensor: Tensor) -> bool:
    """Whether a backend can address this result or residual as it is."""
    return tensor.is_contiguous() or (
        tensor.dim() == 2 and tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]
    )


def _is_writable(out: Tensor, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> bool:
    """Whether a kernel may write to out while it still reads the others."""
    if not _has_dense_rows(out) or _overlap(out, x) or (bias is not None and _overlap(out, bias)):
        return False
    # An element of the residual is read only by the thread that writes the same element of the result.
    return residual is None or residual is out or not _overlap(out, residual)


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < _end(b) and b.data_ptr() < _end(a)


def _end(tensor: Tensor) -> int:
    """The address just past the tensor's last element."""
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
