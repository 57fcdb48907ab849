"""The experts of a mixture, which checkpoints store one by one or stacked, and quantized or not."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dqgemm.checkpoints import CheckpointError, Plain, Quantized, blame
from dqgemm.checkpoints.errors import MissingWeights
from dqgemm.checkpoints.reader import Scheme, Shape
from dqgemm.convert.fused_experts import experts_activation
from dqgemm.integrations.modules import SeparateExperts
from dqgemm.integrations.transformers.names import Weights, expert_names
from dqgemm.integrations.transformers.steps import Recipe, Step, check_plain, placeholder_options, stored_state
from dqgemm.nn.experts import QuantExperts
from dqgemm.quant import PackedWeight, shards


class Stack:
    """One of an experts module's two parameters, and the checkpoint's weights that make it up."""

    def __init__(self, owner: str, module: Any, prefix: str, weights: Weights) -> None:
        self.owner, self.prefix, self.name = owner, prefix, f"{owner}.{prefix}proj"
        self.like: Tensor = getattr(module, f"{prefix}proj")
        count, hidden, intermediate = module.down_proj.shape
        is_down = prefix == "down_"
        self.matrix: Shape = (hidden, intermediate) if is_down else (intermediate, hidden)
        self.is_stacked = self.name in weights
        singles = [name for name in expert_names(owner, module) if name.endswith(".down_proj.weight") == is_down]
        self.names = [self.name] if self.is_stacked else singles
        self._weights = weights
        tall = (count * (1 if is_down else 2) * shards.padded_rows(self.matrix[0]), self.matrix[1])
        self._packed_shape = tall if self.is_stacked else self.matrix

    def schemes(self) -> set[Scheme | None]:
        """Checks each weight's shape. None stands for float."""
        schemes: set[Scheme | None] = set()
        for weight in (self._weights[name] for name in self.names):
            if isinstance(weight, Plain):
                check_plain(weight, self.like.shape if self.is_stacked else self.matrix)
            schemes.add(weight.scheme(self._packed_shape) if isinstance(weight, Quantized) else None)
        return schemes

    def merge(self) -> None:
        """Put one float weight in the place of the single ones."""
        parts: list[Any] = [self._weights.pop(name) for name in self.names]
        keys = [key for part in parts for key in part.keys]
        self._weights[self.name] = Plain(
            keys, parts[0].where, self.like, lambda: torch.cat([part.load() for part in parts]).view(self.like.shape)
        )

    def step(self, recipe: Recipe, scheme: Scheme) -> Step:
        parts = [self._weights.pop(name) for name in self.names]

        def matrices(device: torch.device) -> Iterator[PackedWeight]:
            for part in parts:
                if isinstance(part, Quantized):
                    yield part.load(self._packed_shape, device)
                else:
                    for matrix in part.load().reshape(-1, *self.matrix):
                        yield recipe.pack(self.owner, part, matrix.to(device))

        def run(device: torch.device) -> dict[str, Tensor]:
            return stored_state(f"{self.owner}.{self.prefix}", shards.stack(list(matrices(device))))

        return Step(self.owner, [key for part in parts for key in part.keys], run, scheme)


def plan_experts(model: Any, name: str, weights: Weights, recipe: Recipe, quantize: bool) -> list[Step]:
    """Replace the module as its weights require. The weights that get no step here stay in `weights`."""
    module = model.get_submodule(name)
    stacks = [Stack(name, module, prefix, weights) for prefix in ("gate_up_", "down_")]
    names = [name for stack in stacks for name in stack.names]
    if missing := [name for name in names if name not in weights]:
        raise MissingWeights(missing)
    where = weights[names[0]].where
    scheme, *others = stacks[0].schemes() | stacks[1].schemes()

    if others or (scheme and scheme.act_order):
        if any(stack.is_stacked for stack in stacks):
            raise CheckpointError(f"{where}: stacked experts must have one format, without act-order")
        model.set_submodule(name, SeparateExperts(module))
        return []
    if scheme is None and not quantize:
        for stack in stacks:
            if not stack.is_stacked:
                stack.merge()
        return []
    scheme = scheme or recipe.scheme
    with blame(where):
        options = {"activation": experts_activation(module), **placeholder_options(scheme, module.down_proj.dtype)}
        model.set_submodule(name, QuantExperts(*module.down_proj.shape, **options))
    return [stack.step(recipe, scheme) for stack in stacks]
