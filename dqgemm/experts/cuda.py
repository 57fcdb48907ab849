"""Mixture of experts on NVIDIA GPUs: sort the tokens, two grouped GEMMs, and a weighted sum, chained on one stream.

A lone token needs no sorting: each of its choices is a tile, and all of them read its row where it lies.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm.experts.kernels import DISPATCH, Combine, Dispatch, combine_kernel
from dqgemm.experts.mixture import Mixture
from dqgemm.gemm.activations import PLAIN_GATE, Gate
from dqgemm.gemm.cuda import resident
from dqgemm.gemm.cuda.arguments import ChoiceFormat
from dqgemm.gemm.cuda.backend import as_rows, weight_pointers
from dqgemm.gemm.cuda.plan import candidates, plan_experts
from dqgemm.gemm.cuda.problem import Gemm, Operands
from dqgemm.gemm.cuda.rounding import (
    bind_rounding,
    rounded_bytes,
    rounded_if_faster,
    rounded_type,
    rounding_kernel,
    scales_per_token,
)
from dqgemm.gemm.cuda.tile import GemmPlan, Launcher
from dqgemm.gemm.cuda.variants import dequantize_kernel
from dqgemm.quant import WeightFormat
from dqgemm.quant.layout import PANEL_ROWS
from dqgemm.runtime import (
    Device,
    Kernel,
    bind_kernel,
    ceil_div,
    compile_ahead,
    compiles_ahead,
    current_stream,
    device_facts,
    plan_cache,
    wants_multistage,
)
from dqgemm.runtime.names import FLOAT_TYPES

DISPATCH_THREADS = 512
COMBINE_THREADS = 128
ROUTE_BYTES = 16
ALIGNMENT = 256
LIKELY_TOKENS_EACH = (0.05, 0.5, 4, 16, 64)  # for each expert, on average
ANY_TILE_TOKENS = 256  # with so many for each expert, every tile is a candidate


class MixtureFormat(NamedTuple):
    """A Mixture without its tensors."""

    gate_up: WeightFormat
    down: WeightFormat
    experts: int
    activation: str
    gate: Gate
    bias_dtypes: tuple[torch.dtype, ...]
    weights_on_input: bool
    input_bits: int

    @classmethod
    def of(cls, mixture: Mixture) -> "MixtureFormat":
        gate_up, down, activation, gate, *_, weights_on_input, input_bits = mixture
        dtypes = tuple(torch.float32 if bias is None else bias.dtype for bias in mixture.biases)
        return cls(
            gate_up.format, down.format, mixture.num_experts, activation, gate, dtypes, weights_on_input, input_bits
        )

    def gemms(self, dtype: torch.dtype, pairs: int) -> tuple[Gemm, Gemm]:
        """For so many pairs of a token and one of its experts."""

        def grouped(stacked: WeightFormat, activation: str | None) -> Gemm:
            one = stacked._replace(out_features=stacked.out_features // self.experts)
            return Gemm(one, dtype, pairs, activation, experts=self.experts)

        first = grouped(self.gate_up, self.activation)._replace(has_plain_gate=self.gate == PLAIN_GATE)
        return first, grouped(self.down, None)._replace(aligned_output=False)  # its results are float32


class Activations(NamedTuple):
    """All that depends on whether the GEMMs' inputs are rounded to 8 bits."""

    # The rows that dispatch reads and writes. It counts 16-bit elements, so two 8-bit codes are one.
    x_stride: int
    x_columns: int
    sorted_columns: int
    token_scales: int

    hidden_columns: int  # that the second GEMM reads
    wide_results: bool  # they are float32
    sizes: tuple[int, ...]  # bytes of the rounded x, the sorted x, the hidden rows, those rounded, and the results
    round_x: Launcher | None = None
    round_hidden: Launcher | None = None

    @classmethod
    def plain(cls, first: Gemm, second: Gemm, x_stride: int) -> "Activations":
        rows, columns = first.tokens, first.format.stored_columns
        return cls(
            x_stride=x_stride,
            x_columns=first.format.in_features,
            sorted_columns=columns,
            token_scales=0,
            hidden_columns=first.width,
            wide_results=True,
            sizes=(0, rows * columns * 2, rows * first.width * 2, 0, rows * second.width * 4),
        )

    @classmethod
    def rounded(cls, first: Gemm, second: Gemm, x_stride: int, tokens: int, index: int) -> "Activations":
        rows, columns, unsorted = first.tokens, first.format.stored_columns // 2, first._replace(tokens=tokens)
        hidden_bytes, result_bytes = rows * first.width * 2, rows * second.width * 2
        return cls(
            x_stride=columns,
            x_columns=columns,
            sorted_columns=columns,
            token_scales=scales_per_token(first),
            hidden_columns=second.format.stored_columns,
            wide_results=False,
            sizes=(rounded_bytes(unsorted), rounded_bytes(first), hidden_bytes, rounded_bytes(second), result_bytes),
            round_x=bind_rounding(unsorted, x_stride, index),
            round_hidden=bind_rounding(second, first.width, index),
        )


class Prepared(NamedTuple):
    round_x: Launcher | None
    dispatch: Launcher | None
    gate_up: Launcher
    round_hidden: Launcher | None
    down: Launcher
    combine: Launcher
    offsets: list[int]  # of the parts of the scratch buffer, and of its end


def run(
    x: Tensor, mixture: Mixture, top_k_index: Tensor, top_k_weights: Tensor, residual: Tensor | None = None
) -> Tensor:
    """Each token's weighted sum of its experts. The caller has checked the arguments.

    A Decoder passes its Router's results, and a contiguous `residual` to which the sum is added in place.
    """
    first, second = weight_pointers(mixture.gate_up), weight_pointers(mixture.down)
    biases = [None if bias is None else bias.contiguous() for bias in mixture.biases]
    first_bias, second_bias = (0 if bias is None else bias.data_ptr() for bias in biases)
    rows, x_stride = as_rows(x, x.shape[1])
    index, x_pointer, choices = x.get_device(), rows.data_ptr(), top_k_index.data_ptr()
    layout = (*top_k_index.shape, x_stride, x_pointer % 16 == 0, x.dtype, top_k_index.dtype, top_k_weights.dtype)
    steps = prepare(MixtureFormat.of(mixture), *layout, index)
    scratch, out = (
        x.new_empty(steps.offsets[-1], dtype=torch.uint8),
        x.new_empty(x.shape) if residual is None else residual,
    )
    stream, start, weights = current_stream(index), scratch.data_ptr(), top_k_weights.data_ptr()
    input_weights, output_weights = (weights, 0) if mixture.weights_on_input else (0, weights)
    rounded_x, sorted_x, hidden, rounded_hidden, results, places, routes, _ = (start + at for at in steps.offsets)
    if steps.round_x:
        steps.round_x(stream, x_pointer, 0, rounded_x)
        x_pointer = rounded_x
    if steps.dispatch:
        steps.dispatch(stream, x_pointer, choices, input_weights, sorted_x, places, routes)
    else:
        sorted_x, places, routes = x_pointer, 0, choices
    steps.gate_up(stream, sorted_x, *first, first_bias, 0, hidden, routes, 0)
    if (
        residual is not None
        and not steps.dispatch
        and ends_resident(mixture, top_k_index.size(1), x.dtype, device_facts(index))
    ):
        resident.add_experts(hidden, mixture.down, mixture.num_experts, top_k_index, top_k_weights, residual)
        return residual
    if steps.round_hidden:
        steps.round_hidden(stream, hidden, 0, rounded_hidden)
        hidden = rounded_hidden
    steps.down(stream, hidden, *second, second_bias, 0, results, routes, 0)
    steps.combine(
        stream, results, places, choices, output_weights, out.data_ptr(), 0 if residual is None else out.data_ptr()
    )
    return out


def ends_resident(mixture: Mixture, top_k: int, dtype: torch.dtype, device: Device) -> bool:
    """Whether one kernel can do a lone token's second GEMMs and their sum, in a Decoder."""
    is_plain = mixture.down_bias is None and mixture.hidden_size % PANEL_ROWS == 0
    return is_plain and resident.can_add_experts(mixture.down, mixture.num_experts, top_k, dtype, device)


@plan_cache
def prepare(
    mixture: MixtureFormat,
    tokens: int,
    top_k: int,
    x_stride: int,
    x_is_aligned: bool,
    dtype: torch.dtype,
    index_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    index: int,
) -> Prepared:
    pairs, width, device = tokens * top_k, mixture.gate_up.in_features, device_facts(index)
    if compiles_ahead():
        compile_ahead(_format_kernels(mixture, dtype, device, wants_multistage()), device.arch)
    gemms = mixture.gemms(dtype, ceil_div(tokens, 8) * 8 * top_k if tokens > 8 else pairs)  # fewer plans to make
    first, second = rounded_if_faster(gemms, device, wants_multistage()) if mixture.input_bits == 8 else gemms
    first_plan, second_plan = plan_experts(first, second, device, wants_multistage())
    row_multiple = max(first_plan.tile.row_multiple, second_plan.tile.row_multiple)
    rows = (pairs + (row_multiple - 1) * mixture.experts) // row_multiple * row_multiple
    first, second = first._replace(tokens=rows), second._replace(tokens=rows)
    x_width, routes = mixture.gate_up.stored_columns, first_plan.tile.token_tiles(first)
    if first.rounded_to:
        activations = Activations.rounded(first, second, x_stride, tokens, index)
    else:
        activations = Activations.plain(first, second, x_stride)

    sizes = (*activations.sizes, pairs * 4, routes * ROUTE_BYTES)
    offsets = list(itertools.accumulate((ceil_div(size, ALIGNMENT) * ALIGNMENT for size in sizes), initial=0))
    choice_format = ChoiceFormat(experts=mixture.experts, bytes=index_dtype.itemsize)
    first_bias, second_bias = mixture.bias_dtypes
    into_hidden = Operands(
        x_width,
        x_width,
        0,
        first.width,
        first_bias,
        spread=True,
        bias_width=mixture.down.in_features,
        gate=mixture.gate,
    )
    into_results = Operands(
        activations.hidden_columns,
        activations.hidden_columns,
        0,
        second.width,
        second_bias,
        wide_output=activations.wide_results,
        spread=True,
        has_routes_early=True,
        bias_width=width,
    )
    can_read_x_in_place = x_is_aligned and width % 8 == 0 and not mixture.weights_on_input and not first.rounded_to
    if tokens == 1 and routes == pairs and can_read_x_in_place:
        dispatch = None
        into_hidden = into_hidden._replace(x_columns=width, x_stride=0, choice_bytes=index_dtype.itemsize)
        into_results = into_results._replace(choice_bytes=index_dtype.itemsize)
    else:
        sorting = Dispatch(
            x_stride=activations.x_stride,
            format=choice_format,
            in_features=activations.x_columns,
            out_vectors=activations.sorted_columns // 8,
            pairs=pairs,
            top_k=top_k,
            tile_tokens=first_plan.tile.tokens,
            max_routes=routes,
            rows=rows,
            row_multiple=row_multiple,
            x_type=FLOAT_TYPES[dtype],
            weight_type=FLOAT_TYPES[weight_dtype],
            token_scales=activations.token_scales,
        )
        runs = min(ceil_div(pairs, DISPATCH_THREADS // 32), 2 * device.sm_count)
        dispatch = bind_kernel(DISPATCH, index, (runs, 1), DISPATCH_THREADS, sorting, 8 * mixture.experts)
    summing = Combine(
        format=choice_format,
        stride=second.width,
        width=width,
        top_k=top_k,
        weight_type=FLOAT_TYPES[weight_dtype],
        wide_results=activations.wide_results,
    )
    sum_grid = (tokens, ceil_div(width, 4 * COMBINE_THREADS))
    return Prepared(
        activations.round_x,
        dispatch,
        first_plan.bind(first, into_hidden, index),
        activations.round_hidden,
        second_plan.bind(second, into_results, index),
        bind_kernel(combine_kernel(dtype), index, sum_grid, COMBINE_THREADS, summing),
        offsets,
    )


def experts_kernels(mixture: Mixture, dtype: torch.dtype, device: Device, multistage: bool = False) -> list[Kernel]:
    """All that any call of these experts can need, the likeliest first."""
    return list(_format_kernels(MixtureFormat.of(mixture), dtype, device, multistage))


@functools.cache
def _format_kernels(format: MixtureFormat, dtype: torch.dtype, device: Device, multistage: bool) -> list[Kernel]:
    planned: list[tuple[Gemm, GemmPlan]] = []
    for tokens_each in LIKELY_TOKENS_EACH:
        likely = format.gemms(dtype, math.ceil(tokens_each * format.experts))
        planned += zip(likely, plan_experts(*likely, device, multistage), strict=True)
    gemms = format.gemms(dtype, ANY_TILE_TOKENS * format.experts)
    if format.input_bits == 8:
        rounded = [gemm.rounded(rounded_type(gemm.format.codec, device, multistage)) for gemm in gemms]
    else:
        rounded = []
    planned += [(gemm, plan) for gemm in (*gemms, *rounded) for plan in candidates(gemm, device, multistage)]
    multiplying = [plan.kernel(gemm) for gemm, plan in planned]
    rounding = [rounding_kernel(dtype, gemm.rounded_to) for gemm in rounded if gemm.rounded_to]
    backward = [dequantize_kernel(stack.codec, dtype) for stack in (format.gate_up, format.down)]
    return list(dict.fromkeys([DISPATCH, combine_kernel(dtype), *multiplying, *rounding, *backward]))
