"""Random operands for the GPU kernels, and an element-by-element judge of their results."""

import itertools
import math
from dataclasses import astuple
from functools import partial

import torch

from bench.rounding import rounded_inputs
from dqgemm.gemm.activations import ACTIVATIONS, activate, output_width
from dqgemm.gemm.cuda.problem import Encoding
from dqgemm.gemm.cuda.tile import Tile
from dqgemm.quant import QuantizedWeight, dequantize, prepack
from dqgemm.quant.formats import Fp8, Integer, Mxfp4, Nvfp4
from tests.gemm.reference import reference_linear
from tests.shared_memory import poison_shared_memory

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3 = torch.float8_e4m3fn
SPANS = (128, 64, 32, 0)


def integer(dtype=BF16, bits=4, scale_dtype=BF16, has_zeros=True, span=128):
    return Encoding.of(Integer(bits, scale_dtype, has_zeros, span), dtype)


def fp8(dtype=BF16, scale_dtype=F32, span=128):
    return Encoding.of(Fp8(8, scale_dtype, False, span), dtype)


def fp4(kind, dtype=BF16):
    return Encoding.of(kind(4, BF16, False, 64), dtype)


INTEGER_ENCODINGS = [
    integer(*fields) for fields in itertools.product((BF16, F16), (4, 8), (BF16, F16, F32), (True, False), SPANS)
]
FP8_ENCODINGS = [fp8(*fields) for fields in itertools.product((BF16, F16), (BF16, F16, F32), SPANS)]
FP4_ENCODINGS = [fp4(kind, dtype) for kind in (Mxfp4, Nvfp4) for dtype in (BF16, F16)]
ENCODINGS = [*INTEGER_ENCODINGS, *FP8_ENCODINGS, *FP4_ENCODINGS]
DEFAULT = integer()
BYTE_ENCODINGS = [Encoding.of(e.codec, e.output, dtype) for e in ENCODINGS for dtype in e.codec.byte_types]


def name(value):
    if isinstance(value, Tile):
        fields = (value.family, *astuple(value))
    else:
        fields = (*dict.fromkeys((value.input, value.output)), value.codec.name, *astuple(value.codec))
    return "-".join(str(field).removeprefix("torch.") for field in fields)


def random_weight(n, k, encoding=DEFAULT, act_order=False, device="cuda", magnitude=1.0):
    """Every code and zero point occurs, and every sign of scale that is allowed; outputs are of about `magnitude`."""
    codec = encoding.codec
    bits, span = codec.bits, codec.scale_span
    shape, global_scales = (n, math.ceil(k / span) if span else 1), None
    codes = torch.randint(2**bits, (n, k), dtype=torch.uint8, device=device)
    if isinstance(codec, Fp8):
        codes -= (codes & 0x7F == 0x7F).to(torch.uint8)  # the two NaNs
    code_size = {"int": 2**bits / 3, "fp8": 100}.get(codec.name, 3)
    step, sizes = magnitude / code_size / k**0.5, torch.rand(shape, device=device)
    if isinstance(codec, Mxfp4):
        scales = (4 * sizes - 3 + math.log2(step)).round().exp2()
    elif isinstance(codec, Nvfp4):
        scales = (sizes * 127).to(torch.uint8).view(torch.float8_e4m3fn).float()
        global_scales = (torch.rand(n, dtype=torch.float64, device=device) + 0.5) * (step / 100)
    else:
        scales = (sizes + 0.5) * (torch.randint(2, shape, device=device) * 2 - 1) * step
    zeros = torch.randint(2**bits, shape, dtype=torch.uint8, device=device) if codec.has_zeros else None
    g_idx = (torch.randperm(k, device=device) // span).int() if act_order else None
    fields = (codes, scales.to(codec.scale_dtype), zeros, bits, span or -1, g_idx)
    return prepack(QuantizedWeight(*fields, weight_type=codec.name, global_scales=global_scales))


def in_poison(rows, columns, dtype, margin=8):
    """A view with NaN in it and all around it, and the buffer it lies in."""
    buffer = torch.full((rows + 2, columns + 2 * margin), math.nan, dtype=dtype, device="cuda")
    return buffer[1:-1, margin : margin + columns], buffer


def random_in_poison(rows, columns, dtype, margin=8):
    return in_poison(rows, columns, dtype, margin)[0].normal_()


def in_stored_order(change, x, packed):
    """change(x), as it comes out if x's columns are first put in an act-order weight's order."""
    if packed.columns is None:
        return change(x)
    columns = packed.columns.long()
    changed = change(x[:, columns] * (columns >= 0))
    return changed.new_zeros(x.shape).index_copy(1, columns[columns >= 0], changed[:, columns >= 0])


def assert_right(out, x, packed, bias=None, activation=None, residual=None, rounds_weights=True, rounded_to=None):
    """Allows one rounding of the result, float32 sums, and if `rounds_weights` one rounding of each weight.

    With `rounded_to`, the reference rounds x to the same 8-bit values, and the weights are exact.
    """
    roundoff, smallest = torch.finfo(out.dtype).eps / 2, torch.finfo(out.dtype).smallest_normal
    if rounded_to:
        x, rounds_weights = in_stored_order(partial(rounded_inputs, dtype=rounded_to), x, packed), False
    weight, inputs = dequantize(packed).double(), x.double()
    error = 2.0**-19 * (inputs.abs() @ weight.abs().T)
    if rounded_to == E4M3:  # within a group, the tensor core cuts each term to 13 bits below the largest sum
        error += 2.0**-7 * (inputs.square() @ weight.square().T).sqrt()
    if rounds_weights:  # independent errors, each of at most `roundoff`: this is over seven standard deviations
        error += 3 * roundoff * (inputs.square() @ weight.square().T).sqrt()
    if activation is not None:
        sums = reference_linear(x, packed, bias)
        error = error + 2.0**-20 * sums.abs()
        if ACTIVATIONS[activation].gated:
            (gate, up), (gate_error, up_error) = sums.chunk(2, -1), error.chunk(2, -1)
            slack = activate(gate, ACTIVATIONS[activation].function).abs() * up_error
            error = 1.2 * gate_error * (up.abs() + up_error) + slack
        elif activation == "relu2":
            error = error * (2 * sums.abs() + error)
        else:
            error = 1.2 * error  # none of the others is steeper
    expected = reference_linear(x, packed, bias, activation, residual)
    allowed = 1.01 * (error + roundoff * expected.abs().clamp(min=smallest))
    wrong = ~((out.double() - expected).abs() <= allowed)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} wrong, first at {wrong.nonzero()[:4].tolist()}: "
        f"{out[wrong][:4].tolist()} for {expected[wrong][:4].tolist()}"
    )


def run_and_check(linear, packed, tokens, dtype, activation=None, extras=True, margin=8, **rounding):
    """Runs `linear` between poisoned margins, with a bias and a residual if `extras`. It must repeat bit for bit."""
    n, k = packed.format[:2]
    width = output_width(n, activation)
    x = random_in_poison(tokens, k, dtype, margin)
    bias = torch.randn(n, device="cuda").to((dtype, F32, F16, BF16)[tokens % 4]) if extras else None
    residual = random_in_poison(tokens, width, dtype, 2 * margin) if extras else None
    out, around = in_poison(tokens, width, dtype, margin)
    poison_shared_memory()
    linear(x, packed, bias, activation=activation, residual=residual, out=out)
    assert_right(out, x, packed, bias, activation, residual, **rounding)
    assert around.isnan().sum() == around.numel() - out.numel()
    again = in_poison(tokens, width, dtype, margin)[0]
    assert torch.equal(linear(x, packed, bias, activation=activation, residual=residual, out=again), out)
