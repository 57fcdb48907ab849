"""Expands a packed weight, or chosen pieces of it, to a dense one on an NVIDIA GPU."""

import torch
from torch import Tensor

from dqgemm import _C
from dqgemm.gemm.cuda.arguments import Dense
from dqgemm.gemm.cuda.backend import weight_pointers
from dqgemm.gemm.cuda.variants import dequantize_kernel
from dqgemm.quant import PackedWeight, WeightFormat
from dqgemm.quant.layout import CHUNK_COLUMNS, PANEL_ROWS
from dqgemm.runtime import bind_kernel, ceil_div, current_stream, plan_cache

THREADS = 128


def dequantize(packed: PackedWeight, dtype: torch.dtype) -> Tensor:
    """The dense [out_features, in_features] weight, rounded once to float16 or bfloat16."""
    return _expand(packed, dtype, 0, 1, packed.format.out_features)


def dequantize_pieces(packed: PackedWeight, dtype: torch.dtype, picks: Tensor, piece_rows: int) -> Tensor:
    """dequantize(packed, dtype).unflatten(0, (-1, piece_rows))[picks], for pieces of one row or of whole panels.

    A pick that is out of range fails on the device, as an index does in PyTorch.
    """
    flat = picks.long().contiguous()
    dense = _expand(packed, dtype, flat.data_ptr(), flat.numel(), piece_rows)
    return dense.view(*picks.shape, piece_rows, packed.format.in_features)


def _expand(packed: PackedWeight, dtype: torch.dtype, picks: int, pieces: int, piece_rows: int) -> Tensor:
    format, index, pointers = packed.format, packed.words.get_device(), weight_pointers(packed)
    dense = packed.words.new_empty(pieces * piece_rows, format.in_features, dtype=dtype)
    if pieces:
        columns = 0 if packed.columns is None else packed.columns.data_ptr()
        launch = _bind(format, dtype, pieces, piece_rows, index)
        launch(current_stream(index), *pointers, columns, picks, dense.data_ptr())
    return dense


@plan_cache
def _bind(format: WeightFormat, dtype: torch.dtype, pieces: int, piece_rows: int, index: int) -> _C.Launch:
    chunks = format.stored_columns // CHUNK_COLUMNS
    arguments = Dense(
        piece_rows=piece_rows,
        stored_pieces=format.out_features // piece_rows,
        in_features=format.in_features,
        chunks=chunks,
        records_per_panel=format.records_per_panel,
    )
    blocks = pieces * ceil_div(piece_rows, PANEL_ROWS) * chunks
    return bind_kernel(dequantize_kernel(format.codec, dtype), index, (blocks, 1), THREADS, arguments)
