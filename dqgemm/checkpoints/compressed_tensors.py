"""compressed-tensors, in its integer, FP8, NVFP4 and MXFP4 formats.

They are all row-major. In pack-quantized, int32 words hold codes along the inputs, and zero points along the outputs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.reader import Declared, Decoded, Parts, split_words, word_count
from dqgemm.checkpoints.row_major import ACTIVATION_SCALES, CACHE_SCALES, RowMajorReader, block_size, for_each_row

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_STRATEGIES = ("group", "channel", "tensor", "block", "tensor_group")


class CompressedTensorsReader(RowMajorReader):
    code_names, scale_names = ("weight_packed", "weight"), ("weight_scale",)
    markers = ("weight_packed", "weight_scale")
    others = ("weight", "weight_global_scale", "weight_zero_point", "weight_g_idx", "weight_shape")

    def __init__(self, declared: Sequence[Declared], ignored: tuple[str, ...]) -> None:
        super().__init__(declared)
        self.ignored = ignored

    def code_dtypes(self, name: str, scheme: Declared) -> tuple[torch.dtype, ...]:
        is_packed = name == "weight_packed" and scheme.weight_type == "int"
        return (torch.int32,) if is_packed else super().code_dtypes(name, scheme)

    def stored_bits(self, parts: Parts, scheme: Declared) -> int:
        return scheme.bits if "weight_packed" in parts else super().stored_bits(parts, scheme)

    def shapes(self, parts: Parts, rows: int, columns: int, scheme: Declared, groups: int) -> dict[str, Sequence[int]]:
        if "weight_shape" in parts and (stated := parts["weight_shape"].flatten()[:3].tolist()) != [rows, columns]:
            raise ValueError(f"weight_shape says {stated}, but the model's layer is {[rows, columns]}")
        shapes = super().shapes(parts, rows, columns, scheme, groups)
        if scheme.weight_type == "int":
            packed_zeros = (word_count(rows, scheme.bits), groups)
            shapes["weight_zero_point"] = shapes["weight_scale"] if _has_plain_zeros(parts) else packed_zeros
            shapes["weight_packed"] = (rows, word_count(columns, scheme.bits))
        return {**shapes, "weight_g_idx": (columns,)}

    def codes(self, stored: Tensor, scheme: Declared) -> Tensor:
        return split_words(stored, scheme.bits) if stored.dtype == torch.int32 else super().codes(stored, scheme)

    def decode(self, parts: Parts, rows: int, columns: int, scheme: Declared) -> Decoded:
        decoded = super().decode(parts, rows, columns, scheme)
        if (divisor := parts.get("weight_global_scale")) is not None:
            decoded = decoded._replace(global_scales=divisor.double().reciprocal())
        zeros = parts.get("weight_zero_point")
        if zeros is None or (scheme.weight_type != "int" and not zeros.float().any()):  # early versions wrote zeros
            return decoded
        if scheme.weight_type != "int":
            raise ValueError(f"{scheme.weight_type} has no zero points, but weight_zero_point is not 0")
        if _has_plain_zeros(parts):
            return decoded._replace(zeros=for_each_row(zeros.int() + 2 ** (scheme.bits - 1), rows, scheme))
        return decoded._replace(zeros=split_words(zeros.T, scheme.bits)[:, :rows].T)

    def g_idx(self, parts: Parts) -> Tensor | None:
        g_idx = parts.get("weight_g_idx")
        return None if g_idx is None or (g_idx == -1).all() else g_idx  # -1 marks one that was never filled in


def compressed_tensors_reader(settings: Settings) -> CompressedTensorsReader | None:
    """None if only activations or the KV cache are quantized."""
    settings.forbid("transform_config", "it needs transforms at run time")
    Settings(settings.get("sparsity_config", dict, {})).choice("format", "dense")
    groups = [Settings(group) for group in settings.get("config_groups", dict, {}).values()]
    ignored: tuple[str, ...] = CACHE_SCALES if settings.has("kv_cache_scheme") else ()
    if any(group.has("input_activations output_activations") for group in groups):
        ignored = ACTIVATION_SCALES + CACHE_SCALES  # a group for attention quantizes its queries, keys and values
    if not (declared := [_declared(group) for group in groups if group.has("weights")]):
        if ignored:
            return None
        raise ValueError("config_groups describes no weights")
    settings.choice("format", *_FORMATS, "mixed-precision")
    return CompressedTensorsReader(declared, ignored)


def _has_plain_zeros(parts: Parts) -> bool:
    """Early versions, unpacked formats and the tensor strategy store zero points as signed bytes."""
    return "weight_zero_point" in parts and parts["weight_zero_point"].dtype == torch.int8


def _declared(group: Settings) -> Declared:
    group.choice("format", *_FORMATS)
    weights = Settings(group.get("weights", dict))
    bits, strategy = weights.get("num_bits", int), weights.choice("strategy", *_STRATEGIES)
    block_rows, group_size = 1, weights.get("group_size", int, -1) if "group" in strategy else -1
    if strategy == "block":
        block_rows, group_size = block_size(weights.get("block_structure", list))
    weight_type: str = weights.choice("type", "int", "float")
    if weight_type == "float":
        weight_type = "fp8" if bits != 4 else "nvfp4" if strategy == "tensor_group" else "mxfp4"
    required = ["weight_global_scale"] if weight_type == "nvfp4" else []
    if not weights.get("symmetric", bool, True):
        required.append("weight_zero_point")
    if any(key == "actorder" and str(value).lower() in ("group", "dynamic", "true") for key, value in weights.items):
        required.append("weight_g_idx")
    return Declared(bits, group_size, tuple(required), weight_type, block_rows)
