"""Which of a checkpoint's layers are quantized. vLLM asks that before it reads any tensor, so names must tell."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from dqgemm.checkpoints import CheckpointError
from dqgemm.checkpoints.awq import AwqReader
from dqgemm.checkpoints.errors import listing
from dqgemm.checkpoints.native import NativeReader
from dqgemm.checkpoints.reader import Parts, Reader, Scheme, Shape
from dqgemm.convert.selection import is_output_or_router
from dqgemm.quant import PackedWeight, QuantizedWeight, prepack, quantize

_DTYPES = {
    **{"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32},
    **{"U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
}
_WITHIN_EXPERTS = re.compile(r"(?<=\.experts)\..*")


class FloatReader(Reader):
    """Rounds a float weight to nearest, with `quantize`'s defaults."""

    markers, others = ("weight",), ()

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

    def __init__(self, model: str, reader: Reader | None, headers: Mapping[str, Mapping[str, Any]]) -> None:
        self._model, self.reader = model, reader or FloatReader()
        self._quantized: dict[str, bool] = {}  # by layer; all the experts of a mixture are one layer
        split = {key: key.rpartition(".")[::2] for key in headers}
        marked = {module for module, part in split.values() if part in self.reader.markers}
        names = self.reader.markers + self.reader.others
        if isinstance(reader, NativeReader):
            names += ("weight",)  # the marker of nn/markers.py: vLLM needs a parameter for every tensor
        self.parts: dict[str, torch.dtype | None] = {} if headers else dict.fromkeys(names)  # those that are in use

        for key, (module, part) in split.items():
            if module in marked and part in names:
                self.parts[part] = _DTYPES.get(headers[key]["dtype"])
            elif part in ("qweight", "weight_packed", "words"):
                raise CheckpointError(f"{model}: {key} is quantized, but no quantization config describes that format")
            elif part == "gate_up_words":
                raise CheckpointError(f"{model}: prepacked experts are not supported under vLLM: serve their source")
            elif part == "scales" and isinstance(reader, AwqReader):
                raise CheckpointError(f"{model}: {key}: AWQ's activation scales are not supported under vLLM")
            if module in marked or part in ("weight", "gate_up_proj"):
                layer = _WITHIN_EXPERTS.sub("", module)
                self._quantized[layer] = self._quantized.get(layer, False) or module in marked
        if reader and headers and not marked:
            raise CheckpointError(f"{model}: its config says quantized, but no layer has {reader.markers[0]}")

    def check_architecture(self, model_type: str) -> None:
        """vLLM reorders the rows of these models' QKV weights as it loads them, in ways that would scramble ours."""
        if model_type in ("bloom", "llama4", "llama4_text") and not isinstance(self.reader, FloatReader):
            raise CheckpointError(f"{self._model}: the plugin cannot load a quantized {model_type}")
        if model_type in ("falcon", "RefinedWeb", "RefinedWebModel") and isinstance(self.reader, NativeReader):
            raise CheckpointError(f"{self._model}: the plugin cannot load a prepacked falcon: serve its source")

    def add_names(self, rename: Callable[[str], str | None]) -> None:
        """Learn what a vLLM model calls the layers. Its rules are written for the names of tensors."""
        for layer, is_quantized in list(self._quantized.items()):
            if name := rename(f"{layer}.weight"):
                self._quantized[name.removesuffix(".weight")] = is_quantized

    def is_quantized(self, layer: str, merges: Mapping[str, Sequence[str]], is_vocabulary: bool) -> bool:
        """`merges` gives the layers that vLLM merges into one, such as q_proj, k_proj and v_proj for qkv_proj."""
        parent, dot, last = layer.rpartition(".")
        is_usually_quantized = not is_vocabulary and not is_output_or_router(layer)
        if isinstance(self.reader, FloatReader):
            return is_usually_quantized
        found = {name: self._find(parent + dot + name) for name in (last, *merges.get(last, ()))}
        quantized, floats = ([name for name in found if found[name] is value] for value in (True, False))
        if quantized and floats:
            raise CheckpointError(
                f"{layer}: vLLM merges float {listing(floats)} with quantized {listing(quantized)}: "
                "they must be all float or all quantized"
            )
        # A wrong guess at an unknown name is safe: the layer then finds that its tensors are missing.
        return bool(quantized) or (not floats and is_usually_quantized)

    def _find(self, layer: str) -> bool | None:
        """A checkpoint of a base model lacks the leading parts of the names."""
        while layer and layer not in self._quantized:
            layer = layer.partition(".")[2]
        return self._quantized.get(layer)
