"""Receiving a checkpoint's tensors from vLLM's loader.

vLLM would copy slices of them into parameters, which needs shapes known in advance and cuts that fall between words
and groups. Our parameters are empty instead: each matrix is decoded whole as soon as it has arrived, and then cut.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.checkpoints import blame
from dqgemm.checkpoints.reader import Parts, Shape
from dqgemm.integrations.vllm.inventory import Inventory
from dqgemm.quant import QuantizedWeight

# Some models reorder a tensor along its outputs before they hand it over.
_OUTPUT_DIMS = {
    **dict.fromkeys(("weight", "weight_packed", "weight_zero_point"), 0),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "qscale_weight", "scale"), 0),
    **dict.fromkeys(("qweight", "qzeros", "scales"), 1),
}


class Inbox:
    """Of one layer. A key names one of its weights, whose tensors go to `deliver(key, parts)` once all have come."""

    def __init__(self, name: str, inventory: Inventory, deliver: Callable[[Any, Parts], None]) -> None:
        self._name, self._inventory, self._deliver = name, inventory, deliver
        self.device = torch.get_default_device()  # vLLM sets it only while it builds the model
        self._waiting: dict[Hashable, Parts] = {}
        self._is_open = True

    def add_parameters(self, layer: nn.Module, prefix: str, loader: Callable[..., Any]) -> None:
        """vLLM will call `loader` with a part's name in front of its usual arguments."""
        is_prepacked = self._inventory.is_prepacked
        for part, dtype in (self._inventory.parts | ({"weight": torch.uint8} if is_prepacked else {})).items():
            output_dim = None if is_prepacked else _OUTPUT_DIMS.get(part)
            layer.register_parameter(prefix + part, placeholder(dtype, partial(loader, part), output_dim))

    def put(self, key: Hashable, part: str, tensor: Tensor) -> None:
        self.check_open()
        if self._inventory.is_prepacked and part == "weight":  # the marker of nn/markers.py
            return
        parts = self._waiting.setdefault(key, {})
        parts[part] = tensor.cpu()  # a loader that reads straight to the GPU may reuse its buffer
        if self._inventory.is_whole(parts):
            self._release(key)

    def check_open(self) -> None:
        if not self._is_open:
            raise RuntimeError(f"{self._name}: dqgemm cannot reload the weights of a running model")

    def close(self) -> None:
        """Deliver the weights that lack a part which other layers have, such as zero points."""
        for key in list(self._waiting):
            self._release(key)
        self._is_open = False

    def decode(self, parts: Parts, shape: Shape) -> QuantizedWeight:
        """One matrix, on the layer's device."""
        on_device = {name: part.to(self.device) for name, part in parts.items()}
        return self._inventory.reader.read_unpacked(on_device, shape)

    def _release(self, key: Hashable) -> None:
        with blame(self._name if key is None else f"{self._name}, shard {key}"):
            self._deliver(key, self._waiting.pop(key))


def placeholder(dtype: torch.dtype | None, loader: Callable[..., Any], output_dim: int | None = None) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    vars(parameter).update(weight_loader=loader, output_dim=output_dim)
    return parameter
