"""The float modules that quantized ones replaced. A transformers model's config says what they were."""

from inspect import signature

import torch
from torch import nn


class Originals:
    """Builds a transformers model within `model` again on the meta device, when one of its modules is asked for."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._skeletons: dict[nn.Module, dict[str, nn.Module]] = {}

    def get(self, name: str) -> nn.Module | None:
        """An empty float module for this name, or None if no transformers model has one there."""
        parts = name.split(".")
        for depth in range(len(parts)):
            if _is_built_from_config(owner := self._model.get_submodule(".".join(parts[:depth]))):
                if owner not in self._skeletons:
                    with torch.device("meta"):
                        self._skeletons[owner] = dict(type(owner)(owner.config).named_modules(remove_duplicate=False))
                if (original := self._skeletons[owner].get(unwrapped(".".join(parts[depth:])))) is not None:
                    return original
        return None


def unwrapped(name: str) -> str:
    """A module's name before PEFT wrapped it."""
    return name.replace(".base_layer", "")


def _is_built_from_config(module: nn.Module) -> bool:
    if not hasattr(type(module), "_from_config"):
        return False
    others = list(signature(type(module)).parameters.values())[1:]
    return all(
        each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in others
    )
