"""What the families share in turning a plan into launches that lack only a stream and pointers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dqgemm import _C
from dqgemm.gemm.activations import kernel_function
from dqgemm.gemm.cuda.arguments import PROBLEM_POINTERS, ChoiceFormat, GateFields, Problem
from dqgemm.gemm.cuda.problem import Gemm, Operands
from dqgemm.gemm.cuda.tile import ROW_BYTES, Tile
from dqgemm.runtime import Device, Struct, bind_kernel, device_facts
from dqgemm.runtime.names import FLOAT_TYPES

# A kernel prefetches a share of its weights to L2 while the kernel before it still runs. The idle time between two
# kernels is enough for 2 MB. More delays the real loads, which only a large weight repays.
PREFETCH_BYTES, PREFETCH_SHARE = (2e6, 5e6), 0.25


class Binding(NamedTuple):
    """A GEMM with its plan, its operands and its device's index."""

    gemm: Gemm
    tile: Tile
    splits: int
    stages: int
    operands: Operands
    device_index: int

    @property
    def device(self) -> Device:
        return device_facts(self.device_index)

    @property
    def tiles(self) -> int:
        return self.tile.channel_tiles(self.gemm) * self.tile.token_tiles(self.gemm)

    @property
    def tile_tokens(self) -> int:
        return 1 if self.operands.choice_bytes else self.tile.most_tokens(self.gemm)

    def launch(self, blocks: int, arguments: Struct, cluster: int = 1, maps: Sequence[_C.TensorMap] = ()) -> _C.Launch:
        gemm, tile, device = self.gemm, self.tile, self.device
        kernel = tile.kernel_for(gemm, self.stages)
        shared_bytes = tile.shared_bytes(gemm.encoding, gemm.gated, self.stages)
        if self.operands.spread:
            # Early blocks would pile up on the SMs that are already empty. Asking for more shared memory than they
            # need leaves no SM room for more than its share.
            share = math.ceil(blocks / tile.usable_sms(self.splits, device))
            shared_bytes = max(shared_bytes, device.shared_per_sm // (share + 1))
        return bind_kernel(kernel, self.device_index, (blocks, 1), tile.threads, arguments, shared_bytes, cluster, maps)

    def x_map(self, box_tokens: int, pointers_before: int = 0) -> _C.TensorMap:
        """A box should end with the tokens: TMA fills a row with zeros more slowly than it loads one."""
        columns, stride = self.operands.x_columns, self.operands.x_stride
        shape = (columns, self.gemm.tokens if stride else 1)
        size = self.gemm.encoding.input.itemsize
        place, box = pointers_before + PROBLEM_POINTERS.index("x"), (ROW_BYTES // size, box_tokens)
        return _C.TensorMap(place, size, shape, (size * (stride or columns),), box, ROW_BYTES)

    def prefetch_steps(self) -> int:
        gemm, tile = self.gemm, self.tile
        least, most = PREFETCH_BYTES
        tiles = self.tiles if gemm.experts else tile.channel_tiles(gemm)
        step_bytes = tile.weight_bytes(gemm.encoding)
        wanted = min(max(PREFETCH_SHARE * tiles * tile.steps(gemm) * step_bytes, least), most)
        return max(1, round(wanted / min(tiles * self.splits, 2 * self.device.sm_count) / step_bytes))

    def problem(self, prefetch_steps: int) -> Problem:
        gemm, tile, operands = self.gemm, self.tile, self.operands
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
            bias_width=operands.bias_width or gemm.width,
            activation=kernel_function(gemm.activation),
            gated=gemm.gated,
            gate=GateFields(**operands.gate._asdict()),
            wide_output=operands.wide_output,
            choices=ChoiceFormat(experts=gemm.experts if operands.choice_bytes else 0, bytes=operands.choice_bytes),
            tile_tokens=self.tile_tokens,
            channel_tiles=tile.channel_tiles(gemm),
            splits=self.splits,
            stages=self.stages,
            prefetch_steps=prefetch_steps,
            evict_weights=gemm.tokens <= tile.tokens * max(gemm.experts, 1),
        )


def tensor_map(pointer: str, shape: tuple[int, int], stride: int, box: tuple[int, int]) -> _C.TensorMap:
    """For the 16-bit matrix at one of Problem's pointers. Shape and box give columns first."""
    return _C.TensorMap(PROBLEM_POINTERS.index(pointer), 2, shape, (2 * stride,), box, ROW_BYTES)
