"""The CPU backend: describes the tensors to the kernel in csrc/cpu."""

import os
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from dqgemm import _C
from dqgemm.gemm.activations import ACTIVATIONS, is_gated, kernel_function
from dqgemm.quant import PackedWeight, WeightFormat, check_packed, dequantize
from dqgemm.quant.layout import CHUNK_COLUMNS, PANEL_ROWS
from dqgemm.runtime.names import FLOAT_TYPES

_EPILOGUES = {name: (kernel_function(name), is_gated(name)) for name in (None, *ACTIVATIONS)}
_FORMATS = {name: index for index, name in enumerate(_C.cpu_formats())}
_ABSENT = (0, 0, 0, 0)


@cache
def chosen_kernel() -> int:
    """An index into `_C.cpu_kernels()`: the first, unless DQGEMM_CPU_KERNEL names another."""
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
    input_bits: int = 16,
) -> None:
    """out = activation(x W^T + bias) + residual. It is batch-invariant, never rounds x, and takes any dtype of out."""
    check_packed(packed)
    in_features = packed.format.in_features
    if x.dim() != 2 and not x.is_contiguous():
        x = x.reshape(-1, in_features)
    if packed.format.weight_type in _FORMATS:
        format, weight = _FORMATS[packed.format.weight_type], _packed_fields(packed)
    else:  # correct for any format, but far slower than a reader in csrc/cpu/formats
        dense = _padded(dequantize(packed))
        format, weight = _FORMATS["dense"], _dense_fields(dense, packed.format)
    _C.cpu_linear(
        chosen_kernel(),
        format,
        torch.get_num_threads(),
        x.numel() // in_features,
        matrix_fields(x),
        weight,
        matrix_fields(bias),
        matrix_fields(residual),
        matrix_fields(out),
        *_EPILOGUES[activation],
    )


def _packed_fields(packed: PackedWeight) -> tuple[int, ...]:
    """`Weight` in csrc/cpu/operands.h."""
    format, (_, records_per_panel, record_bytes) = packed.format, packed.records.shape
    return (
        packed.words.data_ptr(),
        packed.records.data_ptr(),
        0 if packed.columns is None else packed.columns.data_ptr(),
        format.out_features,
        format.in_features,
        format.stored_columns,
        records_per_panel,
        record_bytes,
        format.bits,
        format.record_span,
        FLOAT_TYPES[format.scale_dtype],
        format.has_zeros,
    )


def _dense_fields(dense: Tensor, format: WeightFormat) -> tuple[int, ...]:
    """The same for float32 weights, which have no records and are in the inputs' order."""
    return dense.data_ptr(), 0, 0, format.out_features, format.in_features, dense.shape[1], 0, 0, 32, 0, 0, False


def _padded(weight: Tensor) -> Tensor:
    rows, columns = weight.shape
    return pad(weight, (0, -columns % CHUNK_COLUMNS, 0, -rows % PANEL_ROWS))


def matrix_fields(tensor: Tensor | None) -> tuple[int, int, int, int]:
    """Address, dtype, row stride and column stride of a tensor that is 2-D or contiguous."""
    if tensor is None:
        return _ABSENT
    row_stride, column_stride = tensor.stride() if tensor.dim() == 2 else (tensor.size(-1), 1)
    return tensor.data_ptr(), FLOAT_TYPES[tensor.dtype], row_stride, column_stride
