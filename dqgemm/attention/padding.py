"""Heads whose size is no multiple of 8 run on copies padded with zeros, which add nothing to a score or a result."""

from torch import Tensor

from dqgemm.attention.call import Append, Keys, Queries, Store

HEAD_STEP = 8  # 16-bit features in the kernels' widest load


def pad_heads(queries: Queries, keys: Keys, append: Append | None) -> tuple[Queries, Keys, Append | None]:
    """The stores hold floats, since a quantized head is a multiple of 32."""
    return (
        queries._replace(q=padded_heads(queries.q)),
        keys._replace(k=Store(padded_heads(keys.k.data)), v=Store(padded_heads(keys.v.data))),
        append and append._replace(k=padded_heads(append.k), v=padded_heads(append.v)),
    )


def copy_back(padded: Keys, keys: Keys) -> None:
    """Brings an append to the caller's caches. Only the device knows where it went, so they are copied whole."""
    for source, cache in ((padded.v, keys.v), (padded.k, keys.k)):
        cache.data.copy_(source.data[..., : cache.features])


def padded_heads(x: Tensor) -> Tensor:
    """Contiguous, which torch's `pad` does not promise."""
    *leading, features = x.shape
    padded = x.new_zeros(*leading, features + -features % HEAD_STEP)
    padded[..., :features] = x
    return padded
