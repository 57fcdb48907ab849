"""Single rows of a packed integer weight, as an embedding reads them. interleave.py names the layout's axes."""

import torch
from torch import Tensor

from dqgemm.quant.layout import PANEL_ROWS
from dqgemm.quant.packed import PackedWeight

ID_DTYPES = (torch.int32, torch.int64)


def dequantize_rows(packed: PackedWeight, rows: Tensor) -> Tensor:
    """float32 [*rows.shape, in_features], equal to dequantize(packed)[rows]. The host reads no tensor's values."""
    if rows.dtype not in ID_DTYPES:
        raise TypeError(f"token ids must be int32 or int64, but are {rows.dtype}")
    format, flat = packed.format, rows.flatten()
    # A row in the last panel's padding, or a negative one, must fail as any other that is out of range.
    panel = torch.where((flat >= 0) & (flat < format.out_features), flat // PANEL_ROWS, format.panels)
    strip, half, row = flat % PANEL_ROWS // 16, flat % 16 // 8, flat % 8

    def own_entries(table: Tensor) -> Tensor:
        return table.unflatten(2, (4, 8, 2))[panel, :, strip, row, half][..., None]  # pisrh -> [rows, i, 1]

    scale_bytes = PANEL_ROWS * format.scale_dtype.itemsize
    scales = own_entries(packed.records[..., :scale_bytes].view(format.scale_dtype))
    zeros = own_entries(packed.records[..., scale_bytes:]) if format.has_zeros else None

    lanes = packed.words.view(torch.uint8).unflatten(3, (8, 4))  # p c s r q, and each lane's 16 bytes
    if format.bits == 4:
        pairs = lanes[panel, :, strip, row].unflatten(3, (4, 2, 2))  # c q t e u
        codes = (pairs >> (4 * half).byte().view(-1, 1, 1, 1, 1, 1) & 15).permute(0, 1, 3, 5, 2, 4)
    else:
        codes = lanes.unflatten(5, (2, 2, 2, 2))[panel, :, strip, row, ..., half].permute(0, 1, 3, 4, 2, 5)  # c q t u e
    # Every stored column is in a span with one scale, but the last span may reach past them.
    spans = scales.shape[1]
    width = format.record_span or format.stored_columns
    codes = torch.nn.functional.pad(codes.flatten(1), (0, spans * width - format.stored_columns))
    values = format.codec.values(codes.unflatten(1, (spans, width)), zeros, format.bits).mul_(scales)
    return values.flatten(1)[:, : format.in_features].reshape(*rows.shape, format.in_features)
