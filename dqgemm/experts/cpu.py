"""A mixture of experts on the CPU: two GEMMs for each expert that has tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm.experts.mixture import Mixture
from dqgemm.gemm import cpu
from dqgemm.gemm.activations import PLAIN_GATE, activate
from dqgemm.quant import check_packed
from dqgemm.quant.shards import padded_rows


def run(x: Tensor, mixture: Mixture, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    check_packed(mixture.gate_up)
    check_packed(mixture.down)
    (tokens, top_k), hidden_size = top_k_index.shape, x.size(1)

    choices = top_k_index.flatten().long()
    (routed,) = torch.where((choices >= 0) & (choices < mixture.num_experts))
    sorted_experts, order = choices[routed].sort()
    routed = routed[order]
    used, counts = sorted_experts.unique_consecutive(return_counts=True)

    inputs, shares = x[routed // top_k], top_k_weights.flatten()[routed, None].float()
    if mixture.weights_on_input:
        inputs = (inputs * shares).to(x.dtype)
    outputs = x.new_empty(len(routed), hidden_size, dtype=torch.float32)
    parts = (tensor.split(counts.tolist()) for tensor in (inputs, outputs))
    for expert, own_inputs, own_outputs in zip(used.tolist(), *parts, strict=True):
        _run_expert(own_inputs, mixture, expert, own_outputs)

    terms = outputs.new_zeros(tokens * top_k, hidden_size)
    terms[routed] = outputs if mixture.weights_on_input else outputs.mul_(shares)
    total = outputs.new_zeros(tokens, hidden_size)
    for term in terms.view(tokens, top_k, hidden_size).unbind(1):  # torch.sum's order would depend on the shape
        total += term
    return total.to(x.dtype)


def _run_expert(x: Tensor, mixture: Mixture, expert: int, out: Tensor) -> None:
    (gate_up, down), width = mixture.expert(expert), mixture.intermediate_size
    bias = None
    if mixture.gate_up_bias is not None:
        bias = F.pad(mixture.gate_up_bias[expert].unflatten(0, (-1, width)), (0, padded_rows(width) - width)).flatten()
    if mixture.gate == PLAIN_GATE:
        hidden = x.new_empty(len(x), padded_rows(width))
        cpu.run(x, gate_up, bias, mixture.activation, None, hidden)
    else:
        sums = x.new_empty(len(x), gate_up.format.out_features, dtype=torch.float32)
        cpu.run(x, gate_up, bias, None, None, sums)
        hidden = activate(sums, mixture.activation, mixture.gate).to(x.dtype)
    down_bias = None if mixture.down_bias is None else mixture.down_bias[expert].contiguous()
    cpu.run(hidden[:, :width], down, down_bias, None, None, out)
