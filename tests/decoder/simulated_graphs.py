"""CUDA graphs for the CPU: a replay repeats the recorded operators on the same tensors, and runs no other Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, parameters = kwargs or {}, operator._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        for parameter in parameters:
            if parameter.alias_info and parameter.alias_info.is_write:
                self.overwritten += ((tensor, tensor.clone()) for tensor in tensors(given.get(parameter.name)))
        result = operator(*args, **kwargs)
        if torch.Tag.inplace_view not in operator.tags and not operator.is_view:
            self.calls.append((operator, args, kwargs, result))
        return result

    def undo(self):
        """A capture launches nothing."""
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            for target, fresh in zip(tensors(recorded), tensors(operator(*args, **kwargs)), strict=True):
                if fresh.data_ptr() != target.data_ptr():
                    target.copy_(fresh)


class SimulatedGraphs:
    """Stands in for StepGraphs."""

    def __init__(self, device):
        self.captured = {}

    def run(self, step, requests):
        if requests in self.captured:
            return self.captured[requests].replay()
        step(requests)
        with Recording() as recording:
            step(requests)
        recording.undo()
        self.captured[requests] = recording


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
