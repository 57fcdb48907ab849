"""Random quantized weights, in the forms that the contenders start from."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from dqgemm.quant import QuantizedWeight, dequantize, quantize


class Weight:
    """A symmetric [n, k] weight whose products with unit normal activations are of order 1."""

    def __init__(
        self,
        n: int,
        k: int,
        bits: int,
        group_size: int,
        dtype: torch.dtype,
        device: str = "cuda",
        weight_type: str = "int",
    ) -> None:
        self.n, self.k, self.dtype, self.device, self.weight_type = n, k, dtype, device, weight_type
        if weight_type == "int":
            # No code is 0: quantizers leave it out of a symmetric range, and Humming is faster without it.
            codes = torch.randint(1, 2**bits, (n, k), dtype=torch.uint8, device=device)
            spread = torch.rand(n, 1 if group_size == -1 else -(-k // group_size), device=device) + 0.5
            self.plain = QuantizedWeight(codes, (spread * 4 / 2**bits / k**0.5).to(dtype), None, bits, group_size)
        else:
            dense = torch.randn(n, k, dtype=dtype, device=device) / k**0.5
            self.plain = quantize(dense, bits, group_size, weight_type=weight_type)
        self.codes, self.scales = self.plain.codes, self.plain.scales
        self.bits, self.group_size = self.plain.bits, self.plain.group_size
        self.group_width = k if self.group_size == -1 else self.group_size
        self.nbytes = n * k * self.bits // 8 + (self.scales.numel() if "fp4" in weight_type else self.scales.nbytes)

    def quantized(self, asymmetric: bool = False, act_order: bool = False) -> QuantizedWeight:
        """For dqgemm; optionally with random zero points, or with columns dealt to the groups at random."""
        middle, zeros, g_idx = 2 ** (self.bits - 1), None, None
        if asymmetric:
            zeros = torch.randint(middle - 2, middle + 3, self.scales.shape, dtype=torch.uint8, device=self.device)
        if act_order:
            g_idx = torch.randperm(self.k, device=self.device) // self.group_width
        return replace(self.plain, zeros=zeros, g_idx=g_idx)

    @cached_property
    def dense(self) -> Tensor:
        return dequantize(self.quantized()).to(self.dtype)

    @cached_property
    def gptq(self) -> tuple[Tensor, Tensor]:
        """GPTQ's qweight [k * bits / 32, n] and scales [groups, n], which the quantized peers are built from."""
        if self.weight_type != "int":
            raise NotImplementedError(f"only integer weights are timed with it, not {self.weight_type}")
        if self.k % self.group_width:
            raise NotImplementedError(f"{self.k} columns are no whole number of groups")
        scales = self.scales.T.clone(memory_format=torch.contiguous_format)  # plain strides even for a single group
        return pack_words(self.codes, self.bits).T.contiguous(), scales


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes as int32 words along the last dimension, the first code in the lowest bits."""
    packed = codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes
    return packed.contiguous().view(torch.int32)
