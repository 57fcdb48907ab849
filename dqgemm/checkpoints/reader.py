"""What the readers of all formats share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm.quant import PackedWeight, QuantizedWeight, prepack, unpack
from dqgemm.quant.formats import check_scheme, codec_class
from dqgemm.quant.groups import contiguous_groups, group_count, group_width

Shape = tuple[int, int]  # out_features, in_features
Parts = dict[str, Tensor]  # one weight's tensors, by the last part of their names


class Scheme(NamedTuple):
    bits: int
    group_size: int
    act_order: bool = False
    weight_type: str = "int"


class Reader(ABC):
    markers: tuple[str, ...]  # any of these parts shows that a layer is quantized
    others: tuple[str, ...]  # its remaining parts
    ignored: tuple[str, ...] = ()  # the endings of the names of tensors that no result depends on
    input_bits = 16  # 8 if the settings declare quantized activations for any quantized layer

    def place(self, key: str) -> tuple[str, str] | None:
        """If a tensor of this name can belong to a quantized weight: that weight's name as a float, and the part."""
        module, dot, part = key.rpartition(".")
        return (f"{module}{dot}weight", part) if part in self.markers + self.others else None

    def marks(self, part: str, dtype: torch.dtype | None) -> bool:
        """Whether this part shows that its weight is quantized."""
        return part in self.markers

    def expert_count(self, parts: Parts) -> int | None:
        """How many experts' matrices the parts hold along their first dimension. None if they hold one matrix."""
        return None

    def expert(self, parts: Parts, index: int, shape: Shape, transposed: bool = False) -> Parts:
        """Views of one of those matrices, which read like a linear layer's parts.

        `transposed` says that the float model holds [experts, in_features, out_features]. It decides only where the
        tensors' shapes would fit either way.
        """
        raise ValueError("its experts are not stacked")

    @abstractmethod
    def scheme(self, parts: Parts, shape: Shape) -> Scheme:
        """Check the tensors against the layer's shape, without reading the weight."""

    @abstractmethod
    def read(self, parts: Parts, shape: Shape) -> PackedWeight: ...

    def read_unpacked(self, parts: Parts, shape: Shape) -> QuantizedWeight:
        return unpack(self.read(parts, shape))


class Declared(NamedTuple):
    """A scheme that a config names, and the tensors that a layer of that scheme must have."""

    bits: int
    group_size: int
    required: tuple[str, ...] = ()
    weight_type: str = "int"
    block_rows: int = 1  # rows that share their scales

    def __str__(self) -> str:
        kind = f"bits={self.bits}" if self.weight_type == "int" else self.weight_type
        if self.block_rows > 1:
            return f"{kind}, blocks of {self.block_rows}x{self.group_size}"
        return f"{kind}, group_size={self.group_size}"


class Decoded(NamedTuple):
    codes: Tensor  # [rows, columns]; unsigned if they are integers
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None
    global_scales: Tensor | None = None


class ForeignReader(Reader):
    """Another tool's format.

    A layer's scheme is the declared one that its tensors fit. The config's patterns are never run: they are regular
    expressions from a stranger, written for module names that transformers may since have changed.
    """

    def __init__(self, declared: Sequence[Declared]) -> None:
        for scheme in declared:
            check_scheme(scheme.bits, scheme.group_size, has_g_idx=True, weight_type=scheme.weight_type)
        self._declared = list(dict.fromkeys(declared))

    @abstractmethod
    def shapes(self, parts: Parts, rows: int, columns: int, scheme: Declared, groups: int) -> dict[str, Sequence[int]]:
        """The shape that each tensor must have, if it is present."""

    @abstractmethod
    def decode(self, parts: Parts, rows: int, columns: int, scheme: Declared) -> Decoded:
        """Rearranges the tensors. Their values are checked afterwards, by the weight format."""

    def g_idx(self, parts: Parts) -> Tensor | None:
        return None

    def faults(self, parts: Parts, shape: Shape, scheme: Declared) -> list[str]:
        """Why the tensors do not fit a scheme."""
        faults = [f"{name} is missing" for name in scheme.required if name not in parts]
        for name, expected in self.shapes(parts, *shape, scheme, group_count(shape[1], scheme.group_size)).items():
            if name in parts and list(parts[name].shape) != list(expected):
                faults.append(f"{name} has shape {list(parts[name].shape)}, not {list(expected)}")
        return faults

    def candidates(self, parts: Parts, declared: list[Declared]) -> list[Declared]:
        """The schemes that are worth trying, where the tensors' types rule some out."""
        return declared

    def scheme(self, parts: Parts, shape: Shape) -> Scheme:
        scheme, g_idx = self._fitting(parts, shape), self.g_idx(parts)
        size = scheme.group_size
        is_shuffled = g_idx is not None and not torch.equal(g_idx, contiguous_groups(shape[1], size, g_idx.device))
        # The layout holds groups of an odd size in the way that it holds shuffled ones.
        is_odd = size != -1 and size % min(codec_class(scheme.weight_type).scale_spans) != 0
        return Scheme(scheme.bits, size, is_shuffled or is_odd, scheme.weight_type)

    def read(self, parts: Parts, shape: Shape) -> PackedWeight:
        return prepack(self.read_unpacked(parts, shape))

    def read_unpacked(self, parts: Parts, shape: Shape) -> QuantizedWeight:
        scheme = self._fitting(parts, shape)
        codes, scales, zeros, global_scales = self.decode(parts, *shape, scheme)
        if zeros is not None and (zeros == 2 ** (scheme.bits - 1)).all():
            zeros = None
        if (g_idx := self.g_idx(parts)) is None:
            g_idx = contiguous_groups(shape[1], scheme.group_size, codes.device)
        options = scheme.bits, scheme.group_size, g_idx
        return QuantizedWeight(
            codes, scales, zeros, *options, weight_type=scheme.weight_type, global_scales=global_scales
        )

    def _fitting(self, parts: Parts, shape: Shape) -> Declared:
        faults = {scheme: self.faults(parts, shape, scheme) for scheme in self.candidates(parts, self._declared)}
        fitting = [scheme for scheme in faults if not faults[scheme]]
        if not fitting:
            closest = min(faults, key=lambda scheme: len(faults[scheme]))
            raise ValueError(f"{'; '.join(faults[closest])} (for a {list(shape)} weight with {closest})")
        (rows, columns), g_idx = shape, self.g_idx(parts)
        readings = {
            (
                self.stored_bits(parts, scheme),
                min(scheme.block_rows, rows),
                group_width(columns, scheme.group_size) if g_idx is None else 0,
            )
            for scheme in fitting
        }
        if len(readings) > 1:
            raise ValueError(f"its tensors fit several of the config's schemes: {' and '.join(map(str, fitting))}")
        if g_idx is not None:
            _check_groups(g_idx, max(group_width(columns, scheme.group_size) for scheme in fitting))
        return max(fitting, key=lambda scheme: scheme.bits)  # the widest holds the codes of the others too

    def stored_bits(self, parts: Parts, scheme: Declared) -> int:
        """The room that a code takes in the file."""
        return scheme.bits


def _check_groups(g_idx: Tensor, width: int) -> None:
    """Act-order only shuffles the columns, so a larger group means that g_idx is not the one the scales were for."""
    if (largest := int(g_idx.unique(return_counts=True)[1].max())) > width:
        raise ValueError(f"g_idx puts {largest} columns in one group, but the group size is {width}")


def word_count(fields: int, bits: int, word: torch.dtype = torch.int32) -> int:
    return -(-fields * bits // (8 * word.itemsize))


def split_words(words: Tensor, bits: int, word: torch.dtype = torch.int32) -> Tensor:
    """The fields packed along the last dimension, lowest bits first, as uint8."""
    if words.dtype != word:
        raise TypeError(f"packed tensors must be {word}, not {words.dtype}")
    octets = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1)
