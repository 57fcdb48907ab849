"""Random operands for the GPU kernels, and an element-by-element judge of their results."""

import itertools
import math

import torch

from dqgemm.gemm.activations import ACTIVATIONS, activate, output_width
from dqgemm.gemm.cuda.tiles import Encoding
from dqgemm.quant import QuantizedWeight, dequantize, prepack
from tests.gemm.reference import reference_linear

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
ENCODINGS = [
    Encoding(*fields)
    for fields in itertools.product((BF16, F16), (4, 8), (BF16, F16, F32), (True, False), (128, 64, 32, 0))
]
DEFAULT = ENCODINGS[0]


def name(value):
    return "-".join(str(field).removeprefix("torch.") for field in value)


def random_weight(n, k, encoding=DEFAULT, act_order=False, device="cuda", magnitude=1.0):
    """Every code, zero point and sign of scale occurs; outputs are of about `magnitude`."""
    _, bits, scale_dtype, has_zeros, span = encoding
    groups = math.ceil(k / span) if span else 1
    codes = torch.randint(2**bits, (n, k), dtype=torch.uint8, device=device)
    signs = torch.randint(2, (n, groups), device=device) * 2 - 1
    scales = (torch.rand(n, groups, device=device) + 0.5) * signs * (3 * magnitude / 2**bits / k**0.5)
    zeros = torch.randint(2**bits, (n, groups), dtype=torch.uint8, device=device) if has_zeros else None
    g_idx = (torch.randperm(k, device=device) // span).int() if act_order else None
    return prepack(QuantizedWeight(codes, scales.to(scale_dtype), zeros, bits, span or -1, g_idx))


def in_poison(rows, columns, dtype, margin=8):
    """A view with NaN in it and all around it, and the buffer it lies in."""
    buffer = torch.full((rows + 2, columns + 2 * margin), math.nan, dtype=dtype, device="cuda")
    return buffer[1:-1, margin : margin + columns], buffer


def random_in_poison(rows, columns, dtype, margin=8):
    return in_poison(rows, columns, dtype, margin)[0].normal_()


def assert_right(out, x, packed, bias=None, activation=None, residual=None, rounds_weights=True):
    """Allows one rounding of the result, float32 sums, and if `rounds_weights` one rounding of each weight."""
    roundoff = torch.finfo(x.dtype).eps / 2
    weight, inputs = dequantize(packed).double(), x.double()
    error = 2.0**-19 * (inputs.abs() @ weight.abs().T)
    if rounds_weights:  # independent errors, each of at most `roundoff`: this is over seven standard deviations
        error += 3 * roundoff * (inputs.square() @ weight.square().T).sqrt()
    if activation is not None:
        sums = reference_linear(x, packed, bias)
        error = error + 2.0**-20 * sums.abs()
        if ACTIVATIONS[activation].gated:
            (gate, up), (gate_error, up_error) = sums.chunk(2, -1), error.chunk(2, -1)
            slack = activate(gate, ACTIVATIONS[activation].function).abs() * up_error
            error = 1.2 * gate_error * (up.abs() + up_error) + slack
        else:
            error = 1.2 * error  # no activation is steeper
    expected = reference_linear(x, packed, bias, activation, residual)
    smallest = torch.finfo(x.dtype).smallest_normal
    allowed = 1.01 * (error + roundoff * expected.abs().clamp(min=smallest))
    wrong = ~((out.double() - expected).abs() <= allowed)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} wrong, first at {wrong.nonzero()[:4].tolist()}: "
        f"{out[wrong][:4].tolist()} for {expected[wrong][:4].tolist()}"
    )


def run_and_check(linear, packed, tokens, dtype, activation=None, extras=True, margin=8, rounds_weights=True):
    """Runs `linear` between poisoned margins, with a bias and a residual if `extras`. It must repeat bit for bit."""
    n, k = packed.format[:2]
    width = output_width(n, activation)
    x = random_in_poison(tokens, k, dtype, margin)
    bias = torch.randn(n, device="cuda").to((dtype, F32, F16, BF16)[tokens % 4]) if extras else None
    residual = random_in_poison(tokens, width, dtype, 2 * margin) if extras else None
    out, around = in_poison(tokens, width, dtype, margin)
    linear(x, packed, bias, activation=activation, residual=residual, out=out)
    assert_right(out, x, packed, bias, activation, residual, rounds_weights)
    assert around.isnan().sum() == around.numel() - out.numel()
    again = in_poison(tokens, width, dtype, margin)[0]
    assert torch.equal(linear(x, packed, bias, activation=activation, residual=residual, out=again), out)
