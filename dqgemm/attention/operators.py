"""Attention as registered operators, for tracers and autograd. Arguments arrive checked."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from dqgemm.attention import backend
from dqgemm.attention.call import Append, Keys, Queries, Result, Rotary, Scores, Splits, Store
from dqgemm.attention.results import blank_result
from dqgemm.runtime.tracing import refuse_forward_mode

# The fields of Queries, Keys, Scores, Splits, Append and Rotary, in their order. Each {} marks a mutable cache.
# The stores' `rotated` comes last, with a default, so that programs exported without it still run.
_SCHEMA = (
    "(Tensor q, SymInt max_queries, Tensor? query_offsets, "
    "Tensor{} k, Tensor{}? k_scales, int k_bits, Tensor{} v, Tensor{}? v_scales, int v_bits, SymInt max_keys, "
    "Tensor? lengths, SymInt appended, Tensor? key_offsets, Tensor? table, Tensor? slots, Tensor? left_pad, "
    "float scale, SymInt left, SymInt right, float softcap, Tensor? alibi_slopes, Tensor? sinks, float dropout, "
    "SymInt most_splits, Tensor? splits, bool keep_splits, "
    "Tensor? new_k, Tensor? new_v, Tensor? cos, Tensor? sin, bool interleaved, bool queries_advance, "
    "bool probabilities, Tensor? unique, bool rotated=False) -> (Tensor, Tensor, Tensor)"
)
_ROTATED = _SCHEMA.partition("rotated")[0].count(",")  # its position; the dispatcher leaves it out where it is False


def attend(
    queries: Queries, keys: Keys, scores: Scores, append: Append | None, splits: Splits, probabilities: bool
) -> Result:
    refuse_forward_mode()
    k, v, rotary = (None, None, None) if append is None else append
    rotation = (None, None, False, False) if rotary is None else rotary
    op = _append_op if append is not None else _dropout_op if scores.dropout > 0 else _attention_op
    # The compiler merges calls with equal arguments, even random ones. It never takes two empty tensors for equal.
    unique = torch.empty(0, device=queries.q.device) if scores.dropout > 0 else None
    fields = *queries, *keys.k[:3], *keys.v[:3], *keys[2:], *scores, *splits, k, v, *rotation
    out, lse, dropped = op(*fields, probabilities, unique, keys.k.rotated)
    return Result(out, lse, dropped if probabilities else None)


def merge(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    refuse_forward_mode()
    return _merge_op(outputs, lses)


def _unflatten(arguments: tuple[Any, ...]) -> tuple[Queries, Keys, Scores, Append | None, Splits, bool]:
    rest = iter(arguments)

    def take(kind: Any, *given: Any) -> Any:
        return kind(*given, *islice(rest, len(kind._fields) - len(given)))

    def store() -> Store:
        return Store(next(rest), next(rest), next(rest), rotated=any(arguments[_ROTATED:]))

    queries, keys, scores, splits = take(Queries), take(Keys, store(), store()), take(Scores), take(Splits)
    k, v, rotary = next(rest), next(rest), take(Rotary)
    append = None if k is None else Append(k, v, None if rotary.cos is None else rotary)
    return queries, keys, scores, append, splits, next(rest)


def _three_tensors(result: Result) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, probabilities = result
    return out, lse, out.new_empty(0) if probabilities is None else probabilities


def _run(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _three_tensors(backend.attend(*_unflatten(arguments)))


def _trace(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, _, _, splits, probabilities = _unflatten(arguments)
    return _three_tensors(blank_result(queries, keys, splits, probabilities))


def _define(name: str, *tags: torch.Tag, writes_cache: bool = False) -> Any:
    op = torch.library.custom_op(
        f"dqgemm::{name}",
        _run,
        mutates_args=("k", "k_scales", "v", "v_scales") if writes_cache else (),
        schema=_SCHEMA.format(*(f"({alias}!)" if writes_cache else "" for alias in "abcd")),
        tags=(torch.Tag.needs_exact_strides, *tags),
    )
    op.register_fake(_trace)
    return op


_attention_op = _define("attention")
_dropout_op = _define("attention_with_dropout", torch.Tag.nondeterministic_seeded)
_append_op = _define("attention_with_append", writes_cache=True)
_merge_op = torch.library.custom_op("dqgemm::merge_attention_states", backend.merge, mutates_args=())
_merge_op.register_fake(backend.blank_merge)


@torch.library.custom_op("dqgemm::forward_only", mutates_args=())
def forward_only(result: Tensor, sources: list[Tensor]) -> Tensor:
    """The result, tied to its sources so that a backward pass raises instead of silently skipping them."""
    return result.clone()


@torch.library.custom_op("dqgemm::refuse_backward", mutates_args=())
def _refuse_backward(grad: Tensor) -> Tensor:
    """An operator, so that it raises when a backward pass runs, and not when torch.compile traces one in advance."""
    raise NotImplementedError(
        "dqgemm's attention has no backward pass: it is for inference. To train, use scaled_dot_product_attention"
    )


def _save_shapes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shapes = [source.shape for source in inputs[1]]


def _backward(ctx: Any, grad: Tensor) -> tuple[None, list[Tensor]]:
    never = _refuse_backward(grad)
    return None, [never.expand(shape) for shape in ctx.shapes]


forward_only.register_fake(lambda result, sources: torch.empty_like(result))
forward_only.register_autograd(_backward, setup_context=_save_shapes)
_refuse_backward.register_fake(lambda grad: grad.new_empty(()))
