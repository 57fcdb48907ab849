"""Turns a plan into launches that lack only a stream and pointers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from dqgemm import _C
from dqgemm.gemm.activations import kernel_function
from dqgemm.gemm.cuda.arguments import ChoiceFormat, PersistentProblem, Problem
from dqgemm.gemm.cuda.cost import usable_sms
from dqgemm.gemm.cuda.problem import Gemm, Plan
from dqgemm.gemm.cuda.tiles import PAIR, ROW_BYTES, UNIT_TOKENS
from dqgemm.gemm.cuda.variants import gemm_kernel, reduce_kernel
from dqgemm.gemm.cuda.waves import deal_tiles
from dqgemm.quant.packed import CHUNK_COLUMNS, PANEL_ROWS
from dqgemm.runtime import Device, Struct, bind_kernel, ceil_div, device_facts
from dqgemm.runtime.names import FLOAT_TYPES

# Takes a stream and Problem's pointers: x, words, records, exponent, bias, residual, out, routes and workspace.
Launcher = Callable[..., None]
X, RESIDUAL, OUT = 0, 5, 6
REDUCE_THREADS = 128
BOX_TOKENS = UNIT_TOKENS // PAIR  # of x, in one copy of the persistent kernel
# Memory delivers the least of these between two kernels. More slows the one before, which only a larger weight repays.
PREFETCH_BYTES, PREFETCH_SHARE = (3e6, 8e6), 0.35


class Operands(NamedTuple):
    """How the tensors lie in memory. Strides are in elements."""

    x_columns: int
    x_stride: int  # 0 if every tile reads the one row
    residual_stride: int
    out_stride: int
    bias_dtype: torch.dtype = torch.float32
    wide_output: bool = False
    spread: bool = False  # the kernel before is another of ours, and leaves some SMs empty long before others
    choice_bytes: int = 0  # if set, the routes are a router's choices: indices of this size, each a tile of one row


def bind(gemm: Gemm, plan: Plan, operands: Operands, index: int) -> Launcher:
    device, tile = device_facts(index), plan.tile
    tail: Struct = _problem(gemm, plan, operands, device)
    tiles = gemm.channel_tiles(tile) * gemm.token_tiles(tile)

    def main(blocks: int, cluster: int = 1, *maps: _C.TensorMap) -> _C.Launch:
        kernel = gemm_kernel(tile, gemm.encoding, plan.stages, gemm.activation)
        shared_bytes = tile.shared_bytes(gemm.encoding, gemm.gated, plan.stages)
        if operands.spread:
            shared_bytes = max(shared_bytes, _spreading_bytes(blocks, plan, device))
        return bind_kernel(kernel, index, (blocks, 1), tile.threads, tail, shared_bytes, cluster, maps)

    def x_map(box_tokens: int) -> _C.TensorMap:
        """A box should end with the tokens: TMA fills a row with zeros more slowly than it loads one."""
        rows, stride = (gemm.tokens, operands.x_stride) if operands.x_stride else (1, operands.x_columns)
        return _C.TensorMap(X, 2, (operands.x_columns, rows), (2 * stride,), (CHUNK_COLUMNS, box_tokens), ROW_BYTES)

    def output_map(pointer: int, stride: int) -> _C.TensorMap:
        return _C.TensorMap(pointer, 2, (gemm.width, gemm.tokens), (2 * stride,), (PANEL_ROWS, UNIT_TOKENS), ROW_BYTES)

    if tile.kernel == "persistent":
        waves, _ = deal_tiles(gemm, tile, device.sm_count)
        tail = PersistentProblem(gemm=_problem(gemm, plan, operands, device), waves=waves)
        outputs = output_map(OUT, operands.out_stride), output_map(RESIDUAL, operands.residual_stride)
        inputs = x_map(BOX_TOKENS), x_map(gemm.tokens % BOX_TOKENS or BOX_TOKENS)
        return main(waves.workers * PAIR, PAIR, *inputs, *outputs)
    if tile.kernel == "stream":
        return main(tiles * plan.splits, plan.splits, x_map(_tile_tokens(gemm, plan, operands)))
    multiply = main(tiles * plan.splits)
    if plan.splits == 1:
        return multiply

    shares = ceil_div(min(tile.tokens, gemm.tokens) * (tile.rows >> gemm.gated), 4 * REDUCE_THREADS)
    reduce = bind_kernel(reduce_kernel(tile, gemm.dtype), index, (tiles, shares), REDUCE_THREADS, tail)
    sums, where = tiles * plan.splits * tile.tokens * tile.rows, torch.device("cuda", index)

    def multiply_and_reduce(*arguments: int) -> None:
        workspace = torch.empty(sums, dtype=torch.float32, device=where)  # for each call, so that streams share nothing
        arguments = (*arguments[:-1], workspace.data_ptr())
        multiply(*arguments)
        reduce(*arguments)

    return multiply_and_reduce


def _tile_tokens(gemm: Gemm, plan: Plan, operands: Operands) -> int:
    return 1 if operands.choice_bytes else gemm.tile_tokens(plan.tile)


def _spreading_bytes(blocks: int, plan: Plan, device: Device) -> int:
    """Shared memory with which no SM has room for more than its share. Early blocks would pile up on the empty ones."""
    return device.shared_per_sm // (math.ceil(blocks / usable_sms(plan, device)) + 1)


def _prefetch_steps(gemm: Gemm, plan: Plan, device: Device) -> int:
    least, most = PREFETCH_BYTES
    tiles = gemm.channel_tiles(plan.tile) * (gemm.token_tiles(plan.tile) if gemm.experts else 1)
    if gemm.experts and (gemm.gated or plan.tile.kernel != "stream" or tiles * plan.splits > 2 * device.sm_count):
        return 0  # those learn their experts too late, and later waves would only be delayed
    step_bytes = plan.tile.weight_bytes(gemm.encoding)
    share = PREFETCH_SHARE * tiles * gemm.steps(plan.tile) * step_bytes
    wanted = min(max(share, least), most)
    steps = max(1, round(wanted / min(tiles * plan.splits, 2 * device.sm_count) / step_bytes))
    return min(steps, plan.stages) if plan.tile.kernel == "persistent" else steps


def _problem(gemm: Gemm, plan: Plan, operands: Operands, device: Device) -> Problem:
    return Problem(
        x_stride=operands.x_stride,
        residual_stride=operands.residual_stride,
        out_stride=operands.out_stride,
        tokens=gemm.tokens,
        width=gemm.width,
        x_columns=operands.x_columns,
        panels=gemm.format.panels,
        chunks=gemm.chunks,
        records_per_panel=gemm.format.records_per_panel,
        bias_type=FLOAT_TYPES[operands.bias_dtype],
        activation=kernel_function(gemm.activation),
        gated=gemm.gated,
        wide_output=operands.wide_output,
        choices=ChoiceFormat(experts=gemm.experts if operands.choice_bytes else 0, bytes=operands.choice_bytes),
        tile_tokens=_tile_tokens(gemm, plan, operands),
        channel_tiles=gemm.channel_tiles(plan.tile),
        splits=plan.splits,
        stages=plan.stages,
        prefetch_steps=_prefetch_steps(gemm, plan, device),
        evict_weights=gemm.tokens <= plan.tile.tokens * max(gemm.experts, 1),
    )
