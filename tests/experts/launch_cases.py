"""What training hands to the driver. tests/runtime/mock_gpu.py says how these cases are run."""

import pytest
import torch

import dqgemm
from dqgemm.experts import backward, tiles
from dqgemm.experts.adapted import Update
from dqgemm.experts.mixture import Mixture
from dqgemm.experts.operators import run_experts
from dqgemm.quant import empty_packed

EXPERTS, HIDDEN, INTERMEDIATE = 7, 296, 72
STACKS = {"gate_up": (256, HIDDEN, 5), "down": (320, INTERMEDIATE, 2)}  # an expert's rows, its columns and chunks
CHOSEN = [1, 4, 6]


@pytest.fixture
def mixture():
    """Each expert's words and records hold its number."""
    stacks = [
        empty_packed(EXPERTS * rows, columns, 4, 64, False, torch.bfloat16) for rows, columns, _ in STACKS.values()
    ]
    for tensor in (tensor for stack in stacks for tensor in (stack.words, stack.records)):
        tensor.view(EXPERTS, -1).copy_(torch.arange(EXPERTS)[:, None])
    return Mixture(*stacks, "swiglu")


@pytest.fixture
def gathered(monkeypatch):
    """By address, every tensor that index_select has made."""
    made, select = {}, torch.Tensor.index_select

    def recorded(*arguments):
        tensor = select(*arguments)
        made[tensor.data_ptr()] = tensor
        return tensor

    monkeypatch.setattr(torch.Tensor, "index_select", recorded)
    return made


def assert_dequantizes(gpu, gathered, mixture, expected):
    launches = gpu.launches()
    assert len(launches) == len(expected)
    for launched, (stack, experts) in zip(launches, expected, strict=True):
        (rows, columns, chunks), arguments = STACKS[stack], launched.arguments
        for name in ("words", "records"):
            numbers = gathered[arguments.pop(name)].view(len(experts), -1)
            assert (numbers == torch.tensor(experts)[:, None]).all()
        dense = gpu.made[arguments.pop("out")]
        assert dense.shape == (len(experts) * rows, columns) and dense.dtype == torch.float16
        sizes = {"out_features": len(dense), "in_features": columns, "chunks": chunks}
        packed = getattr(mixture, stack)
        rest = {"records_per_panel": packed.records.size(1), "exponent": packed.exponent.data_ptr(), "columns": None}
        assert arguments == sizes | rest
        assert launched.grid == (len(dense) // 64 * chunks, 1) and launched.kernel.entry.startswith("dq::dequantize")


def one_token():
    return torch.zeros(1, HIDDEN).half(), torch.tensor([CHOSEN[::-1]]), torch.ones(1, 3)


def test_the_backward_pass_dequantizes_the_chosen_experts_in_batches(gpu, gathered, mixture, monkeypatch):
    monkeypatch.setattr(tiles, "GPU_BATCH_ELEMENTS", 150_000)  # two tiles
    x, index, weights = one_token()
    backward.gradients(x, x, mixture, index, weights)
    assert_dequantizes(gpu, gathered, mixture, [(stack, batch) for batch in ([1, 4], [6]) for stack in STACKS])


def test_adapted_experts_dequantize_again_for_the_backward_pass(gpu, gathered, mixture):
    x, index, weights = one_token()
    update = Update(1, torch.zeros(EXPERTS, HIDDEN, 2), torch.zeros(EXPERTS, 2, INTERMEDIATE))
    y = run_experts(x.requires_grad_(), mixture, index, weights, [update])
    assert_dequantizes(gpu, gathered, mixture, [("gate_up", CHOSEN), ("down", CHOSEN)])
    y.sum().backward()
    assert_dequantizes(gpu, gathered, mixture, [("down", CHOSEN), ("gate_up", CHOSEN)])


def test_a_linear_layer_s_backward_pass_dequantizes_once(gpu):
    packed = empty_packed(128, HIDDEN, 4, 64, False, torch.bfloat16)
    y = dqgemm.linear(torch.zeros(3, HIDDEN).half().requires_grad_(), packed)
    gpu.launches()
    y.sum().backward()
    (launched,) = gpu.launches()
    assert launched.arguments["words"] == packed.words.data_ptr()
    assert gpu.made[launched.arguments["out"]].shape == (128, HIDDEN)
