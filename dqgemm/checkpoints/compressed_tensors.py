"""compressed-tensors, in its integer, FP8, NVFP4 and MXFP4 formats.

They are all row-major. In pack-quantized, int32 words hold codes along the inputs, and zero points along the outputs.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.foreign_writer import (
    ForeignWriter,
    Layer,
    Layout,
    Layouts,
    Release,
    in_whole_groups,
    join_words,
    layers_by_layout,
    layout_of,
    whole_group_size,
)
from dqgemm.checkpoints.reader import Declared, Decoded, Parts, Scheme, split_words, word_count
from dqgemm.checkpoints.row_major import ACTIVATION_SCALES, CACHE_SCALES, RowMajorReader, block_size, for_each_row
from dqgemm.quant import QuantizedWeight
from dqgemm.quant.formats.fp4 import Mxfp4, Nvfp4
from dqgemm.quant.groups import SMALLEST_GROUP

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_STRATEGIES = ("group", "channel", "tensor", "block", "tensor_group")


class CompressedTensorsReader(RowMajorReader):
    code_names, scale_names = ("weight_packed", "weight"), ("weight_scale",)
    markers = ("weight_packed", "weight_scale")
    others = ("weight", "weight_global_scale", "weight_zero_point", "weight_g_idx", "weight_shape")

    def __init__(self, declared: Sequence[Declared], ignored: tuple[str, ...], input_bits: int) -> None:
        super().__init__(declared)
        self.ignored, self.input_bits = ignored, input_bits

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
    return CompressedTensorsReader(declared, ignored, 8 if any(map(_rounds_inputs, groups)) else 16)


def _rounds_inputs(group: Settings) -> bool:
    """A group without weights is for attention, or for layers that stay in float."""
    inputs = group.has("weights") and group.get("input_activations", dict, {})
    return bool(inputs) and Settings(inputs).get("num_bits", int, 8) <= 8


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


class CompressedTensorsWriter(ForeignWriter):
    def check(self, layer: Layer, scheme: Scheme) -> None:
        if layer.is_conv1d:
            raise ValueError("it has no quantized Conv1D, so transformers would leave these layers random: use gptq")
        if scheme.act_order and scheme.weight_type != "int":
            raise ValueError(f"it has no act-order or odd group size for {scheme.weight_type}")
        if scheme.group_size == -1 or scheme.act_order:
            return
        if layer.shape[1] % whole_group_size(layer, scheme.group_size):
            advice = "" if scheme.weight_type.endswith("fp4") else " or quantize with --group-size -1"
            multiple = min(scheme.group_size, SMALLEST_GROUP)
            raise ValueError(f"in groups, a row's length must be a multiple of {multiple}: skip these layers{advice}")

    def encode(self, layer: Layer, weight: QuantizedWeight) -> tuple[Parts, Layout]:
        if weight.weight_type == "int":
            parts, layout = _integer_parts(in_whole_groups(layer, weight))
        else:
            parts, layout = _fp8_parts(layer, weight) if weight.weight_type == "fp8" else _fp4_parts(weight)
        # transformers gives scales the model's dtype only if it does not rename them, and fails on any other dtype.
        scales = parts["weight_scale"]
        if layer.stored != layer.name and not layer.experts and scales.itemsize > 1:
            parts["weight_scale"] = scales.to(layer.dtype) if (scales.to(layer.dtype) == scales).all() else scales
        return parts, layout

    def settings(self, layouts: Layouts, floats: list[Layer]) -> dict[str, Any]:
        groups = {}
        for index, (layout, layers) in enumerate(layers_by_layout(layouts).items()):
            # A layer's own name takes precedence over its class. In vLLM, an output layer is no Linear.
            targets = _names(layers) if index else ["Linear", *_names(layer for layer in layers if layer.is_output)]
            groups[f"group_{index}"] = {"targets": targets, "format": _format(layout), "weights": _arguments(layout)}
        first, *others = {_format(layout) for layout in layouts.values()}
        return {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision" if others else first,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": _ignored(floats, layouts),
        }

    def caveats(self, layer: Layer, layout: Layout | None, usual: Layout) -> Iterator[str]:
        if layout is None:
            if layer.release is Release.MIXTRAL:
                yield "transformers refuses this family's float experts in a quantized model, or leaves them random"
            return
        if layout.act_order:
            yield "compressed-tensors 0.20, and so transformers and vLLM, refuse act-order"
        if layer.release is Release.STACKS:
            yield "transformers reads this family's experts only in float, and leaves quantized ones random"
        if layer.experts and layout != usual:
            yield "transformers reads all experts in one format, and computes wrong results for these"
        if layer.experts and not layout.symmetric:
            yield "transformers cannot load experts with zero points (quantize with --symmetric)"
        elif not layout.symmetric:
            yield "transformers 5.27 loads zero points only with CompressedTensorsConfig(dequantize=True)"
        if layer.experts and layout.weight_type == "nvfp4":
            yield "transformers ignores the global scales of NVFP4 experts, and computes wrong results"
        if layer.experts and layout.weight_type == "fp8":
            yield "vLLM refuses FP8 experts with 16-bit activations"
        if _format(layout) == "float-quantized" and layout.group_size != -1:
            if layer.experts:
                yield "transformers loads FP8 experts only with a scale for each row (quantize with --group-size -1)"
            if layout.block_rows == 1:
                yield "vLLM refuses FP8 in groups (quantize with --group-size -1)"


def _integer_parts(weight: QuantizedWeight) -> tuple[Parts, Layout]:
    layout = layout_of(weight)
    parts = {"weight_packed": join_words(weight.codes, weight.bits), "weight_scale": weight.scales}
    parts["weight_shape"] = torch.tensor(weight.codes.shape)
    if weight.zeros is not None:
        parts["weight_zero_point"] = join_words(weight.zeros.T, weight.bits).T
    if layout.act_order:
        parts["weight_g_idx"] = weight.column_groups()
    return parts, layout


def _fp8_parts(layer: Layer, weight: QuantizedWeight) -> tuple[Parts, Layout]:
    """Our layout repeats the scale of a tensor or a block for each row, and other kernels need it only once."""
    scales = weight.scales
    height = len(scales) if weight.group_size == -1 else weight.group_size
    shared = scales[::height]
    # A matrix of zeros would pass for any layout, so it keeps that of its neighbours.
    if scales.any() and torch.equal(shared.repeat_interleave(height, dim=0)[: len(scales)], scales):
        scales = shared.flatten() if weight.group_size == -1 else shared
        layout = layout_of(weight)._replace(block_rows=weight.group_size)
    elif weight.group_size == Mxfp4.fixed_group_size and _are_e8m0(scales):
        scales, layout = Mxfp4.scale_bytes(scales), layout_of(weight)._replace(has_e8m0_scales=True)
    else:
        weight = in_whole_groups(layer, weight)
        scales, layout = weight.scales, layout_of(weight)
    return {"weight": weight.codes.view(torch.float8_e4m3fn), "weight_scale": scales}, layout


def _are_e8m0(scales: Tensor) -> bool:
    return scales.dtype == torch.bfloat16 and torch.equal(Mxfp4.scale_values(Mxfp4.scale_bytes(scales)), scales)


def _fp4_parts(weight: QuantizedWeight) -> tuple[Parts, Layout]:
    parts = {"weight_packed": join_words(weight.codes, weight.bits, torch.uint8)}
    if weight.global_scales is None:
        parts["weight_scale"] = Mxfp4.scale_bytes(weight.scales)
        return parts, layout_of(weight)._replace(has_e8m0_scales=True)
    divisor = weight.global_scales.unique().reciprocal().float()
    if len(divisor) > 1 or not divisor.isfinite().all():
        raise ValueError("compressed-tensors needs one global scale for all rows, and not 0")
    parts["weight_scale"] = Nvfp4.scale_bytes(weight.scales).view(Nvfp4.scale_type)
    return {**parts, "weight_global_scale": divisor}, layout_of(weight)


def _format(layout: Layout) -> str:
    if layout.weight_type == "fp8":
        return "mxfp8-quantized" if layout.has_e8m0_scales else "float-quantized"
    return "pack-quantized" if layout.weight_type == "int" else f"{layout.weight_type}-pack-quantized"


def _arguments(layout: Layout) -> dict[str, Any]:
    """The inverse of `_declared`."""
    kind = "int" if layout.weight_type == "int" else "float"
    arguments = {"type": kind, "num_bits": layout.bits, "symmetric": layout.symmetric, "dynamic": False}
    if layout.group_size == -1:
        arguments["strategy"] = "channel" if layout.block_rows == 1 else "tensor"
    elif layout.block_rows > 1:
        arguments |= {"strategy": "block", "block_structure": [layout.block_rows, layout.group_size]}
    elif layout.weight_type == "nvfp4":
        arguments |= {"strategy": "tensor_group", "group_size": layout.group_size, "scale_dtype": str(Nvfp4.scale_type)}
    else:
        arguments |= {"strategy": "group", "group_size": layout.group_size}
    if layout.has_e8m0_scales:
        arguments["scale_dtype"] = str(torch.uint8)
    if layout.act_order:
        arguments["actorder"] = "group"
    return arguments


def _names(layers: Iterable[Layer]) -> list[str]:
    return [name for layer in layers for name in layer.spellings]


def _ignored(floats: list[Layer], layouts: Layouts) -> list[str]:
    """Experts that are all float share a pattern, because vLLM has names of its own for some families' projections."""
    quantized = {layer.experts for layer in layouts}
    names = (
        rf"re:{re.escape(name.rsplit('.', 2)[0])}\." if layer.experts and layer.experts not in quantized else name
        for layer in floats
        for name in layer.spellings
    )
    return list(dict.fromkeys(names))
