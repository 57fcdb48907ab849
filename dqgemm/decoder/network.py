"""A transformers model's arithmetic on our kernels, with a paged KV cache."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm.convert.fused_experts import gated_activation
from dqgemm.decoder.attention import Attention, Batch, Rotary
from dqgemm.decoder.families import FAMILIES, Family
from dqgemm.decoder.kernels import Norm, norm_of
from dqgemm.decoder.projection import Projection, keep_resident
from dqgemm.decoder.routed import Choosing, Experts
from dqgemm.gemm.cuda import linked
from dqgemm.gemm.cuda.linked import HalfNormed, NextNorm
from dqgemm.gemm.cuda.resident import Unnormed
from dqgemm.nn import QuantEmbedding, QuantLinear
from dqgemm.runtime import Device, Kernel, device_facts, wants_multistage

Mixture = Mlp = Experts  # pickles from release 0.1 name these, but a Decoder builds them anew

# What a branch leaves to the next: a term to add to the residual, the first half of the next one's norm, or nothing.
Pending = Tensor | HalfNormed | None


class Branch(NamedTuple):
    """Half a block. It adds to the residual what these steps, in their order, make of it."""

    before: Norm
    first: Projection | Choosing
    work: Attention | None
    last: Projection | Experts
    after: Norm | None

    def __call__(self, residual: Tensor, pending: Pending, batch: Batch, linked_to: "Branch | None") -> Pending:
        x: Any = self.first(self._normed(residual, pending), input_bits=batch.input_bits)
        if self.work:
            x = self.work(x, batch)
        if not self.after:
            return self._add_last(self.last, x, residual, batch, linked_to)
        return self.after(self.last(x, input_bits=batch.input_bits))

    def _normed(self, residual: Tensor, pending: Pending) -> Any:
        if pending is None and self.first.takes_norm(residual):
            return Unnormed(residual, *self.before)
        return pending if isinstance(pending, HalfNormed) else self.before(residual, pending)

    def can_link_to(self, following: "Branch", dtype: torch.dtype, device: Device) -> bool:
        """Whether the GEMMs on both sides of the following branch's norm can do its work."""
        return not self.after and all(
            isinstance(gemm, Projection) and gemm.can_link(dtype, device) for gemm in (self.last, following.first)
        )

    def _add_last(
        self, last: Projection | Experts, x: Any, residual: Tensor, batch: Batch, linked_to: "Branch | None"
    ) -> Pending:
        if linked_to and isinstance(last, Projection) and not linked_to.first.takes_norm(residual):
            return last.add_and_start_norm(x, residual, NextNorm(*linked_to.before))
        last(x, residual, residual, input_bits=batch.input_bits)
        return None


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
            qkv, output = (
                Projection(*map(layer.self_attn.get_submodule, family.qkv)),
                Projection(layer.self_attn.o_proj),
            )
            self.branches.append(Branch(norms[0], qkv, attention, output, norms[1]))
            self.branches.append(Branch(norms[2], *_mlp(layer.mlp, family, dtype), norms[3]))
        keep_resident([part for branch in self.branches for part in branch if isinstance(part, Projection)])
        self.final_norm, self.head = norm_of(body.norm, family, dtype), _output_layer(model.lm_head)
        self.hidden_size: int = body.config.hidden_size
        self.vocabulary: int = model.lm_head.out_features
        self._known_links: dict[tuple[Device, bool], dict[int, Branch]] = {}

    def hidden_states(self, residual: Tensor, batch: Batch) -> Tensor:
        """The output layer's input for the embedded tokens [requests x new tokens, hidden], which are overwritten."""
        links = {}
        if residual.is_cuda and len(residual) <= linked.MOST_TOKENS:
            links = self._links(device_facts(residual.get_device()))
        pending: Any = None
        for place, branch in enumerate(self.branches):
            pending = branch(residual, pending, batch, links.get(place))
        return self.final_norm(residual, pending)

    def kernels(self, device: Device) -> list[Kernel]:
        """All that a batch of any size can need."""
        parts: list[Any] = [part for branch in self.branches for part in branch if part]
        parts += [self.final_norm, self.head] if isinstance(self.head, Projection) else [self.final_norm]
        kernels = [kernel for part in parts for kernel in part.kernels(self.dtype, device)]
        gemms = [gemm for place, to in self._links(device).items() for gemm in (self.branches[place].last, to.first)]
        kernels += (kernel for gemm in gemms if isinstance(gemm, Projection) for kernel in gemm.linked_kernels(device))
        return list(dict.fromkeys(kernels))

    def _links(self, device: Device) -> dict[int, Branch]:
        """Maps the place of each branch that can start the next branch's norm to that next branch."""
        if (key := (device, wants_multistage())) not in self._known_links:
            self._known_links[key] = {
                place: second
                for place, (first, second) in enumerate(itertools.pairwise(self.branches))
                if first.can_link_to(second, self.dtype, device)
            }
        return self._known_links[key]


def _lookup(embedding: Any, family: Family) -> Callable[..., Tensor]:
    """A function of token ids and, optionally, `out`."""
    if not (family.scales_embedding or isinstance(embedding, QuantEmbedding)):
        return functools.partial(torch.index_select, embedding.weight.detach(), 0)
    return lambda ids, out=None: embedding.forward(ids) if out is None else out.copy_(embedding.forward(ids))


def _mlp(module: Any, family: Family, dtype: torch.dtype) -> tuple[Projection | Choosing, None, Projection | Experts]:
    if family.routing and "experts" in module._modules:  # a mixture may have some dense blocks
        router = family.routing(module)
        return Choosing(router, dtype), None, Experts(module.experts.mixture, router.top_k)
    activation = gated_activation(module.get_submodule(family.activation))
    return (
        Projection(*map(module.get_submodule, family.gate_up), activation=activation),
        None,
        Projection(module.down_proj),
    )


def _output_layer(layer: Any) -> Callable[..., Tensor]:
    if isinstance(layer, QuantLinear):
        return Projection(layer)
    bias = None if layer.bias is None else layer.bias.detach()
    return functools.partial(F.linear, weight=layer.weight.detach(), bias=bias)
