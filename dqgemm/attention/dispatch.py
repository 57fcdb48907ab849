"""Sends a checked call straight to a backend, or through an operator if autograd or a tracer has to see it."""

from torch import Tensor, is_grad_enabled, no_grad

from dqgemm.attention import backend, operators
from dqgemm.attention.call import Append, Keys, Queries, Result, Scores, Splits
from dqgemm.runtime.tracing import needs_operator

_AUTOMATIC = Splits()


def attend(
    queries: Queries,
    keys: Keys,
    scores: Scores,
    append: Append | None = None,
    splits: Splits = _AUTOMATIC,
    probabilities: bool = False,
) -> Result:
    q = queries.q
    new = () if append is None else (append.k, append.v, *(append.rotary or ())[:2])
    values = (keys.k.data, keys.v.data, scores.alibi_slopes, scores.sinks, *new)
    if is_grad_enabled() and (sources := _requiring_grad(q, *values)):
        with no_grad():
            out, lse, dropped = attend(queries, keys, scores, append, splits, probabilities)
        return Result(operators.forward_only(out, sources), operators.forward_only(lse, sources), dropped)
    indices = (queries.offsets, keys.lengths, keys.offsets, keys.table, keys.slots, keys.left_pad, splits.each)
    route = operators if needs_operator(q, *values, keys.k.scales, keys.v.scales, *indices) else backend
    return route.attend(queries, keys, scores, append, splits, probabilities)


def merge(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    if is_grad_enabled() and (sources := _requiring_grad(outputs, lses)):
        with no_grad():
            out, lse = merge(outputs, lses)
        return operators.forward_only(out, sources), operators.forward_only(lse, sources)
    route = operators if needs_operator(outputs, lses) else backend
    return route.merge(outputs, lses)


def _requiring_grad(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
