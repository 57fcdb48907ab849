"""Which of a checkpoint's layers are quantized. vLLM asks that before it reads any tensor, so names must tell."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from dqgemm.checkpoints import CheckpointError
from dqgemm.checkpoints.awq import AwqReader
from dqgemm.checkpoints.native import NativeReader
from dqgemm.checkpoints.reader import Parts, Reader, Scheme, Shape
from dqgemm.convert.selection import is_output_or_router
from dqgemm.nn.markers import FLOAT_NAMES
from dqgemm.quant import PackedWeight, QuantizedWeight, prepack, quantize

Header = Mapping[str, Any]  # a tensor's entry in a safetensors file

_DTYPES = {
    **{"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
}
_WITHIN_EXPERTS = re.compile(r"(?<=\.experts)\..*")


class FloatReader(Reader):
    """Rounds a float weight to nearest, with `quantize`'s defaults."""

    markers, others = ("weight",), ()

    def place(self, key: str) -> tuple[str, str] | None:
        return (key, "weight") if _is_float_name(key) else None

    def scheme(self, parts: Parts, shape: Shape) -> Scheme:
        if parts["weight"].shape != shape:
            raise ValueError(f"weight has shape {list(parts['weight'].shape)}, not {list(shape)}")
        return Scheme(bits=4, group_size=128)

    def read(self, parts: Parts, shape: Shape) -> PackedWeight:
        return prepack(self.read_unpacked(parts, shape))

    def read_unpacked(self, parts: Parts, shape: Shape) -> QuantizedWeight:
        bits, group_size = self.scheme(parts, shape)[:2]
        return quantize(parts["weight"], bits, group_size)


class Inventory:
    """`headers` has each tensor's safetensors header. It is empty where vLLM could not read those."""

    def __init__(self, model: str, model_type: str, reader: Reader | None, headers: Mapping[str, Header]) -> None:
        self.model_type, self.reader = model_type, reader or FloatReader()
        self.is_prepacked = isinstance(reader, NativeReader)
        weights = _quantized_weights(self.reader, headers)
        _check_other_tensors(model, self.reader, headers, weights)
        if reader:
            if headers and not weights:
                raise CheckpointError(f"{model}: its config says quantized, but no layer has {reader.markers[0]}")
            self._check_architecture(model, weights)

        self.parts = {part: _DTYPES.get(header["dtype"]) for each in weights.values() for part, header in each.items()}
        self.parts = self.parts or dict.fromkeys(self.reader.markers + self.reader.others)  # those that are in use
        self._part_sets = {frozenset(parts) for parts in weights.values() or [self.parts]}
        # By layer; all the experts of a mixture are one layer.
        self._quantized = {_layer_of(key): False for key in headers if _is_float_name(key)}
        self._quantized |= {_layer_of(name): True for name in weights}
        self.vllm_names: dict[str, str] = {}

    def _check_architecture(self, model: str, weights: Mapping[str, Mapping[str, Header]]) -> None:
        """vLLM reorders the rows of these models' QKV weights as it loads them, in ways that could scramble ours."""
        if self.model_type == "bloom":
            raise CheckpointError(f"{model}: the plugin cannot load a quantized bloom")
        if self.model_type in ("falcon", "RefinedWeb", "RefinedWebModel") and self.is_prepacked:
            raise CheckpointError(f"{model}: the plugin cannot load a prepacked falcon: serve its source")
        if self.model_type in ("llama4", "llama4_text"):
            rotated = [parts for name, parts in weights.items() if name.endswith((".q_proj.weight", ".k_proj.weight"))]
            if not weights or not all(map(_survives_llama4, rotated)):
                raise CheckpointError(f"{model}: the plugin cannot load a llama4 with q_proj and k_proj in this format")

    def is_whole(self, parts: Iterable[str]) -> bool:
        """Whether a weight with these parts cannot have any more."""
        names = frozenset(parts)
        return names in self._part_sets and not any(names < each for each in self._part_sets)

    def add_names(self, rename: Callable[[str], str | None]) -> None:
        """Learn what a vLLM model calls the layers. Its rules are written for the names of tensors."""
        for layer, is_quantized in list(self._quantized.items()):
            if name := rename(f"{layer}.weight"):
                self.vllm_names[layer] = name.removesuffix(".weight")
                self._quantized[self.vllm_names[layer]] = is_quantized

    def is_quantized(self, layer: str, merges: Mapping[str, Sequence[str]], is_vocabulary: bool) -> bool:
        """`merges` gives the layers that vLLM merges into one, such as q_proj, k_proj and v_proj for qkv_proj."""
        is_usually_quantized = not is_vocabulary and not is_output_or_router(layer)
        if isinstance(self.reader, FloatReader):
            return is_usually_quantized
        found = self._find_merged(layer, merges)
        # A wrong guess at an unknown name is safe: the layer then finds that its tensors are missing.
        return True in found or (False not in found and is_usually_quantized)

    def is_partly_float(self, layer: str, merges: Mapping[str, Sequence[str]]) -> bool:
        return {True, False} <= self._find_merged(layer, merges)

    def _find_merged(self, layer: str, merges: Mapping[str, Sequence[str]]) -> set[bool | None]:
        parent, dot, last = layer.rpartition(".")
        return {self._find(parent + dot + name) for name in (last, *merges.get(last, ()))}

    def _find(self, layer: str) -> bool | None:
        """A checkpoint of a base model lacks the leading parts of the names."""
        while layer and layer not in self._quantized:
            layer = layer.partition(".")[2]
        return self._quantized.get(layer)


def _is_float_name(key: str) -> bool:
    return key.rpartition(".")[2] in FLOAT_NAMES.values()


def _layer_of(weight: str) -> str:
    return _WITHIN_EXPERTS.sub("", weight.rpartition(".")[0])


def _quantized_weights(reader: Reader, headers: Mapping[str, Header]) -> dict[str, dict[str, Header]]:
    """The parts of each, under the name that it would have as a float."""
    candidates: defaultdict[str, dict[str, Header]] = defaultdict(dict)
    for key, header in headers.items():
        if place := reader.place(key):
            candidates[place[0]][place[1]] = header
    return {
        name: parts
        for name, parts in candidates.items()
        if any(reader.marks(part, _DTYPES.get(header["dtype"])) for part, header in parts.items())
    }


def _check_other_tensors(model: str, reader: Reader, keys: Iterable[str], weights: Mapping[str, object]) -> None:
    for key in keys:
        if (place := reader.place(key)) and place[0] in weights:
            continue
        if key.endswith((".qweight", ".weight_packed", ".words", "_proj_blocks", ".down_words")):
            raise CheckpointError(f"{model}: {key} is quantized, but no quantization config describes that format")
        if key.endswith(".scales") and isinstance(reader, AwqReader):
            raise CheckpointError(f"{model}: {key}: AWQ's activation scales are not supported under vLLM")


def _survives_llama4(parts: Mapping[str, Header]) -> bool:
    """Its loader moves the rows of three tensors, so any other must hold for all rows alike."""
    tables = {part: header["shape"] for part, header in parts.items() if math.prod(header["shape"]) > 1}
    moved = {"weight", "weight_packed", "weight_scale"}
    heights = {tables[part][0] for part in moved & tables.keys()}
    return len(heights) == 1 and tables.keys() <= moved | {"weight_shape", "weight_g_idx"}
