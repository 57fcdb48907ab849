"""Modules that some quantized checkpoints need, and that transformers' models lack."""

from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.convert.fused_experts import ExpertsForm, replace_experts
from dqgemm.convert.substitutes import Substitute, replaceable_form
from dqgemm.gemm.activations import PLAIN_GATE, activate
from dqgemm.nn.experts import RoutedExperts
from dqgemm.nn.linear import QuantLinear, float_weight, linear_class


class SeparateExperts(nn.ModuleList, RoutedExperts, Substitute):
    """Experts that cannot be stacked into a QuantExperts, because of act-order or mixed formats. They run in turn."""

    gate, weights_on_input = PLAIN_GATE, False  # release 0.1's pickles lack these

    def __init__(self, form: ExpertsForm, dtype: torch.dtype) -> None:
        shapes = {name: form.matrix_shape(prefix) for prefix in form.prefixes for name in form.projections(prefix)}
        options: dict[str, Any] = {"bias": form.has_bias, "device": "meta", "dtype": dtype}
        super().__init__(
            nn.ModuleDict({name: nn.Linear(columns, rows, **options) for name, (rows, columns) in shapes.items()})
            for _ in range(form.num_experts)
        )
        self.activation, self.gate, self.weights_on_input = form.activation, form.gate, form.weights_on_input

    @classmethod
    def put_in(cls, model: nn.Module, name: str, outline: dict[str, Any]) -> None:
        replace_experts(model, name, cls(replaceable_form(model, name), torch.get_default_dtype()))

    @property
    def num_experts(self) -> int:  # type: ignore[override]
        return len(self) - ("post_expert_norm" in self._modules)

    @property
    def hidden_size(self) -> int:  # type: ignore[override]
        return self._first_down.out_features

    @property
    def intermediate_size(self) -> int:  # type: ignore[override]
        return self._first_down.in_features

    @property
    def gate_up_bias(self) -> Tensor | None:  # type: ignore[override]
        return self._biases(0)

    @property
    def down_bias(self) -> Tensor | None:  # type: ignore[override]
        return self._biases(1)

    @property
    def dtype_and_device(self) -> tuple[torch.dtype, torch.device]:
        weight = self._first_down.weight
        return weight.dtype, weight.device

    def projections(self, index: int) -> tuple[list[Any], list[Any]]:
        """An expert's layers that make up its gate_up, and its down."""
        *gate_up, down = self.get_submodule(str(index)).children()
        return gate_up, [down]

    def dequantize_expert(self, index: int) -> tuple[Tensor, Tensor]:
        def weight(layer: nn.Module) -> Tensor:
            if not isinstance(layer, nn.Linear):
                raise ValueError("an adapter wraps the layers of single experts: call merge_and_unload first")
            return layer.dequantize() if isinstance(layer, QuantLinear) else float_weight(layer).float()

        gate_up, (down,) = self.projections(index)
        return torch.cat([weight(layer) for layer in gate_up]), weight(down)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden_states, dtype=torch.float32)
        for index in top_k_index.unique().tolist():
            if 0 <= index < self.num_experts:
                tokens, slots = torch.where(top_k_index == index)
                x, weights = hidden_states[tokens], top_k_weights[tokens, slots, None].float()
                if self.weights_on_input:
                    x = (x * weights).to(x.dtype)
                y = self._project(activate(self._project(x, index, 0), self.activation, self.gate), index, 1).float()
                out.index_add_(0, tokens, y if self.weights_on_input else y * weights)
        return out.to(hidden_states.dtype)

    def _project(self, x: Tensor, index: int, stack: int) -> Tensor:
        y = torch.cat([layer(x) for layer in self.projections(index)[stack]], -1)
        for update in self.updates:
            if update.stack == stack:
                y = y + x @ update.right[index].T.to(x.dtype) @ update.left[index].T.to(x.dtype)
        return y

    @property
    def _first_down(self) -> Any:
        return self.projections(0)[1][0]

    def _biases(self, stack: int) -> Tensor | None:
        if self._first_down.bias is None:
            return None
        layers = [layer for index in range(self.num_experts) for layer in self.projections(index)[stack]]
        return torch.cat([layer.bias for layer in layers]).view(self.num_experts, -1)


class ScaledActivation(Substitute):
    """AWQ scales a layer's input columns. Where no weight before it can absorb that, the activation does."""

    def __init__(self, activation: nn.Module, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.activation = activation
        self.scales = nn.Parameter(torch.empty(width, device="meta", dtype=dtype))

    @classmethod
    def put_in(cls, model: nn.Module, name: str, outline: dict[str, Any]) -> None:
        model.set_submodule(name, cls(model.get_submodule(name), outline["width"], torch.get_default_dtype()))

    def outline(self) -> dict[str, Any]:
        return {"width": len(self.scales)}

    def take_out(self, model: nn.Module, name: str) -> None:
        """The float layer that takes the result can absorb the scales."""
        siblings: list[Any] = [*filter(linear_class, model.get_submodule(name.rpartition(".")[0]).children())]
        takers = [layer for layer in siblings if float_weight(layer).size(1) == len(self.scales)]
        if len(takers) != 1:
            raise ValueError(f"cannot tell which linear layer beside {name} is to absorb its AWQ scales")
        (layer,), scales = takers, self.scales.detach()
        layer.weight = nn.Parameter(
            layer.weight.detach() / (scales if isinstance(layer, nn.Linear) else scales[:, None])
        )
        model.set_submodule(name, self.activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x) / self.scales
