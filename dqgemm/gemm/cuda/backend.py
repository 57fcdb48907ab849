"""The GEMM on NVIDIA GPUs. Everything is decided once for each signature; a warm call looks it up and launches."""

from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm.gemm.activations import ACTIVATIONS, activate
from dqgemm.gemm.cuda.arguments import Gather
from dqgemm.gemm.cuda.plan import plan
from dqgemm.gemm.cuda.problem import Gemm, Operands
from dqgemm.gemm.cuda.rounding import bind_rounding, rounded_bytes, rounded_if_faster
from dqgemm.gemm.cuda.tile import Launcher
from dqgemm.gemm.cuda.variants import GATHER, layer_kernels
from dqgemm.quant import PackedWeight, WeightFormat, check_packed
from dqgemm.quant.layout import PANEL_ROWS
from dqgemm.runtime import (
    bind_kernel,
    ceil_div,
    compile_ahead,
    compiles_ahead,
    current_stream,
    device_facts,
    plan_cache,
    wants_multistage,
)

GATHER_THREADS = 512
MOST_INVARIANT_TOKENS = 4096
MAX_CHECKED = 1 << 16

_checked: set[tuple[object, ...]] = set()


class Prepared(NamedTuple):
    copy_x: Launcher | None  # gathers or rounds activations that the GEMM does not take as they are
    copy_bytes: int
    gemm: Launcher


def weight_pointers(packed: PackedWeight) -> tuple[int, int, int]:
    """Of words, records and exponent. The tensors at these addresses are checked when they are first seen."""
    format, words, records, exponent, columns, _ = packed
    pointers = (words.data_ptr(), records.data_ptr(), exponent.data_ptr())
    identity = (format, pointers, words.shape, records.shape, columns is not None and columns.data_ptr())
    if identity not in _checked:
        check_packed(packed)
        if len(_checked) >= MAX_CHECKED:
            _checked.clear()
        _checked.add(identity)
    return pointers


def as_rows(x: Tensor, columns: int) -> tuple[Tensor, int]:
    """x, or a copy, as rows of adjacent elements; and the distance between rows."""
    if x.is_contiguous():
        return x, columns
    rows = x.reshape(-1, columns)
    if rows.stride(1) == 1 and rows.stride(0) >= columns:
        return rows, rows.stride(0)
    return rows.contiguous(), columns


def run(
    x: Tensor,
    packed: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out: Tensor,
    batch_invariant: bool,
    input_bits: int = 16,
    spread: bool = False,
) -> None:
    """Writes activation(x W^T + bias) + residual to out. The caller has checked the arguments."""
    format, columns = packed.format, packed.columns
    if activation is not None and ACTIVATIONS[activation].gated and format.out_features % (2 * PANEL_ROWS):
        return _run_ragged_gate(x, packed, bias, activation, residual, out, batch_invariant, input_bits)
    if batch_invariant and x.numel() > MOST_INVARIANT_TOKENS * format.in_features:
        return _run_in_slices(x, packed, bias, activation, residual, out)
    words, records, exponent = weight_pointers(packed)
    x, x_stride = as_rows(x, format.in_features)
    index, tokens = x.get_device(), x.numel() // format.in_features
    x_pointer, out_pointer = x.data_ptr(), out.data_ptr()
    residual_pointer = 0 if residual is None else residual.data_ptr()
    copy_x, copy_bytes, gemm = _prepare(
        format,
        index,
        tokens,
        x.dtype,
        x_stride,
        columns is not None or x_pointer % 16 > 0,
        None if bias is None else bias.dtype,
        activation,
        None if residual is None or residual.is_contiguous() else residual.stride(0),
        None if out.is_contiguous() else out.stride(0),
        out.dtype,
        (out_pointer | residual_pointer) % 16 == 0,
        batch_invariant,
        16 if batch_invariant else input_bits,  # whether rounding is faster depends on the batch
        spread,
    )
    stream = current_stream(index)
    if copy_x:
        copy = x.new_empty(copy_bytes, dtype=torch.uint8)
        copy_x(stream, x_pointer, 0 if columns is None else columns.data_ptr(), copy.data_ptr())
        x_pointer = copy.data_ptr()
    bias_pointer = 0 if bias is None else bias.data_ptr()
    gemm(stream, x_pointer, words, records, exponent, bias_pointer, residual_pointer, out_pointer, 0, 0)


def _run_in_slices(
    x: Tensor, packed: PackedWeight, bias: Tensor | None, activation: str | None, residual: Tensor | None, out: Tensor
) -> None:
    """An invariant order may split K at any batch size, and the workspace for that must not grow with the batch."""
    x, out = x.reshape(-1, x.shape[-1]), out.view(-1, out.shape[-1])
    for start in range(0, len(x), MOST_INVARIANT_TOKENS):
        rows = slice(start, start + MOST_INVARIANT_TOKENS)
        run(
            x[rows],
            packed,
            bias,
            activation,
            None if residual is None else residual.view(out.shape)[rows],
            out[rows],
            True,
        )


def _run_ragged_gate(
    x: Tensor,
    packed: PackedWeight,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
    out: Tensor,
    batch_invariant: bool,
    input_bits: int,
) -> None:
    """The up rows start inside a panel, where no tile can pair them with their gates: gate the float32 sums after."""
    sums = x.new_empty((*out.shape[:-1], packed.format.out_features), dtype=torch.float32)
    run(x, packed, bias, None, None, sums, batch_invariant, input_bits)
    gated = activate(sums, activation)
    out.copy_(gated if residual is None else gated.add_(residual))


@plan_cache
def _prepare(
    format: WeightFormat,
    index: int,
    tokens: int,
    dtype: torch.dtype,
    x_stride: int,
    must_gather: bool,
    bias_dtype: torch.dtype | None,
    activation: str | None,
    residual_stride: int | None,
    out_stride: int | None,
    out_dtype: torch.dtype,
    aligned_pointers: bool,
    batch_invariant: bool,
    input_bits: int,
    spread: bool,
) -> Prepared:
    _compile_ahead(format, dtype, activation, input_bits, index)
    gemm = Gemm(format, dtype, tokens, activation)
    strides = (residual_stride or gemm.width, out_stride or gemm.width)
    aligned = aligned_pointers and out_dtype == dtype and all(n % 8 == 0 for n in (gemm.width, *strides))
    planned = gemm._replace(tokens=ceil_div(tokens, 8) * 8, aligned_output=aligned)  # fewer plans to make
    if input_bits == 8:
        (planned,) = rounded_if_faster((planned,), device_facts(index), wants_multistage())
    chosen = plan(planned, device_facts(index), wants_multistage(), batch_invariant)
    gemm = planned._replace(tokens=tokens)

    copy_x, copy_bytes = None, 0
    if gemm.rounded_to:
        copy_x, copy_bytes = bind_rounding(gemm, x_stride, index), rounded_bytes(gemm)
    elif must_gather or x_stride % 8 or format.in_features % 8:  # loads take whole vectors of 16 bytes
        copy_x, copy_bytes = _bind_gather(format, tokens, x_stride, index), 2 * tokens * format.stored_columns
    x_layout = (format.stored_columns,) * 2 if copy_x else (format.in_features, x_stride)
    operands = Operands(*x_layout, *strides, bias_dtype or dtype, out_dtype != dtype, spread)
    return Prepared(copy_x, copy_bytes, chosen.bind(gemm, operands, index))


@plan_cache
def _compile_ahead(
    format: WeightFormat, dtype: torch.dtype, activation: str | None, input_bits: int, index: int
) -> None:
    """A layer's first call starts on the kernels for its other batch sizes."""
    if compiles_ahead():
        device = device_facts(index)
        compile_ahead(layer_kernels(format, dtype, device, (activation,), wants_multistage(), input_bits), device.arch)


def _bind_gather(format: WeightFormat, tokens: int, x_stride: int, index: int) -> Launcher:
    row_bytes = ceil_div(format.in_features, 8) * 16
    staged = row_bytes <= device_facts(index).shared_per_block
    arguments = Gather(
        x_stride=x_stride, in_features=format.in_features, out_vectors=format.stored_columns // 8, staged=staged
    )
    return bind_kernel(GATHER, index, (tokens, 1), GATHER_THREADS, arguments, row_bytes if staged else 0)
