"""Walking a matrix in blocks of rows, so that temporaries stay small however large the weight is."""

from collections.abc import Iterator

import torch

from dqgemm.quant.layout import PANEL_ROWS

CPU_BLOCK_ELEMENTS = 1 << 20  # stays in cache
GPU_BLOCK_ELEMENTS = 1 << 24  # hides the cost of a launch


def row_blocks(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    """Slices that cover `rows`, each starting on a panel boundary."""
    elements = CPU_BLOCK_ELEMENTS if device.type == "cpu" else GPU_BLOCK_ELEMENTS
    step = max(1, elements // (columns * PANEL_ROWS)) * PANEL_ROWS
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def panels_of(rows: slice) -> slice:
    """The panels that hold a range of rows."""
    return slice(rows.start // PANEL_ROWS, -(-rows.stop // PANEL_ROWS))
