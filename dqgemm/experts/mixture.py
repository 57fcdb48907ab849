"""A mixture's experts: two stacked weights, and what is done around them."""

from typing import NamedTuple

from torch import Tensor

from dqgemm.gemm.activations import PLAIN_GATE, Gate, is_gated
from dqgemm.quant import PackedWeight, dequantize
from dqgemm.quant.shards import padded_rows, view_rows


class Mixture(NamedTuple):
    """E experts, each down(activation(gate_up(x))), from H features through I and back.

    Each matrix of a stack (an expert's gate, up or down) starts on a panel, so that no tile spans two of them.
    """

    gate_up: PackedWeight  # without a gated activation, only the up matrices
    down: PackedWeight
    activation: str
    gate: Gate = PLAIN_GATE
    gate_up_bias: Tensor | None = None  # [E, 2I] with the gate's first, or [E, I] without a gate
    down_bias: Tensor | None = None  # [E, H]
    weights_on_input: bool = False  # routing weights multiply each expert's input, and not its output
    input_bits: int = 16

    @property
    def hidden_size(self) -> int:
        return self.gate_up.format.in_features

    @property
    def intermediate_size(self) -> int:
        return self.down.format.in_features

    @property
    def num_experts(self) -> int:
        return self.down.format.out_features // padded_rows(self.hidden_size)

    @property
    def halves(self) -> int:
        """Matrices that each expert has in `gate_up`."""
        return 1 + is_gated(self.activation)

    @property
    def biases(self) -> tuple[Tensor | None, Tensor | None]:
        return self.gate_up_bias, self.down_bias

    @property
    def bias_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        experts = self.num_experts
        return (experts, self.halves * self.intermediate_size), (experts, self.hidden_size)

    def expert(self, index: int) -> tuple[PackedWeight, PackedWeight]:
        """Views of one expert's weights. Those of gate_up keep their padding rows."""
        height, down_start = self.halves * padded_rows(self.intermediate_size), index * padded_rows(self.hidden_size)
        gate_up = view_rows(self.gate_up, index * height, (index + 1) * height)
        return gate_up, view_rows(self.down, down_start, down_start + self.hidden_size)

    def dequantize_expert(self, index: int) -> tuple[Tensor, Tensor]:
        """One expert's float32 weights: [2I, H], or [I, H] without a gate, and [H, I]."""
        gate_up, down = map(dequantize, self.expert(index))
        return gate_up.unflatten(0, (self.halves, -1))[:, : self.intermediate_size].flatten(0, 1), down
