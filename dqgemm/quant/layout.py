"""The sizes and types that all packed weights share. docs/layout.md draws them."""

import torch

LAYOUT_VERSION = 1
PANEL_ROWS = 64  # output channels that are stored together: one wgmma's worth
CHUNK_COLUMNS = 64  # stored rows are padded to a multiple of this
RECORD_COLUMNS = 128  # scale records are padded to cover a multiple of this

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)
# Saved states hold positions in this tuple, so it may only grow.
SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
