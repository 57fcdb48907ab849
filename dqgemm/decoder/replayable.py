"""Whether a CUDA graph can stand in for a step of Python code.

A graph repeats the kernels that it recorded, with the same addresses and numbers. So the step may not move values
between host and device, and may not keep any state in Python. The checks here work on the CPU too.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXED_WRITES = (aten.index_put, aten.index_put_, aten._index_put_impl_)


class NotReplayable(RuntimeError):
    """Its message says what the step does."""


class ScalarsOnDevice(TorchFunctionMode):
    """Many models call torch.tensor(number, device=...), which copies from the host. This fills the tensor instead."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tensor and args and isinstance(args[0], bool | int | float):
            return torch.full((), *args, **kwargs or {})
        return function(*args, **kwargs or {})


@contextmanager
def no_transfers(device: torch.device) -> Iterator[None]:
    """Raises NotReplayable before an operator would move values between the host and this device."""
    with _NoLists(), _NoTransfers(device):
        yield


class _NoLists(TorchFunctionMode):
    """These methods read a tensor's values without calling an operator."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy):
            raise NotReplayable(f"reads a tensor on the host, in Tensor.{function.__name__}")
        return function(*args, **kwargs or {})


class _NoTransfers(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._transfers(operator, args, kwargs or {}):
            raise NotReplayable(f"moves values between the host and the device, in {operator}")
        return operator(*args, **kwargs or {})

    def _transfers(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        name, first = operator.overloadpacket, next(iter(args), None)
        if name is aten.copy_:
            return args[0].device != args[1].device
        if name is aten._to_copy:
            return kwargs.get("device", args[0].device).type != args[0].device.type
        if not isinstance(first, Tensor) or first.device != self.device:
            return False
        if name is aten.lift_fresh:  # a tensor made from Python's numbers. Indexing leaves a single one on the host
            return first.dim() > 0 or not first.is_cpu
        if name is aten.index:
            return self._transfers_to_index(args[1])
        if name in _INDEXED_WRITES:
            return not _is_masked_fill(*args[1:]) and self._transfers_to_index(args[1], args[2])
        if name is aten._grouped_mm:  # on most GPUs it reads its offsets
            return True
        return not _NEEDS_VALUES.isdisjoint(operator.tags) and kwargs.get("output_size") is None

    def _transfers_to_index(self, indices: list[Tensor | None], *values: Tensor) -> bool:
        """The host has to count the elements that a boolean index selects."""
        given = [index for index in indices if index is not None]
        return any(i.dtype == torch.bool for i in given) or any(t.device != self.device for t in (*given, *values))


def _is_masked_fill(indices: list[Tensor | None], value: Tensor, accumulate: bool = False, *_: Any) -> bool:
    """PyTorch runs `x[mask] = number` as one kernel."""
    is_one_mask = [index.dtype for index in indices if index is not None] == [torch.bool]
    return is_one_mask and value.is_cpu and value.dim() == 0 and not accumulate


def host_state(objects: Iterable[object]) -> dict[tuple[int, str, str], list[object]]:
    """All that a graph would fix of these objects: the values of their attributes, and their tensors' addresses."""
    return {
        (id(each), type(each).__name__, name): list(_fixed_parts(value))
        for each in objects
        for name, value in vars(each).items()
        if name != "rope_deltas"  # every prompt replaces it, but a step that is given its positions does not read it
    }


def _fixed_parts(value: object) -> Iterator[object]:
    if isinstance(value, Tensor):
        yield value.data_ptr() if type(value) in (Tensor, torch.nn.Parameter) else id(value), value.shape
    elif isinstance(value, dict | list | set):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _fixed_parts(part)
    else:
        yield value if isinstance(value, Number | str | torch.dtype | torch.device) else id(value)
