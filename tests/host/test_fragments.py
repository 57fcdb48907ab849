"""The formats' own headers, run on the host, turn what `prepack` writes into what the tensor cores expect.

CuTe's description of the instructions' registers says where each weight belongs.
"""

import ctypes
from dataclasses import replace

import pytest
import torch
from kernel_checks import BF16, BYTE_ENCODINGS, DEFAULT, ENCODINGS, F16, FP4_ENCODINGS, fp4, fp8, random_weight

from dqgemm.quant import QuantizedWeight, dequantize, prepack, unpack
from dqgemm.quant.formats import Mxfp4

ROWS, COLUMNS = 128, 256
SCALINGS = ("kWeights", "kSums")
CASES = [(encoding, how) for encoding in ENCODINGS for how in SCALINGS]
INSTRUCTIONS = [
    f"{shape}.{dtype}" for shape in ("mma.m16n8k16", "wgmma.m64n8k16", "wgmma.m64n256k16") for dtype in ("f16", "bf16")
]


def over_a_panel(fragment):
    """The rows and columns of [128 threads, values]: one wgmma, or four warps' mma.sync on consecutive strips."""
    rows, columns = torch.tensor(fragment).unbind(-1)
    if len(rows) == 32:
        return torch.cat([rows + 16 * strip for strip in range(4)]), columns.repeat(4, 1)
    return rows, columns


class Weight(ctypes.Structure):
    _fields_ = [(field, ctypes.c_void_p) for field in ("words", "records", "exponent")] + [
        (field, ctypes.c_int) for field in ("panels", "chunks", "records_per_panel")
    ]


def host_weight(packed):
    format, pointers = packed.format, (tensor.data_ptr() for tensor in (packed.words, packed.records, packed.exponent))
    return ctypes.byref(Weight(*pointers, format.panels, format.stored_columns // 64, format.records_per_panel))


@pytest.fixture(scope="module")
def library(load_library, tmp_path_factory):
    """Its `run` decodes one of CASES, and its `run_bytes` one of BYTE_ENCODINGS."""
    headers = dict.fromkeys(["decode_weights.h", *(encoding.codec.header for encoding in ENCODINGS)])
    decoders = ", ".join(f"decode<{encoding.cpp_type}, dq::Scaling::{how}>" for encoding, how in CASES)
    byte_decoders = ", ".join(f"decode_bytes<{encoding.cpp_type}>" for encoding in BYTE_ENCODINGS)
    source = tmp_path_factory.mktemp("formats") / "formats.cpp"
    source.write_text(
        "".join(f'#include "{header}"\n' for header in headers)
        + f"constexpr void (*kDecoders[])(const Weight&, double*) = {{{decoders}}};\n"
        + f"constexpr void (*kBytes[])(const Weight&, const double*, double*) = {{{byte_decoders}}};\n"
        + 'extern "C" void run(int index, const Weight* weight, double* out) { kDecoders[index](*weight, out); }\n'
        + 'extern "C" void run_bytes(int i, const Weight* w, double* table, double* to) { kBytes[i](*w, table, to); }\n'
    )
    return load_library(source)


@pytest.fixture(scope="module")
def decode(library, instructions):
    """The float64 weight that a kernel of this encoding multiplies by."""

    def decode(packed, encoding, how, instruction=INSTRUCTIONS[0]):
        panels, steps = packed.format.panels, packed.format.stored_columns // 16
        registers = torch.empty(panels, steps, 128, 8, dtype=torch.float64)
        library.run(CASES.index((encoding, how)), host_weight(packed), ctypes.c_void_p(registers.data_ptr()))
        rows, columns = over_a_panel(instructions[instruction]["a"])
        tiles = registers.new_full((panels, steps, 64, 16), torch.nan)
        tiles[:, :, rows, columns] = registers
        return tiles.transpose(1, 2).reshape(64 * panels, 16 * steps)

    return decode


def assert_decodes(decode, packed, encoding, how, **options):
    """Only scaling a weight may round it. In float16, one that is 2 ** 14 times below the largest has fewer digits."""
    exact, got = dequantize(packed).double(), decode(packed, encoding, how, **options)
    rounds = how == "kWeights" and encoding.codec.record_span and not encoding.codec.scales_exactly
    roundoff = 1.02 * torch.finfo(encoding.mma).eps / 2 if rounds else 2.0**-22
    least = 2.0**-14 * exact.abs().max() if rounds and encoding.mma == F16 else 0
    assert ((got - exact).abs() <= roundoff * exact.abs().clamp(min=least)).all()


@pytest.mark.parametrize("how", SCALINGS)
def test_every_encoding_decodes_to_its_weight(decode, how):
    for encoding in ENCODINGS:
        assert_decodes(decode, random_weight(ROWS, COLUMNS, encoding, device="cpu"), encoding, how)


@pytest.mark.parametrize("instruction", INSTRUCTIONS)
def test_every_instruction_takes_the_same_fragments(decode, instruction):
    packed = random_weight(ROWS, COLUMNS, device="cpu")
    assert_decodes(decode, packed, DEFAULT, "kSums", instruction=instruction)


@pytest.fixture(scope="module")
def decode_bytes(library, instructions):
    """The same beside 8-bit activations, whose columns are shuffled."""

    def decode(packed, encoding, instruction="wgmma.m64n8k32.e4m3"):
        rows, places = over_a_panel(instructions[instruction]["a"])
        columns = places // 16 * 16 + places % 16 // 4 * 2 + torch.tensor([0, 8, 1, 9])[places % 4]
        operand = torch.float8_e5m2 if isinstance(encoding.codec, Mxfp4) else encoding.mma
        values = torch.arange(256, dtype=torch.uint8).view(operand).double()
        registers = torch.empty(ROWS // 64, COLUMNS // 32, 128, 16, dtype=torch.float64)
        pointers = (ctypes.c_void_p(each.data_ptr()) for each in (values, registers))
        library.run_bytes(BYTE_ENCODINGS.index(encoding), host_weight(packed), *pointers)
        tiles = registers.new_full((*registers.shape[:2], 64, 32), torch.nan)
        tiles[:, :, rows, columns] = registers
        return tiles.transpose(1, 2).reshape(ROWS, COLUMNS).float()

    return decode


@pytest.mark.parametrize("instruction", ["mma.m16n8k32.s8", "wgmma.m64n8k32.e4m3"])
def test_8_bit_fragments_are_exact_in_the_activations_order(decode_bytes, instruction):
    for encoding in BYTE_ENCODINGS:
        packed = random_weight(ROWS, COLUMNS, encoding, device="cpu")
        assert torch.equal(decode_bytes(packed, encoding, instruction), dequantize(packed))


@pytest.mark.parametrize("binades", [16, 130])
def test_8_bit_mxfp4_is_exact_near_the_largest_scale_of_its_128_columns(decode_bytes, binades):
    """Each row's 128 columns have a size of their own. Far below it, a weight is cut off at 2 ** -17 of that scale."""
    encoding = next(encoding for encoding in BYTE_ENCODINGS if isinstance(encoding.codec, Mxfp4))
    weight = unpack(random_weight(ROWS, COLUMNS, encoding, device="cpu"))
    sizes = torch.randint(-127, 120, (ROWS, COLUMNS // 128, 1))
    exponents = (sizes - torch.randint(binades + 1, (ROWS, COLUMNS // 128, 4))).clamp(min=-127)
    packed = prepack(replace(weight, scales=exponents.flatten(1).double().exp2().float()))
    error = (decode_bytes(packed, encoding).double() - dequantize(packed)).unflatten(1, (-1, 4, 32)).abs().amax(3)
    largest = exponents.amax(2, keepdim=True)
    assert not error[largest - exponents <= 16].any()
    assert (error <= (largest - 17).double().exp2()).all()


def test_scales_far_outside_the_range_of_float16(decode):
    for encoding in (*FP4_ENCODINGS, fp8(F16), fp8(BF16)):
        for magnitude in (1e-25, 1e-8, 1e8, 1e25):
            packed = random_weight(64, 128, encoding, device="cpu", magnitude=magnitude)
            assert_decodes(decode, packed, encoding, "kWeights")


@pytest.mark.parametrize(("dtype", "binades"), [(F16, 20), (BF16, 100)], ids=str)
def test_groups_of_very_different_sizes(decode, dtype, binades):
    encoding = fp4(Mxfp4, dtype)
    weight = unpack(random_weight(64, 128, encoding, device="cpu"))
    scales = torch.randint(-binades, 1, weight.scales.shape).float().exp2()
    assert_decodes(decode, prepack(replace(weight, scales=scales)), encoding, "kWeights")


@pytest.mark.parametrize("operand", ["a", "c"])
@pytest.mark.parametrize("instruction", INSTRUCTIONS)
def test_one_pair_of_a_record_serves_a_threads_weights_and_sums(instructions, instruction, operand):
    rows, _ = over_a_panel(instructions[instruction][operand])
    labels = torch.arange(64)[:, None]
    weight = QuantizedWeight(torch.zeros(64, 64, dtype=torch.uint8), labels.half(), labels, 8, -1)
    record = prepack(weight).records[0, 0]
    threads, values = torch.arange(128)[:, None], torch.arange(rows.shape[1])
    for table in (record[:128].view(torch.float16), record[128:]):
        assert torch.equal(table.view(32, 2)[threads // 4, values // 2 % 2].long(), rows)
