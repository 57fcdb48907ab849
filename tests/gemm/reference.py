"""What the kernels compute, in float64 and plain PyTorch."""

import torch
from torch import Tensor

from dqgemm.gemm.activations import activate
from dqgemm.quant import PackedWeight, dequantize


def reference_linear(
    x: Tensor,
    packed: PackedWeight,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(x W^T + bias) + residual."""
    y = x.double() @ dequantize(packed).double().T
    if bias is not None:
        y = y + bias.double()
    y = activate(y, activation)
    return y if residual is None else y + residual.double()


def reference_experts(
    x: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    experts: int,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    activation: str = "swiglu",
) -> Tensor:
    """The weighted sum of each token's experts. As in the kernels, hidden activations are rounded to x's dtype."""
    hidden, intermediate = gate_up.format.in_features, down.format.in_features
    gate_ups = dequantize(gate_up).view(experts, 2, -1, hidden)[:, :, :intermediate]
    downs = dequantize(down).view(experts, -1, intermediate)[:, :hidden]
    y = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in range(experts):
        tokens, slots = torch.where(top_k_index == expert)
        h = activate(x[tokens].double() @ gate_ups[expert].flatten(0, 1).double().T, activation)
        outputs = h.to(x.dtype).double() @ downs[expert].double().T
        y = y.index_add(0, tokens, outputs * top_k_weights[tokens, slots, None].double())
    return y
