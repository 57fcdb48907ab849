"""Experts with many tokens each, on Hopper's persistent kernel."""

import pytest
import torch
from kernel_checks import DEFAULT, F16, fp4, fp8, name

from dqgemm.quant.formats import Nvfp4
from tests.experts.test_mixture import EXPERTS, KINDS, assert_right, random_mixture, routed

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("persistent_experts")]
SIZES = (600, 1100)  # several channel tiles, the last one ragged


@pytest.mark.parametrize("kind", [None, "weights-on-input", "no-gate"])
@pytest.mark.parametrize("encoding", [DEFAULT, fp8(), fp4(Nvfp4, F16)], ids=name)
def test_kinds_and_formats(kind, encoding):
    mixture = random_mixture("cuda", encoding, sizes=SIZES, **KINDS.get(kind, {}))
    for tokens in (161, 2500):
        assert_right(mixture, *routed(tokens, "cuda", encoding.input, SIZES[0]))


@pytest.mark.parametrize("counts", [(0, 0, 0, 0, 640), (1, 65, 0, 129, 193), (64, 128, 0, 0, 192), (0, 0, 0, 0, 0)])
def test_uneven_and_absent_experts(counts):
    x, _, weights = routed(320, "cuda", hidden=SIZES[0])
    index = torch.arange(EXPERTS + 1).repeat_interleave(torch.tensor([*counts, 640 - sum(counts)]))
    assert_right(random_mixture("cuda", sizes=SIZES), x, index[torch.randperm(640)].view(320, 2).cuda(), weights)
