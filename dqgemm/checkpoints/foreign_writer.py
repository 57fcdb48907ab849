"""What the writers of other tools' formats share. Each writer lies beside its format's reader."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dqgemm.checkpoints.reader import Parts, Scheme, Shape
from dqgemm.quant import QuantizedWeight
from dqgemm.quant.groups import SMALLEST_GROUP, contiguous_groups

# The layers that vLLM runs as one, and its name for the result.
FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
    **dict.fromkeys(("in_proj_b", "in_proj_a"), "in_proj_ba"),
}


class Release(Enum):
    """How a family's released checkpoints store its experts, which decides what its readers can load."""

    STACKS = auto()
    LLAMA4 = auto()  # stacks, for which transformers has a module of single experts in a quantized model
    PROJECTIONS = auto()  # such as 3.gate_proj
    MIXTRAL = auto()  # such as 3.w1


class Layer(NamedTuple):
    """A linear layer, or one projection of one expert."""

    name: str  # in the model
    stored: str  # in the checkpoint
    shape: Shape
    dtype: torch.dtype  # of its float weight
    experts: str | None = None  # the module that holds it, if it belongs to an expert
    release: Release | None = None  # if it belongs to an expert
    is_conv1d: bool = False
    is_output: bool = False

    @property
    def spellings(self) -> list[str]:
        """transformers matches a config's patterns against the first, and vLLM against the second."""
        return list(dict.fromkeys((self.name, self.stored)))


class Layout(NamedTuple):
    """What a config has to say of a layer that was written."""

    weight_type: str
    bits: int
    group_size: int
    symmetric: bool
    act_order: bool
    block_rows: int = 1  # rows that share their scales; -1 for all of them
    has_e8m0_scales: bool = False


Layouts = dict[Layer, Layout]


class ForeignWriter(ABC):
    side_file: str | None = None  # where the format repeats its settings

    @abstractmethod
    def check(self, layer: Layer, scheme: Scheme) -> None:
        """Raise ValueError unless the format can hold such a layer. No weight is read for this."""

    @abstractmethod
    def encode(self, layer: Layer, weight: QuantizedWeight) -> tuple[Parts, Layout]: ...

    @abstractmethod
    def settings(self, layouts: Layouts, floats: list[Layer]) -> dict[str, Any]:
        """The `quantization_config` for these layers, and for those that stay in float."""

    @abstractmethod
    def caveats(self, layer: Layer, layout: Layout | None, usual: Layout) -> Iterator[str]:
        """What the format allows in this layer, but one of its readers does not.

        `layout` is None for a float layer, and `usual` is the config's default.
        """


def layout_of(weight: QuantizedWeight) -> Layout:
    in_order = contiguous_groups(weight.codes.shape[1], weight.group_size, weight.codes.device)
    act_order = not torch.equal(weight.column_groups(), in_order)
    return Layout(weight.weight_type, weight.bits, weight.group_size, weight.zeros is None, act_order)


def layers_by_layout(layouts: Layouts) -> dict[Layout, list[Layer]]:
    """The commonest layout comes first. That of the experts precedes it, as transformers looks for theirs there."""
    of_experts = Counter(layout for layer, layout in layouts.items() if layer.experts).most_common(1)
    groups: dict[Layout, list[Layer]] = {
        layout: [] for layout, _ in of_experts + Counter(layouts.values()).most_common()
    }
    for layer, layout in layouts.items():
        groups[layout].append(layer)
    return groups


def whole_group_size(layer: Layer, group_size: int) -> int:
    """The widest part of a group that divides a row. An expert's projections must agree, so both its sizes count."""
    widths = layer.shape if layer.experts else layer.shape[1:]
    divisor = math.gcd(group_size, *widths)
    return divisor if group_size != -1 and divisor % SMALLEST_GROUP == 0 else group_size


def in_whole_groups(layer: Layer, weight: QuantizedWeight) -> QuantizedWeight:
    """The same weight without a short last group, which other readers refuse. Narrower groups repeat the scales."""
    size = whole_group_size(layer, weight.group_size)
    return weight if weight.g_idx is not None or size == weight.group_size else weight.in_groups_of(size)


def join_words(fields: Tensor, bits: int, word: torch.dtype = torch.int32) -> Tensor:
    """The inverse of `split_words`. Zeros complete the last word."""
    fields = pad(fields, (0, -fields.shape[1] % (8 * word.itemsize // bits)))
    octets = fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4
    return octets.flatten().contiguous().view(word).view(len(fields), -1)
