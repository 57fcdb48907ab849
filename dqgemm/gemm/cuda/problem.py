"""A GEMM on the GPU: the types that its kernel is built for, the shape that it is planned for, and its operands."""

from typing import NamedTuple

import torch

from dqgemm.gemm.activations import PLAIN_GATE, Gate, is_gated
from dqgemm.quant import WeightFormat
from dqgemm.quant.formats import Codec
from dqgemm.quant.layout import CHUNK_COLUMNS, PANEL_ROWS
from dqgemm.runtime import ceil_div
from dqgemm.runtime.names import TYPES, instance


class Encoding(NamedTuple):
    """The part of a GEMM's formats that its kernel is compiled for."""

    input: torch.dtype  # the activations in memory
    mma: torch.dtype  # the activations in the tensor core
    output: torch.dtype
    codec: Codec

    @classmethod
    def of(cls, codec: Codec, dtype: torch.dtype, rounded_to: torch.dtype | None = None) -> "Encoding":
        return cls(rounded_to or dtype, rounded_to or dtype, dtype, codec)

    @property
    def is_rounded(self) -> bool:
        return self.input.itemsize == 1

    @property
    def cpp_type(self) -> str:
        weights = self.codec.cpp_type(TYPES[self.codec.scale_dtype])
        return instance("Encoding", TYPES[self.input], TYPES[self.mma], TYPES[self.output], weights)

    def records_in(self, chunks: int) -> int:
        span = self.codec.record_span
        return ceil_div(chunks * CHUNK_COLUMNS, span) if span else 1

    def panel_bytes(self, chunks: int) -> int:
        """Of codes and records, for so many chunks of one panel."""
        codes = PANEL_ROWS * chunks * CHUNK_COLUMNS * self.codec.bits // 8
        return codes + self.records_in(chunks) * self.codec.record_bytes


class Gemm(NamedTuple):
    """All that a plan depends on, besides the device."""

    format: WeightFormat  # of one expert, if there are several
    dtype: torch.dtype
    tokens: int  # summed over the experts
    activation: str | None = None
    aligned_output: bool = True  # the output's and residual's rows start on 16 bytes, and are of `dtype`
    experts: int = 0
    rounded_to: torch.dtype | None = None  # the activations' 8-bit type, if they are rounded first
    has_plain_gate: bool = True

    def rounded(self, dtype: torch.dtype | None) -> "Gemm":
        """With 8-bit activations. After those, an expert's results have no use for float32."""
        return self._replace(rounded_to=dtype, aligned_output=self.aligned_output or self.experts > 0)

    @property
    def encoding(self) -> Encoding:
        return Encoding.of(self.format.codec, self.dtype, self.rounded_to)

    @property
    def gated(self) -> bool:
        return is_gated(self.activation)

    @property
    def width(self) -> int:
        return self.format.out_features >> self.gated

    @property
    def chunks(self) -> int:
        return self.format.stored_columns // CHUNK_COLUMNS


class Operands(NamedTuple):
    """What a launch needs to know and a plan does not. Strides are in elements."""

    x_columns: int
    x_stride: int  # 0 if every tile reads the one row
    residual_stride: int
    out_stride: int
    bias_dtype: torch.dtype = torch.float32
    wide_output: bool = False
    spread: bool = False  # the kernel before is another of ours, and leaves some SMs empty long before others
    choice_bytes: int = 0  # if set, the routes are a router's choices: indices of this size, each a tile of one row
    has_routes_early: bool = False  # they are final before the kernel starts, so it may prefetch its experts
    bias_width: int | None = None  # if it is less than the output's, which an expert's padding widens
    gate: Gate = PLAIN_GATE
