"""What tells a reader that a stored model is ours, and how each of its packed weights is laid out."""

import torch
from torch import Tensor

from dqgemm.gemm.flatten import decode_format, encode_format
from dqgemm.quant.packed import LAYOUT_VERSION, WeightFormat
from dqgemm.quant.quantized import SCALE_DTYPES

METHOD, FORMAT_VERSION = "dqgemm", 1  # in a model's config


def write_header(format: WeightFormat, device: torch.device) -> Tensor:
    return torch.tensor([LAYOUT_VERSION, *encode_format(format)], dtype=torch.int32, device=device)


def read_header(header: Tensor) -> WeightFormat:
    if header.dtype != torch.int32 or header.dim() != 1 or header.numel() == 0:
        raise ValueError(f"its header must be an int32 vector, but is {header.dtype} {[*header.shape]}")
    version, *numbers = header.tolist()
    if version != LAYOUT_VERSION:
        advice = ": upgrade dqgemm" if version > LAYOUT_VERSION else ""
        raise ValueError(f"it has layout version {version}, but this dqgemm reads version {LAYOUT_VERSION}{advice}")
    fields = dict(zip(WeightFormat._fields, numbers, strict=False))
    if len(numbers) != len(WeightFormat._fields) or fields["scale_dtype"] not in range(len(SCALE_DTYPES)):
        raise ValueError(f"its header {header.tolist()} is corrupt")
    return decode_format(numbers)
