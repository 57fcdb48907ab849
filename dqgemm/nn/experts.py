"""QuantExperts: the experts of a mixture-of-experts layer, with packed weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm.experts.mixture import Mixture
from dqgemm.experts.operators import run_experts
from dqgemm.gemm.activations import is_gated
from dqgemm.gemm.checks import check_experts_activation
from dqgemm.nn.float32 import COMPUTE_DTYPE, needs_rounding
from dqgemm.nn.packed_module import PackedModule, refuse_act_order
from dqgemm.quant import PackedWeight, empty_packed, prepack, quantize
from dqgemm.quant.formats import codec_class, resolve_scheme
from dqgemm.quant.shards import padded_rows, stack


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
        weight_type: str = "int",
        activation: str = "swiglu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_experts_activation(activation)
        if min(sizes := (num_experts, hidden_size, intermediate_size)) < 1:
            raise ValueError(f"num_experts, hidden_size and intermediate_size must be positive, but are {sizes}")
        dtype = self._weight_dtype = dtype or torch.get_default_dtype()
        self.num_experts, self.hidden_size, self.intermediate_size = sizes
        self.activation = activation
        for prefix, rows, columns in (
            ("gate_up_", (1 + is_gated(activation)) * padded_rows(intermediate_size), hidden_size),
            ("down_", padded_rows(hidden_size), intermediate_size),
        ):
            scheme = (bits, group_size, symmetric, dtype, device)
            self._set_packed(prefix, empty_packed(num_experts * rows, columns, *scheme, weight_type=weight_type))

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        bits: int = 4,
        group_size: int = 128,
        symmetric: bool = False,
        activation: str = "swiglu",
        *,
        weight_type: str = "int",
    ) -> "QuantExperts":
        """Quantize gate_up [E, 2I, H], whose gate rows come first, and down [E, H, I]."""
        check_experts_activation(activation)
        if down.dim() != 3 or gate_up.shape != (len(down), (1 + is_gated(activation)) * down.shape[2], down.shape[1]):
            raise ValueError(
                f"gate_up must be [E, 2I, H] and down [E, H, I], but they are {[*gate_up.shape]} and {[*down.shape]}"
            )
        if gate_up.device != down.device:
            raise ValueError(f"gate_up is on {gate_up.device}, but down is on {down.device}")
        if gate_up.is_meta:
            raise ValueError("the weights are on the meta device, so they have no values: load them first")
        count, hidden, intermediate = down.shape
        bits, group_size = resolve_scheme(bits, group_size, weight_type)
        layer = cls(count, hidden, intermediate, activation=activation, device="meta")
        layer._weight_dtype = down.dtype
        for name, matrices in (("gate_up", gate_up.unflatten(1, (2, -1))), ("down", down)):
            try:
                layer._set_packed(
                    f"{name}_", _quantized_stack(matrices.detach(), bits, group_size, symmetric, weight_type)
                )
            except ValueError as error:
                raise ValueError(f"cannot quantize {name}: {error}") from error
        return layer

    @property
    def packed(self) -> tuple[PackedWeight, PackedWeight]:
        """All experts' gate_up weights stacked into one, and their down weights into another."""
        stacks = self._get_packed("gate_up_"), self._get_packed("down_")
        refuse_act_order(stacks)  # the buffers may have been swapped
        return stacks

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """gate_up [E, 2I, H] and down [E, H, I], as float32."""
        experts = [
            Mixture(*self.packed, self.activation).dequantize_expert(expert) for expert in range(self.num_experts)
        ]
        return torch.stack([gate_up for gate_up, _ in experts]), torch.stack([down for _, down in experts])

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[..., H], [..., k] and [..., k] -> [..., H]. An index that names no expert contributes nothing."""
        if needs_rounding(hidden_states, self._weight_dtype):
            return QuantExperts.forward(self, hidden_states.to(COMPUTE_DTYPE), top_k_index, top_k_weights).float()
        return run_experts(hidden_states, Mixture(*self.packed, self.activation), top_k_index, top_k_weights)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        refuse_act_order(map(self._get_packed, self._slots))

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, {self._scheme_repr()}, "
            f"activation={self.activation}"
        )


def _quantized_stack(matrices: Tensor, bits: int, group_size: int, symmetric: bool, weight_type: str) -> PackedWeight:
    """Matrices [..., rows, columns] as one tall weight, in which each starts on a panel."""
    rows, columns = matrices.shape[-2:]
    if codec_class(weight_type).channel_records:  # each matrix gets a global scale of its own
        parts = list(matrices.reshape(-1, rows, columns))
    elif rows == padded_rows(rows):
        parts = [matrices.reshape(-1, columns)]
    else:
        parts = [F.pad(matrices, (0, 0, 0, padded_rows(rows) - rows)).reshape(-1, columns)]
    return stack([prepack(quantize(part, bits, group_size, symmetric, weight_type=weight_type)) for part in parts])
