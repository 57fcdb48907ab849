"""A quantized weight before packing: one byte per code, in the order of `nn.Linear.weight`."""

from dataclasses import dataclass

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)
# Saved states hold positions in this tuple, so it may only grow.
SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def check_scheme(bits: int, group_size: int, *, has_g_idx: bool = False) -> None:
    """Raise unless the kernels support this width and group size."""
    if not isinstance(bits, int) or bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
    multiple = 1 if has_g_idx else 32
    if not isinstance(group_size, int) or not (group_size == -1 or (group_size > 0 and group_size % multiple == 0)):
        allowed = "a positive integer" if has_g_idx else "a positive multiple of 32"
        raise ValueError(f"group_size must be -1 (per channel) or {allowed}, not {group_size!r}")


def check_matrix(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or min(shape) < 1:
        raise ValueError(f"{name} must have shape [out_features, in_features], both positive, not {list(shape)}")


def group_width(in_features: int, group_size: int) -> int:
    """Columns in the first group of a weight without `g_idx`."""
    return in_features if group_size == -1 else min(group_size, in_features)


def group_count(in_features: int, group_size: int) -> int:
    return -(-in_features // group_width(in_features, group_size))


def contiguous_groups(in_features: int, group_size: int, device: torch.device) -> Tensor:
    """Each column's group in a weight without `g_idx`."""
    return torch.arange(in_features, dtype=torch.int32, device=device) // group_width(in_features, group_size)


@dataclass(frozen=True, eq=False, init=False)
class QuantizedWeight:
    """The weight `w[n, k] = (codes[n, k] - zeros[n, g]) * scales[n, g]`, where g is the group of column k.

    Construction checks every argument and normalizes it, without changing any weight's value: codes and zeros become
    uint8 and `g_idx` int32, groups after the last one in `g_idx` are dropped, and so is a `g_idx` that only repeats
    what `group_size` says. Values on the meta device are not checked.
    """

    codes: Tensor  # uint8 [out_features, in_features], each below 2 ** bits
    scales: Tensor  # float16, bfloat16 or float32 [out_features, groups]; finite, of any sign
    zeros: Tensor | None  # uint8 [out_features, groups]; None means 2 ** (bits - 1)
    bits: int
    group_size: int  # -1 is one group per channel
    g_idx: Tensor | None  # int32 [in_features]: each column's group; None means column // group_size

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        bits: int,
        group_size: int,
        g_idx: Tensor | None = None,
    ) -> None:
        check_scheme(bits, group_size, has_g_idx=g_idx is not None)
        _check_types(codes, scales, zeros, g_idx)
        _check_shapes(codes, scales, zeros, group_size, g_idx)
        if not scales.is_meta and not scales.isfinite().all():
            raise ValueError("scales contain NaN or infinite values")
        scales = scales.detach()
        codes = _narrowed("codes", codes, 2**bits, torch.uint8)
        if zeros is not None:
            zeros = _narrowed("zeros", zeros, 2**bits, torch.uint8)
        if g_idx is not None:
            g_idx = _narrowed("g_idx", g_idx, scales.shape[1], torch.int32)
        if g_idx is not None and not g_idx.is_meta:
            groups = int(g_idx.max()) + 1
            scales, zeros = scales[:, :groups], None if zeros is None else zeros[:, :groups]
            if _is_redundant(g_idx, group_size):
                g_idx = None
        vars(self).update(codes=codes, scales=scales, zeros=zeros, bits=bits, group_size=group_size, g_idx=g_idx)

    def __eq__(self, other: object) -> bool:
        """Whether every field is the same, dtypes and devices included."""
        return isinstance(other, QuantizedWeight) and all(map(_same, vars(self).values(), vars(other).values()))

    def column_groups(self) -> Tensor:
        """Each column's group, with or without `g_idx`."""
        if self.g_idx is not None:
            return self.g_idx
        return contiguous_groups(self.codes.shape[1], self.group_size, self.codes.device)

    def zero_points(self) -> Tensor:
        """Each group's zero point, stored or implied."""
        if self.zeros is not None:
            return self.zeros
        return self.codes.new_full((), 2 ** (self.bits - 1)).expand(self.scales.shape)


def _same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.dtype, a.device, a.shape) == (b.dtype, b.device, b.shape) and (a.is_meta or torch.equal(a, b))
    return type(a) is type(b) and a == b


def _check_types(codes: Tensor, scales: Tensor, zeros: Tensor | None, g_idx: Tensor | None) -> None:
    optional = {name: tensor for name, tensor in (("zeros", zeros), ("g_idx", g_idx)) if tensor is not None}
    for name, tensor in {"codes": codes, "scales": scales, **optional}.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != codes.device:
            raise ValueError(f"{name} is on {tensor.device}, but codes is on {codes.device}")
        is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
        if name == "scales":
            if tensor.dtype not in SCALE_DTYPES:
                raise TypeError(f"scales must be float16, bfloat16 or float32, not {tensor.dtype}")
        elif not is_integer and not (name == "zeros" and tensor.is_floating_point()):
            raise TypeError(f"{name} must have an integer dtype, not {tensor.dtype}")


def _check_shapes(codes: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int, g_idx: Tensor | None) -> None:
    check_matrix("codes", codes.shape)
    out_features, in_features = codes.shape
    if g_idx is None:
        expected = [out_features, group_count(in_features, group_size)]
        if list(scales.shape) != expected:
            raise ValueError(
                f"scales must have shape {expected} for codes of shape {list(codes.shape)} and "
                f"group_size {group_size}, not {list(scales.shape)}"
            )
    elif g_idx.shape != (in_features,):
        raise ValueError(f"g_idx must have shape [{in_features}], one group per column, not {list(g_idx.shape)}")
    elif scales.ndim != 2 or scales.shape[0] != out_features or scales.shape[1] == 0:
        raise ValueError(f"scales must have shape [{out_features}, groups], not {list(scales.shape)}")
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError(f"zeros must have the shape of scales, {list(scales.shape)}, not {list(zeros.shape)}")


def _narrowed(name: str, values: Tensor, limit: int, dtype: torch.dtype) -> Tensor:
    """`values` as `dtype`, once they are known to be whole numbers in [0, limit)."""
    values = values.detach()
    if values.is_meta:
        return values.to(dtype)
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):
        values = values.long()  # torch has no reductions for these
    if values.is_floating_point() and (values.frac() != 0).any():
        raise ValueError(f"{name} must be whole numbers: fractional zero points are not supported")
    low, high = int(values.amin()), int(values.amax())
    if low < 0 or high >= limit:
        raise ValueError(f"{name} must lie in [0, {limit - 1}], but range from {low} to {high}")
    return values.to(dtype)


def _is_redundant(g_idx: Tensor, group_size: int) -> bool:
    stands_alone = group_size == -1 or group_size % 32 == 0
    return stands_alone and torch.equal(g_idx, contiguous_groups(len(g_idx), group_size, g_idx.device))
