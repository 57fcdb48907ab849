"""The layout that FP8, FP4 and unpacked integer checkpoints share, whichever tool wrote them.

Codes are [out_features, in_features] as in nn.Linear, with two FP4 codes in a byte. Scales are a table with an entry
for each block of rows and columns. A mixture may stack its experts' tensors along a first dimension.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dqgemm.checkpoints.reader import Declared, Decoded, ForeignReader, Parts, Shape, split_words, word_count
from dqgemm.quant.formats.fp4 import Mxfp4
from dqgemm.quant.layout import SCALE_DTYPES

MXFP4 = Declared(4, 32, weight_type="mxfp4")
MXFP8 = Declared(8, 32, weight_type="fp8")
# The scales of quantized activations and of a quantized KV cache, which 16-bit ones do not need.
ACTIVATION_SCALES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale", ".qscale_act"),
    *(".output_scale", ".output_global_scale", ".output_zero_point", "_proj_input_scale", "_proj_activation_scale"),
)
CACHE_SCALES = (
    *(f".{owner}_{part}" for owner in "qkv" for part in ("scale", "global_scale", "zero_point")),
    *(".kv_scale", ".prob_scale", ".k_proj.k_bias", ".v_proj.v_bias"),
    *(f".{owner}_proj.output_{part}" for owner in "kv" for part in ("scale", "zero_point")),
)

_FP4_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_CODE_DTYPES = {"int": (torch.int8,), "fp8": (torch.float8_e4m3fn,), "mxfp4": _FP4_DTYPES, "nvfp4": _FP4_DTYPES}
_E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_STACKS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")  # the parameters of an experts module


def fp8_blocks(block: Sequence[object] | None = None) -> Declared:
    """Without a block, there is a scale for each row, or one for all of them."""
    rows, columns = (1, -1) if block is None else block_size(block)
    return Declared(8, columns, weight_type="fp8", block_rows=rows)


def block_size(block: Sequence[object]) -> Sequence[int]:
    sizes = [size for size in block if type(size) is int and size > 0]
    if not len(sizes) == len(block) == 2:
        raise ValueError(f"a block's size must be two positive integers, not {block!r:.60}")
    return sizes


class RowMajorReader(ForeignReader):
    # Tools name the same tensor differently. A layer has one of each.
    code_names: tuple[str, ...] = ("weight",)
    scale_names: tuple[str, ...]
    mx_scheme: Declared | None = None  # the FP8 scheme that the config calls MXFP8, whose scales are powers of two

    def place(self, key: str) -> tuple[str, str] | None:
        """Stacked experts are a parameter, not a module, so their parts are named as in gate_up_proj_scale_inv."""
        module, dot, last = key.rpartition(".")
        for stack in _STACKS:
            if last == stack or last.startswith(f"{stack}_"):
                ending = last.removeprefix(stack)
                parts = [part for part in (ending[1:], f"weight{ending}") if part in self.markers + self.others]
                return (module + dot + stack, parts[0]) if parts else None
        return super().place(key)

    def marks(self, part: str, dtype: torch.dtype | None) -> bool:
        return part in self.markers or (part in self.code_names and dtype is not None and dtype.itemsize == 1)

    def expert_count(self, parts: Parts) -> int | None:
        codes = parts.get(_named(parts, self.code_names))
        return len(codes) if codes is not None and codes.dim() == 3 + ("blocks" in parts) else None

    def expert(self, parts: Parts, index: int, shape: Shape, transposed: bool = False) -> Parts:
        if (count := self.expert_count(parts)) is None:
            return super().expert(parts, index, shape)
        for name, part in parts.items():
            if part.numel() != 1 and part.shape[:1] != (count,):
                raise ValueError(f"{name} has shape {list(part.shape)}, but there are {count} experts")
        own = {name: part[index] if part.shape[:1] == (count,) else part for name, part in parts.items()}
        if "blocks" in parts:  # gpt-oss transposes only its float weights
            return own
        height, width = own[_named(own, self.code_names)].shape
        if height != width:
            transposed = width == shape[0]
        return {name: part.T if transposed and part.dim() == 2 else part for name, part in own.items()}

    def candidates(self, parts: Parts, declared: list[Declared]) -> list[Declared]:
        name = _named(parts, self.code_names)
        fitting = [
            scheme for scheme in declared if name in parts and parts[name].dtype in self.code_dtypes(name, scheme)
        ]
        return fitting or declared

    def faults(self, parts: Parts, shape: Shape, scheme: Declared) -> list[str]:
        faults = []
        for names in (self.code_names, self.scale_names):
            found = [name for name in names if name in parts]
            if len(found) != 1:
                faults.append(f"it has both {found[0]} and {found[1]}" if found else f"{names[0]} is missing")
        name = _named(parts, self.code_names)
        if name in parts and parts[name].dtype not in (dtypes := self.code_dtypes(name, scheme)):
            faults.append(f"{name} is {parts[name].dtype}, not {dtypes[0]}")
        for name in ("weight_scale_2", "weight_global_scale", "pre_quant_scale"):
            if name in parts and name not in scheme.required:
                faults.append(f"it has a {name}")
        return faults + super().faults(parts, shape, scheme)

    def shapes(self, parts: Parts, rows: int, columns: int, scheme: Declared, groups: int) -> dict[str, Sequence[int]]:
        codes, scales = _named(parts, self.code_names), _named(parts, self.scale_names)
        bytes_per_row = word_count(columns, self.stored_bits(parts, scheme), torch.uint8)
        table = [-(-rows // scheme.block_rows), groups]
        if scales in parts and _is_respelled(parts[scales].shape, table, scheme):
            table = list(parts[scales].shape)
        return {codes: (rows, groups, 16) if codes == "blocks" else (rows, bytes_per_row), scales: table}

    def stored_bits(self, parts: Parts, scheme: Declared) -> int:
        return 8 if scheme.weight_type == "int" else scheme.bits

    def decode(self, parts: Parts, rows: int, columns: int, scheme: Declared) -> Decoded:
        scales = parts[_named(parts, self.scale_names)]
        if scheme.weight_type == "fp8" and scales.dtype in _E8M0_DTYPES:
            scales = Mxfp4.scale_values(scales.view(torch.uint8))
        elif scheme == self.mx_scheme and scales.dtype in SCALE_DTYPES and (scales.frexp().mantissa > 0.5).any():
            raise ValueError(f"mxfp8 scales must be powers of two: were their bytes cast to {scales.dtype}?")
        codes = self.codes(parts[_named(parts, self.code_names)], scheme)[:, :columns]
        return Decoded(codes, for_each_row(scales, rows, scheme), None, parts.get("weight_scale_2"))

    def codes(self, stored: Tensor, scheme: Declared) -> Tensor:
        if scheme.weight_type == "int":
            # From two's complement to offset binary. A code that is too large for its width stays so.
            return stored.view(torch.uint8) + 2 ** (scheme.bits - 1)
        return split_words(stored.view(torch.uint8), scheme.bits, torch.uint8)

    def code_dtypes(self, name: str, scheme: Declared) -> tuple[torch.dtype, ...]:
        return _CODE_DTYPES[scheme.weight_type]


def for_each_row(table: Tensor, rows: int, scheme: Declared) -> Tensor:
    """Scales or zero points as [rows, groups]."""
    if table.numel() == 1:
        return table.reshape(1, 1).expand(rows, 1)
    if scheme.block_rows == 1:
        return table.reshape(rows, -1)
    height = min(scheme.block_rows, rows)
    return table.reshape(-(-rows // height), -1).repeat_interleave(height, dim=0)[:rows]


def _is_respelled(stored: torch.Size, table: Sequence[int], scheme: Declared) -> bool:
    """Whether it is one scale for all rows, or the table with other dimensions of size 1, as ModelOpt writes it."""
    if stored.numel() == table[1] == scheme.block_rows == 1:
        return True
    return len(stored) != 2 and [size for size in stored if size != 1] == [size for size in table if size != 1]


def _named(parts: Parts, names: Sequence[str]) -> str:
    return next((name for name in names if name in parts), names[0])
