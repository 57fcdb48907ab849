"""Markers: one-byte tensors that a saved model has under the names of the float weights that were packed.

A library that builds the float model only warns of missing weights, and leaves them random. A weight of the wrong shape
makes it raise. Markers are added while a model is saved, so that `state_dict()` holds only parameters and buffers.
"""

import torch
from torch import Tensor

# The float tensor that a packed weight replaces, by the prefix of its buffers' names.
FLOAT_NAMES = {"": "weight", "gate_up_": "gate_up_proj", "up_": "up_proj", "down_": "down_proj"}


def with_markers(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """`state`, and a marker for each packed weight in it."""
    markers = {}
    for key in state:
        module, dot, last = key.rpartition(".")
        for prefix, float_name in FLOAT_NAMES.items():
            if last == f"{prefix}header" and f"{module}{dot}{prefix}words" in state:
                markers[module + dot + float_name] = torch.zeros(1, dtype=torch.uint8, device="cpu")
    return {**state, **markers}


def is_marker(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.shape == (1,)
