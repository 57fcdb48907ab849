"""The dtypes that a GEMM computes in: under autocast, and where PyTorch does the multiplying."""

import torch
from torch import Tensor


def autocast(x: Tensor) -> Tensor:
    """x as autocast would hand it to a matrix multiplication."""
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


def without_autocast(x: Tensor) -> torch.autocast:
    """For a backward pass, which chooses its own dtypes but may run inside the forward's autocast region."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def compute_dtype(x: Tensor) -> torch.dtype:
    """In which PyTorch multiplies x by a dequantized weight."""
    return x.dtype if x.is_cuda else torch.float32  # few CPUs multiply 16-bit floats quickly
