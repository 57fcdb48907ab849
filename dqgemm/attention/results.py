"""The shapes of a call's results."""

import torch

from dqgemm.attention.call import Keys, Queries, Result, Splits

PROBABILITY_PADDING = 128


def batch_size(queries: Queries) -> int:
    return queries.q.shape[0] if queries.offsets is None else queries.offsets.shape[0] - 1


def blank_result(queries: Queries, keys: Keys, splits: Splits, probabilities: bool) -> Result:
    """The result of queries that see no keys."""
    q = queries.q
    outer, length, heads, _ = q.shape
    parts = (splits.most,) if splits.keep else ()
    out = q.new_zeros((*parts, outer, length, heads, keys.v.features), dtype=torch.float32 if parts else q.dtype)
    lse = q.new_full((*parts, outer, heads, length), -torch.inf, dtype=torch.float32)
    if not probabilities:
        return Result(out, lse)
    shape = probabilities_shape(queries.max_length, keys.max_length)
    return Result(out, lse, q.new_zeros(batch_size(queries), heads, *shape))


def probabilities_shape(queries: int, keys: int) -> tuple[int, int]:
    """The rows and columns of one head's returned probabilities, padded as FlashAttention pads them."""
    return _padded(queries), _padded(keys)


def _padded(length: int) -> int:
    return (length + PROBABILITY_PADDING - 1) // PROBABILITY_PADDING * PROBABILITY_PADDING
