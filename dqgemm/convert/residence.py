"""Running a model on a device that has room for only one of its blocks."""

from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.convert.fused_experts import is_fused_experts
from dqgemm.nn.linear import linear_class


def block_of(model: nn.Module, name: str) -> str | None:
    """The outermost member of a ModuleList or Sequential that is or holds the module `name`."""
    parts, module, in_stack = name.split("."), model, False
    for depth, part in enumerate(parts, 1):
        in_stack = in_stack or isinstance(module, nn.ModuleList | nn.Sequential)
        module = module.get_submodule(part)
        if in_stack and not isinstance(module, nn.ModuleList | nn.ModuleDict):  # those cannot be called
            return ".".join(parts[:depth])
    return None


@contextmanager
def one_block_at_a_time(model: nn.Module, device: torch.device | None) -> Iterator[Callable[[nn.Module], None]]:
    """Copy to `device` what lies outside the blocks, and each block from its call until the next block's.

    It yields a function that brings a block there without a call. The model gets its own tensors back at the end.
    """
    if device is None:
        yield lambda block: None
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    owners = {name: block_of(model, name) if name else None for name in modules}
    # A stack of embeddings or norms stays whole, as its owner may read their weights without calling them.
    names = {owners[name] for name, module in modules.items() if linear_class(module) or is_fused_experts(module)}
    blocks = {modules[name] for name in names if name}
    outside = {module for name, module in modules.items() if not owners[name] or owners[name] not in names}
    block_around = {module: block for block in blocks for module in block.modules()} | {each: each for each in blocks}
    held: set[nn.Module] = set()

    def hold(module: nn.Module, *_: Any) -> None:
        nonlocal held
        if module not in held and (module in blocks or module not in outside):
            current.close()
            held = set(block_around[module].modules())
            current.enter_context(_copied(held, device))

    with _copied(outside, device), ExitStack() as hooks, ExitStack() as current:
        for module in block_around:  # a model may call a block's parts itself
            hooks.enter_context(module.register_forward_pre_hook(hold))
        yield hold


def moved(value: Any, device: torch.device | None, copies: Any = None) -> Any:
    """`value` with its tensors on `device`, if that is given. `copies` remembers those that are there already.

    Containers are always new, because a block may write to one, as Gemma 4's do to share their keys and values.
    """
    copies = {} if copies is None else copies
    if isinstance(value, Tensor) and device is not None:
        if value not in copies:
            copies[value] = value.to(device)
        return copies[value]
    if type(value) in (dict, UserDict):
        return type(value)({key: moved(item, device, copies) for key, item in value.items()})
    if type(value) in (tuple, list):
        return type(value)(moved(item, device, copies) for item in value)
    return value


@contextmanager
def _copied(modules: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    tables: list[dict[str, Any]] = [table for module in modules for table in (module._parameters, module._buffers)]
    originals = [dict(table) for table in tables]
    try:
        for table, copies in zip(tables, moved(originals, device), strict=True):
            table.update(copies)
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)
