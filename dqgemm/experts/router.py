"""Choosing each token's experts, as a link in the chain of launches. PyTorch's kernels would break that chain."""

from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm import _C
from dqgemm.experts.kernels import Routing, router_kernel
from dqgemm.gemm.cuda.resident import Unnormed
from dqgemm.runtime import addresses, bind_kernel, ceil_div, current_stream, device_facts, plan_cache
from dqgemm.runtime.clusters import cluster_size

VECTOR = 8  # elements in a load; the width is a multiple of it
THREADS, TILE_EXPERTS, TILE_TOKENS = 512, 16, 8
MOST_CHOICES = 32  # a lane for each


class Router(NamedTuple):
    """The top k of a softmax over x W^T + bias, in float32. They are made to sum to 1 if `normalized`.

    On a GPU the kernel reads its weights while the kernels before it still run, so those may not write them.
    """

    weight: Tensor
    top_k: int
    normalized: bool
    bias: Tensor | None = None  # float32 and contiguous

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights."""
        if not x.is_cuda:
            logits = torch.nn.functional.linear(x.float(), self.weight.float(), self.bias)
            weights, choices = logits.softmax(-1).topk(self.top_k)
            return choices, weights / weights.sum(-1, keepdim=True) if self.normalized else weights
        return self._launch(x, None, None, 0.0)

    def with_norm(self, x: Unnormed) -> tuple[Tensor, Tensor, Tensor]:
        """The norm's result, and what a call gives for that. On a GPU, and in bfloat16."""
        normed = x.x.new_empty(x.x.shape)
        return normed, *self._launch(x.x, x.gain, normed, x.epsilon)

    def _launch(self, x: Tensor, gain: Tensor | None, normed: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor]:
        index, weights = x.get_device(), x.new_empty(len(x), self.top_k, dtype=torch.float32)
        choices = x.new_empty(weights.shape, dtype=torch.int32)
        launch = _bind_router(x.dtype, len(x), *self.weight.shape, self.top_k, self.normalized, epsilon, index)
        launch(current_stream(index), *addresses(x, gain, self.weight, self.bias, normed, choices, weights))
        return choices, weights


@plan_cache
def _bind_router(
    dtype: torch.dtype, tokens: int, experts: int, width: int, top_k: int, normalized: bool, epsilon: float, index: int
) -> _C.Launch:
    clusters = ceil_div(tokens, TILE_TOKENS)
    blocks = cluster_size(device_facts(index), clusters, most=ceil_div(experts, TILE_EXPERTS))
    arguments = Routing(
        tokens=tokens,
        experts=experts,
        width=width // VECTOR,
        top_k=top_k,
        normalized=normalized,
        blocks=blocks,
        epsilon=epsilon,
    )
    grid, logit_bytes = (clusters * blocks, 1), 4 * TILE_TOKENS * experts
    return bind_kernel(router_kernel(dtype), index, grid, THREADS, arguments, logit_bytes, blocks)
