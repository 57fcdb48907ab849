"""Keys and values as int8 or int4 codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from dqgemm.attention.call import INT4_GROUP
from dqgemm.attention.hadamard import hadamard


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedKV:
    """Stands for a tensor of keys or of values, [..., features], wherever attention takes one.

    Indexing, assignment and views work as on that tensor, on every dimension but the last.

    Attributes:
        codes: uint8, each standing for (code - 2 ** (bits - 1)) * scale. Two int4 codes share a byte, the even feature
            in the low half.
        scales: float32 [..., groups]: one group for int8, and one for every 32 features for int4.
        rotated: the codes hold each 32 features times a Hadamard matrix, so that a few large features do less harm.
            The cache still stands for the tensor itself: attention and `dequantize` undo the rotation.
    """

    codes: Tensor
    scales: Tensor
    bits: int = 8
    rotated: bool = field(default=False, kw_only=True)  # an older pickle lacks it, and reads this default

    def __post_init__(self) -> None:
        codes, scales = self.codes, self.scales
        if codes.dtype != torch.uint8 or scales.dtype != torch.float32:
            raise TypeError(f"codes must be uint8 and scales float32, but they are {codes.dtype} and {scales.dtype}")
        if not isinstance(self.rotated, bool):
            raise TypeError(f"rotated must be True or False, but is {self.rotated!r}")
        if codes.device != scales.device:
            raise ValueError(f"codes are on {codes.device}, but scales are on {scales.device}")
        expected = (*codes.shape[:-1], _groups(self.shape, self.bits))
        if scales.shape != expected:
            raise ValueError(f"scales must have shape {[*expected]}, but has {[*scales.shape]}")

    @classmethod
    def empty(cls, shape: Sequence[int], bits: int = 8, device: Device = None, *, rotated: bool = False) -> QuantizedKV:
        """A cache that stands for zeros of this shape."""
        groups = _groups(shape, bits)
        codes = torch.zeros((*shape[:-1], shape[-1] * bits // 8), dtype=torch.uint8, device=device)
        return cls(codes, codes.new_zeros((*shape[:-1], groups), dtype=torch.float32), bits, rotated=rotated)

    @classmethod
    def from_float(cls, x: Tensor, bits: int = 8, *, rotated: bool = False) -> QuantizedKV:
        """Round x exactly as an append to a quantized cache does."""
        if not x.is_floating_point():
            raise TypeError(f"x must hold floats, but is {x.dtype}")
        groups, x = _groups(x.shape, bits), x.detach()
        grouped = (hadamard(x) if rotated else x.float()).contiguous().unflatten(-1, (groups, -1))
        high, low = grouped.amax(-1, keepdim=True), grouped.amin(-1, keepdim=True)
        extreme = torch.where(high >= -low, high, low)
        # int4 cannot spare a level, so its scale is signed: the extreme value takes the code that has no mirror image.
        # The divisor 127 is a tensor because CUDA would multiply by a number's reciprocal, which rounds differently.
        scales = extreme / -8 if bits == 4 else extreme.abs() / torch.full_like(extreme, 127)
        steps = torch.where(scales == 0, 0, grouped / scales).round().flatten(-2)
        codes = (steps + 2 ** (bits - 1)).clamp(0, 2**bits - 1).to(torch.uint8)
        if bits == 4:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        return cls(codes, scales.squeeze(-1), bits, rotated=rotated)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        codes = self.codes if self.bits == 8 else torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(-2)
        steps = (codes.float() - 2 ** (self.bits - 1)).unflatten(-1, (self.scales.shape[-1], -1))
        stored = (steps * self.scales.unsqueeze(-1)).flatten(-2)
        return (hadamard(stored) if self.rotated else stored).to(dtype)

    @property
    def shape(self) -> torch.Size:
        shape = self.codes.shape
        return torch.Size((*shape[:-1], shape[-1] * 2)) if self.bits == 4 else shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        rotated = ", rotated=True" if self.rotated else ""
        return f"QuantizedKV(shape={[*self.shape]}, bits={self.bits}, device='{self.device}'{rotated})"

    def __getitem__(self, index: Any) -> QuantizedKV:
        index = _sparing_features(index)
        return self._map(lambda tensor: tensor[index])

    def __setitem__(self, index: Any, value: Tensor | QuantizedKV) -> None:
        """Floats are quantized first."""
        if isinstance(value, Tensor):
            value = QuantizedKV.from_float(value, self.bits, rotated=self.rotated)
        if not isinstance(value, QuantizedKV):
            raise TypeError(f"the value must be a tensor or a QuantizedKV, but is a {type(value).__name__}")
        if value.bits != self.bits or value.shape[-1] != self.shape[-1]:
            raise ValueError(f"cannot assign {value} to part of {self}: their bits or features differ")
        if value.rotated != self.rotated:
            raise ValueError(f"cannot assign {value} to part of {self}: only one is rotated")
        index = _sparing_features(index)
        self.codes[index] = value.codes
        self.scales[index] = value.scales

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> QuantizedKV:
        if isinstance(device, torch.dtype):
            raise TypeError("a QuantizedKV has no dtype to change: use dequantize(dtype)")
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def clone(self) -> QuantizedKV:
        return self._map(lambda tensor: tensor.clone())

    def view(self, *shape: Any) -> QuantizedKV:
        *leading, features = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        if features != self.shape[-1]:
            raise ValueError(f"shape must end with the {self.shape[-1]} features, but ends with {features}")
        return self._map(lambda tensor: tensor.view(*leading, tensor.shape[-1]))

    def flatten(self, start_dim: int, end_dim: int) -> QuantizedKV:
        self._check_leading(start_dim, end_dim)
        return self._map(lambda tensor: tensor.flatten(start_dim, end_dim))

    def transpose(self, dim0: int, dim1: int) -> QuantizedKV:
        self._check_leading(dim0, dim1)
        return self._map(lambda tensor: tensor.transpose(dim0, dim1))

    def _check_leading(self, *dims: int) -> None:
        if -1 in dims or self.ndim - 1 in dims:
            raise ValueError("the last dimension of a QuantizedKV cannot be rearranged")

    def _map(self, function: Callable[[Tensor], Tensor]) -> QuantizedKV:
        return QuantizedKV(function(self.codes), function(self.scales), self.bits, rotated=self.rotated)


def _groups(shape: Sequence[int], bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, but is {bits!r}")
    if not shape or shape[-1] <= 0 or shape[-1] % INT4_GROUP:
        raise ValueError(f"shape must end with a multiple of {INT4_GROUP} features, but is {[*shape]}")
    return shape[-1] // INT4_GROUP if bits == 4 else 1


def _sparing_features(index: Any) -> tuple[Any, ...]:
    """The same index, ending in a full slice: PyTorch then refuses it if it would have cut into the features."""
    index = index if isinstance(index, tuple) else (index,)
    last = index[-1] if index else None
    if isinstance(last, slice) and last == slice(None):
        return index
    if last is ...:
        return (*index, slice(None))
    if any(part is ... for part in index):
        raise IndexError("the last dimension of a QuantizedKV cannot be indexed")
    return (*index, ..., slice(None))
