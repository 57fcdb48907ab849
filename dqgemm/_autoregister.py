"""Joins dqgemm to Hugging Face's libraries, whichever is imported first, and imports none of them itself."""

import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _join_transformers(_: Any) -> None:
    import_module("dqgemm.integrations")


def _join_peft(module: Any) -> None:
    import_module("dqgemm.integrations.adapters").register(module.PeftModel)


def _join_diffusers(module: Any) -> None:
    import_module("dqgemm.convert.model_classes").extend_model_class(module.ModelMixin)


def _join_hub(module: Any) -> None:
    import_module("dqgemm.convert.model_classes").extend_hub_mixin(module.PyTorchModelHubMixin)


# Each library imports its module here before it can touch a model.
_JOINS: dict[str, Callable[[Any], None]] = {
    "transformers.modeling_utils": _join_transformers,
    "peft.peft_model": _join_peft,
    "diffusers.models.modeling_utils": _join_diffusers,
    "huggingface_hub.hub_mixin": _join_hub,
}


def install() -> None:
    imported = [name for name in _JOINS if name in sys.modules]
    sys.meta_path.insert(0, _Watcher())
    for name in imported:
        _join(sys.modules[name])


class _Watcher:
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _JOINS or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_join(module: ModuleType) -> None:
            execute(module)
            _join(module)

        loader.exec_module = execute_then_join
        return spec


def _join(module: ModuleType) -> None:
    try:
        _JOINS[module.__name__](module)
    except ImportError as error:  # the rest of both libraries still works
        warnings.warn(f"dqgemm is not registered with {module.__name__.partition('.')[0]}: {error}", stacklevel=1)
