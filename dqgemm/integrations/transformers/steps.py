"""The steps that load a checkpoint, and the recipe by which they quantize float weights."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dqgemm.checkpoints import CheckpointError, Plain, Quantized, blame
from dqgemm.checkpoints.reader import Scheme
from dqgemm.convert.selection import LayerBits, Skip, bits_of
from dqgemm.nn.markers import with_markers
from dqgemm.quant import PackedWeight, prepack, quantize
from dqgemm.quant.formats import codec_class
from dqgemm.quant.header import packed_state, read_header
from dqgemm.quant.layout import SCALE_DTYPES

Weights = dict[str, Plain | Quantized]


class Step(NamedTuple):
    name: str  # the quantized module that the step fills if it has a scheme, and otherwise the tensor
    keys: list[str]  # the checkpoint's tensors that it uses
    run: Callable[[torch.device], dict[str, Tensor]]  # gives entries of the saved model's state dict
    scheme: Scheme | None = None


@dataclass
class Recipe:
    """How to quantize a float checkpoint."""

    bits: int = 4
    group_size: int = 128
    symmetric: bool = False
    skip: Skip | None = None
    weight_type: str = "int"
    layer_bits: LayerBits = field(default_factory=dict)
    embedding_bits: int | None = None
    given: dict[str, Any] = field(default_factory=dict)  # the options that a quantized checkpoint must agree with
    input_bits: int | None = None  # None: as the checkpoint declares
    # The matrices of the layers that are done already, in the order in which the steps pack them.
    calibrated: dict[str, list[PackedWeight]] = field(default_factory=dict)
    observe: Callable[[str, Tensor, PackedWeight], None] | None = None  # sees each float matrix and what it became

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.group_size, weight_type=self.weight_type)

    def scheme_of(self, layer: str) -> Scheme:
        return self.scheme._replace(bits=bits_of([layer], self.layer_bits, self.bits))

    def pack(self, layer: str, source: Plain, matrix: Tensor) -> PackedWeight:
        bits = self.scheme_of(layer).bits
        if done := self.calibrated.get(layer):
            packed = done.pop(0)
        else:
            with blame(source.where):
                packed = prepack(quantize(matrix, bits, self.group_size, self.symmetric, weight_type=self.weight_type))
        return self.observed(layer, matrix, packed)

    def observed(self, layer: str, matrix: Tensor, packed: PackedWeight) -> PackedWeight:
        if self.observe:
            self.observe(layer, matrix, packed)
        return packed


def check_given_options(given: dict[str, Any], steps: Sequence[Step]) -> None:
    """Quantized weights are never requantized, so an option that none of them has would be ignored."""
    examples = {step.scheme: step for step in steps if step.scheme}
    for option, value in given.items():
        if option == "embedding_bits":  # it is for the tables that are still float
            continue
        if option in ("skip", "layer_bits"):
            raise ValueError(f"it is quantized already, and its layers stay as they are: omit {option}")
        # Only a weight's zero points tell whether it is symmetric, so one weight of each scheme is read.
        stored = {
            _is_symmetric(step) if option == "symmetric" else getattr(scheme, option)
            for scheme, step in examples.items()
        }
        if option == "symmetric" and not value and stored == {True}:  # False only allows zero points
            warnings.warn("The checkpoint's weights are symmetric, and stay so with symmetric=False", stacklevel=1)
        elif stored and value not in stored:
            kind = f"{min(stored)}-bit weights" if option == "bits" else f"weights with {option}={min(stored)}"
            raise ValueError(f"it has {kind}, which are never requantized: omit {option}")


def _is_symmetric(step: Step) -> bool:
    header = next(tensor for name, tensor in step.run(torch.device("cpu")).items() if name.endswith("header"))
    return not read_header(header).has_zeros


def stored_state(prefix: str, packed: PackedWeight) -> dict[str, Tensor]:
    """The tensors that a saved model has for one packed weight."""
    return with_markers(packed_state(prefix, packed))


def placeholder_options(scheme: Scheme, dtype: torch.dtype) -> dict[str, Any]:
    """A quantized layer's options on the meta device. Loading an act-order weight replaces its group size."""
    group_size = (codec_class(scheme.weight_type).fixed_group_size or 32) if scheme.act_order else scheme.group_size
    options = {"bits": scheme.bits, "group_size": group_size, "weight_type": scheme.weight_type}
    return options | {"device": "meta", "dtype": dtype}


def check_plain(weight: Plain, shape: Sequence[int], is_float: bool = True) -> None:
    if list(weight.like.shape) != list(shape):
        raise CheckpointError(f"{weight.where}: it has shape {list(weight.like.shape)}, not {list(shape)}")
    if is_float and weight.like.dtype not in (*SCALE_DTYPES, torch.float64):
        raise CheckpointError(f"{weight.where}: it is {weight.like.dtype}, not float16, bfloat16 or float32")
