"""The rotation of a rotated cache, which spreads a large feature over the others that share its scale."""

import torch
from torch import Tensor

from dqgemm.attention.call import INT4_GROUP


def hadamard(x: Tensor) -> Tensor:
    """Each group of 32 features times Sylvester's orthonormal Hadamard matrix, which is its own inverse, in float32.

    It adds in the order of csrc/kernels/attention/hadamard.cuh, so that both give the same bits.
    """
    x, distance = x.float(), 1
    while distance < INT4_GROUP:
        first, second = x.unflatten(-1, (x.shape[-1] // (2 * distance), 2, distance)).unbind(-2)
        x, distance = torch.stack([first + second, first - second], -2).flatten(-3), 2 * distance
    normalizer: float = INT4_GROUP**-0.5
    return x * normalizer
