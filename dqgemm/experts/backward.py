"""The gradients of frozen experts, on any device. The forward pass keeps only its inputs, so gate_up is recomputed."""

from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm.experts.mixture import Mixture
from dqgemm.experts.tiles import Tiles, batches, expert_matrices, with_zero_row
from dqgemm.gemm.activations import activate, activation_gradient
from dqgemm.gemm.autocast import compute_dtype

TEMPORARIES = 4  # roughly how many copies of a tile's activations exist at one time


class Gradients(NamedTuple):
    x: Tensor
    weights: Tensor
    gate_up_bias: Tensor
    down_bias: Tensor


def zero_gradients(x: Tensor, mixture: Mixture, weights: Tensor) -> Gradients:
    shapes = x.shape, weights.shape, *mixture.bias_shapes
    return Gradients(*(x.new_zeros(shape, dtype=torch.float32) for shape in shapes))


def gradients(grad: Tensor, x: Tensor, mixture: Mixture, index: Tensor, weights: Tensor) -> Gradients:
    """In float32, given the gradient of the result. Those of absent biases are zeros."""
    total = zero_gradients(x, mixture, weights)
    if index.numel() == 0:
        return total
    tiles, dtype = Tiles.of(index, mixture.num_experts), compute_dtype(x)
    inputs, grads = with_zero_row(x.to(dtype)), with_zero_row(grad.to(dtype))
    shares = with_zero_row(weights.reshape(-1, 1).float())
    # Each pair has a row of its own, so that no sum depends on the order of atomic additions.
    grad_inputs, grad_shares = inputs.new_zeros(len(shares), mixture.hidden_size), torch.zeros_like(shares)
    every_expert = torch.arange(mixture.num_experts, device=x.device)[:, None]

    hidden, inner = mixture.hidden_size, (mixture.halves + 1) * mixture.intermediate_size
    for batch in batches(tiles.experts, hidden * inner + TEMPORARIES * tiles.pairs.size(1) * (hidden + inner)):
        experts, pairs = tiles.experts[batch], tiles.pairs[batch]
        tokens = pairs // index.size(1)
        own = _tile_gradients(grads[tokens], inputs[tokens], shares[pairs], mixture, experts)
        grad_inputs[pairs], grad_shares[pairs] = own.x, own.weights
        for bias, bias_total, rows in zip(mixture.biases, total[2:], own[2:], strict=True):
            if bias is not None:
                bias_total.addmm_((every_expert == experts).float(), rows.sum(1, dtype=torch.float32))
    torch.sum(grad_inputs[:-1].unflatten(0, index.shape), 1, dtype=torch.float32, out=total.x)
    total.weights.copy_(grad_shares[:-1].view(index.shape))
    return total


def _tile_gradients(grad: Tensor, x: Tensor, shares: Tensor, mixture: Mixture, experts: Tensor) -> Gradients:
    """Every tensor is [tiles, height, ...]. Padding has a zero `grad`, and so zero gradients."""
    dtype, on_input = x.dtype, mixture.weights_on_input
    gate_up = expert_matrices(mixture.gate_up, experts, mixture.halves, mixture.intermediate_size, dtype)
    down = expert_matrices(mixture.down, experts, 1, mixture.hidden_size, dtype)

    y = torch.bmm((x * shares).to(dtype) if on_input else x, gate_up.mT).float()
    if mixture.gate_up_bias is not None:
        y += mixture.gate_up_bias[experts][:, None]
    grad_hidden = torch.bmm(grad, down).float()
    grad_y = activation_gradient(grad_hidden if on_input else grad_hidden * shares, y, mixture.activation, mixture.gate)
    grad_x = torch.bmm(grad_y.to(dtype), gate_up)
    if on_input:
        return Gradients((grad_x * shares).to(dtype), _row_products(grad_x, x), grad_y, grad)

    grad_shares = _row_products(grad_hidden, activate(y, mixture.activation, mixture.gate))
    if mixture.down_bias is not None:
        grad_shares += _row_products(grad, mixture.down_bias[experts][:, None])
        grad = grad * shares
    return Gradients(grad_x, grad_shares, grad_y, grad)


def _row_products(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() * b).sum(-1, keepdim=True)
