"""Splitting and joining a checkpoint's quantized weights by rows, without reading them yet.

Checkpoints and transformers' models disagree on which projections are fused. Codes and scales are only moved.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dqgemm.checkpoints import Quantized
from dqgemm.checkpoints.reader import Parts, Reader, Scheme, Shape
from dqgemm.quant import PackedWeight, join, prepack


def split_rows(weight: Quantized, count: int, index: int, interleaved: bool = False) -> Quantized:
    """One of the `count` equally tall matrices that `weight` holds, one after another or with alternating rows."""
    return weight if count == 1 else replace(weight, reader=_Split(weight.reader, count, index, interleaved))


def join_rows(weights: Sequence[Quantized]) -> Quantized:
    """Equally tall weights, one after another."""
    parts = {f"{index}.{name}": part for index, weight in enumerate(weights) for name, part in weight.parts.items()}
    keys = [key for weight in weights for key in weight.keys]
    return Quantized(keys, weights[0].where, _Joined(weights[0].reader, len(weights)), parts)


@dataclass
class _Split(Reader):
    source: Reader
    count: int
    index: int
    interleaved: bool

    def scheme(self, parts: Parts, shape: Shape) -> Scheme:
        return self.source.scheme(parts, (self.count * shape[0], shape[1]))

    def read(self, parts: Parts, shape: Shape) -> PackedWeight:
        rows, columns = shape
        whole = self.source.read_unpacked(parts, (self.count * rows, columns))
        if self.interleaved:
            return prepack(whole.rows(slice(self.index, None, self.count)))
        return prepack(whole.rows(slice(self.index * rows, (self.index + 1) * rows)))


@dataclass
class _Joined(Reader):
    source: Reader
    count: int

    def scheme(self, parts: Parts, shape: Shape) -> Scheme:
        first, *others = {self.source.scheme(*each) for each in self._sources(parts, shape)}
        if others:
            raise ValueError("transformers fuses it with a layer that is quantized differently")
        return first

    def read(self, parts: Parts, shape: Shape) -> PackedWeight:
        return join(self.source.read(*each) for each in self._sources(parts, shape))

    def _sources(self, parts: Parts, shape: Shape) -> list[tuple[Parts, Shape]]:
        own_shape = shape[0] // self.count, shape[1]
        return [
            ({name.removeprefix(start): part for name, part in parts.items() if name.startswith(start)}, own_shape)
            for start in (f"{index}." for index in range(self.count))
        ]
