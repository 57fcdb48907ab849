"""What a plan is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dqgemm.checkpoints import CheckpointError, Plain, blame
from dqgemm.checkpoints.reader import Scheme
from dqgemm.convert.model import Skip
from dqgemm.quant import PackedWeight, prepack, quantize
from dqgemm.quant.quantized import SCALE_DTYPES


class Step(NamedTuple):
    name: str  # of the quantized module that it fills if it has a scheme, and otherwise of the tensor
    keys: list[str]  # the checkpoint's tensors that it uses
    run: Callable[[torch.device], dict[str, Tensor]]  # gives entries of the model's state dict
    scheme: Scheme | None = None


@dataclass
class Recipe:
    """How to quantize a float checkpoint."""

    bits: int = 4
    group_size: int = 128
    symmetric: bool = False
    skip: Skip | None = None
    calibrated: dict[str, PackedWeight] = field(default_factory=dict)  # the layers that are done already
    observe: Callable[[str, Tensor, PackedWeight], None] | None = None  # sees each float matrix and what it became

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.group_size)

    def pack(self, layer: str, source: Plain, matrix: Tensor) -> PackedWeight:
        with blame(source.where):
            packed = self.calibrated.pop(layer, None)
            packed = packed or prepack(quantize(matrix, self.bits, self.group_size, self.symmetric))
        if self.observe:
            self.observe(layer, matrix, packed)
        return packed


def placeholder_options(scheme: Scheme, dtype: torch.dtype) -> dict[str, Any]:
    """For a layer on the meta device. It takes on an act-order weight's groups when that is loaded."""
    group_size = 32 if scheme.act_order else scheme.group_size
    return {"bits": scheme.bits, "group_size": group_size, "device": "meta", "dtype": dtype}


def check_plain(weight: Plain, shape: Sequence[int], is_float: bool = True) -> None:
    if list(weight.like.shape) != list(shape):
        raise CheckpointError(f"{weight.where}: it has shape {list(weight.like.shape)}, not {list(shape)}")
    if is_float and weight.like.dtype not in (*SCALE_DTYPES, torch.float64):
        raise CheckpointError(f"{weight.where}: it is {weight.like.dtype}, not float16, bfloat16 or float32")
