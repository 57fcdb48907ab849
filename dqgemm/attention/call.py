"""One attention call as the backends see it. Every public function is a way of filling these in."""

from typing import NamedTuple

from torch import Tensor

INT4_GROUP = 32  # features that share an int4 cache's scale, and that a rotated cache mixes
MAX_SPLITS = 128  # parts into which a request's keys may be divided


class Store(NamedTuple):
    """Keys or values, as [outer, inner, kv_heads, features] with any strides. On a GPU, the last one is 1.

    A quantized store holds uint8 codes, standing for (code - 2 ** (bits - 1)) * scale. Two int4 codes share a byte,
    the even feature in the low half. Scales are float32 [outer, inner, kv_heads, groups]: one group for int8, and one
    for every INT4_GROUP features for int4. A rotated store stands for `hadamard` of that.
    """

    data: Tensor
    scales: Tensor | None = None
    bits: int = 16
    rotated: bool = False

    @property
    def features(self) -> int:
        return self.data.shape[-1] * (2 if self.bits == 4 else 1)


class Keys(NamedTuple):
    """Where each request's keys and values lie. All index tensors are int32 with a last stride of 1.

    Request r has the keys at positions first <= p < end, where

        first = left_pad[r], or 0
        end   = lengths[r] + appended, or offsets[r + 1] - offsets[r], or else max_length

    and position p is found at

        [table[r, p // inner], p % inner]   with a 2-D table: pages
        [table[offsets[r] + p], 0]          with a 1-D table: single tokens
        [0, offsets[r] + p]                 with offsets and no table: packed sequences
        [slots[r], p], or [r, p]            otherwise

    `end` is cut to what the table or the store can hold. A position whose page, token or slot is out of range reads as
    zeros, and is never written.
    """

    k: Store
    v: Store
    max_length: int  # no request has more keys; a hint for planning when lengths or offsets are given
    lengths: Tensor | None = None
    appended: int = 0
    offsets: Tensor | None = None
    table: Tensor | None = None
    slots: Tensor | None = None
    left_pad: Tensor | None = None


class Queries(NamedTuple):
    """q is [batch, length, heads, features]; or, with offsets [batch + 1], [1, total, heads, features]."""

    q: Tensor
    max_length: int
    offsets: Tensor | None = None


class Scores(NamedTuple):
    """Query i stands at key p = i + keys - queries, counted from `first`, and sees p - left to p + right."""

    scale: float
    left: int = -1  # negative: unbounded
    right: int = -1
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None  # float32 [batch, heads], with a first stride of 0 if requests share them
    sinks: Tensor | None = None  # float32 [heads]
    dropout: float = 0.0


class Splits(NamedTuple):
    """How a request's keys are divided among blocks. It changes only the rounding, unless `keep` is set."""

    most: int = 0  # 0: chosen by the backend
    each: Tensor | None = None  # int32 [batch], each cut to 1..most; by default they follow the lengths
    keep: bool = False  # return the `most` parts unmerged, with the sink in the first; unused ones are empty


class Rotary(NamedTuple):
    cos: Tensor  # contiguous [positions, rotated features / 2], of q's dtype; a position past them is cut to the last
    sin: Tensor
    interleaved: bool
    queries_advance: bool  # query i stands at lengths[r] + i, not all at lengths[r]


class Append(NamedTuple):
    """New keys and values [batch, Keys.appended, kv_heads, features], for positions lengths[r] and on."""

    k: Tensor
    v: Tensor
    rotary: Rotary | None = None  # for these keys and for the queries: computed in float32, rounded once to q's dtype


class Result(NamedTuple):
    """Contiguous. Where Splits.keep is set, both have a first dimension of parts, and `out` is float32."""

    out: Tensor  # q's shape, with the values' features
    lse: Tensor  # float32 [q.shape[0], heads, q.shape[1]]
    probabilities: Tensor | None = None  # [batch, heads, queries, keys], each padded to 128; negative where dropped
