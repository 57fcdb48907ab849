"""A Decoder lets prompts be rounded where the layers allow it, and never a step."""

from unittest.mock import Mock

import pytest
import torch

import dqgemm
from dqgemm.decoder import projection, routed
from dqgemm.runtime import typical_device
from tests.decoder.models import float_model


@pytest.fixture
def model():
    return dqgemm.quantize_model(float_model("qwen3-moe", dtype=torch.bfloat16, num_hidden_layers=2), input_bits=8)


def test_only_prompts_may_be_rounded(model, monkeypatch):
    def allowed(call, ids):
        dense, experts = Mock(wraps=projection.cpu), Mock(wraps=routed.run_experts)
        with monkeypatch.context() as patch:
            patch.setattr(projection, "cpu", dense)
            patch.setattr(routed, "run_experts", experts)
            call(ids)
        return [each.kwargs["input_bits"] for each in dense.run.mock_calls], experts.call_args.args[1].input_bits

    model.model.layers[1].self_attn.k_proj.input_bits = 16
    decoder, ids = dqgemm.Decoder(model, max_batch=70, max_length=4), torch.ones(70, 2, dtype=torch.long)
    assert allowed(decoder.prefill, ids) == ([8, 8, 16, 8, 8, 8], 8)  # QKV and output, twice; then the dense MLP
    assert allowed(decoder.step, ids[:, 0]) == ([16] * 6, 16)


def test_the_rounded_kernels_are_warmed_up(model):
    def kernels():
        return set(dqgemm.Decoder(model, 1, 4)._runner.network.kernels(typical_device("sm_90a")))

    everywhere = kernels()
    model.model.layers[0].mlp.experts.input_bits = 16
    without_experts = kernels()
    for layer in model.modules():
        if isinstance(layer, dqgemm.QuantLinear):
            layer.input_bits = 16
    assert kernels() < without_experts <= everywhere
