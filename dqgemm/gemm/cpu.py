"""The CPU backend: describes the tensors to the kernel in csrc/cpu."""

import os
from functools import cache

import torch
from torch import Tensor

from dqgemm import _C
from dqgemm.gemm.activations import ACTIVATIONS, is_gated, kernel_function
from dqgemm.quant import PackedWeight, check_packed
from dqgemm.runtime.names import FLOAT_TYPES

_EPILOGUES = {name: (kernel_function(name), is_gated(name)) for name in (None, *ACTIVATIONS)}
_ABSENT = (0, 0, 0, 0)


@cache
def chosen_kernel() -> int:
    """An index into `_C.cpu_kernels()`: the fastest, unless DQGEMM_CPU_KERNEL names another."""
    names, wanted = _C.cpu_kernels(), os.environ.get("DQGEMM_CPU_KERNEL") or "auto"
    if wanted == "auto":
        return 0
    if wanted not in names:
        raise ValueError(f"DQGEMM_CPU_KERNEL is {wanted!r}; on this processor it can be auto, {', '.join(names)}")
    return names.index(wanted)


def run(
    x: Tensor,
    packed: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    """out = activation(x W^T + bias) + residual. It is always batch-invariant, and out's dtype may differ from x's."""
    check_packed(packed)
    form = packed.format
    if x.dim() != 2 and not x.is_contiguous():
        x = x.reshape(-1, form.in_features)
    weight = (
        packed.words.data_ptr(),
        packed.records.data_ptr(),
        0 if packed.columns is None else packed.columns.data_ptr(),
        form.out_features,
        form.in_features,
        form.stored_columns,
        form.records_per_panel,
        form.bits,
        form.record_span,
        FLOAT_TYPES[form.scale_dtype],
        form.has_zeros,
    )
    _C.cpu_linear(
        chosen_kernel(),
        torch.get_num_threads(),
        x.numel() // form.in_features,
        _matrix(x),
        weight,
        _matrix(bias),
        _matrix(residual),
        _matrix(out),
        *_EPILOGUES[activation],
    )


def _matrix(tensor: Tensor | None) -> tuple[int, int, int, int]:
    """Address, dtype, row stride and column stride of a tensor that is 2-D or contiguous."""
    if tensor is None:
        return _ABSENT
    row_stride, column_stride = tensor.stride() if tensor.dim() == 2 else (tensor.size(-1), 1)
    return tensor.data_ptr(), FLOAT_TYPES[tensor.dtype], row_stride, column_stride
