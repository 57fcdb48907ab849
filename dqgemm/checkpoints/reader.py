"""What the readers of all formats share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm.quant import PackedWeight, QuantizedWeight, prepack, unpack
from dqgemm.quant.quantized import check_scheme, contiguous_groups, group_width

Shape = tuple[int, int]  # out_features, in_features
Parts = dict[str, Tensor]  # one layer's tensors, by the last part of their names


class Scheme(NamedTuple):
    bits: int
    group_size: int
    act_order: bool = False
    weight_type: str = "int"


class Reader(ABC):
    markers: tuple[str, ...]  # any of these tensors shows that a layer is quantized
    others: tuple[str, ...]  # its remaining tensors
    ignored: tuple[str, ...] = ()  # the endings of the names of tensors that no result depends on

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
    required: tuple[str, ...]


class ForeignReader(Reader):
    """Another tool's format.

    A layer's scheme is the declared one that its tensors fit. The config's patterns are never run: they are regular
    expressions from a stranger, written for module names that transformers may since have changed.
    """

    def __init__(self, declared: Sequence[Declared]) -> None:
        for scheme in declared:
            check_scheme(scheme.bits, scheme.group_size, has_g_idx=True)
        self._declared = list(dict.fromkeys(declared))

    @abstractmethod
    def shapes(self, parts: Parts, rows: int, columns: int, bits: int, groups: int) -> dict[str, tuple[int, ...]]:
        """The shape that each tensor must have, if it is present."""

    @abstractmethod
    def decode(self, parts: Parts, rows: int, columns: int, bits: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Unsigned codes [rows, columns], then scales and zero points [rows, groups]."""

    def g_idx(self, parts: Parts) -> Tensor | None:
        return None

    def scheme(self, parts: Parts, shape: Shape) -> Scheme:
        faults = {scheme: self._faults(parts, shape, scheme) for scheme in self._declared}
        fitting = [scheme for scheme in faults if not faults[scheme]]
        if not fitting:
            closest = min(faults, key=lambda scheme: len(faults[scheme]))
            context = f"a {list(shape)} weight with bits={closest.bits}, group_size={closest.group_size}"
            raise ValueError(f"{'; '.join(faults[closest])} (for {context})")
        columns, g_idx = shape[1], self.g_idx(parts)
        if len({(s.bits, group_width(columns, s.group_size) if g_idx is None else 0) for s in fitting}) > 1:
            raise ValueError(f"its tensors fit several of the config's schemes: {[s[:2] for s in fitting]}")
        bits, group_size, _ = fitting[0]
        if g_idx is not None:
            _check_groups(g_idx, max(group_width(columns, scheme.group_size) for scheme in fitting))
        in_order = g_idx is None or torch.equal(g_idx, contiguous_groups(columns, group_size, g_idx.device))
        # The layout holds groups of an odd size in the way that it holds shuffled ones.
        return Scheme(bits, group_size, act_order=not in_order or (group_size != -1 and group_size % 32 != 0))

    def read(self, parts: Parts, shape: Shape) -> PackedWeight:
        return prepack(self.read_unpacked(parts, shape))

    def read_unpacked(self, parts: Parts, shape: Shape) -> QuantizedWeight:
        bits, group_size = self.scheme(parts, shape)[:2]
        codes, scales, zeros = self.decode(parts, *shape, bits)
        if zeros is not None and (zeros == 2 ** (bits - 1)).all():
            zeros = None
        if (g_idx := self.g_idx(parts)) is None:
            g_idx = contiguous_groups(shape[1], group_size, codes.device)
        return QuantizedWeight(codes, scales, zeros, bits, group_size, g_idx)

    def _faults(self, parts: Parts, shape: Shape, scheme: Declared) -> list[str]:
        groups = -(-shape[1] // group_width(shape[1], scheme.group_size))
        faults = [f"{name} is missing" for name in scheme.required if name not in parts]
        for name, expected in self.shapes(parts, *shape, scheme.bits, groups).items():
            if name in parts and parts[name].shape != expected:
                faults.append(f"{name} has shape {list(parts[name].shape)}, not {list(expected)}")
        return faults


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
