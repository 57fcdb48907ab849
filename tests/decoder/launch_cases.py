"""What a Decoder hands to the driver. tests/runtime/mock_gpu.py says how these cases are run."""

import re

import pytest
import torch

from dqgemm import quantize_model
from dqgemm.decoder.attention import PAGE_SIZE, Batch
from dqgemm.decoder.kernels import Norm
from dqgemm.decoder.network import Network
from dqgemm.runtime import clear_plans
from tests.decoder.models import float_model
from tests.runtime.mock_gpu import AMPERE, HOPPER


def test_norm(gpu):
    x, addend = torch.empty(2, 7, 3 * 520 + 8, dtype=torch.bfloat16)[..., :-8]
    out, gain = x.new_empty(7, 3 * 520 + 16)[:, :-16], x.new_empty(3, 520)
    Norm(gain, 0.25)(x, addend, out)

    (launched,) = gpu.launches()
    pointers = {"x": x.data_ptr(), "addend": addend.data_ptr(), "gain": gain.data_ptr(), "out": out.data_ptr()}
    in_vectors = {"x_stride": 3 * 65 + 1, "out_stride": 3 * 65 + 2, "width": 65}
    assert launched.arguments == pointers | in_vectors | {"epsilon": 0.25}
    assert (launched.grid, launched.threads) == ((7, 3), 96)


NETWORKS = [("llama", None), ("qwen2", 4), ("qwen3-moe", 8), ("gemma3", None), ("gpt-oss", None), ("phi3", None)]


@pytest.fixture(scope="module", params=NETWORKS, ids=str)
def network(request):
    """Built before the `gpu` fixture makes its tensors pass for a GPU's."""
    name, kv_bits = request.param
    changes = {"sliding_window": None} if name == "phi3" else {}  # with only short windows, no split needs a merge
    return Network(quantize_model(float_model(name, "cpu", torch.bfloat16, **changes), input_bits=8), 64, 1, kv_bits)


@pytest.mark.parametrize("card", [HOPPER, AMPERE])
def test_a_network_launches_only_the_listed_kernels(network, gpu, card):
    gpu.index = card
    for requests, tokens, capacity in [(1, 1, 64), (3, 1, 40_000), (1, 8, 2000), (2, 3000, 4096), (1, 9000, 40_000)]:
        lengths, pages = torch.zeros(requests).int(), torch.zeros(requests, capacity // PAGE_SIZE).int()
        network.hidden_states(torch.empty(requests * tokens, 128, dtype=network.dtype), Batch(lengths, pages, 8))
    launched, listed = {launched.kernel for launched in gpu.launches()}, set(network.kernels(gpu.device))
    assert launched <= listed
    assert all(kernel.source.startswith("gemm/") for kernel in listed - launched)  # more sizes would reach these too


def test_links_follow_the_choice_of_kernels(request, monkeypatch):
    network = Network(quantize_model(float_model("llama", "cpu", torch.bfloat16)), 64, 1, None)
    gpu, batch = request.getfixturevalue("gpu"), Batch(torch.zeros(2).int(), torch.zeros(2, 1).int())
    for choice in ("auto", "multistage", "auto"):
        monkeypatch.setenv("DQGEMM_KERNELS", choice)
        clear_plans()
        network.hidden_states(torch.empty(2, 128, dtype=network.dtype), batch)
        assert any("linked" in each.kernel.entry for each in gpu.launches()) == (choice == "auto")


@pytest.mark.parametrize(
    ("name", "width", "kernels"),
    [
        ("llama", 256, "resident attention resident resident resident"),
        ("mixtral", 128, "resident attention resident route stream resident"),
        ("llama", 192, "norm stream attention linked linked linked"),
    ],
)
def test_a_lone_token_takes_the_resident_kernel_for_all_layers_or_none(request, name, width, kernels):
    network = Network(quantize_model(float_model(name, "cpu", torch.bfloat16, intermediate_size=width)), 64, 1, None)
    gpu = request.getfixturevalue("gpu")
    network.hidden_states(
        torch.empty(1, 128, dtype=network.dtype), Batch(torch.zeros(1).int(), torch.zeros(1, 1).int())
    )
    launched = [re.split("[_:]", each.kernel.entry.split("<")[0])[-1] for each in gpu.launches()]
    assert " ".join(launched).startswith(kernels)
    assert ("resident" in kernels) == any("resident" in kernel.entry for kernel in network.kernels(gpu.device))
