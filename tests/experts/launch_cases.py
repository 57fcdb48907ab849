"""What training hands to the driver. tests/runtime/mock_gpu.py says how these cases are run."""

import pytest
import torch

import dqgemm
from dqgemm.experts import backward, tiles
from dqgemm.experts.adapted import Update
from dqgemm.experts.mixture import Mixture
from dqgemm.experts.operators import run_experts
from dqgemm.gemm import cuda
from dqgemm.quant import empty_packed

EXPERTS, HIDDEN, INTERMEDIATE = 7, 296, 72
STACKS = {"gate_up": (256, HIDDEN, 5), "down": (320, INTERMEDIATE, 2)}  # an expert's rows, its columns and chunks
CHOSEN = [1, 4, 6]


@pytest.fixture
def mixture():
    stacks = [
        empty_packed(EXPERTS * rows, columns, 4, 64, False, torch.bfloat16) for rows, columns, _ in STACKS.values()
    ]
    return Mixture(*stacks, "swiglu")


@pytest.fixture
def picked(monkeypatch):
    """By address, every list of experts that has been dequantized."""
    seen, dequantize = {}, cuda.dequantize_pieces

    def recorded(stack, dtype, experts, rows):
        seen[experts.data_ptr()] = experts
        return dequantize(stack, dtype, experts, rows)

    monkeypatch.setattr(cuda, "dequantize_pieces", recorded)
    return seen


def assert_dequantizes(gpu, picked, mixture, expected):
    launches = gpu.launches()
    assert len(launches) == len(expected)
    for launched, (stack, experts) in zip(launches, expected, strict=True):
        (rows, columns, chunks), arguments, packed = STACKS[stack], launched.arguments, getattr(mixture, stack)
        assert picked[arguments.pop("picks")].tolist() == experts
        dense = gpu.made[arguments.pop("out")]
        assert dense.shape == (len(experts) * rows, columns) and dense.dtype == torch.float16
        sizes = {"piece_rows": rows, "stored_pieces": EXPERTS, "in_features": columns, "chunks": chunks}
        pointers = {name: getattr(packed, name).data_ptr() for name in ("words", "records", "exponent")}
        assert arguments == sizes | pointers | {"records_per_panel": packed.records.size(1), "columns": None}
        assert launched.grid == (len(dense) // 64 * chunks, 1) and launched.kernel.entry.startswith("dq::dequantize")


def one_token():
    return torch.zeros(1, HIDDEN).half(), torch.tensor([CHOSEN[::-1]]), torch.ones(1, 3)


def test_the_backward_pass_dequantizes_the_chosen_experts_in_batches(gpu, picked, mixture, monkeypatch):
    monkeypatch.setattr(tiles, "GPU_BATCH_ELEMENTS", 150_000)  # two tiles
    x, index, weights = one_token()
    backward.gradients(x, x, mixture, index, weights)
    assert_dequantizes(gpu, picked, mixture, [(stack, batch) for batch in ([1, 4], [6]) for stack in STACKS])


def test_adapted_experts_dequantize_again_for_the_backward_pass(gpu, picked, mixture):
    x, index, weights = one_token()
    update = Update(1, torch.zeros(EXPERTS, HIDDEN, 2), torch.zeros(EXPERTS, 2, INTERMEDIATE))
    y = run_experts(x.requires_grad_(), mixture, index, weights, [update])
    assert_dequantizes(gpu, picked, mixture, [("gate_up", CHOSEN), ("down", CHOSEN)])
    y.sum().backward()
    assert_dequantizes(gpu, picked, mixture, [("down", CHOSEN), ("gate_up", CHOSEN)])


def test_a_linear_layer_s_backward_pass_dequantizes_once(gpu):
    packed = empty_packed(128, HIDDEN, 4, 64, False, torch.bfloat16)
    y = dqgemm.linear(torch.zeros(3, HIDDEN).half().requires_grad_(), packed)
    gpu.launches()
    y.sum().backward()
    (launched,) = gpu.launches()
    assert launched.arguments["words"] == packed.words.data_ptr()
    assert gpu.made[launched.arguments["out"]].shape == (128, HIDDEN)
