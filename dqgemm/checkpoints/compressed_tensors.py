"""compressed-tensors' pack-quantized format: codes are packed along the inputs, and zero points along the outputs."""

import torch
from torch import Tensor

from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.reader import Declared, ForeignReader, Parts, split_words, word_count

_WEIGHT_ONLY = "dqgemm quantizes weights only"
# A quantized KV cache's scales and zero points, which a 16-bit cache does not need. Early versions used the last form.
_CACHE_SCALES = tuple(
    f".{owner}_{part}" for owner in ("k", "v", "k_proj.output", "v_proj.output") for part in ("scale", "zero_point")
)


class CompressedTensorsReader(ForeignReader):
    markers, others = ("weight_packed", "weight_scale"), ("weight_zero_point", "weight_g_idx", "weight_shape")

    def __init__(self, settings: Settings) -> None:
        settings.choice("format", "pack-quantized", "mixed-precision")
        if settings.get("kv_cache_scheme", dict, {}):
            self.ignored = _CACHE_SCALES
        settings.forbid("transform_config", "it needs transforms at run time")
        Settings(settings.get("sparsity_config", dict, {})).choice("format", "dense")
        groups = settings.get("config_groups", dict)
        if not groups:
            raise ValueError("config_groups is empty")
        super().__init__([_declared(Settings(group)) for group in groups.values()])

    def shapes(self, parts: Parts, rows: int, columns: int, bits: int, groups: int) -> dict[str, tuple[int, ...]]:
        if "weight_shape" in parts and (stated := parts["weight_shape"].flatten()[:3].tolist()) != [rows, columns]:
            raise ValueError(f"weight_shape says {stated}, but the model's layer is {[rows, columns]}")
        per_tensor = groups == 1 and "weight_scale" in parts and parts["weight_scale"].numel() == 1
        scales = tuple(parts["weight_scale"].shape) if per_tensor else (rows, groups)
        return {
            "weight_packed": (rows, word_count(columns, bits)),
            "weight_scale": scales,
            "weight_zero_point": scales if _has_plain_zeros(parts) else (word_count(rows, bits), groups),
            "weight_g_idx": (columns,),
        }

    def decode(self, parts: Parts, rows: int, columns: int, bits: int) -> tuple[Tensor, Tensor, Tensor | None]:
        zeros = parts.get("weight_zero_point")
        if zeros is not None and _has_plain_zeros(parts):
            zeros = (zeros.int() + 2 ** (bits - 1)).expand(rows, -1 if zeros.dim() == 2 else 1)
        elif zeros is not None:
            zeros = split_words(zeros.T, bits)[:, :rows].T
        scales = torch.atleast_2d(parts["weight_scale"]).expand(rows, -1)
        return split_words(parts["weight_packed"], bits)[:, :columns], scales, zeros

    def g_idx(self, parts: Parts) -> Tensor | None:
        g_idx = parts.get("weight_g_idx")
        return None if g_idx is None or (g_idx == -1).all() else g_idx  # -1 marks one that was never filled in


def _has_plain_zeros(parts: Parts) -> bool:
    """Early versions, and the tensor strategy, store zero points as signed bytes."""
    return "weight_zero_point" in parts and parts["weight_zero_point"].dtype == torch.int8


def _declared(group: Settings) -> Declared:
    group.choice("format", "pack-quantized")
    group.forbid("input_activations", _WEIGHT_ONLY)
    group.forbid("output_activations", _WEIGHT_ONLY)
    weights = Settings(group.get("weights", dict))
    weights.choice("type", "int")
    group_size = weights.get("group_size", int, -1)
    if weights.choice("strategy", "group", "channel", "tensor") != "group":
        group_size = -1
    required = ["weight_packed", "weight_scale"]
    if not weights.get("symmetric", bool, True):
        required.append("weight_zero_point")
    if any(key == "actorder" and str(value).lower() in ("group", "dynamic", "true") for key, value in weights.items):
        required.append("weight_g_idx")
    return Declared(weights.get("num_bits", int), group_size, tuple(required))
