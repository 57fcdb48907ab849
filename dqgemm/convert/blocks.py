"""Running a model one block at a time, from a record of how it calls its blocks."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from inspect import signature
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call


@dataclass
class Call:
    """One call of a block. Masks and positions are shared with other blocks' calls, so they cost little to keep."""

    args: list[Any]
    kwargs: dict[str, Any]
    follower: "Call | None" = None  # the next block's call, whose first argument is None until this one has run

    def run(self, block: nn.Module, weights: dict[str, Tensor]) -> None:
        """Run `block` with `weights` in place of its own, and hand the output on."""
        output = functional_call(block, weights, tuple(_with_own_input(self.args)), self.kwargs, tie_weights=False)
        if self.follower:
            self.follower.args[0] = _hidden_states(output)


def block_of(model: nn.Module, name: str) -> str:
    """The outermost member of a ModuleList or Sequential that holds the layer `name`, or else the layer itself."""
    parts, module, in_stack = name.split("."), model, False
    for depth, part in enumerate(parts, 1):
        in_stack = in_stack or isinstance(module, nn.ModuleList | nn.Sequential)
        module = module.get_submodule(part)
        if in_stack and not isinstance(module, nn.ModuleList | nn.ModuleDict):  # those cannot be called
            return ".".join(parts[:depth])
    return name


def record_calls(
    model: nn.Module, blocks: Iterable[nn.Module], batches: Iterable[Tensor]
) -> dict[nn.Module, list[Call]]:
    """Run `model` on token ids. Returns the calls of each block that ran, in the order in which to repeat them."""
    calls: dict[nn.Module, list[Call]] = {}
    last: tuple[nn.Module, Any] | None = None  # the block that has just run, and its output

    def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.setdefault(block, [])
        order = list(calls)
        if last and args and args[0] is last[1] and order.index(last[0]) < order.index(block):
            call = calls[last[0]][-1].follower = Call([None, *args[1:]], dict(kwargs))
        else:
            call = Call(_with_own_input(args), dict(kwargs))
        calls[block].append(call)

    def after(block: nn.Module, _: Any, output: Any) -> None:
        nonlocal last
        last = block, _hidden_states(output)

    blocks = list(blocks)
    forward = _token_forward(model, blocks)
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            hooks.enter_context(block.register_forward_hook(after))
        for batch in batches:
            last = None
            forward(batch)
    return calls


def _token_forward(model: Any, blocks: list[nn.Module]) -> Callable[[Tensor], Any]:
    options: dict[str, Any] = {}
    if hasattr(model, "get_output_embeddings"):  # transformers: a cache would grow with every repeated call
        options["use_cache"] = False
        if "logits_to_keep" in signature(model.forward).parameters and model.get_output_embeddings() not in blocks:
            options["logits_to_keep"] = 1
    return lambda tokens: model(tokens, **options)


def _hidden_states(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def _with_own_input(args: Iterable[Any]) -> list[Any]:
    """The arguments with a copy of the first, because a block may add its result to its input in place."""
    return [arg.clone() if index == 0 and isinstance(arg, Tensor) else arg for index, arg in enumerate(args)]
