"""The order of codes and scales within whole panels. docs/layout.md draws it.

Each order is a permutation of these axes, outermost first:

    row     p panel, s strip of 16 rows, h its upper or lower 8, r the row among those
    column  c run of 16 bytes per lane, t step of 16 columns, u its left or right 8, q pair among those, e element

Lane 4 r + q holds the pair in register 2 u + h of a step's fragment.
"""

import torch
from torch import Tensor

from dqgemm.quant.layout import PANEL_ROWS

MATRIX_AXES = "pshrctuqe"
WORD_AXES = {4: "pcsrqteuh", 8: "pcsrqtueh"}  # in int4, h selects the nibble of a byte


def interleave_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [panels * 64, stored_columns] -> `PackedWeight.words`."""
    panels = len(codes) // PANEL_ROWS
    split = codes.view(panels, 4, 2, 8, -1, 16 // bits, 2, 4, 2)
    if bits == 4:
        split = split[:, :, :1] | split[:, :, 1:] << 4
    ordered = permuted(split, MATRIX_AXES, WORD_AXES[bits])
    return ordered.reshape(panels, -1, 4, 32, 16).view(torch.int32)


def deinterleave_codes(words: Tensor, bits: int) -> Tensor:
    """The inverse of `interleave_codes`."""
    panels, runs = words.shape[:2]
    ordered = words.view(torch.uint8).view(panels, runs, 4, 8, 4, 16 // bits, 2, 2, bits // 4)
    split = permuted(ordered, WORD_AXES[bits], MATRIX_AXES).contiguous()
    if bits == 4:
        split = torch.cat([split & 15, split >> 4], dim=2)
    return split.view(panels * PANEL_ROWS, -1)


def interleave_records(scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Scales and zero points, each [panels * 64, records_per_panel] -> `PackedWeight.records`."""
    tables = [scales] if zeros is None else [scales, zeros]
    ordered = [permuted(table.unflatten(0, (-1, 4, 2, 8)), "pshri", "pisrh").flatten(2) for table in tables]
    return torch.cat([table.view(torch.uint8) for table in ordered], dim=2)


def deinterleave_records(records: Tensor, scale_dtype: torch.dtype, has_zeros: bool) -> tuple[Tensor, Tensor | None]:
    """The inverse of `interleave_records`."""

    def table(ordered: Tensor) -> Tensor:
        return permuted(ordered.unflatten(2, (4, 8, 2)), "pisrh", "pshri").flatten(0, 3)

    scale_bytes = PANEL_ROWS * scale_dtype.itemsize
    scales = table(records[..., :scale_bytes].view(scale_dtype))
    return scales, table(records[..., scale_bytes:]) if has_zeros else None


def permuted(tensor: Tensor, source: str, target: str) -> Tensor:
    return tensor.permute([source.index(axis) for axis in target])
