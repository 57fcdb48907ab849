"""What `input_bits=8` decides without a GPU: which formats are rounded where, and that layers keep the setting."""

import copy
import itertools
import pickle

import pytest
import torch
from kernel_checks import BF16, E4M3

import dqgemm
from dqgemm.experts.cuda import MixtureFormat, _format_kernels
from dqgemm.gemm.activations import PLAIN_GATE
from dqgemm.gemm.cuda.plan import plan_experts
from dqgemm.gemm.cuda.problem import Gemm
from dqgemm.gemm.cuda.rounding import rounded_if_faster, rounding_kernel
from dqgemm.quant import empty_packed
from dqgemm.runtime import typical_device

ARCHS = ("sm_80", "sm_89", "sm_90a")
INT8 = torch.int8
# The table in docs/api.md: weight type, bits, group size and symmetry; and what each of ARCHS rounds to.
DOCUMENTED = {
    ("int", 4, 128, False): (INT8, E4M3, E4M3),
    ("int", 4, 64, False): (None, None, E4M3),
    ("int", 4, 32, False): (None, None, None),
    ("int", 8, -1, True): (INT8, INT8, None),
    ("int", 8, 128, False): (None, None, None),
    ("fp8", 8, -1, True): (None, E4M3, E4M3),
}


def weight_format(n, k, weight_type, *scheme):
    return empty_packed(n, k, *scheme, BF16, "meta", weight_type=weight_type).format


@pytest.mark.parametrize(("scheme", "expected"), DOCUMENTED.items(), ids=str)
def test_formats_are_rounded_as_documented(scheme, expected):
    gemm = Gemm(weight_format(6144, 4096, *scheme), BF16, 1024)
    assert tuple(rounded_if_faster((gemm,), typical_device(arch))[0].rounded_to for arch in ARCHS) == expected


@pytest.mark.parametrize("arch", ARCHS)
def test_experts_of_any_two_formats_have_plans_whose_kernels_are_listed(arch):
    device, rounded = typical_device(arch), 0
    for first, second in itertools.product(DOCUMENTED, repeat=2):
        formats = weight_format(8 * 2816, 2176, *first), weight_format(8 * 2176, 1408, *second)
        mixture = MixtureFormat(*formats, 8, "swiglu", PLAIN_GATE, (BF16, BF16), False, 8)
        gemms = rounded_if_faster(mixture.gemms(BF16, 16384), device)
        needed = [plan.kernel(gemm) for gemm, plan in zip(gemms, plan_experts(*gemms, device), strict=True)]
        if any(gemm.rounded_to for gemm in gemms):
            needed += [rounding_kernel(BF16, gemm.rounded_to) for gemm in gemms]
            rounded += 1
        assert set(needed) <= set(_format_kernels(mixture, BF16, device, False))
    assert rounded


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_copies_and_exported_programs_keep_input_bits(kind):
    x = torch.randn(4, 64)
    if kind == "linear":
        layer, inputs = dqgemm.QuantLinear.from_float(torch.nn.Linear(64, 64), input_bits=8), (x,)
    else:
        layer = dqgemm.QuantExperts.from_float(torch.randn(2, 128, 64), torch.randn(2, 64, 64), input_bits=8)
        inputs = x, torch.zeros(4, 1, dtype=torch.long), torch.ones(4, 1)
    layer.load_state_dict(layer.state_dict())
    for other in (layer, copy.deepcopy(layer).to(BF16), pickle.loads(pickle.dumps(layer))):
        assert other.input_bits == 8
    (call,) = (node for node in torch.export.export(layer, inputs).graph.nodes if "dqgemm" in str(node.target))
    assert call.args[-1] == 8
