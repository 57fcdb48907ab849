"""Tensors that hold all of a mixture's experts.

vLLM's models have no names for most of these, and gpt-oss's loader cuts them up. So they are taken out of the stream of
tensors before a model sees them, and handed straight to their layer.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from dqgemm.checkpoints.reader import Parts, Shape
from dqgemm.integrations.vllm.activations import is_interleaved
from dqgemm.integrations.vllm.inbox import Inbox
from dqgemm.integrations.vllm.inventory import FloatReader, Inventory
from dqgemm.nn.experts import gate_and_up_rows
from dqgemm.quant import QuantizedWeight, to_device, unpack
from dqgemm.quant.shards import padded_rows, view_rows

Matrix = tuple[int, str]  # an expert's number in the checkpoint, and its projection

STACK_KEY = re.compile(r"(?P<layer>.*\d\..*experts)\.(?P<tensor>(gate|up|down)_\w+)")
_PROJECTIONS = {"gate_up_proj": ("gate", "up"), "gate_proj": ("gate",), "up_proj": ("up",), "down_proj": ("down",)}
# Their float stacks are [experts, in_features, out_features], which only their own loaders know.
_TRANSPOSED = ("gpt_oss", "llama4", "llama4_text")


class Stacks:
    """Splits one layer's stacks into the matrices and biases of `experts`."""

    def __init__(self, layer: Any, inventory: Inventory, inbox: Inbox, experts: Iterable[int]) -> None:
        self._inventory, self._inbox, self._experts, self._moe = inventory, inbox, list(experts), layer.moe_config
        self._is_transposed = inventory.model_type in _TRANSPOSED or layer.is_fused_checkpoint_transposed
        self._is_interleaved = is_interleaved(layer) and not inventory.is_prepacked

    def place(self, name: str) -> tuple[str, str] | None:
        """The stack that a tensor of this name belongs to, and its part. None leaves it to vLLM."""
        reader = self._inventory.reader
        if name.endswith("_bias") and self._moe.has_bias:
            stack = name.removesuffix("_bias").removesuffix("_proj") + "_proj"
            return stack.removeprefix("" if self._moe.is_act_and_mul else "gate_"), "bias"
        if isinstance(reader, FloatReader) and self._inventory.model_type not in _TRANSPOSED:
            return None
        return (name, "weight") if name in _PROJECTIONS else reader.place(name)

    def shape(self, projection: str) -> Shape:
        hidden, intermediate = self._moe.hidden_dim, self._moe.intermediate_size
        return (hidden, intermediate) if projection == "down" else (intermediate, hidden)

    def biases(self, stack: str, tensor: Tensor) -> Iterator[tuple[Matrix, Tensor]]:
        expected = [self._moe.num_experts, self._share_shape(stack)[0]]
        if list(tensor.shape) != expected:
            raise ValueError(f"the bias of {stack} has shape {list(tensor.shape)}, not {expected}")
        for expert in self._experts:
            for projection, rows in self._rows(stack).items():
                yield (expert, projection), tensor[expert, rows]

    def matrices(self, stack: str, parts: Parts) -> Iterator[tuple[Matrix, QuantizedWeight]]:
        """Only one expert at a time goes to the device."""
        if self._inventory.is_prepacked:
            yield from self._prepacked_matrices(stack, parts)
            return
        for expert in self._experts:
            share = self._inbox.decode(self._share(stack, parts, expert), self._share_shape(stack))
            for projection, rows in self._rows(stack).items():
                yield (expert, projection), share.rows(rows)

    def _prepacked_matrices(self, stack: str, parts: Parts) -> Iterator[tuple[Matrix, QuantizedWeight]]:
        projections = _PROJECTIONS[stack]
        rows, columns = self.shape(projections[0])
        height = self._moe.num_experts * len(projections) * padded_rows(rows)
        packed = self._inventory.reader.read(parts, (height, columns))
        for expert in self._experts:
            for index, projection in enumerate(projections, expert * len(projections)):
                start = index * padded_rows(rows)
                yield (
                    (expert, projection),
                    unpack(to_device(view_rows(packed, start, start + rows), self._inbox.device)),
                )

    def _share(self, stack: str, parts: Parts, expert: int) -> Parts:
        reader = self._inventory.reader
        is_float = isinstance(reader, FloatReader)
        if (count := len(parts["weight"]) if is_float else reader.expert_count(parts)) != self._moe.num_experts:
            raise ValueError(f"it has {count or 'no stack of'} experts, not {self._moe.num_experts}")
        if is_float:
            return {"weight": parts["weight"][expert].T}
        return reader.expert(parts, expert, self._share_shape(stack), self._is_transposed)

    def _share_shape(self, stack: str) -> Shape:
        rows, columns = self.shape(_PROJECTIONS[stack][0])
        return len(_PROJECTIONS[stack]) * rows, columns

    def _rows(self, stack: str) -> dict[str, slice]:
        """Where each projection lies in an expert's share."""
        is_fused = stack == "gate_up_proj"
        places = gate_and_up_rows(self._moe.intermediate_size, self._is_interleaved) if is_fused else [slice(None)]
        return dict(zip(_PROJECTIONS[stack], places, strict=True))
