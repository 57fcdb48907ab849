"""The facts of a call that decide its launches. A warm call only collects these, and looks its launches up."""

from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm.attention.call import INT4_GROUP, Append, Keys, Queries, Scores, Splits
from dqgemm.attention.cuda.plan import OPEN, Workload
from dqgemm.attention.cuda.tiles import PAGE_ROWS, Mode, Variant, bucket

MAX_MAP_STRIDE = 1 << 40  # bytes

Strides = tuple[int, int, int]  # in bytes: outer, inner, head
NO_STRIDES = (0, 0, 0)


class Signature(NamedTuple):
    """Everything about a call but its pointers and new rows. The fields are explained in call.py."""

    dtype: torch.dtype
    bits: int
    rotated: bool
    q_shape: tuple[int, ...]  # outer, inner, heads, features
    store_shape: tuple[int, ...]  # outer, inner, KV heads, and a last size that depends on the bits
    value_features: int
    strides: tuple[Strides, ...]  # of queries, keys, values, key scales and value scales
    same_address: bool  # of keys and values
    packed_requests: int  # how many, if offsets divide the queries; else 0
    max_queries: int
    max_keys: int
    appended: int
    table_shape: tuple[int, ...]  # empty without a table
    table_stride: int
    has_lengths: bool
    has_key_offsets: bool
    has_left_pad: bool
    slope_stride: int | None  # None without slopes
    left: int
    right: int
    scale: float
    softcap: float
    dropout: float
    most_splits: int
    has_split_counts: bool
    keep_parts: bool

    @property
    def in_pages(self) -> bool:
        return len(self.table_shape) == 2

    def workload(self) -> Workload:
        q_outer, q_inner, heads, key_features = self.q_shape
        general = self.softcap > 0 or self.slope_stride is not None or self.scale <= 0
        variant = Variant(
            dtype=self.dtype,
            key_features=bucket(key_features),
            value_features=bucket(self.value_features),
            bits=self.bits,
            values_in_keys=self.same_address and self.strides[1] == self.strides[2],
            paged=bool(self.table_shape),
            mode=Mode.DROPOUT if self.dropout else Mode.GENERAL if general else Mode.PLAIN,
        )
        return Workload(
            variant=variant,
            batch=self.packed_requests or q_outer,
            heads=heads,
            group=heads // self.store_shape[2],
            max_queries=self.max_queries,
            # A packed decode step is planned like a plain one, with tiles for each request, which can split its keys.
            packed_queries=q_inner if self.packed_requests and self.max_queries > 1 else 0,
            max_keys=min(self.max_keys, OPEN),
            left=self.left if 0 <= self.left < OPEN else OPEN,
            right=self.right if 0 <= self.right < OPEN else OPEN,
            mappable=self._is_mappable(),
            paired=self._is_paired(),
            ragged=self.has_lengths or self.has_key_offsets,
            most_splits=self.most_splits,
            fixed_splits=self.keep_parts or self.has_split_counts,
        )

    def _is_paired(self) -> bool:
        _, _, kv_heads, code_bytes = self.store_shape
        scale_bytes = self.value_features // INT4_GROUP * torch.float32.itemsize
        head_strides = [head for _, _, head in self.strides[1:]]
        return self.bits == 4 and kv_heads % 2 == 0 and head_strides == 2 * [code_bytes] + 2 * [scale_bytes]

    def _is_mappable(self) -> bool:
        outer, inner, _, _ = self.store_shape
        sizes, strides = (*self.q_shape[:3], *2 * self.store_shape[:3]), sum(self.strides[:3], ())
        strides_fit = all(0 < stride < MAX_MAP_STRIDE or size == 1 for size, stride in zip(sizes, strides, strict=True))
        whole_runs = self.in_pages and inner % PAGE_ROWS == 0 and not self.has_left_pad
        return strides_fit and outer * inner > 0 and (not self.table_shape or whole_runs)


class NewRows(NamedTuple):
    """How keys and values that are to be appended lie in memory, and their rotation."""

    k_strides: Strides = NO_STRIDES
    v_strides: Strides = NO_STRIDES
    rotary_shape: tuple[int, ...] = (0, 0)  # positions, pairs
    interleaved: bool = False
    queries_advance: bool = False

    @property
    def rotates(self) -> bool:
        return self.rotary_shape[1] > 0


def signature_of(queries: Queries, keys: Keys, scores: Scores, splits: Splits) -> Signature:
    q, k, v, table, slopes = queries.q, keys.k, keys.v, keys.table, scores.alibi_slopes
    return Signature(
        dtype=q.dtype,
        bits=k.bits,
        rotated=k.rotated,
        q_shape=q.shape,
        store_shape=k.data.shape,
        value_features=v.features,
        strides=(_strides(q), _strides(k.data), _strides(v.data), _strides(k.scales), _strides(v.scales)),
        same_address=v.data.data_ptr() == k.data.data_ptr(),
        packed_requests=0 if queries.offsets is None else queries.offsets.shape[0] - 1,
        max_queries=queries.max_length,
        max_keys=keys.max_length,
        appended=keys.appended,
        table_shape=() if table is None else table.shape,
        table_stride=0 if table is None else table.stride(0),
        has_lengths=keys.lengths is not None,
        has_key_offsets=keys.offsets is not None,
        has_left_pad=keys.left_pad is not None,
        slope_stride=None if slopes is None else slopes.stride(0),
        left=scores.left,
        right=scores.right,
        scale=scores.scale,
        softcap=scores.softcap,
        dropout=scores.dropout,
        most_splits=splits.most,
        has_split_counts=splits.each is not None,
        keep_parts=splits.keep,
    )


def new_rows_of(append: Append) -> NewRows:
    k, v, rotary = append
    if rotary is None:
        return NewRows(k_strides=_strides(k), v_strides=_strides(v))
    return NewRows(
        k_strides=_strides(k),
        v_strides=_strides(v),
        rotary_shape=rotary.cos.shape,
        interleaved=rotary.interleaved,
        queries_advance=rotary.queries_advance,
    )


def _strides(tensor: Tensor | None) -> Strides:
    """In bytes, and 0 along a dimension of one, where PyTorch's may be anything."""
    if tensor is None:
        return NO_STRIDES
    (outer, inner, heads, _), (a, b, c, _), size = tensor.shape, tensor.stride(), tensor.itemsize
    return a * size * (outer > 1), b * size * (inner > 1), c * size * (heads > 1)
