"""A prepacked weight: the tensors that every kernel reads. docs/layout.md draws them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm.quant.formats import Codec, codec_class
from dqgemm.quant.layout import PANEL_ROWS, RECORD_COLUMNS


class WeightFormat(NamedTuple):
    """What is known of a packed weight without reading its tensors."""

    out_features: int
    in_features: int
    bits: int
    group_size: int  # as the user gave it; -1 is one group per channel
    scale_dtype: torch.dtype
    has_zeros: bool
    record_span: int  # stored columns that share one record: 32, 64, 128, or 0 for all of them
    stored_columns: int  # in_features after sorting by group and padding
    # A new field goes last and has a default, which stored headers and pickles without it then get.
    weight_type: str = "int"

    @property
    def codec(self) -> Codec:
        return _codec(self.weight_type, self.bits, self.scale_dtype, self.has_zeros, self.record_span)

    @property
    def panels(self) -> int:
        return -(-self.out_features // PANEL_ROWS)

    @property
    def scales_per_row(self) -> int:
        """As stored, padding included."""
        if not self.record_span:
            return 1
        return -(-self.stored_columns // RECORD_COLUMNS) * RECORD_COLUMNS // self.codec.scale_span

    @property
    def records_per_panel(self) -> int:
        codec = self.codec
        return self.scales_per_row // codec.scales_per_record + codec.channel_records

    @property
    def record_bytes(self) -> int:
        return self.codec.record_bytes


@functools.cache
def _codec(weight_type: str, bits: int, scale_dtype: torch.dtype, has_zeros: bool, record_span: int) -> Codec:
    return codec_class(weight_type)(bits, scale_dtype, has_zeros, record_span)


class PackedWeight(NamedTuple):
    """The result of `prepack`. Every tensor is contiguous and of an integer type, so casts pass it by."""

    format: WeightFormat
    words: Tensor  # int32 [panels, stored_columns * bits / 256, 4 strips, 32 lanes, 4 words]
    records: Tensor  # uint8 [panels, records_per_panel, record_bytes]: scales and zero points
    exponent: Tensor  # int32 [1]: every |scale| is below 2 ** exponent, which keeps float16 weights in range
    columns: Tensor | None = None  # act-order only; int32 [stored_columns]: the input column, -1 for padding
    g_idx: Tensor | None = None  # act-order only; int32 [in_features]
