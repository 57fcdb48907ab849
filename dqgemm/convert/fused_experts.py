"""Recognizing transformers' fused experts modules, without importing transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.gemm.activations import ACTIVATIONS, FUNCTIONS


def is_fused_experts(module: nn.Module) -> bool:
    """Whether the module holds a stack of experts' weights, in any layout."""
    weight = module._parameters.get("down_proj")
    return weight is not None and weight.dim() == 3


def experts_activation(module: Any) -> str | None:
    """The activation with which a QuantExperts computes what `module` does, or None if it cannot."""
    # transformers sets these on the experts whose forward is (hidden_states, top_k_index, top_k_weights).
    is_plain = (
        getattr(module, "is_concatenated", False)
        and not getattr(module, "is_transposed", True)
        and getattr(getattr(module, "_apply_gate", None), "__name__", None) == "_default_apply_gate"
        and not getattr(module, "has_post_expert_norm", False)
        and not getattr(module, "_is_expert_parallel", False)
        and module.state_dict().keys() == {"gate_up_proj", "down_proj"}
        and hasattr(module, "act_fn")
    )
    return gated_activation(module.act_fn) if is_plain else None


def gated_activation(gate: Callable[[Tensor], Tensor]) -> str | None:
    """Our name for gate(a) * b. transformers has several classes for each function, so compare values."""
    x = torch.linspace(-100, 100, 801, dtype=torch.float64, device="cpu")
    y = gate(x.clone())
    for name, (function, gated) in ACTIVATIONS.items():
        if gated and y.shape == x.shape and torch.allclose(y, FUNCTIONS[function](x), rtol=0, atol=1e-6):
            return name
    return None
