"""A quantized weight before packing: one byte per code, in the order of `nn.Linear.weight`."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from dqgemm.quant.formats import check_scheme, codec_class
from dqgemm.quant.formats.codec import narrowed
from dqgemm.quant.groups import contiguous_groups, group_count


def check_matrix(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or min(shape) < 1:
        raise ValueError(f"{name} must have shape [out_features, in_features], both positive, not {list(shape)}")


@dataclass(frozen=True, eq=False, init=False)
class QuantizedWeight:
    """The weight `w[n, k] = value(codes[n, k]) * scales[n, g] * global_scales[n]`, where g is the group of column k.

    An integer code's value is `code - zeros[n, g]`. That of any other is the e4m3 or e2m1 number with its bits.

    Construction checks every argument and normalizes it, without changing any weight's value: codes and zeros become
    uint8, one-byte scales bfloat16 and `g_idx` int32, FP8's scales for a tensor or for square blocks are repeated for
    each row, groups after the last one in `g_idx` are dropped, and so is a `g_idx` that only repeats what
    `group_size` says. Values on the meta device are not checked.
    """

    codes: Tensor  # uint8 [out_features, in_features], each below 2 ** bits
    scales: Tensor  # float16, bfloat16 or float32 [out_features, groups]; finite
    zeros: Tensor | None  # uint8 [out_features, groups]; for integers, None means 2 ** (bits - 1)
    bits: int
    group_size: int  # -1 is one group per channel
    g_idx: Tensor | None  # int32 [in_features]: each column's group; None means column // group_size
    # Older pickles lack the fields that have defaults.
    weight_type: str = "int"
    global_scales: Tensor | None = None  # NVFP4 only; float64 [out_features]. One value may be given for all rows

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        bits: int,
        group_size: int,
        g_idx: Tensor | None = None,
        *,
        weight_type: str = "int",
        global_scales: Tensor | None = None,
    ) -> None:
        check_scheme(bits, group_size, has_g_idx=g_idx is not None, weight_type=weight_type)
        codec = codec_class(weight_type)
        _check_types(codes, scales, zeros=zeros, g_idx=g_idx, global_scales=global_scales)
        check_matrix("codes", codes.shape)
        if g_idx is None:
            scales = codec.scales_by_row(scales, len(codes), group_size)
        _check_shapes(codes, scales, zeros, group_size, g_idx)
        if zeros is not None and not codec.allows_zeros:
            raise ValueError(f"{weight_type} has no zero points, so zeros must be None")
        if (global_scales is None) == bool(codec.channel_records):
            raise ValueError(f"{weight_type} {'needs' if codec.channel_records else 'takes no'} global_scales")
        scales, codes = codec.checked_scales(scales), codec.checked_codes(codes, bits)
        if zeros is not None:
            zeros = narrowed("zeros", zeros, 2**bits, torch.uint8)
        if global_scales is not None:
            global_scales = checked_global_scales(global_scales, len(codes))
        if g_idx is not None:
            g_idx = narrowed("g_idx", g_idx, scales.shape[1], torch.int32)
        if g_idx is not None and not g_idx.is_meta:
            groups = int(g_idx.max()) + 1
            scales, zeros = scales[:, :groups], None if zeros is None else zeros[:, :groups]
            if _is_redundant(g_idx, group_size, min(codec.scale_spans)):
                g_idx = None
        vars(self).update(codes=codes, scales=scales, zeros=zeros, bits=bits, group_size=group_size, g_idx=g_idx)
        vars(self).update(weight_type=weight_type, global_scales=global_scales)

    def __eq__(self, other: object) -> bool:
        """Whether every field is the same, dtypes and devices included."""
        names = (field.name for field in fields(self))
        return isinstance(other, QuantizedWeight) and all(_same(getattr(self, n), getattr(other, n)) for n in names)

    def rows(self, index: slice | Tensor) -> "QuantizedWeight":
        """Some of the output channels, in the order of `index`."""
        tensors = {name: getattr(self, name) for name in ("codes", "scales", "zeros", "global_scales")}
        return replace(self, **{name: tensor[index] for name, tensor in tensors.items() if tensor is not None})

    def column_groups(self) -> Tensor:
        """Each column's group, with or without `g_idx`."""
        if self.g_idx is not None:
            return self.g_idx
        return contiguous_groups(self.codes.shape[1], self.group_size, self.codes.device)

    def in_groups_of(self, size: int) -> "QuantizedWeight":
        """The same weight in narrower groups, which repeat the scales. `size` divides `group_size`, without `g_idx`."""
        groups = self.column_groups()[::size].long()
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return replace(self, scales=self.scales[:, groups], zeros=zeros, group_size=size)

    def zero_points(self) -> Tensor:
        """Each group's zero point in an integer weight, stored or implied."""
        if self.zeros is not None:
            return self.zeros
        return self.codes.new_full((), 2 ** (self.bits - 1)).expand(self.scales.shape)


def _same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.dtype, a.device, a.shape) == (b.dtype, b.device, b.shape) and (a.is_meta or torch.equal(a, b))
    return type(a) is type(b) and a == b


def checked_global_scales(scales: Tensor, rows: int) -> Tensor:
    if not scales.is_floating_point() or scales.numel() not in (1, rows):
        raise ValueError(f"global_scales must be 1 or {rows} floats, not {scales.dtype} {list(scales.shape)}")
    if not scales.is_meta and not scales.float().isfinite().all():
        raise ValueError("global scales contain NaN or infinite values")
    return scales.detach().double().flatten().expand(rows).contiguous()


def _check_types(codes: Tensor, scales: Tensor, **optional: Tensor | None) -> None:
    given = {name: tensor for name, tensor in optional.items() if tensor is not None}
    for name, tensor in {"codes": codes, "scales": scales, **given}.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != codes.device:
            raise ValueError(f"{name} is on {tensor.device}, but codes is on {codes.device}")
        is_number = not (tensor.is_complex() or tensor.dtype == torch.bool)
        if name in ("zeros", "g_idx") and (not is_number or (name == "g_idx" and tensor.is_floating_point())):
            raise TypeError(f"{name} must have an integer dtype, not {tensor.dtype}")


def _check_shapes(codes: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int, g_idx: Tensor | None) -> None:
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


def _is_redundant(g_idx: Tensor, group_size: int, multiple: int) -> bool:
    stands_alone = group_size == -1 or group_size % multiple == 0
    return stands_alone and torch.equal(g_idx, contiguous_groups(len(g_idx), group_size, g_idx.device))
