"""The two halves of a mixture's MLP, which stand in a block where a dense one has its two Projections."""

from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm.decoder.kernels import addressable
from dqgemm.experts import cuda
from dqgemm.experts.kernels import router_kernel
from dqgemm.experts.mixture import Mixture
from dqgemm.experts.operators import run_experts
from dqgemm.experts.router import Router
from dqgemm.gemm.cuda import resident
from dqgemm.gemm.cuda.resident import Unnormed
from dqgemm.runtime import Device, Kernel, wants_multistage

MOST_NORMED_TOKENS = 64  # with more, a norm's own launch is a small part of the time


class Routed(NamedTuple):
    """Tokens, with their experts and those experts' weights."""

    x: Tensor
    choices: Tensor
    weights: Tensor


class Choosing:
    def __init__(self, router: Router, dtype: torch.dtype) -> None:
        bias = None if router.bias is None else router.bias.detach().float()
        self.router = router._replace(weight=addressable(router.weight, dtype), bias=bias)

    def __call__(self, x: Tensor | Unnormed, *, input_bits: int = 16) -> Routed:
        return Routed(*self.router.with_norm(x)) if isinstance(x, Unnormed) else Routed(x, *self.router(x))

    def takes_norm(self, x: Tensor) -> bool:
        """float16 lacks the range for values that have their gains and are not yet normed."""
        return x.is_cuda and x.dtype == torch.bfloat16 and len(x) <= MOST_NORMED_TOKENS

    def kernels(self, dtype: torch.dtype, device: Device) -> list[Kernel]:
        return [router_kernel(dtype)]


class Experts:
    def __init__(self, mixture: Mixture, top_k: int) -> None:
        self.mixture, self.top_k = mixture, top_k

    def __call__(
        self, routed: Routed, out: Tensor | None = None, residual: Tensor | None = None, *, input_bits: int = 16
    ) -> Tensor:
        """Unlike a Projection, it takes `out` and `residual` only as one and the same tensor."""
        x, choices, weights = routed
        mixture = self.mixture._replace(input_bits=max(input_bits, self.mixture.input_bits))
        if x.is_cuda:
            return cuda.run(x, mixture, choices, weights, residual)
        result = run_experts(x, mixture, choices, weights)
        return result if residual is None else residual.add_(result)

    def kernels(self, dtype: torch.dtype, device: Device) -> list[Kernel]:
        lone = (
            [resident.kernel(self.mixture.down.format.codec)]
            if cuda.ends_resident(self.mixture, self.top_k, dtype, device)
            else []
        )
        return cuda.experts_kernels(self.mixture, dtype, device, wants_multistage()) + lone
