"""Mixture of experts on NVIDIA GPUs: sort the tokens, two grouped GEMMs, and a weighted sum, chained on one stream.

A lone token needs no sorting: each of its choices is a tile, and all of them read its row where it lies.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm.experts.kernels import DISPATCH, Combine, Dispatch, combine_kernel
from dqgemm.gemm.cuda.arguments import ChoiceFormat
from dqgemm.gemm.cuda.backend import as_rows, weight_pointers
from dqgemm.gemm.cuda.launch import Launcher, Operands, bind
from dqgemm.gemm.cuda.plan import plan_experts
from dqgemm.gemm.cuda.problem import Gemm
from dqgemm.quant import PackedWeight, WeightFormat
from dqgemm.runtime import bind_kernel, ceil_div, current_stream, device_facts, plan_cache, wants_multistage
from dqgemm.runtime.names import FLOAT_TYPES

DISPATCH_THREADS = 512
COMBINE_THREADS = 128
ROUTE_BYTES = 16
ALIGNMENT = 256


class Prepared(NamedTuple):
    dispatch: Launcher | None
    gate_up: Launcher
    down: Launcher
    combine: Launcher
    offsets: list[int]  # in the scratch buffer: of sorted x, hidden activations, results, places, routes, and its end


def run(
    x: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    experts: int,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    activation: str,
) -> Tensor:
    """Each token's weighted sum of its experts. The caller has checked the arguments."""
    first, second = weight_pointers(gate_up), weight_pointers(down)
    rows, x_stride = as_rows(x, x.shape[1])
    index, x_pointer, choices = x.get_device(), rows.data_ptr(), top_k_index.data_ptr()
    layout = (*top_k_index.shape, x_stride, x_pointer % 16 == 0, x.dtype, top_k_index.dtype, top_k_weights.dtype)
    steps = prepare(gate_up.format, down.format, experts, *layout, activation, index)
    scratch, out = x.new_empty(steps.offsets[-1], dtype=torch.uint8), x.new_empty(x.shape)
    stream, start = current_stream(index), scratch.data_ptr()
    sorted_x, hidden, results, places, routes, _ = (start + offset for offset in steps.offsets)
    if steps.dispatch:
        steps.dispatch(stream, x_pointer, choices, sorted_x, places, routes)
    else:
        sorted_x, places, routes = x_pointer, 0, choices
    steps.gate_up(stream, sorted_x, *first, 0, 0, hidden, routes, 0)
    steps.down(stream, hidden, *second, 0, 0, results, routes, 0)
    steps.combine(stream, results, places, choices, top_k_weights.data_ptr(), out.data_ptr())
    return out


@plan_cache
def prepare(
    gate_up: WeightFormat,
    down: WeightFormat,
    experts: int,
    tokens: int,
    top_k: int,
    x_stride: int,
    x_is_aligned: bool,
    dtype: torch.dtype,
    index_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    activation: str,
    index: int,
) -> Prepared:
    def grouped(format: WeightFormat, activation: str | None) -> Gemm:
        one = format._replace(out_features=format.out_features // experts)
        return Gemm(one, dtype, pairs, activation, aligned_output=False, experts=experts)

    pairs, width, device = tokens * top_k, gate_up.in_features, device_facts(index)
    first, second = grouped(gate_up, activation), grouped(down, None)
    rounded = ceil_div(tokens, 8) * 8 * top_k if tokens > 8 else pairs  # fewer plans to make
    first_plan, second_plan = plan_experts(
        first._replace(tokens=rounded), second._replace(tokens=rounded), device, wants_multistage()
    )
    x_width, hidden_width, routes = gate_up.stored_columns, first.width, first.token_tiles(first_plan.tile)

    sizes = (pairs * x_width * 2, pairs * hidden_width * 2, pairs * second.width * 4, pairs * 4, routes * ROUTE_BYTES)
    offsets = list(itertools.accumulate((ceil_div(size, ALIGNMENT) * ALIGNMENT for size in sizes), initial=0))
    choice_format = ChoiceFormat(experts=experts, bytes=index_dtype.itemsize)
    into_hidden = Operands(x_width, x_width, 0, hidden_width, spread=True)
    into_results = Operands(hidden_width, hidden_width, 0, second.width, wide_output=True, spread=True)
    has_tile_for_each = routes == pairs
    if tokens == 1 and has_tile_for_each and x_is_aligned and width % 8 == 0:
        dispatch = None
        into_hidden = into_hidden._replace(x_columns=width, x_stride=0, choice_bytes=index_dtype.itemsize)
        into_results = into_results._replace(choice_bytes=index_dtype.itemsize)
    else:
        sorting = Dispatch(
            x_stride=x_stride,
            format=choice_format,
            in_features=width,
            out_vectors=x_width // 8,
            pairs=pairs,
            top_k=top_k,
            tile_tokens=first_plan.tile.tokens,
            max_routes=routes,
        )
        runs = min(ceil_div(pairs, DISPATCH_THREADS // 32), 2 * device.sm_count)
        dispatch = bind_kernel(DISPATCH, index, (runs, 1), DISPATCH_THREADS, sorting, 8 * experts)
    summing = Combine(
        format=choice_format, stride=second.width, width=width, top_k=top_k, weight_type=FLOAT_TYPES[weight_dtype]
    )
    sum_grid = (tokens, ceil_div(width, 4 * COMBINE_THREADS))
    return Prepared(
        dispatch,
        bind(first, first_plan, into_hidden, index),
        bind(second, second_plan, into_results, index),
        bind_kernel(combine_kernel(dtype), index, sum_grid, COMBINE_THREADS, summing),
        offsets,
    )
