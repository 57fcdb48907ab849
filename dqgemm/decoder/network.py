"""A transformers model's arithmetic on our kernels, with a paged KV cache."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm.convert.fused_experts import gated_activation
from dqgemm.decoder.attention import Attention, Batch, Rotary
from dqgemm.decoder.families import FAMILIES, Family, Routing
from dqgemm.decoder.kernels import Norm, addressable, norm_of
from dqgemm.decoder.projection import Projection
from dqgemm.experts.cuda import experts_kernels
from dqgemm.experts.kernels import CHOOSE_EXPERTS, score_kernel
from dqgemm.experts.operators import run_experts
from dqgemm.experts.router import Router
from dqgemm.nn import QuantEmbedding, QuantLinear
from dqgemm.runtime import Device, Kernel, wants_multistage


class Mlp:
    def __init__(self, module: Any, family: Family) -> None:
        activation = gated_activation(module.get_submodule(family.activation))
        self.gate_up = Projection(*map(module.get_submodule, family.gate_up), activation=activation)
        self.down = Projection(module.down_proj)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> Tensor:
        return self.down(self.gate_up(x, input_bits=batch.input_bits), residual, residual, input_bits=batch.input_bits)

    def kernels(self, dtype: torch.dtype, device: Device) -> Iterator[Kernel]:
        yield from self.gate_up.kernels(dtype, device)
        yield from self.down.kernels(dtype, device)


class RoutedMlp:
    def __init__(self, experts: Any, routing: Routing, dtype: torch.dtype) -> None:
        weight, top_k, normalized, bias = routing
        bias = None if bias is None else bias.detach().float()
        self.router, self.experts = Router(addressable(weight, dtype), top_k, normalized, bias), experts.mixture

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> Tensor:
        """The experts' kernels cannot add to a residual."""
        experts = self.experts._replace(input_bits=max(batch.input_bits, self.experts.input_bits))
        return run_experts(x, experts, *self.router(x))

    def kernels(self, dtype: torch.dtype, device: Device) -> Iterator[Kernel]:
        yield from (score_kernel(dtype), CHOOSE_EXPERTS)
        yield from experts_kernels(self.experts, dtype, device, wants_multistage())


Mixture = RoutedMlp  # its name in pickles from release 0.1


class Branch(NamedTuple):
    """Half a block: what it adds to the residual is after(work(before(residual)))."""

    before: Norm
    work: Attention | Mlp | RoutedMlp
    after: Norm | None

    def __call__(self, residual: Tensor, pending: Tensor | None, batch: Batch) -> Tensor | None:
        """`pending` has yet to be added to the residual. So has the result, unless a GEMM's epilogue could do that."""
        x = self.before(residual, pending)
        if self.after:
            return self.after(self.work(x, None, batch))
        result = self.work(x, residual, batch)
        return None if result is residual else result


class Network:
    def __init__(self, model: Any, max_length: int, pages: int, kv_bits: int | None) -> None:
        family = FAMILIES[type(model).__name__]
        body = model.get_submodule(family.body)
        self.embed, weight = _lookup(body.embed_tokens, family), body.embed_tokens.weight
        self.dtype = dtype = weight.dtype
        positions = torch.arange(max_length, device=weight.device)[None]

        @functools.cache
        def rotary(*layer_type: str) -> Rotary:
            like = positions.new_empty(0, dtype=dtype)
            body.rotary_emb(like, positions[:, :1], *layer_type)  # resets frequencies that a long sequence stretched
            cos, sin = body.rotary_emb(like, positions, *layer_type)
            angles = cos.shape[-1] // (1 + family.repeats_angles)
            return cos[0, :, :angles].contiguous(), sin[0, :, :angles].contiguous()

        self.branches: list[Branch] = []
        for layer in body.layers[: body.config.num_hidden_layers]:
            norms: list[Any] = [name and norm_of(layer.get_submodule(name), family, dtype) for name in family.norms]
            tables = rotary(layer.self_attn.layer_type) if family.rotary_by_layer_type else rotary()
            attention = Attention(layer.self_attn, family, tables, pages, kv_bits)
            mlp = _mlp(layer.mlp, family, dtype)
            self.branches += Branch(norms[0], attention, norms[1]), Branch(norms[2], mlp, norms[3])
        self.final_norm, self.head = norm_of(body.norm, family, dtype), _output_layer(model.lm_head)
        self.hidden_size: int = body.config.hidden_size
        self.vocabulary: int = model.lm_head.out_features

    def hidden_states(self, residual: Tensor, batch: Batch) -> Tensor:
        """The output layer's input for the embedded tokens [requests x new tokens, hidden], which are overwritten."""
        pending = None
        for branch in self.branches:
            pending = branch(residual, pending, batch)
        return self.final_norm(residual, pending)

    def kernels(self, device: Device) -> list[Kernel]:
        """All that a batch of any size can need."""
        parts: list[Any] = [part for branch in self.branches for part in branch if part]
        parts += [self.final_norm, self.head] if isinstance(self.head, Projection) else [self.final_norm]
        return list(dict.fromkeys(kernel for part in parts for kernel in part.kernels(self.dtype, device)))


def _lookup(embedding: Any, family: Family) -> Callable[..., Tensor]:
    """A function of token ids and, optionally, `out`."""
    if not (family.scales_embedding or isinstance(embedding, QuantEmbedding)):
        return functools.partial(torch.index_select, embedding.weight.detach(), 0)
    return lambda ids, out=None: embedding.forward(ids) if out is None else out.copy_(embedding.forward(ids))


def _mlp(module: Any, family: Family, dtype: torch.dtype) -> Mlp | RoutedMlp:
    if family.routing and "experts" in module._modules:  # a mixture may have some dense blocks
        return RoutedMlp(module.experts, family.routing(module), dtype)
    return Mlp(module, family)


def _output_layer(layer: Any) -> Callable[..., Tensor]:
    if isinstance(layer, QuantLinear):
        return Projection(layer)
    bias = None if layer.bias is None else layer.bias.detach()
    return functools.partial(F.linear, weight=layer.weight.detach(), bias=bias)
