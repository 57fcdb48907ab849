"""A transformers model's arithmetic on our kernels, with a paged KV cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm.attention import QuantizedKV, flash_attn_with_kvcache
from dqgemm.attention.cuda.variants import model_kernels
from dqgemm.convert.fused_experts import gated_activation
from dqgemm.decoder.kernels import Norm
from dqgemm.decoder.projection import Projection
from dqgemm.experts.cuda import experts_kernels
from dqgemm.experts.kernels import CHOOSE_EXPERTS, score_kernel
from dqgemm.experts.operators import run_experts
from dqgemm.experts.router import Router
from dqgemm.nn import QuantLinear
from dqgemm.runtime import Device, Kernel, wants_multistage

PAGE_SIZE = 64


class Batch(NamedTuple):
    """Requests that all get equally many new tokens."""

    lengths: Tensor  # int32: the tokens that each has in the cache already
    pages: Tensor  # int32 [requests, pages of each]


class Attention:
    def __init__(self, module: Any, rotary: tuple[Tensor, Tensor], pages: int, kv_bits: int | None) -> None:
        config, features, like = module.config, module.head_dim, rotary[0]
        self.heads = heads, kv_heads, _ = [config.num_attention_heads] + 2 * [config.num_key_value_heads]
        shape = (2, pages, PAGE_SIZE, kv_heads, features)
        cache = QuantizedKV.empty(shape, kv_bits, like.device) if kv_bits else like.new_zeros(shape)
        self.cache, self.kv_bits = (cache[0], cache[1]), kv_bits
        self.qkv, self.output = Projection(module.q_proj, module.k_proj, module.v_proj), Projection(module.o_proj)
        self.rotary, self.scale, self.qk_norm = rotary, module.scaling, None
        if hasattr(module, "q_norm"):
            gains = module.q_norm.weight.expand(heads, -1), module.k_norm.weight.expand(kv_heads, -1)
            self.qk_norm = Norm(torch.cat(gains).to(like.dtype), module.q_norm.variance_epsilon)
        in_config = config.sliding_window if config.model_type == "mistral" else None
        self.window = ((getattr(module, "sliding_window", in_config) or 0) - 1, 0)

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor) -> None:
        qkv = self.qkv(x)
        if self.qk_norm:
            queries_and_keys = qkv[:, : self.qk_norm.gain.numel()]
            self.qk_norm(queries_and_keys, out=queries_and_keys)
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
        )
        self.output(attended.view(len(x), -1), residual, residual)

    def kernels(self, dtype: torch.dtype, device: Device) -> Iterator[Kernel]:
        (heads, kv_heads, _), features = self.heads, self.cache[0].shape[-1]
        yield from model_kernels(device, dtype, heads, kv_heads, features, kv_bits=self.kv_bits, paged_cache=True)
        yield from self.qkv.kernels(dtype, device)
        if self.qk_norm:
            yield from self.qk_norm.kernels(dtype, device)
        yield from self.output.kernels(dtype, device)


class Mlp:
    def __init__(self, module: Any) -> None:
        self.gate_up = Projection(module.gate_proj, module.up_proj, activation=gated_activation(module.act_fn))
        self.down = Projection(module.down_proj)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor | None:
        self.down(self.gate_up(x), residual, residual)
        return None

    def kernels(self, dtype: torch.dtype, device: Device) -> Iterator[Kernel]:
        yield from self.gate_up.kernels(dtype, device)
        yield from self.down.kernels(dtype, device)


class RoutedMlp:
    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self.router = Router(_addressable(module.gate.weight, dtype), module.gate.top_k, module.gate.norm_topk_prob)
        self.experts = module.experts.mixture

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor | None:
        """Leaves its result for the next norm to add to the residual."""
        return run_experts(x, self.experts, *self.router(x))

    def kernels(self, dtype: torch.dtype, device: Device) -> Iterator[Kernel]:
        yield from (score_kernel(dtype), CHOOSE_EXPERTS)
        yield from experts_kernels(self.experts, dtype, device, wants_multistage())


class Network:
    def __init__(self, model: Any, max_length: int, pages: int, kv_bits: int | None) -> None:
        body = model.model
        self.embedding: Tensor = body.embed_tokens.weight.detach()
        dtype, positions = self.embedding.dtype, torch.arange(max_length, device=self.embedding.device)
        body.rotary_emb(self.embedding, positions[None, :1])  # resets frequencies that a long sequence has stretched
        cos, sin = (table[0].chunk(2, -1)[0].contiguous() for table in body.rotary_emb(self.embedding, positions[None]))

        def norm(module: Any) -> Norm:
            return Norm(_addressable(module.weight[None], dtype), module.variance_epsilon)

        self.blocks = [
            (
                norm(layer.input_layernorm),
                Attention(layer.self_attn, (cos, sin), pages, kv_bits),
                norm(layer.post_attention_layernorm),
                RoutedMlp(layer.mlp, dtype) if hasattr(layer.mlp, "experts") else Mlp(layer.mlp),
            )
            for layer in body.layers[: model.config.num_hidden_layers]
        ]
        self.final_norm, self.head = norm(body.norm), _output_layer(model.lm_head)
        self.vocabulary: int = model.lm_head.out_features

    def hidden_states(self, residual: Tensor, batch: Batch) -> Tensor:
        """The output layer's input for the embedded tokens [requests x new tokens, hidden], which are overwritten."""
        pending = None
        for first_norm, attention, second_norm, mlp in self.blocks:
            attention(first_norm(residual, pending), batch, residual)
            pending = mlp(second_norm(residual), residual)
        return self.final_norm(residual, pending)

    def kernels(self, device: Device) -> list[Kernel]:
        """All that a batch of any size can need."""
        parts: list[Any] = [part for block in self.blocks for part in block]
        parts += [self.final_norm, self.head] if isinstance(self.head, Projection) else [self.final_norm]
        return list(dict.fromkeys(kernel for part in parts for kernel in part.kernels(self.embedding.dtype, device)))


def _output_layer(layer: Any) -> Callable[..., Tensor]:
    if isinstance(layer, QuantLinear):
        return Projection(layer)
    return partial(F.linear, weight=layer.weight.detach(), bias=None if layer.bias is None else layer.bias.detach())


def _addressable(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A small float weight, contiguous and aligned for the kernels. One mapped from a file may be misaligned."""
    weight = weight.detach().to(dtype).contiguous()
    return weight.clone() if weight.data_ptr() % 16 else weight
