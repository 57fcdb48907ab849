"""What the kernels compute, in float64 and plain PyTorch."""

import torch
from torch import Tensor

from dqgemm.experts.mixture import Mixture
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


def reference_experts(x: Tensor, mixture: Mixture, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The weighted sum of each token's experts. As in the kernels, what enters a GEMM is rounded to x's dtype."""
    experts, hidden, intermediate = mixture.num_experts, mixture.hidden_size, mixture.intermediate_size
    gate_ups = dequantize(mixture.gate_up).view(experts, mixture.halves, -1, hidden)[:, :, :intermediate]
    downs = dequantize(mixture.down).view(experts, -1, intermediate)[:, :hidden]
    y = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in range(experts):
        tokens, slots = torch.where(top_k_index == expert)
        inputs, shares = x[tokens].double(), top_k_weights[tokens, slots, None].double()
        first, second = (0 if b is None else b[expert].double() for b in (mixture.gate_up_bias, mixture.down_bias))
        if mixture.weights_on_input:
            inputs, shares = (inputs * shares).float().to(x.dtype).double(), 1
        h = activate(inputs @ gate_ups[expert].flatten(0, 1).double().T + first, mixture.activation, mixture.gate)
        y = y.index_add(0, tokens, (h.to(x.dtype).double() @ downs[expert].double().T + second) * shares)
    return y
