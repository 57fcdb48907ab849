"""Masks that are no single band, such as those of images, cut into segments that each are one.

    keys  0 1 2 3 4 5 6
          x . . . . . .   text: keys 0 to 1, causal
          x x . . . . .
          x x x x x . .   an image: keys 0 to 4, with no window
          x x x x x . .
          x x x x x . .
          x x x x x x .   text: keys 0 to 6, causal
          x x x x x x x

A segment is one request of a varlen call, and the segments that have the same window share a call.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dqgemm.integrations.transformers.attention_errors import NoTensor, unsupported

HIDING_BIAS = -1e4  # the mildest that models use to hide a key; its exponential is 0 in float32


class Segments(NamedTuple):
    """Those of one call."""

    window: tuple[int, int]
    most_queries: int
    rows: Tensor  # int64 [total]: the queries, counted over the whole batch
    offsets: Tensor  # int32 [segments + 1]: where each segment starts in `rows`
    lengths: Tensor  # int32 [segments]: how many keys it has
    key_order: Tensor  # int32 [segments, most keys]: their positions in its request
    key_starts: Tensor  # int32 [segments, 1]: keys * request


@dataclass(eq=False)
class SegmentedMask(NoTensor):
    calls: list[Segments]

    def to(self, device: torch.device, non_blocking: bool = False) -> "SegmentedMask":
        def moved(call: Segments) -> Segments:
            return Segments(*call[:2], *(x.to(device, non_blocking=non_blocking) for x in call[2:]))

        return SegmentedMask([moved(call) for call in self.calls])


def read_mask(mask: Tensor, batch: int, queries: int, keys: int) -> SegmentedMask:
    """For a tensor as SDPA takes it: true where a key is seen, or else numbers that are added to the scores."""
    shape = (batch, 1, queries, keys)
    if mask.ndim != 4 or any(size not in (1, full) for size, full in zip(mask.shape, shape, strict=True)):
        raise unsupported(f"a ready-made mask of shape {[*mask.shape]}, only one that broadcasts to {[*shape]}")
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        raise unsupported("a ready-made mask in a CUDA graph")
    visible = mask if mask.dtype == torch.bool else mask == 0
    if mask.dtype != torch.bool and not (visible | (mask.float() <= HIDING_BIAS)).all():
        raise unsupported("a ready-made mask that is a bias on the scores")
    return segment(visible.expand(shape)[:, 0])


def segment(visible: Tensor) -> SegmentedMask:
    """`visible` is bool [batch, queries, keys]. A query that sees nothing is in no segment."""
    _, queries, keys = visible.shape
    is_used = visible.any(1)  # the other keys, such as padding, are not counted and so interrupt no run
    key_order = (~is_used).byte().argsort(dim=1, stable=True).int()
    rows, firsts, ends = _runs(visible, is_used)
    starts = _begins_segment(rows // queries, firsts, ends).nonzero()[:, 0]
    sizes = starts.diff(append=starts.new_tensor([len(rows)]))
    lasts = starts + sizes - 1

    # The kernels put a segment's last query at its last key. A side that does not move needs no window.
    left = torch.where(firsts[lasts] > firsts[starts], ends[lasts] - 1 - firsts[lasts], -1)
    right = torch.where(ends[lasts] > ends[starts], sizes - 1 - (ends[lasts] - ends[starts]), -1)

    def call(window: tuple[int, int]) -> Segments:
        chosen = (left == window[0]) & (right == window[1])
        requests, first = rows[starts[chosen], None] // queries, firsts[starts[chosen]]
        lengths = ends[lasts[chosen]] - first
        places = (first[:, None] + torch.arange(int(lengths.max()), device="cpu")).clamp(max=keys - 1)
        return Segments(
            window,
            most_queries=int(sizes[chosen].max()),
            rows=rows[chosen.repeat_interleave(sizes)],
            offsets=pad(sizes[chosen].cumsum(0), (1, 0)).int(),
            lengths=lengths.int(),
            key_order=key_order[requests, places],
            key_starts=(requests * keys).int(),
        )

    windows = sorted(set(zip(left.tolist(), right.tolist(), strict=True)))
    return SegmentedMask([call(window) for window in windows]).to(visible.device)


def _runs(visible: Tensor, is_used: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """On the CPU: the queries that see a key, and where among the used keys their runs start and end."""
    used_so_far, flags = is_used.cumsum(1), visible.view(torch.uint8)
    firsts = used_so_far.gather(1, flags.argmax(2)) - 1
    ends = used_so_far.flip(1).gather(1, flags.flip(2).argmax(2))
    firsts, ends, counts = torch.stack([firsts, ends, flags.sum(2, dtype=torch.int32)]).flatten(1).cpu()
    rows = counts.nonzero()[:, 0]
    if not torch.equal((ends - firsts)[rows], counts[rows]):
        raise unsupported("a mask in which a query skips keys that other queries see")
    return rows, firsts[rows], ends[rows]


def _begins_segment(requests: Tensor, firsts: Tensor, ends: Tensor) -> Tensor:
    """In a band, the first key rests and then moves by one with each query, and the last key moves and then rests."""
    first_steps, end_steps = firsts.diff(), ends.diff()
    follows = (requests.diff() == 0) & (first_steps >= 0) & (first_steps <= 1) & (end_steps >= 0) & (end_steps <= 1)
    turns_back = follows[:-1] & ((first_steps.diff() < 0) | (end_steps.diff() > 0))
    begins = torch.ones_like(requests, dtype=torch.bool)
    begins[1:] = ~follows
    begins[2:] |= turns_back
    return begins
