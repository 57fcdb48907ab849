"""A checkpoint's tensors, grouped into the weights that they stand for."""

import os
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dqgemm.checkpoints.config import read_json
from dqgemm.checkpoints.errors import CheckpointError, blame
from dqgemm.checkpoints.folder import Folder
from dqgemm.checkpoints.native import NativeReader
from dqgemm.checkpoints.reader import Parts, Reader, Scheme, Shape
from dqgemm.nn.markers import is_marker
from dqgemm.quant import PackedWeight


@dataclass
class Stored:
    keys: list[str]  # the checkpoint's tensors that make it up
    where: str  # its file and name, for errors


@dataclass
class Plain(Stored):
    like: Tensor  # has its shape and dtype, and maybe no values
    load: Callable[[], Tensor]


@dataclass
class Quantized(Stored):
    reader: Reader
    parts: Parts

    def scheme(self, shape: Shape) -> Scheme:
        with blame(self.where, RuntimeError):
            return self.reader.scheme(self.parts, shape)

    def load(self, shape: Shape, device: torch.device) -> PackedWeight:
        self.scheme(shape)  # apart, so that a device's own RuntimeError is not blamed on the file
        parts = {name: part.to(device) for name, part in self.parts.items()}
        with blame(self.where, NotImplementedError):
            return self.reader.read(parts, shape)

    @property
    def expert_count(self) -> int | None:
        """For experts that another tool stacked. Our own stacks are one tall matrix, so they give None."""
        return self.reader.expert_count(self.parts)

    def expert(self, index: int, shape: Shape, transposed: bool = False) -> "Quantized":
        """One matrix of such a stack, with its rows in stored order. See `Reader.expert`."""
        with blame(self.where):
            parts = self.reader.expert(self.parts, index, shape, transposed)
        return replace(self, where=f"{self.where}, expert {index}", parts=parts)


class Checkpoint:
    """The files are mapped, so that a tensor takes memory only while it is being read.

    `reader` is the one that the config calls for. Without one, the weights are float, or those of a model that went
    through `quantize_model`.
    """

    def __init__(self, files: Sequence[Path], reader: Reader | None, allow_pickle: bool = False) -> None:
        self.reader, self.folder = reader, files[0].parent
        self.input_bits = reader.input_bits if reader else 16
        shards = {file: read_tensors(file, allow_pickle) for file in files}
        self._files = _locate(shards)
        ignored = reader.ignored if reader else ()
        self.tensors = {key: shards[file][key] for key, file in self._files.items() if not key.endswith(ignored)}
        self.weights = self._group()
        self.is_quantized = any(isinstance(weight, Quantized) for weight in self.weights.values())
        if reader and not self.is_quantized:
            raise CheckpointError(f"{self.folder}: its config says quantized, but no layer has {reader.markers[0]}")

    def _group(self) -> dict[str, Plain | Quantized]:
        """Everything in it, under the names that a float checkpoint would use."""
        weights: dict[str, Plain | Quantized] = {}
        remaining = dict(self.tensors)
        reader = self.reader or NativeReader()
        candidates: defaultdict[str, dict[str, str]] = defaultdict(dict)  # the key of each weight's parts
        for key in self.tensors:
            if place := reader.place(key):
                candidates[place[0]][place[1]] = key
        for name, keys in candidates.items():
            if marked := [key for part, key in keys.items() if reader.marks(part, remaining[key].dtype)]:
                where = f"{self._files[marked[0]]}: {name.removesuffix('.weight')}"
                parts = {part: remaining.pop(key) for part, key in keys.items()}
                weights[name] = Quantized(list(keys.values()), where, reader, parts)
        for key, tensor in remaining.items():
            if key in weights and is_marker(tensor):
                weights[key].keys.append(key)
                continue
            if key in weights:
                raise CheckpointError(f"{weights[key].where}: it has both a quantized and a float weight")
            where = f"{self._files[key]}: {key}"
            if key.endswith((".qweight", ".weight_packed")):
                raise CheckpointError(f"{where}: it is quantized, but no quantization config describes that format")
            weights[key] = Plain([key], where, tensor, tensor.detach)
        return weights


def _locate(shards: dict[Path, dict[str, Tensor]]) -> dict[str, Path]:
    """The file of each tensor. Where a shard still holds a superseded copy, the index decides."""
    files: dict[str, Path] = {}
    indexed = None
    for file, tensors in shards.items():
        for key in tensors:
            if files.setdefault(key, file) != file:
                indexed = indexed or _indexed_files(shards)
                if key not in indexed:
                    raise CheckpointError(f"{file}: {key} is also in {files[key].name}")
                files[key] = indexed[key]
    return files


def _indexed_files(shards: dict[Path, dict[str, Tensor]]) -> dict[str, Path]:
    """The file of each tensor by the index that describes these shards truly, if there is one."""
    folder = Folder(os.path.commonpath([file.parent for file in shards]) or ".")
    for index in folder.find("*.index*.json"):
        places = read_json(index).get("weight_map")
        files = {key: folder.path / str(name) for key, name in places.items()} if isinstance(places, dict) else {}
        if set(files.values()) == shards.keys() and all(key in shards[file] for key, file in files.items()):
            return files
    return {}


def read_tensors(file: Path, allow_pickle: bool) -> dict[str, Tensor]:
    with blame(file, SafetensorError, RuntimeError, pickle.UnpicklingError, EOFError):
        if file.suffix == ".safetensors":
            return load_file(file)
        if not allow_pickle:
            raise ValueError("it is not a safetensors file; a pickle needs dqgemm.from_pretrained(allow_pickle=True)")
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
            raise ValueError("it is not a state dict")
        return state
