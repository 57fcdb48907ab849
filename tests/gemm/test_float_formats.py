"""FP8, MXFP4 and NVFP4 on the GPU, where their decoding could go wrong: every code, and scales at their extremes."""

import pytest
import torch
from kernel_checks import (
    BF16,
    F16,
    F32,
    FP4_ENCODINGS,
    assert_right,
    fp4,
    fp8,
    name,
    random_weight,
    run_and_check,
)

import dqgemm
from dqgemm.quant import QuantizedWeight, dequantize, join, prepack
from dqgemm.quant.formats import Mxfp4, Nvfp4

pytestmark = pytest.mark.gpu
ENCODINGS = [*FP4_ENCODINGS, fp8(BF16), fp8(F16), fp8(BF16, span=0), fp8(F16, span=0)]
TOKENS = (1, 40, 700)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=name)
def test_each_weight_is_rounded_once(family, encoding):
    """An identity matrix reads the weights back, so no error can hide in a sum."""
    packed = random_weight(200, 704, encoding, magnitude=1000)  # a subnormal result would be rounded a second time
    exact, eye = dequantize(packed).T, torch.eye(704, device="cuda", dtype=encoding.input)
    info = torch.finfo(encoding.input)
    for tokens in TOKENS:
        error = (dqgemm.linear(eye[:tokens], packed) - exact[:tokens]).abs()
        assert (error <= 1.02 * info.eps / 2 * exact[:tokens].abs().clamp(min=info.smallest_normal)).all()


@pytest.mark.parametrize("encoding", ENCODINGS, ids=name)
def test_any_shape_and_epilogue(family, encoding):
    for n, k, activation in (
        (2, 1, None),
        (70, 33, "relu2"),
        (2880, 2880, None),
        (1024, 1000, "swiglu"),
        (200, 96, "geglu"),
    ):
        packed = random_weight(n, k, encoding)
        for tokens in TOKENS:
            run_and_check(dqgemm.linear, packed, tokens, encoding.input, activation)


@pytest.mark.parametrize("magnitude", [1e-8, 1e8])
@pytest.mark.parametrize("encoding", [fp4(Mxfp4, F16), fp4(Nvfp4, F16), fp8(F16, F32)], ids=name)
def test_float16_holds_weights_outside_its_range(family, encoding, magnitude):
    packed = random_weight(256, 512, encoding, magnitude=magnitude)
    for tokens in TOKENS:
        x = torch.randn(tokens, 512, device="cuda", dtype=F16) * (2e-5 if magnitude > 1 else 1e4)
        assert_right(dqgemm.linear(x, packed), x, packed)


@pytest.mark.parametrize("magnitude", [1e-30, 1e30])
@pytest.mark.parametrize("encoding", [fp4(Mxfp4), fp4(Nvfp4), fp8()], ids=name)
def test_bfloat16_holds_extreme_scales(family, encoding, magnitude):
    packed = random_weight(256, 512, encoding, magnitude=magnitude)
    for tokens in TOKENS:
        x = torch.randn(tokens, 512, device="cuda", dtype=BF16)
        assert_right(dqgemm.linear(x, packed), x, packed)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=name)
def test_joined_layers_keep_their_own_scales(family, encoding):
    packed = join([random_weight(n, 256, encoding, magnitude=size) for n, size in ((100, 8), (28, 1 / 8), (64, 1))])
    for tokens in TOKENS:
        run_and_check(dqgemm.linear, packed, tokens, encoding.input, extras=False)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_group_of_zeros_may_have_the_least_mxfp4_scale(family, dtype):
    codes = torch.randint(16, (128, 256), dtype=torch.uint8, device="cuda")
    scales = torch.randint(120, 124, (128, 8), dtype=torch.uint8, device="cuda")
    codes[:, 32:64], scales[:, 1], scales[5] = 0, 0, 0
    packed = prepack(QuantizedWeight(codes, scales, None, 4, 32, weight_type="mxfp4"))
    for tokens in TOKENS:
        x = torch.randn(tokens, 256, device="cuda", dtype=dtype)
        out = dqgemm.linear(x, packed)
        assert (out[:, 5].float().abs() < 1e-30).all()
        assert_right(out[:, 6:], x, dqgemm.quant.slice_rows(packed, 6, 128))


@pytest.mark.parametrize("encoding", ENCODINGS[::3], ids=name)
def test_batch_invariant(family, encoding):
    packed, x = random_weight(1024, 2048, encoding), torch.randn(700, 2048, device="cuda", dtype=encoding.input)
    whole = dqgemm.linear(x, packed, batch_invariant=True)
    assert_right(whole, x, packed)
    for tokens in (1, 40):
        assert torch.equal(dqgemm.linear(x[:tokens], packed, batch_invariant=True), whole[:tokens])
