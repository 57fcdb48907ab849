"""QuantExperts: the experts of a mixture-of-experts layer, with packed weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dqgemm.experts.operators import dequantize_expert, pack_experts, padded_rows, run_experts
from dqgemm.gemm.checks import check_gated
from dqgemm.nn.float32 import COMPUTE_DTYPE, needs_rounding
from dqgemm.nn.packed_module import PackedModule, refuse_act_order
from dqgemm.quant import PackedWeight, empty_packed, join
from dqgemm.quant.interleave import deinterleave_records


class QuantExperts(PackedModule):
    """Gated MLPs, down(activation(gate(x)) * up(x)), of which each token is routed to a few.

    The constructor makes experts of zeros, to load a state dict into. `dtype` is that of the scales.
    """

    _takes_act_order = False  # the grouped GEMM reads each token's columns in their natural order

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        bits: int = 4,
        group_size: int = 128,
        symmetric: bool = False,
        activation: str = "swiglu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_gated(activation)
        if min(sizes := (num_experts, hidden_size, intermediate_size)) < 1:
            raise ValueError(f"num_experts, hidden_size and intermediate_size must be positive, but are {sizes}")
        dtype = self._weight_dtype = dtype or torch.get_default_dtype()
        self.num_experts, self.hidden_size, self.intermediate_size = sizes
        self.bits, self.group_size, self.activation = bits, group_size, activation
        for prefix, rows, columns in (
            ("gate_up_", 2 * padded_rows(intermediate_size), hidden_size),
            ("down_", padded_rows(hidden_size), intermediate_size),
        ):
            self._set_packed(
                prefix, empty_packed(num_experts * rows, columns, bits, group_size, symmetric, dtype, device)
            )

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        bits: int = 4,
        group_size: int = 128,
        symmetric: bool = False,
        activation: str = "swiglu",
    ) -> "QuantExperts":
        """Quantize gate_up [E, 2I, H], whose gate rows come first, and down [E, H, I]."""
        if down.dim() != 3 or gate_up.shape != (down.shape[0], 2 * down.shape[2], down.shape[1]):
            raise ValueError(
                f"gate_up must be [E, 2I, H] and down [E, H, I], but they are {[*gate_up.shape]} and {[*down.shape]}"
            )
        if gate_up.device != down.device:
            raise ValueError(f"gate_up is on {gate_up.device}, but down is on {down.device}")
        if gate_up.is_meta:
            raise ValueError("the weights are on the meta device, so they have no values: load them first")
        count, hidden, intermediate = down.shape
        layer = cls(count, hidden, intermediate, bits=bits, group_size=group_size, activation=activation, device="meta")
        packed_gate_up, packed_down = pack_experts(gate_up, down, bits, group_size, symmetric)
        layer._weight_dtype = down.dtype
        layer._set_packed("gate_up_", packed_gate_up)
        layer._set_packed("down_", packed_down)
        return layer

    @property
    def packed(self) -> tuple[PackedWeight, PackedWeight]:
        """All experts' gate_up weights stacked into one, and their down weights into another."""
        stacks = self._get_packed("gate_up_"), self._get_packed("down_")
        refuse_act_order(stacks)  # the buffers may have been swapped
        return stacks

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """gate_up [E, 2I, H] and down [E, H, I], as float32."""
        experts = [dequantize_expert(*self.packed, expert) for expert in range(self.num_experts)]
        return torch.stack([gate_up for gate_up, _ in experts]), torch.stack([down for _, down in experts])

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[..., H], [..., k] and [..., k] -> [..., H]. An index that names no expert contributes nothing."""
        if needs_rounding(hidden_states, self._weight_dtype):
            return QuantExperts.forward(self, hidden_states.to(COMPUTE_DTYPE), top_k_index, top_k_weights).float()
        return run_experts(hidden_states, *self.packed, top_k_index, top_k_weights, self.activation)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        refuse_act_order(map(self._get_packed, self._slots))

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, bits={self.bits}, group_size={self.group_size}, "
            f"activation={self.activation}"
        )


def stack_matrices(matrices: Sequence[PackedWeight]) -> PackedWeight:
    """Packed matrices of one shape, as the tall weight of a QuantExperts. Each keeps its padding rows."""
    rows = padded_rows(matrices[0].format.out_features)
    parts = [matrix._replace(format=matrix.format._replace(out_features=rows)) for matrix in matrices]
    if len(parts) == 1:
        return parts[0]
    if len({part.format for part in parts}) > 1:  # their scales' dtypes differ, or only some have zero points
        return join(parts)
    format = parts[0].format._replace(out_features=rows * len(parts))
    words, records = torch.cat([part.words for part in parts]), torch.cat([part.records for part in parts])
    scales, _ = deinterleave_records(records, format)
    exponent = torch.full_like(parts[0].exponent, math.frexp(float(scales.abs().amax()))[1])
    return PackedWeight(format, words, records, exponent)
