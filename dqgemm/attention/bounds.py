"""The checking mode: read a call's index tensors, and raise on what the backends would cut or skip."""

import torch
from torch import Tensor

from dqgemm.attention.call import Append, Keys, Queries, Scores
from dqgemm.attention.results import batch_size

_LENGTHS = "cache_seqlens (or seqused_k)"


def check_bounds(queries: Queries, keys: Keys, scores: Scores, append: Append | None) -> None:
    counts = torch.tensor(queries.q.shape[1], device="cpu")
    if queries.offsets is not None:
        counts = _check_offsets("cu_seqlens_q", queries.offsets, queries.q.shape[1])
        _check_range("the lengths in cu_seqlens_q, bounded by max_seqlen_q,", counts, queries.max_length)

    ends = _check_ends(keys, batch_size(queries))
    firsts = torch.zeros_like(ends) if keys.left_pad is None else keys.left_pad.cpu()
    _check_range("cache_leftpad (or leftpad_k)", firsts, ends - keys.appended)
    outer, inner, _, _ = keys.k.data.shape
    if keys.slots is not None:
        _check_range("cache_batch_idx", keys.slots.cpu(), outer - 1)
    if keys.table is not None and keys.table.ndim == 2:
        if scores.left >= 0:  # what lies left of the first query's window is needed only to be appended to
            firsts = torch.maximum(firsts, torch.minimum(ends - counts - scores.left, ends - keys.appended))
        starts = torch.arange(keys.table.shape[1], device="cpu") * inner
        used = torch.maximum(starts, firsts[:, None]) < torch.minimum(starts + inner, ends[:, None])
        _check_range("block_table", keys.table.cpu(), outer - 1, used)
    elif keys.table is not None and keys.offsets is not None:
        entries, offsets = torch.arange(len(keys.table), device="cpu"), keys.offsets.cpu()
        _check_range("kv_indices", keys.table.cpu(), outer - 1, (entries >= offsets[0]) & (entries < offsets[-1]))

    if append is not None and append.rotary is not None:
        advance = max(keys.appended, queries.max_length if append.rotary.queries_advance else 1)
        _check_range(
            "cache_seqlens, bounded by rotary_cos's rows,", ends - keys.appended, len(append.rotary.cos) - advance
        )


def _check_ends(keys: Keys, batch: int) -> Tensor:
    """Returns the position after each request's last key."""
    inner = keys.k.data.shape[1]
    if keys.table is not None and keys.table.ndim == 1 and keys.offsets is not None:
        return _check_offsets("kv_indptr", keys.offsets, len(keys.table))

    ends = torch.full((batch,), keys.max_length, device="cpu")
    room: Tensor | int = inner if keys.table is None else inner * keys.table.shape[1]
    if keys.offsets is not None and keys.table is None:
        ends = room = _check_offsets("cu_seqlens_k", keys.offsets, inner)
    elif keys.offsets is not None:
        ends = keys.offsets.cpu().long().diff()
        _check_range("the lengths in cu_seqlens_k, bounded by block_table's width,", ends, room)
    if keys.lengths is not None:
        ends = keys.lengths.cpu().long()
        _check_range(_LENGTHS, ends, room - keys.appended)
        ends = ends + keys.appended
    _check_range("the keys' lengths, bounded by max_seqlen_k,", ends, keys.max_length)
    return ends


def _check_offsets(name: str, offsets: Tensor, total: int) -> Tensor:
    """Returns the lengths."""
    offsets = offsets.cpu().long()
    _check_range(name, offsets, total)
    _check_range(f"the lengths in {name}", offsets.diff(), total)
    return offsets.diff()


def _check_range(name: str, values: Tensor, most: Tensor | int, used: Tensor | bool = True) -> None:
    limits = torch.as_tensor(most, device="cpu").expand_as(values)
    wrong = (((values < 0) | (values > limits)) & used).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise ValueError(f"{name} must be from 0 to {int(limits[at])}, but entry {[*at]} is {int(values[at])}")
