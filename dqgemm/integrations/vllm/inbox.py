"""Receiving a checkpoint's tensors from vLLM's loader.

vLLM would copy slices of them into parameters, which needs shapes known in advance and cuts that fall between words
and groups. Our parameters are empty instead: each matrix is decoded whole as soon as it has arrived, and then cut.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger

from dqgemm.checkpoints import blame
from dqgemm.checkpoints.native import NativeReader
from dqgemm.checkpoints.reader import Parts, Shape
from dqgemm.integrations.vllm.inventory import Inventory
from dqgemm.quant import PackedWeight, QuantizedWeight

logger = init_logger("vllm.dqgemm")  # vLLM prints only the loggers under its own name

# Some models reorder a tensor along its outputs before they hand it over.
_OUTPUT_DIMS = {
    **dict.fromkeys(("weight", "weight_packed", "weight_scale", "weight_zero_point"), 0),
    **dict.fromkeys(("qweight", "qzeros", "scales"), 1),
}


class Inbox:
    """Of one layer. A key names one of its matrices, which has `shape_of(key)` and goes to `deliver(key, weight)`."""

    def __init__(
        self,
        name: str,
        inventory: Inventory,
        shape_of: Callable[[Any], Shape],
        deliver: Callable[[Any, QuantizedWeight], None],
    ) -> None:
        self._name, self._inventory, self._shape_of, self._deliver = name, inventory, shape_of, deliver
        self._device = torch.get_default_device()  # vLLM sets it only while it builds the model
        self._waiting: dict[Hashable, Parts] = {}
        self._is_open = True

    def add_parameters(self, layer: nn.Module, prefix: str, loader: Callable[..., Any]) -> None:
        """vLLM will call `loader` with a part's name in front of its usual arguments."""
        for part, dtype in self._inventory.parts.items():
            parameter = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
            output_dim = None if isinstance(self._inventory.reader, NativeReader) else _OUTPUT_DIMS.get(part)
            vars(parameter).update(weight_loader=partial(loader, part), output_dim=output_dim)
            layer.register_parameter(prefix + part, parameter)

    def put(self, key: Hashable, part: str, tensor: Tensor) -> None:
        if not self._is_open:
            raise RuntimeError(f"{self._name}: dqgemm cannot reload the weights of a running model")
        parts = self._waiting.setdefault(key, {})
        parts[part] = tensor.cpu()  # a loader that reads straight to the GPU may reuse its buffer
        if len(parts) == len(self._inventory.parts):
            self._decode(key)

    def close(self) -> None:
        """Decode the matrices that lack a part which other layers have, such as zero points."""
        for key in list(self._waiting):
            self._decode(key)
        self._is_open = False

    def _decode(self, key: Hashable) -> None:
        parts = {name: part.to(self._device) for name, part in self._waiting.pop(key).items()}
        with blame(self._name if key is None else f"{self._name}, shard {key}"):
            self._deliver(key, self._inventory.reader.read_unpacked(parts, self._shape_of(key)))


def announce(kind: str, packed: PackedWeight) -> None:
    device = packed.words.device.type.upper()
    logger.info_once("Using dqgemm's %s kernels for int%d %s", device, packed.format.bits, kind)
