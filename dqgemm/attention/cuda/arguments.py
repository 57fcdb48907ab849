"""The arguments of the attention kernels. Their C++ structs in csrc/kernels/attention explain the fields."""

import ctypes
from typing import Annotated

from dqgemm.runtime import Int64, Struct, ceil_div

ATTENTION_POINTERS = (
    *("q", "k", "v", "k_scales", "v_scales", "out", "lse"),
    *("q_offsets", "lengths", "k_offsets", "table", "slots", "left_pad"),
    *("slopes", "sinks", "seed", "probabilities", "split_counts", "partial_out", "partial_lse", "parts", "counter"),
    *("new_k", "new_v", "cos", "sin"),
)
MERGE_POINTERS = ("partial_out", "partial_lse", "parts", "out", "lse", "q_offsets")


class Strides(Struct):
    outer: Int64
    inner: Int64
    head: Int64


class Divisor(Struct):
    multiplier: Annotated[int, ctypes.c_uint32]
    shift: int


def divisor(value: int) -> Divisor:
    shift = 31 + (value - 1).bit_length()
    return Divisor(multiplier=ceil_div(1 << shift, value), shift=shift)


class Attention(Struct, pointers=ATTENTION_POINTERS):
    q_strides: Strides
    k_strides: Strides
    v_strides: Strides
    k_scale_strides: Strides
    v_scale_strides: Strides
    new_k_strides: Strides
    new_v_strides: Strides
    table_stride: Int64
    slope_stride: Int64
    by_inner: Divisor
    by_pack: Divisor
    batch: int
    heads: int
    group: int
    k_features: int
    v_features: int
    q_inner: int
    outer: int
    inner: int
    capacity: int
    max_keys: int
    appended: int
    packed_keys: bool
    left: int
    right: int
    scale: float
    softcap: float
    dropout: float
    probability_rows: int
    probability_columns: int
    rotary_positions: int
    rotary_pairs: int
    interleaved: bool
    queries_advance: bool
    rotated: bool
    pack: int
    tile_tokens: int
    token_tiles: int
    mixed: int
    tiles: int
    most_splits: int
    split_target: int
    keep_parts: bool
    clustered: bool
    prefetch_blocks: int
    prefetch_keys: int
    packed_tiles: bool
    max_queries: int


class Appending(Struct, pointers=("rotated_q",)):
    attention: Attention


class Merge(Struct, pointers=MERGE_POINTERS):
    requests: int
    queries: int
    heads: int
    features: int
    count: int
    slot_stride: int
    q_inner: int
