"""dqgemm.load: a file from `save` into a skeleton, whose float layers are replaced without ever holding values."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.convert import tensor_file
from dqgemm.convert.manifest import check_manifest, weight_dtype
from dqgemm.convert.model import Model
from dqgemm.convert.rollback import unchanged_on_error
from dqgemm.convert.saving import EXTRA_STATE, has_extra_state, joined, own_tensors
from dqgemm.convert.substitutes import put_in
from dqgemm.convert.tables import update_ties
from dqgemm.nn.embedding import QuantEmbedding
from dqgemm.nn.packed_module import PackedModule
from dqgemm.nn.tied import Tied
from dqgemm.quant.header import checked_weight, read_header

ROOT = "root"
ALWAYS_STORED = 4  # a packed weight's header, words, records and exponent; only act-order has more


def load(skeleton: Model, file: str | os.PathLike[str], *, device: torch.device | str | int | None = None) -> Model:
    """Restore what `save` wrote into `skeleton`, in place, and return it. If this raises, the skeleton is unchanged.

    Args:
        skeleton: the same module before it was quantized, or after; it may be on the meta device. A lone float layer
            cannot be changed in place, so then only the result is quantized.
        device: for every tensor. By default each goes where the skeleton has it, or from the meta device to the CPU.
    """
    if not isinstance(skeleton, nn.Module):
        raise TypeError(f"load takes a module and then a file, but was given a {type(skeleton).__name__} first")
    target = None if device is None else torch.empty(0, device=device).device
    path, holder = Path(file).expanduser(), nn.ModuleDict({ROOT: skeleton})
    with _blaming(f"cannot load {path}"), tensor_file.reading(path) as reader, unchanged_on_error(holder):
        _Restorer(reader, holder, target).run()
    restored: Any = holder[ROOT]
    return restored


class _Restorer:
    def __init__(self, reader: tensor_file.Reader, holder: nn.ModuleDict, device: torch.device | None) -> None:
        check_manifest(reader.manifest)
        self._holder, self._manifest = holder, reader.manifest
        self._stored: dict[str, str] = self._manifest["state"] | self._manifest["other"]  # tied names have one value
        self._read = cache(reader.tensor)
        self._parameters: dict[int, nn.Parameter] = {}
        self._devices = {"": device} if device else {"": torch.device("cpu")} | dict(_devices(holder[ROOT]))

    def run(self) -> None:
        self._replace_layers()
        modules = dict(self._holder[ROOT].named_modules(remove_duplicate=False))
        self._check_names(modules)
        extra_states = {}
        for module, prefix in {module: prefix for prefix, module in reversed(modules.items())}.items():
            if isinstance(module, PackedModule) and not isinstance(module, Tied):
                self._restore_weights(prefix, module)
            for name, own, is_state in own_tensors(module):
                if name not in _packed_keys(module):
                    self._restore_tensor(prefix, module, name, own, is_state)
            if has_extra_state(module):
                is_tensor = prefix not in self._manifest["extra"]
                extra = self._tensor(prefix, EXTRA_STATE) if is_tensor else self._manifest["extra"][prefix]
                extra_states[module] = extra
        for module, extra in extra_states.items():  # last, since a module may write it into its tensors
            module.set_extra_state(extra)

    def _replace_layers(self) -> None:
        """A parent comes before its children, which may exist only once it has been replaced. Tied layers come last."""
        holder = self._holder
        for name, layer in sorted(self._manifest["layers"].items(), key=lambda entry: "table" in entry[1]):
            place, first = (f"{ROOT}.{each}".removesuffix(".") for each in (name, layer["first"]))
            with _blaming(name or "the module"):
                try:
                    holder.get_submodule(place)
                    table = holder[ROOT].get_submodule(layer["table"]) if "table" in layer else None
                except AttributeError:
                    raise ValueError("the skeleton has no such layer") from None
                if table is not None and not isinstance(table, QuantEmbedding):
                    raise ValueError(f"it is tied to {layer['table']}, which is no quantized embedding")
                put_in(holder, place, layer["kind"], layer["outline"], table)
                if isinstance(restored := holder.get_submodule(place), PackedModule):
                    restored.input_bits = layer.get("input_bits", 16)
            holder.set_submodule(place, holder.get_submodule(first))
        update_ties(holder)

    def _check_names(self, modules: dict[str, nn.Module]) -> None:
        needed: set[str] = set()
        known: set[str] = set()
        sources: dict[object, str] = {}
        for prefix, module in modules.items():
            if isinstance(module, PackedModule) and prefix not in self._manifest["layers"]:
                raise ValueError(f"{prefix or 'the module'} is quantized in the skeleton, but not in the file")
            if has_extra_state(module) and prefix not in self._manifest["extra"]:
                needed.add(joined(prefix, EXTRA_STATE))
            for name, own, is_state in own_tensors(module):
                key = joined(prefix, name)
                if own is not None and (is_state or own.is_meta) and name not in _packed_keys(module):
                    needed.add(key)
                elif own is not None or name in module._buffers:  # a buffer may be None until its first use
                    known.add(key)
                if key in self._stored and self._stored[key] != self._stored[sources.setdefault((module, name), key)]:
                    raise ValueError(f"{sources[module, name]} and {key} are one in the skeleton, but not in the file")
        unexpected = self._manifest["state"].keys() - needed - known
        for name in self._manifest["extra"]:
            if name not in modules or not has_extra_state(modules[name]):
                unexpected.add(joined(name, EXTRA_STATE))
        for owner, names in (("file", needed - self._stored.keys()), ("skeleton", unexpected)):
            if names:
                others = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise ValueError(f"the {owner} lacks {min(names)}{others}")

    def _restore_weights(self, prefix: str, layer: PackedModule) -> None:
        with _blaming(prefix or "the module", TypeError):
            layer._weight_dtype = weight_dtype(self._manifest["layers"][prefix])
            for slot_prefix, slot in layer._slots.items():
                has_act_order = any(joined(prefix, key) in self._stored for key in slot.keys[ALWAYS_STORED:])
                keys = slot.keys if has_act_order else slot.keys[:ALWAYS_STORED]
                if missing := [key for key in keys if joined(prefix, key) not in self._stored]:
                    raise ValueError(f"the file lacks its {missing[0]}")
                header, *tensors = (self._tensor(prefix, key) for key in keys)
                format = read_header(header.cpu())
                if format[:2] != slot.format[:2]:
                    raise ValueError(f"its header is for a weight of shape {[*format[:2]]}, not {[*slot.format[:2]]}")
                layer._set_packed(slot_prefix, checked_weight(format, tensors))

    def _restore_tensor(self, prefix: str, module: nn.Module, name: str, own: Tensor | None, is_state: bool) -> None:
        key = joined(prefix, name)
        if key not in self._stored:
            if own is not None:  # the skeleton made it itself
                setattr(module, name, own.to(self._device(prefix, name)))
            return
        tensor = self._tensor(prefix, name)
        # What is not in a state dict is often a cache, which may have grown.
        if is_state and own is not None and not nn.parameter.is_lazy(own) and own.shape != tensor.shape:
            raise ValueError(f"{key} has shape {[*tensor.shape]} in the file, but {[*own.shape]} in the skeleton")
        if isinstance(own, nn.Parameter):
            requires_grad = own.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
            tensor = self._parameters.setdefault(id(tensor), nn.Parameter(tensor, requires_grad))
        setattr(module, name, tensor)

    def _tensor(self, prefix: str, name: str) -> Tensor:
        return self._read(self._stored[joined(prefix, name)], self._device(prefix, name))

    def _device(self, prefix: str, name: str) -> torch.device:
        key = joined(prefix, name)
        while key not in self._devices:
            key = key.rpartition(".")[0]
        return self._devices[key]


def _devices(module: nn.Module) -> Iterator[tuple[str, torch.device]]:
    """Where each tensor is, and for each module where its first one is."""
    for name, part in module.named_modules(remove_duplicate=False):
        held = [(key, own.device) for key, own, _ in own_tensors(part) if own is not None and not own.is_meta]
        yield from ((joined(name, key), place) for key, place in held)
        yield from ((name, place) for _, place in held[:1])


def _packed_keys(module: nn.Module) -> list[str]:
    return [key for slot in module._slots.values() for key in slot.keys] if isinstance(module, PackedModule) else []


@contextmanager
def _blaming(culprit: str, *also: type[Exception]) -> Iterator[None]:
    complaints: tuple[type[Exception], ...] = (ValueError, *also)
    try:
        yield
    except complaints as error:
        raise ValueError(f"{culprit}: {error}") from error
