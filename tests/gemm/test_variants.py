"""Every tile, encoding, split and epilogue on the GPU, whether or not the planner would pick it for the shape.

Each tile meets every format, and each encoding every family. DQGEMM_TEST_ALL=1 tries all the pairs.
"""

import os

import pytest
import torch
from kernel_checks import DEFAULT, ENCODINGS, FP4_ENCODINGS, fp8, name, random_weight, run_and_check

import dqgemm
from dqgemm.gemm import cuda
from dqgemm.gemm.activations import ACTIVATIONS
from dqgemm.gemm.cuda.plan import candidates, tiles_for
from dqgemm.gemm.cuda.problem import Gemm
from dqgemm.quant import dequantize
from dqgemm.runtime import clear_plans, device_facts, typical_device

pytestmark = pytest.mark.gpu


def all_tiles(encoding):
    hopper = typical_device("sm_90a")
    return [*tiles_for(encoding, hopper, multistage=False), *tiles_for(encoding, hopper, multistage=True)]


def variants():
    pairs = [(tile, encoding) for encoding in ENCODINGS for tile in all_tiles(encoding)]
    if os.environ.get("DQGEMM_TEST_ALL"):
        return pairs
    chosen = [(tile, encoding) for encoding in (DEFAULT, fp8(), *FP4_ENCODINGS[::2]) for tile in all_tiles(encoding)]
    for family in ("stream", "persistent", "multistage"):
        for i, encoding in enumerate(ENCODINGS):
            tiles = [tile for tile in all_tiles(encoding) if tile.family == family]
            chosen.append((tiles[(i + i // len(tiles)) % len(tiles)], encoding))
    chosen += {tile: (tile, encoding) for tile, encoding in pairs}.values()
    return list(dict.fromkeys(chosen))


@pytest.fixture
def check_plans(monkeypatch):
    """Checks each plan that the planner could make of a tile for a shape, and returns how many there were."""

    def check(tile, encoding, n, k, tokens, activation=None, extras=True):
        packed = random_weight(n, k, encoding)
        gemm = Gemm(packed.format, encoding.input, tokens, activation, aligned_output=n % 8 == 0)
        plans = [plan for plan in candidates(gemm, device_facts(0), tile.family == "multistage") if plan.tile == tile]
        rounds_weights = not (tile.scale_sums or encoding.codec.scales_exactly) and encoding.codec.record_span > 0
        for plan in plans:
            monkeypatch.setattr(cuda.backend, "plan", lambda *_, plan=plan: plan)
            clear_plans()
            run_and_check(
                dqgemm.linear, packed, tokens, encoding.input, activation, extras, rounds_weights=rounds_weights
            )
        return len(plans)

    yield check
    clear_plans()


def skip_if_absent(tile, encoding):
    if tile not in tiles_for(encoding, device_facts(0), tile.family == "multistage"):
        pytest.skip("this GPU cannot run the tile")


@pytest.mark.parametrize(("tile", "encoding"), variants(), ids=name)
def test_variant(check_plans, tile, encoding):
    skip_if_absent(tile, encoding)
    long_k = 64 * (19 * tile.chunks - 1)  # laps every ring, and ends inside a step
    assert check_plans(tile, encoding, 2 * tile.rows + 72, long_k, 2 * tile.tokens - 1)
    assert check_plans(tile, encoding, 8, 40, 1, extras=False)


@pytest.mark.parametrize("tile", [tile for tile in all_tiles(DEFAULT) if tile.family != "persistent"], ids=name)
def test_odd_width(check_plans, tile):
    skip_if_absent(tile, DEFAULT)
    assert check_plans(tile, DEFAULT, tile.rows + 3, 1000, 2 * tile.tokens - 1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tile", all_tiles(DEFAULT), ids=name)
def test_activation(check_plans, tile, activation):
    skip_if_absent(tile, DEFAULT)
    pairs_panels = tile.team_rows == 128 if tile.family == "persistent" else tile.rows % 128 == 0
    tried = check_plans(tile, DEFAULT, 2 * 320, 576, 2 * tile.tokens - 1, activation)
    assert bool(tried) == (pairs_panels or not ACTIVATIONS[activation].gated)


@pytest.mark.parametrize("tokens", [64, 129, 160, 161, 200, 700, 1024, 2111])
@pytest.mark.parametrize("tile", [tile for tile in all_tiles(DEFAULT) if tile.family == "persistent"], ids=name)
def test_persistent_waves_and_tails(check_plans, tile, tokens):
    skip_if_absent(tile, DEFAULT)
    for n in (3584, 6144, 18944 + 8):
        assert check_plans(tile, DEFAULT, n, 192, tokens, extras=n != 6144)


@pytest.mark.parametrize("encoding", [*ENCODINGS[:-4:5], *FP4_ENCODINGS], ids=name)
def test_dequantize_rounds_once(encoding):
    for act_order in {False, encoding.codec.name == "int" and encoding.codec.record_span > 0}:
        packed = random_weight(131, 333, encoding, act_order)
        assert torch.equal(cuda.dequantize(packed, encoding.input), dequantize(packed).to(encoding.input))
