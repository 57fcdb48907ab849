"""Choosing each token's experts, as a link in the chain of launches. PyTorch's kernels would break that chain."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm import _C
from dqgemm.experts.kernels import CHOOSE_EXPERTS, Routing, score_kernel
from dqgemm.runtime import bind_kernel, ceil_div, current_stream

VECTOR = 8  # elements in a load; the width is a multiple of it
ROUTER_WARPS, ROUTER_TOKENS = 4, 8
MOST_CHOICES = 32  # a lane for each


class Router(NamedTuple):
    """Softmax over float32 logits, then the top k, which are made to sum to 1 if `normalized`."""

    weight: Tensor
    top_k: int
    normalized: bool
    bias: Tensor | None = None  # float32; PyTorch adds it to the logits

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights."""
        if not x.is_cuda:
            logits = torch.nn.functional.linear(x.float(), self.weight.float(), self.bias)
            weights, choices = logits.softmax(-1).topk(self.top_k)
            return choices, weights / weights.sum(-1, keepdim=True) if self.normalized else weights
        index = x.get_device()
        logits, weights = (x.new_empty(len(x), n, dtype=torch.float32) for n in (len(self.weight), self.top_k))
        choices = x.new_empty(weights.shape, dtype=torch.int32)
        score, choose = _bind_router(x.dtype, len(x), *self.weight.shape, self.top_k, self.normalized, index)
        arguments = current_stream(index), *(t.data_ptr() for t in (x, self.weight, logits, choices, weights))
        score(*arguments)
        if self.bias is not None:
            logits += self.bias
        choose(*arguments)
        return choices, weights


@functools.lru_cache(maxsize=4096)
def _bind_router(
    dtype: torch.dtype, tokens: int, experts: int, width: int, top_k: int, normalized: bool, index: int
) -> tuple[_C.Launch, _C.Launch]:
    arguments = Routing(tokens=tokens, experts=experts, width=width // VECTOR, top_k=top_k, normalized=normalized)
    grid = ceil_div(tokens, ROUTER_TOKENS), ceil_div(experts, ROUTER_WARPS)
    return (
        bind_kernel(score_kernel(dtype), index, grid, 32 * ROUTER_WARPS, arguments),
        bind_kernel(CHOOSE_EXPERTS, index, (tokens, 1), 32, arguments, 4 * experts),
    )
