"""Modules that some quantized checkpoints need, and that transformers' models lack."""

from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.convert.fused_experts import ExpertsForm
from dqgemm.gemm.activations import PLAIN_GATE, activate


class SeparateExperts(nn.ModuleList):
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

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden_states, dtype=torch.float32)
        for index in top_k_index.unique().tolist():
            if 0 <= index < len(self):
                expert: Any = self[index]
                *gate_up, down = expert.values()
                tokens, slots = torch.where(top_k_index == index)
                x, weights = hidden_states[tokens], top_k_weights[tokens, slots, None].float()
                if self.weights_on_input:
                    x = (x * weights).to(x.dtype)
                y = down(activate(torch.cat([layer(x) for layer in gate_up], -1), self.activation, self.gate)).float()
                out.index_add_(0, tokens, y if self.weights_on_input else y * weights)
        return out.to(hidden_states.dtype)


class ScaledActivation(nn.Module):
    """AWQ scales a layer's input columns. Where no weight before it can absorb that, the activation does."""

    def __init__(self, activation: nn.Module, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.activation = activation
        self.scales = nn.Parameter(torch.empty(width, device="meta", dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x) / self.scales
