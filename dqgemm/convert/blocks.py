"""Running a model one block at a time, from a record of how it calls its blocks."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.weak import WeakIdKeyDictionary

from dqgemm.convert.model_inputs import ModelInputs
from dqgemm.convert.residence import moved

HOST = torch.device("cpu")
MOST_DRIFT = 0.5  # of a row's distance from the mean row; two unrelated tokens are about 1.4 apart


@dataclass
class Call:
    """One call of a block. Masks and positions are shared with other blocks' calls, so they cost little to keep."""

    arguments: dict[int | str, Any]  # the float model's, by position or keyword
    slot: int | str | None  # the place of the hidden states among them
    masks: list[Tensor]  # [samples, length], and false at the padding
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
            exact, drifted = self.exact_output(block), self.stored(self.run(block, self.drifted, weights))
            self.follower.exact, self.follower.drifted = self.paired(exact, drifted), drifted
        self.arguments, self.exact, self.drifted = {}, None, None

    def stored(self, value: Any, copies: Any = None) -> Any:
        return moved(value, self.device and HOST, copies)

    def rows(self, x: Tensor) -> Tensor:
        """[tokens, features], without the padding."""
        rows = x.reshape(-1, x.shape[-1])
        masks = [mask.T if x.shape[:2] == mask.T.shape != mask.shape else mask for mask in self.masks]  # length first
        fitting = [mask.flatten() for mask in masks if mask.numel() == len(rows)]
        return rows[torch.stack(fitting).all(0).to(rows.device)] if fitting else rows

    def paired(self, exact: Any, drifted: Any) -> Any:
        """`exact`, but with the rows of `drifted` wherever the two hold different tokens.

        A block that routes, drops or merges tokens may choose others once it is quantized. Aiming one token at another
        one's result would be far worse than rounding.
        """
        if not all(isinstance(each, Tensor) and each.dim() > 1 for each in (exact, drifted, self.drifted)):
            return exact
        if exact.shape != drifted.shape:
            return drifted
        if drifted.shape[:-1].numel() == self.drifted.shape[:-1].numel():  # all the block's tokens are there
            return exact
        values = exact.float()
        spread = (values - values.flatten(0, -2).mean(0)).norm(dim=-1, keepdim=True)
        return torch.where((values - drifted).norm(dim=-1, keepdim=True) > MOST_DRIFT * spread, drifted, exact)


class _Output(NamedTuple):
    block: nn.Module
    hidden: Any
    copy: Any

    def is_intact(self, hidden: Any) -> bool:
        """Whether `hidden` is this output, and no step between two blocks, such as a ReLU, changed it in place."""
        return hidden is self.hidden and (not isinstance(hidden, Tensor) or torch.equal(hidden, self.copy))


def record_calls(
    model: nn.Module, blocks: Iterable[nn.Module], batches: Iterable[ModelInputs], device: torch.device | None
) -> dict[nn.Module, list[Call]]:
    """Run `model`. Returns the calls of each block that ran, in the order in which to repeat them."""
    calls: dict[nn.Module, list[Call]] = {}
    copies = WeakIdKeyDictionary()  # on the host, of the tensors that several blocks get
    last: _Output | None = None  # of the block that has just run

    def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal last
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        slot = "hidden_states" if "hidden_states" in kwargs else next(iter(arguments), None)
        hidden, call = arguments.get(slot), Call({}, slot, masks, device)
        call.arguments = call.stored({key: None if key == slot else arguments[key] for key in arguments}, copies)
        calls.setdefault(block, [])
        order = list(calls)
        if last and last.is_intact(hidden) and order.index(last.block) < order.index(block):
            calls[last.block][-1].follower = call
        else:
            call.exact = call.drifted = call.stored(_own_copy(hidden))
        calls[block].append(call)
        last = None  # a call has one follower, and this block may pass its input on to a block inside it

    def after(block: nn.Module, _: Any, output: Any) -> None:
        nonlocal last
        last = _Output(block, _hidden_states(output), _own_copy(_hidden_states(output)))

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
