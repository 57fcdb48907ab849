"""dqgemm.save: any module's tensors in one file, with a manifest from which `load` restores its quantized layers."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.convert import tensor_file
from dqgemm.convert.substitutes import kind_of, outline
from dqgemm.nn.packed_module import PackedModule
from dqgemm.nn.tied import Tied

EXTRA_STATE = "_extra_state"  # as in a state dict


def save(module: nn.Module, file: str | os.PathLike[str]) -> None:
    """Write all that `load` needs to restore `module` into a float skeleton, as one safetensors file.

    An existing file is replaced only once the new one is complete.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"save takes a module and then a file, but was given a {type(module).__name__} first")
    tensors: dict[str, Tensor] = {}
    manifest: dict[str, Any] = {"layers": {}, "state": {}, "other": {}, "extra": {}}
    first_names: dict[object, str] = {}
    for prefix, part in module.named_modules(remove_duplicate=False):
        if kind := kind_of(part):
            dtype = str(part._weight_dtype).removeprefix("torch.") if isinstance(part, PackedModule) else None
            first = first_names.setdefault(part, prefix)
            manifest["layers"][prefix] = {"kind": kind, "outline": outline(part), "dtype": dtype, "first": first}
            if getattr(part, "input_bits", 16) == 8:
                manifest["layers"][prefix]["input_bits"] = 8
            if isinstance(part, Tied):
                manifest["layers"][prefix]["table"] = _name_of_table(module, prefix, part)
        held = [(name, tensor, is_state) for name, tensor, is_state in own_tensors(part) if tensor is not None]
        if has_extra_state(part):
            if isinstance(extra := part.get_extra_state(), Tensor):
                held.append((EXTRA_STATE, extra, True))
            else:
                manifest["extra"][prefix] = _checked_json(joined(prefix, EXTRA_STATE), extra)
        for name, tensor, is_state in held:
            key = joined(prefix, name)
            if tensor.is_meta:
                raise ValueError(f"{key} is offloaded or on the meta device, so it has no values to save")
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
                raise TypeError(f"{key} is not a plain dense tensor, so safetensors cannot hold it")
            stored = manifest["state" if is_state else "other"][key] = first_names.setdefault(_identity(tensor), key)
            tensors.setdefault(stored, tensor)
    tensor_file.write(Path(file).expanduser(), tensors, manifest)


def _name_of_table(module: nn.Module, prefix: str, layer: Tied) -> str:
    for name, part in module.named_modules():
        if part is layer.source:
            return name
    raise ValueError(f"{prefix or 'the module'} is tied to an embedding outside it: save a module that holds both")


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor | None, bool]]:
    """Each one's name, value, and whether a state dict has it. A skeleton on the meta device lacks the others too."""
    for name, tensor in (module._parameters | module._buffers).items():
        yield name, tensor, name not in module._non_persistent_buffers_set
    yield from ((name, value, False) for name, value in list(vars(module).items()) if isinstance(value, Tensor))


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _identity(tensor: Tensor) -> object:
    """Equal for tied tensors, whether they are one object or share their data."""
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr() or id(tensor), view


def _checked_json(name: str, value: Any) -> Any:
    try:
        if json.loads(json.dumps(value)) == value:
            return value
    except TypeError:
        pass
    raise TypeError(f"{name} can be saved without pickle only if it is one tensor, or if JSON holds it exactly")
