"""QuantExperts: the experts of a mixture-of-experts layer, with packed weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dqgemm.experts.adapted import Update
from dqgemm.experts.mixture import Mixture
from dqgemm.experts.operators import run_experts
from dqgemm.gemm.activations import PLAIN_GATE, Gate, is_gated
from dqgemm.gemm.checks import check_bias, check_experts_activation
from dqgemm.nn.float32 import COMPUTE_DTYPE, needs_rounding
from dqgemm.nn.packed_module import PackedModule, bias_parameter, refuse_act_order
from dqgemm.quant import PackedWeight, empty_packed, prepack, quantize
from dqgemm.quant.formats import codec_class, resolve_scheme
from dqgemm.quant.shards import padded_rows, stack


class RoutedExperts(nn.Module):
    """What adapters and `dequantize_model` need of quantized experts, however they are stored."""

    num_experts: int
    hidden_size: int
    intermediate_size: int
    activation: str
    gate: Gate
    weights_on_input: bool
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    updates: tuple[Update, ...] = ()  # an adapter sets them for the length of a call

    @property
    def dtype_and_device(self) -> tuple[torch.dtype, torch.device]:
        """Those that float weights would have."""
        raise NotImplementedError

    def dequantize_expert(self, index: int) -> tuple[Tensor, Tensor]:
        """One expert's gate_up, with the gate's rows first, and its down, in float32."""
        raise NotImplementedError


class QuantExperts(PackedModule, RoutedExperts):
    """MLPs, down(activation(gate(x)) * up(x)), of which each token is routed to a few.

    The constructor makes experts of zeros, to load a state dict into.

    Args:
        activation: with one that is not gated, such as "relu2", the experts are down(activation(up(x))).
        gate: the limits, offset and slope that some families put on the gated product.
        bias: whether every projection adds one.
        weights_on_input: the routing weights multiply each expert's input, as in Llama 4, and not its output.
        dtype: of the scales and the biases.
    """

    gate_up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None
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
        gate: Gate = PLAIN_GATE,
        bias: bool = False,
        weights_on_input: bool = False,
        input_bits: int = 16,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(gate, Gate):
            raise TypeError(f"gate must be a dqgemm.Gate, but is a {type(gate).__name__}")
        check_experts_activation(activation, gate)
        if min(sizes := (num_experts, hidden_size, intermediate_size)) < 1:
            raise ValueError(f"num_experts, hidden_size and intermediate_size must be positive, but are {sizes}")
        dtype = self._weight_dtype = dtype or torch.get_default_dtype()
        self.num_experts, self.hidden_size, self.intermediate_size = sizes
        self.activation, self.gate, self.weights_on_input = activation, gate, weights_on_input
        self.input_bits = input_bits
        scheme = (*resolve_scheme(bits, group_size, weight_type), symmetric, dtype, device)
        first, second = stack_prefixes(activation)
        for prefix, bias_name, matrices, rows, columns in (
            (first, "gate_up_bias", 1 + is_gated(activation), intermediate_size, hidden_size),
            (second, "down_bias", 1, hidden_size, intermediate_size),
        ):
            height = num_experts * matrices * padded_rows(rows)
            self._set_packed(prefix, empty_packed(height, columns, *scheme, weight_type=weight_type))
            zeros = (
                nn.Parameter(torch.zeros(num_experts, matrices * rows, device=device, dtype=dtype)) if bias else None
            )
            self.register_parameter(bias_name, zeros)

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
        gate: Gate = PLAIN_GATE,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        weights_on_input: bool = False,
        input_bits: int = 16,
    ) -> "QuantExperts":
        """Quantize gate_up [E, 2I, H], whose gate rows come first, and down [E, H, I].

        Without a gated activation gate_up is [E, I, H]. A bias has its weight's first two dimensions.
        """
        check_experts_activation(activation)
        halves = 1 + is_gated(activation)
        if down.dim() != 3 or gate_up.shape != (down.shape[0], halves * down.shape[2], down.shape[1]):
            raise ValueError(
                f"for {activation}, gate_up must be [E, {'2I' if halves == 2 else 'I'}, H] and down [E, H, I], "
                f"but they are {[*gate_up.shape]} and {[*down.shape]}"
                + ("" if halves == 2 else ". Gated experts need a gated activation, such as swiglu")
            )
        if gate_up.device != down.device:
            raise ValueError(f"gate_up is on {gate_up.device}, but down is on {down.device}")
        if gate_up.is_meta:
            raise ValueError("the weights are on the meta device, so they have no values: load them first")
        layer = cls(*down.shape, activation=activation, gate=gate, weights_on_input=weights_on_input, device="meta")
        layer._weight_dtype, layer.input_bits = down.dtype, input_bits
        for name, bias, weight in (("gate_up_bias", gate_up_bias, gate_up), ("down_bias", down_bias, down)):
            if bias is not None:
                check_bias(bias, weight.shape[:2], weight.device)
                layer.register_parameter(name, bias_parameter(bias))
        scheme = (*resolve_scheme(bits, group_size, weight_type), symmetric, weight_type)
        for prefix, matrices in zip(
            stack_prefixes(activation), (gate_up.unflatten(1, (halves, -1)), down), strict=True
        ):
            try:
                layer._set_packed(prefix, _quantized_stack(matrices.detach(), *scheme))
            except ValueError as error:
                raise ValueError(f"cannot quantize {prefix[:-1]}: {error}") from error
        return layer

    def reset_down(self, *, bits: int = 4, group_size: int = 128, weight_type: str = "int") -> None:
        """Make the down projections zeros of a format of their own, to load a state that mixes two."""
        down = self.packed[1]
        shape, like = (down.format.out_features, down.format.in_features), (self._weight_dtype, down.words.device)
        self._set_packed("down_", empty_packed(*shape, bits, group_size, False, *like, weight_type=weight_type))

    @property
    def packed(self) -> tuple[PackedWeight, PackedWeight]:
        """All experts' gate_up weights stacked into one, and their down weights into another."""
        first, second = self._slots
        stacks = self._get_packed(first), self._get_packed(second)
        refuse_act_order(stacks)  # the buffers may have been swapped
        return stacks

    @property
    def mixture(self) -> Mixture:
        """All that the kernels need of the layer. It shares the layer's tensors."""
        biases = self.gate_up_bias, self.down_bias
        return Mixture(*self.packed, self.activation, self.gate, *biases, self.weights_on_input, self._input_bits)

    @property
    def dtype_and_device(self) -> tuple[torch.dtype, torch.device]:
        return self._weight_dtype, self.get_buffer("down_words").device

    def dequantize_expert(self, index: int) -> tuple[Tensor, Tensor]:
        return self.mixture.dequantize_expert(index)

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """gate_up and down, in float32 and in the shapes that `from_float` takes."""
        gate_up, down = zip(*map(self.dequantize_expert, range(self.num_experts)), strict=True)
        return torch.stack(gate_up), torch.stack(down)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[..., H], [..., k] and [..., k] -> [..., H]. An index that names no expert contributes nothing."""
        if needs_rounding(hidden_states, self._weight_dtype):
            return QuantExperts.forward(self, hidden_states.to(COMPUTE_DTYPE), top_k_index, top_k_weights).float()
        return run_experts(hidden_states, self.mixture, top_k_index, top_k_weights, self.updates)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1's pickles lack the gate, the biases and `weights_on_input`."""
        super().__setstate__({"gate": PLAIN_GATE, "weights_on_input": False} | state)
        for name in ("gate_up_bias", "down_bias"):
            self._parameters.setdefault(name, None)
        refuse_act_order(map(self._get_packed, self._slots))

    def extra_repr(self) -> str:
        first, second = (slot.format for slot in self._slots.values())
        unusual = {
            "down_weight_type": second.weight_type != first.weight_type and second.weight_type,
            "gate": self.gate != PLAIN_GATE and self.gate,
            "bias": self.gate_up_bias is not None or self.down_bias is not None,
            "weights_on_input": self.weights_on_input,
        }
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, {self._scheme_repr()}, activation={self.activation}"
        ) + "".join(f", {name}={value}" for name, value in unusual.items() if value)


def stack_prefixes(activation: str) -> tuple[str, str]:
    """The starts of the names of the two packed weights' buffers. They follow transformers' float parameters."""
    return "gate_up_" if is_gated(activation) else "up_", "down_"


def gate_and_up_rows(intermediate_size: int, is_interleaved: bool) -> tuple[slice, slice]:
    """Where the two projections lie in one expert's gate_up matrix, as a checkpoint or a float model holds it."""
    if is_interleaved:
        return slice(0, None, 2), slice(1, None, 2)
    return slice(intermediate_size), slice(intermediate_size, None)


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
