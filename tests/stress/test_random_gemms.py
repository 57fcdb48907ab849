"""Seeded random shapes and options, as the planner runs them. tests/attention/test_sweep.py does so for attention."""

import random
from functools import partial

import pytest
from kernel_checks import BF16, DEFAULT, E4M3, F16, fp4, fp8, integer, random_weight, run_and_check

import dqgemm
from dqgemm.gemm.activations import ACTIVATIONS
from dqgemm.quant.formats import Mxfp4, Nvfp4

pytestmark = pytest.mark.gpu
# Few, since each needs its own kernels.
ENCODINGS = [
    DEFAULT,
    integer(F16, 4, F16, False, 128),
    integer(BF16, 8, BF16, False, 0),
    integer(BF16, 4, BF16, False, 32),
    fp8(),
    fp4(Mxfp4),
    fp4(Nvfp4, F16),
]


@pytest.mark.parametrize("seed", range(14))
def test_random_shapes_and_options(seed, family):
    sweep(random.Random(seed), ENCODINGS[seed % len(ENCODINGS)], dqgemm.linear)


@pytest.mark.parametrize("seed", range(2))
def test_random_shapes_and_options_with_8_bit_activations(seed, rounded_to):
    sweep(random.Random(100 + seed), ENCODINGS[seed], partial(dqgemm.linear, input_bits=8), rounded_to=rounded_to)


def test_random_shapes_and_options_with_mxfp4_and_8_bit_activations(family, force_rounding):
    sweep(random.Random(200), fp4(Mxfp4), partial(dqgemm.linear, input_bits=8), rounded_to=force_rounding(E4M3))


def sweep(draw, encoding, linear, **rounding):
    can_reorder = encoding.codec.name == "int" and encoding.codec.record_span > 0

    def size(largest):
        spread = round(largest ** draw.random())
        return draw.choice([spread, -(-spread // 8) * 8, -(-spread // 64) * 64])

    for _ in range(25):
        activation = draw.choice([None, None, None, *ACTIVATIONS])
        gated = activation is not None and ACTIVATIONS[activation].gated
        n, k, act_order = size(5000) << gated, size(9000), can_reorder and draw.random() < 0.2
        packed = random_weight(n, k, encoding, act_order)
        for _ in range(4):
            case = {"tokens": size(1500), "extras": draw.random() < 0.5, "margin": draw.choice([8, 8, 8, 1, 4])}
            try:
                run_and_check(linear, packed, dtype=encoding.input, activation=activation, **case, **rounding)
            except AssertionError as error:
                raise AssertionError(f"{n=} {k=} {act_order=} {activation=} {case}: {error}") from None
