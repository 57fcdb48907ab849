"""Running a model one block at a time, from a record of how it calls its blocks."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.weak import WeakIdKeyDictionary

from dqgemm.convert.model_inputs import ModelInputs
from dqgemm.convert.residence import moved

HOST = torch.device("cpu")


@dataclass
class Call:
    """One call of a block. Masks and positions are shared with other blocks' calls, so they cost little to keep."""

    arguments: dict[int | str, Any]  # the float model's, by position or keyword
    slot: int | str | None  # the place of the hidden states among them
    masks: dict[int, Tensor]
    device: torch.device | None  # where the block runs, if the call waits on the host
    exact: Any = None  # as the float model has them
    drifted: Any = None  # as the quantized blocks before this one leave them
    follower: "Call | None" = None  # the next block's call, which has no hidden states until this one has run

    def run(self, block: nn.Module, hidden: Any, weights: dict[str, Tensor]) -> Any:
        """The block's output, with `weights` in place of its own."""
        arguments = self.arguments if self.slot is None else self.arguments | {self.slot: _own_copy(hidden)}
        arguments = moved(arguments, self.device)
        args = tuple(value for key, value in arguments.items() if isinstance(key, int))
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        return _hidden_states(functional_call(block, weights, args, kwargs, tie_weights=False))

    def exact_output(self, block: nn.Module) -> Any:
        """The float model's. The follower keeps it, so it is computed once."""
        if not self.follower:
            return self.run(block, self.exact, {})
        if self.follower.exact is None:
            self.follower.exact = self.stored(self.run(block, self.exact, {}))
        return self.follower.exact

    def advance(self, block: nn.Module, weights: dict[str, Tensor]) -> None:
        """Hand on the outputs of the float block and of the one with `weights`, and free the inputs."""
        if self.follower:
            self.exact_output(block)
            self.follower.drifted = self.stored(self.run(block, self.drifted, weights))
        self.arguments, self.exact, self.drifted = {}, None, None

    def stored(self, value: Any, copies: Any = None) -> Any:
        return moved(value, self.device and HOST, copies)

    def rows(self, x: Tensor) -> Tensor:
        """[tokens, features], without the padding."""
        rows = x.reshape(-1, x.shape[-1])
        return rows[self.masks[len(rows)]] if len(rows) in self.masks else rows


def record_calls(
    model: nn.Module, blocks: Iterable[nn.Module], batches: Iterable[ModelInputs], device: torch.device | None
) -> dict[nn.Module, list[Call]]:
    """Run `model`. Returns the calls of each block that ran, in the order in which to repeat them."""
    calls: dict[nn.Module, list[Call]] = {}
    copies = WeakIdKeyDictionary()  # on the host, of the tensors that several blocks get
    last: tuple[nn.Module, Any] | None = None  # the block that has just run, and its output

    def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        slot = "hidden_states" if "hidden_states" in kwargs else next(iter(arguments), None)
        hidden, call = arguments.get(slot), Call({}, slot, masks, device)
        call.arguments = call.stored({key: None if key == slot else arguments[key] for key in arguments}, copies)
        calls.setdefault(block, [])
        order = list(calls)
        if last and hidden is last[1] and order.index(last[0]) < order.index(block):
            calls[last[0]][-1].follower = call
        else:
            call.exact = call.drifted = call.stored(_own_copy(hidden))
        calls[block].append(call)

    def after(block: nn.Module, _: Any, output: Any) -> None:
        nonlocal last
        last = block, _hidden_states(output)

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            hooks.enter_context(block.register_forward_hook(after))
        for batch in batches:
            last, masks = None, batch.masks()
            batch.passed_to(model)
    return calls


def _hidden_states(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def _own_copy(hidden: Any) -> Any:
    """A block may add its result to its input in place."""
    return hidden.clone() if isinstance(hidden, Tensor) else hidden
