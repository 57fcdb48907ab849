"""Modules that some quantized checkpoints need, and that transformers' models lack."""

from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.convert.fused_experts import experts_activation
from dqgemm.gemm.activations import activate

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class SeparateExperts(nn.ModuleList):
    """Experts that cannot be stacked into a QuantExperts, because of act-order or mixed formats. They run in turn."""

    def __init__(self, fused: Any) -> None:
        count, hidden, intermediate = fused.down_proj.shape
        sizes = dict(zip(PROJECTIONS, [(hidden, intermediate)] * 2 + [(intermediate, hidden)], strict=True))
        options = {"bias": False, "device": "meta", "dtype": fused.down_proj.dtype}
        super().__init__(
            nn.ModuleDict({name: nn.Linear(*size, **options) for name, size in sizes.items()}) for _ in range(count)
        )
        self.activation = experts_activation(fused)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden_states, dtype=torch.float32)
        for index in top_k_index.unique().tolist():
            if 0 <= index < len(self):
                expert: Any = self[index]
                tokens, slots = torch.where(top_k_index == index)
                x = hidden_states[tokens]
                y = expert.down_proj(activate(torch.cat([expert.gate_proj(x), expert.up_proj(x)], -1), self.activation))
                out.index_add_(0, tokens, y.float() * top_k_weights[tokens, slots, None].float())
        return out.to(hidden_states.dtype)


class ScaledActivation(nn.Module):
    """AWQ scales a layer's input columns. Where no weight before it can absorb that, the activation does."""

    def __init__(self, activation: nn.Module, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.activation = activation
        self.scales = nn.Parameter(torch.empty(width, device="meta", dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x) / self.scales
