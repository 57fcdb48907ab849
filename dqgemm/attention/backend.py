"""Runs a checked call on its device's backend, after dealing with empty calls, odd head sizes and alignment."""

import math
import os

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dqgemm.attention import cpu, cuda
from dqgemm.attention.bounds import check_bounds
from dqgemm.attention.call import Append, Keys, Queries, Result, Scores, Splits, Store
from dqgemm.attention.padding import HEAD_STEP, copy_back, pad_heads
from dqgemm.attention.results import batch_size, blank_result

ALIGNMENT = 16  # bytes in the kernels' widest load


def attend(
    queries: Queries, keys: Keys, scores: Scores, append: Append | None, splits: Splits, probabilities: bool
) -> Result:
    q = queries.q
    if os.environ.get("DQGEMM_CHECK_BOUNDS") == "1" and not (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        check_bounds(queries, keys, scores, append)
    if q.numel() == 0 or queries.max_length == 0 or batch_size(queries) == 0:
        if append is not None and append.k.numel() > 0:  # the cache must still be written, so attend with a dummy query
            attend(Queries(torch.zeros_like(append.k[:, :1]), 1), keys, Scores(1.0), append, Splits(), False)
        return blank_result(queries, keys, splits, probabilities)
    if q.shape[3] % HEAD_STEP:
        padded_queries, padded_keys, append = pad_heads(queries, keys, append)
        result = attend(padded_queries, padded_keys, scores, append, splits, probabilities)
        if append is not None:
            copy_back(padded_keys, keys)
        return result._replace(out=_copy(result.out[..., : q.shape[3]]))
    if not q.is_cuda:
        return cpu.attend(queries, keys, scores, append, splits, probabilities)

    queries, keys, append = align(queries, keys, append)
    result = cuda.attend(queries, keys, scores, append, splits, probabilities)
    if append is not None:
        increment_version((keys.k.data, keys.v.data))  # so that autograd notices if it had saved the old values
    return result


def merge(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    if outputs.numel() == 0:
        return blank_merge(outputs, lses)
    outputs, lses = outputs.contiguous(), lses.contiguous()
    if not outputs.is_cuda:
        return cpu.merge(outputs, lses)
    return cuda.merge(outputs.clone() if outputs.data_ptr() % ALIGNMENT else outputs, lses)


def blank_merge(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return outputs.new_zeros(outputs.shape[1:]), lses.new_full(lses.shape[1:], -torch.inf)


def align(queries: Queries, keys: Keys, append: Append | None) -> tuple[Queries, Keys, Append | None]:
    """The same call, with copies of the tensors that the kernels could not address."""
    if not _is_aligned(queries.q):
        queries = queries._replace(q=_copy(queries.q))
    if not (_is_addressable(keys.k) and _is_addressable(keys.v)):
        if append is not None:
            name = "v_cache" if _is_addressable(keys.k) else "k_cache"
            raise ValueError(
                f"to be appended to, {name} must have a last stride of 1, and its address and other strides must be "
                f"multiples of {ALIGNMENT} bytes; those of int4 scales must be as aligned as a contiguous tensor's"
            )
        keys = keys._replace(k=_addressable(keys.k), v=_addressable(keys.v))
    if append is not None:
        k, v, rotary = append
        if rotary is not None and (rotary.cos.data_ptr() | rotary.sin.data_ptr()) % ALIGNMENT:
            rotary = rotary._replace(cos=_copy(rotary.cos), sin=_copy(rotary.sin))
        append = Append(k if _is_aligned(k) else _copy(k), v if _is_aligned(v) else _copy(v), rotary)
    return queries, keys, append


def _is_aligned(tensor: Tensor, alignment: int = ALIGNMENT) -> bool:
    outer, inner, head, feature = tensor.stride()
    return feature == 1 and (tensor.data_ptr() | (outer | inner | head) * tensor.itemsize) % alignment == 0


def _is_addressable(store: Store) -> bool:
    data, scales = store.data, store.scales
    if scales is None:
        return _is_aligned(data)
    groups = scales.shape[3]  # a key's scales are copied in the widest pieces that divide them
    return _is_aligned(data) and (groups == 1 or _is_aligned(scales, math.gcd(groups * scales.itemsize, ALIGNMENT)))


def _addressable(store: Store) -> Store:
    if _is_addressable(store):
        return store
    return store._replace(data=_copy(store.data), scales=None if store.scales is None else _copy(store.scales))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
