"""Changing a model wholly or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def unchanged_on_error(model: nn.Module) -> Iterator[None]:
    """If the block raises, every module gets back its attributes, tensors, children and hooks.

    Nothing is copied, so the block must replace tensors and not write to them.
    """
    containers: list[Any] = [
        container
        for module in model.modules()
        for container in (vars(module), *vars(module).values())
        if isinstance(container, dict | set | list)
    ]
    contents = [container.copy() for container in containers]
    try:
        yield
    except BaseException:
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        raise
