"""The experts of a mixture, which checkpoints store stacked or one by one, and quantized or not."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from dqgemm.checkpoints import CheckpointError, Plain, Quantized, blame
from dqgemm.checkpoints.checkpoint import Stored
from dqgemm.checkpoints.errors import MissingWeights
from dqgemm.checkpoints.reader import Scheme
from dqgemm.convert.fused_experts import ExpertsForm, replace_experts
from dqgemm.integrations.modules import SeparateExperts
from dqgemm.integrations.transformers.rows import split_rows
from dqgemm.integrations.transformers.steps import (
    Recipe,
    Step,
    Weights,
    check_plain,
    placeholder_options,
    stored_state,
)
from dqgemm.nn import QuantExperts
from dqgemm.quant import PackedWeight, shards


class Stack:
    """One parameter of a fused experts module, and the names under which a checkpoint may hold it.

    That is whole; or as two halves, the stacks `gate_proj` and `up_proj`; or as each expert's share, such as
    `3.gate_up_proj.weight`; or as single projections, such as `3.gate_proj.weight`. `kind` is "weight" or "bias".
    """

    def __init__(self, owner: str, module: Any, form: ExpertsForm, prefix: str, kind: str) -> None:
        self.owner, self.form, self.prefix = owner, form, prefix
        self.rows = form.projections(prefix)
        self.shape = form.matrix_shape(prefix)
        parameter = f"{prefix}proj" if kind == "weight" else f"{prefix}proj_bias"
        self.like: Tensor = getattr(module, parameter)
        experts = range(form.num_experts)
        self.whole = f"{owner}.{parameter}"
        self.halves = [f"{owner}.{name}" for name in self.rows if len(self.rows) > 1 and kind == "weight"]
        self.shares = [f"{owner}.{expert}.{prefix}proj.{kind}" for expert in experts]
        self.singles = [f"{owner}.{expert}.{name}.{kind}" for expert, name in product(experts, self.rows)]
        self.packed_bias = f"{owner}.{'down' if prefix == 'down_' else 'gate_up'}_bias"  # QuantExperts' name for it

    def is_packed(self, weights: Weights) -> bool:
        """Whether the checkpoint has it as one tall weight, which is how we store it."""
        weight = weights.get(self.whole)
        return isinstance(weight, Quantized) and weight.expert_count is None

    def split(self, weights: Weights, keep_float_whole: bool = False) -> None:
        """Replace it in `weights` by single projections, and check that none is missing. Nothing is read yet."""
        if isinstance(whole := weights.get(self.whole), Plain):
            check_plain(whole, self.like.shape)
            if keep_float_whole:
                return
        if whole is not None:
            self._replace(weights, self.whole, self.shares, self._experts_of(whole, len(self.rows)))
        for index, name in enumerate(self.halves):
            if name in weights:
                self._replace(weights, name, self.singles[index::2], self._experts_of(weights[name], 1))
        for expert, name in enumerate(self.shares):
            if len(self.rows) > 1 and name in weights:
                singles = self.singles[expert * len(self.rows) : (expert + 1) * len(self.rows)]
                self._replace(weights, name, singles, self._singles_of(weights[name]))
        if missing := [name for name in self.singles if name not in weights]:
            raise MissingWeights(missing)
        for name in self.singles:
            if isinstance(single := weights[name], Plain):
                check_plain(single, self.shape[: self.like.dim() - 1])

    def schemes(self, weights: Weights) -> set[Scheme | None]:
        """None stands for float."""
        sources, shape = self._sources(weights)
        return {weight.scheme(shape) if isinstance(weight, Quantized) else None for weight in map(weights.get, sources)}

    def merge(self, weights: Weights, for_packed_experts: bool = False) -> None:
        """Replace its float singles in `weights` by the float module's parameter, or by a QuantExperts' bias."""
        parts: list[Any] = [weights.pop(name) for name in self.singles]

        def load() -> Tensor:
            if for_packed_experts:
                return torch.cat([part.load() for part in parts]).view(self.like.shape)
            merged = torch.empty(self.like.shape, dtype=parts[0].like.dtype, device="cpu")
            for view, part in zip(self._views(merged), parts, strict=True):
                view.copy_(part.load())
            return merged

        name = self.packed_bias if for_packed_experts else self.whole
        weights[name] = Plain(_keys(parts), parts[0].where, self.like, load)

    def step(self, weights: Weights, recipe: Recipe, scheme: Scheme) -> Step:
        sources, shape = self._sources(weights)
        parts = [weights.pop(name) for name in sources]

        def matrices(device: torch.device) -> Iterator[PackedWeight]:
            for part in parts:
                if isinstance(part, Quantized):
                    yield part.load(shape, device)
                    continue
                values = part.load()
                for matrix in self._views(values) if values.dim() == 3 else [values]:
                    yield recipe.pack(self.owner, part, matrix.to(device))

        def run(device: torch.device) -> dict[str, Tensor]:
            return stored_state(f"{self.owner}.{self.prefix}", shards.stack(list(matrices(device))))

        return Step(self.owner, _keys(parts), run, scheme)

    def _sources(self, weights: Weights) -> tuple[list[str], tuple[int, int]]:
        """The names that it has now, and the shape of those that are quantized."""
        if self.whole not in weights:
            return self.singles, self.shape
        return [self.whole], (len(self.singles) * shards.padded_rows(self.shape[0]), self.shape[1])

    def _views(self, whole: Tensor) -> Iterator[Tensor]:
        """The single projections within the float module's parameter."""
        return (share[rows] for share, rows in product(self.form.by_rows(whole), self.rows.values()))

    def _experts_of(self, stack: Plain | Quantized, projections: int) -> list[Plain] | list[Quantized]:
        """Each expert's part of a stack that holds so many projections."""
        experts = range(self.form.num_experts)
        count = stack.expert_count if isinstance(stack, Quantized) else len(torch.atleast_1d(stack.like))
        if count != len(experts):
            raise CheckpointError(f"{stack.where}: it has {count or 'no'} experts, not {len(experts)}")
        if isinstance(stack, Plain):
            by_rows = Plain(
                stack.keys, stack.where, self.form.by_rows(stack.like), lambda: self.form.by_rows(stack.load())
            )
            return [_indexed(by_rows, expert) for expert in experts]
        shape = projections * self.shape[0], self.shape[1]
        return [stack.expert(expert, shape, self.form.is_transposed) for expert in experts]

    def _singles_of(self, share: Plain | Quantized) -> list[Plain] | list[Quantized]:
        if isinstance(share, Plain):
            check_plain(share, self.form.by_rows(self.like).shape[1:])
            return [_indexed(share, rows) for rows in self.rows.values()]
        return [split_rows(share, len(self.rows), index, self.form.is_interleaved) for index in range(len(self.rows))]

    @staticmethod
    def _replace(weights: Weights, old: str, names: list[str], parts: Iterable[Plain | Quantized]) -> None:
        where = weights.pop(old).where
        for name, part in zip(names, parts, strict=True):
            if weights.setdefault(name, part) is not part:
                raise CheckpointError(f"{weights[name].where}: it is also part of {where}")


def stacks_of(owner: str, module: Any, form: ExpertsForm, kind: str) -> list[Stack]:
    is_present = kind == "weight" or form.has_bias
    return [Stack(owner, module, form, prefix, kind) for prefix in form.prefixes if is_present]


def stored_names(owner: str, module: Any, form: ExpertsForm) -> Iterator[str]:
    """Every name that a part of these experts may have in a checkpoint, but not in the float model."""
    for stack in stacks_of(owner, module, form, "weight") + stacks_of(owner, module, form, "bias"):
        yield from (*stack.halves, *stack.shares, *stack.singles, stack.packed_bias)


def plan_experts(
    model: Any, name: str, form: ExpertsForm, weights: Weights, recipe: Recipe, quantize: bool
) -> list[Step]:
    """Replace the module as its weights require. The weights that get no step here stay in `weights`."""
    module = model.get_submodule(name)
    stacks, biases = (stacks_of(name, module, form, kind) for kind in ("weight", "bias"))
    packed = [stack for stack in stacks if stack.is_packed(weights)]
    for stack in stacks:
        if stack not in packed:
            stack.split(weights, keep_float_whole=True)
    where = next(weights[key].where for key in (stacks[0].whole, stacks[0].singles[0]) if key in weights)
    first, second = (stack.schemes(weights) for stack in stacks)

    if not _can_stack(first, second):
        if packed:
            raise CheckpointError(f"{where}: stacked experts must have one format, without act-order")
        for stack in stacks + biases:
            stack.split(weights)
        replace_experts(model, name, SeparateExperts(form, module.down_proj.dtype))
        return []

    stays_float = first == {None} and not quantize
    for stack in [*stacks, *biases] if stays_float else biases:
        if (stack.whole if stays_float else stack.packed_bias) not in weights:
            stack.split(weights)
            stack.merge(weights, for_packed_experts=not stays_float)
    if stays_float:
        return []
    schemes = [scheme or recipe.scheme_of(name) for scheme in (*first, *second)]
    with blame(where):
        options = form.options | placeholder_options(schemes[0], module.down_proj.dtype)
        experts, down = QuantExperts(*form[:3], bias=form.has_bias, **options), schemes[1]
        if down != schemes[0]:
            experts.reset_down(bits=down.bits, group_size=down.group_size, weight_type=down.weight_type)
    replace_experts(model, name, experts)
    return [stack.step(weights, recipe, scheme) for stack, scheme in zip(stacks, schemes, strict=True)]


def _can_stack(first: set[Scheme | None], second: set[Scheme | None]) -> bool:
    """Whether matrices of these schemes make two stacks, both quantized or both float."""
    schemes = [scheme for scheme in first | second if scheme]
    if len(first) > 1 or len(second) > 1 or any(scheme.act_order for scheme in schemes):
        return False
    # Two integer formats stay apart, because that is how release 0.1's state dicts hold them.
    return first == second or (len(schemes) == 2 and any(scheme.weight_type != "int" for scheme in schemes))


def _indexed(weight: Plain, index: int | slice) -> Plain:
    return Plain(weight.keys, weight.where, weight.like[index], lambda: weight.load()[index].contiguous())


def _keys(parts: Iterable[Stored]) -> list[str]:
    return list(dict.fromkeys(key for part in parts for key in part.keys))
