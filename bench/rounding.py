"""What the kernels make of activations that they round to 8 bits, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

INPUT_TYPES = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8}


def rounded_inputs(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The float64 values of x [tokens, columns] in 8 bits: e4m3 with a scale for each token, or int8 for each 128."""
    limit, width = (127, 128) if dtype == torch.int8 else (448, x.shape[1])
    groups = F.pad(x.float(), (0, -x.shape[1] % width)).unflatten(1, (-1, width))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=2.0**-100).double()
    scaled = groups * (limit / largest).float()
    codes = scaled.round() if dtype == torch.int8 else scaled.to(dtype)
    return (codes.double() * (largest / limit).float()).flatten(1)[:, : x.shape[1]]
