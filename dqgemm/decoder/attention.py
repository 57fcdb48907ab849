"""A block's attention on a paged KV cache: all between its two projections."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dqgemm import _C
from dqgemm.attention import QuantizedKV, flash_attn_with_kvcache
from dqgemm.attention.cuda.variants import model_kernels
from dqgemm.decoder.families import Family
from dqgemm.decoder.kernels import Norm, norm_of
from dqgemm.gemm.cpu import matrix_fields
from dqgemm.runtime import Device, Kernel

PAGE_SIZE = 64

Rotary = tuple[Tensor, Tensor]  # cosines and sines, [positions, angles]


class Batch(NamedTuple):
    """Requests that all get equally many new tokens."""

    lengths: Tensor  # int32: the tokens that each has in the cache already
    pages: Tensor  # int32 [requests, pages of each]
    input_bits: int = 16  # 8 lets the layers that allow it round their inputs


class Attention:
    def __init__(self, module: Any, family: Family, rotary: Rotary, pages: int, kv_bits: int | None) -> None:
        config, features, like = module.config, module.head_dim, rotary[0]
        self.heads = heads, kv_heads, _ = [config.num_attention_heads] + 2 * [config.num_key_value_heads]
        shape = (2, pages, PAGE_SIZE, kv_heads, features)
        cache: Any = (
            QuantizedKV.empty(shape, kv_bits, like.device, rotated=kv_bits == 4) if kv_bits else like.new_zeros(shape)
        )
        self.cache, self.kv_bits = (cache[0], cache[1]), kv_bits
        self.rotary, self.scale, self.qk_norm = rotary, module.scaling, None
        if family.has_qk_norm:
            q_norm, k_norm = (norm_of(norm, family, like.dtype) for norm in (module.q_norm, module.k_norm))
            gains = q_norm.gain.expand(heads, -1), k_norm.gain.expand(kv_heads, -1)
            self.qk_norm = Norm(torch.cat(gains), q_norm.epsilon)
        self.sinks = module.sinks.detach().float().clone() if family.has_sinks else None
        self.window = ((family.window(module) or 0) - 1, 0)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        if self.qk_norm:
            queries_and_keys = qkv[:, : self.qk_norm.gain.numel()]
            self.qk_norm(queries_and_keys, out=queries_and_keys)
        is_cpu_step = not (qkv.is_cuda or self.kv_bits) and len(batch.lengths) == len(qkv)
        return self._step_on_cpu(qkv, batch) if is_cpu_step else self._attend(qkv, batch)

    def _attend(self, qkv: Tensor, batch: Batch) -> Tensor:
        q, k, v = qkv.view(len(batch.lengths), -1, sum(self.heads), self.cache[0].shape[-1]).split(self.heads, 2)
        attended = flash_attn_with_kvcache(
            q,
            *self.cache,
            k,
            v,
            *self.rotary,
            cache_seqlens=batch.lengths,
            block_table=batch.pages,
            softmax_scale=self.scale,
            window_size=self.window,
            rotary_interleaved=False,
            sinks=self.sinks,
        )
        return attended.view(len(qkv), -1)

    def _step_on_cpu(self, qkv: Tensor, batch: Batch) -> Tensor:
        """The same for one token a request, in one call of csrc/cpu/decoder.cpp."""
        (heads, kv_heads, _), features, requests = self.heads, self.cache[0].shape[-1], qkv.shape[0]
        out = qkv.new_empty(requests, heads * features)
        rows = (half.view(-1, kv_heads * features) for half in self.cache)
        sizes = requests, heads, kv_heads, features, self.rotary[0].shape[1], PAGE_SIZE, self.window[0]
        matrices = map(matrix_fields, (qkv, out, *rows, *self.rotary))
        places = batch.lengths.data_ptr(), batch.pages.data_ptr(), batch.pages.stride(0)
        sinks = 0 if self.sinks is None else self.sinks.data_ptr()
        _C.cpu_attention_step(torch.get_num_threads(), *sizes, self.scale, *matrices, *places, sinks)
        return out

    def kernels(self, dtype: torch.dtype, device: Device) -> Iterator[Kernel]:
        (heads, kv_heads, _), features = self.heads, self.cache[0].shape[-1]
        yield from model_kernels(device, dtype, heads, kv_heads, features, kv_bits=self.kv_bits, paged_cache=True)
        if self.qk_norm:
            yield from self.qk_norm.kernels(dtype, device)
