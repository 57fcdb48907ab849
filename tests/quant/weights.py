"""Random quantized weights of every format, and their values by the definition."""

import math
from dataclasses import replace

import torch
from hypothesis import strategies as st

from dqgemm.quant import QuantizedWeight

FLOAT_SCHEMES = {"fp8": (8, 128), "mxfp4": (4, 32), "nvfp4": (4, 16)}  # bits, and the usual group size


def minifloat_values(exponent_bits, mantissa_bits):
    """The value of each code, by the definition of a float with a sign and subnormals, but no infinity."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    sizes = [((e > 0) + m / steps) * 2.0 ** (max(e, 1) - bias) for e in range(2**exponent_bits) for m in range(steps)]
    return torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64)


E2M1, E4M3 = minifloat_values(2, 1), minifloat_values(4, 3)
E4M3[127::128] = math.nan
CODE_VALUES = {"fp8": E4M3, "mxfp4": E2M1, "nvfp4": E2M1}


def random_weight(rows, columns, bits=4, group_size=32, *, zeros=True, dtype=torch.float16, g_idx=None, device="cpu"):
    groups = int(g_idx.max()) + 1 if g_idx is not None else 1 if group_size == -1 else -(-columns // group_size)
    return QuantizedWeight(
        torch.randint(2**bits, (rows, columns), dtype=torch.uint8).to(device),
        torch.randn(rows, groups).to(device, dtype),
        torch.randint(2**bits, (rows, groups)).to(device) if zeros else None,
        bits,
        group_size,
        None if g_idx is None else g_idx.to(device),
    )


def random_float_weight(weight_type, rows, columns, group_size=None, *, dtype=torch.float32, g_idx=None):
    """Any codes but NaN, and scales that make products with unit normal activations of order 1."""
    bits, group_size = FLOAT_SCHEMES[weight_type][0], group_size or FLOAT_SCHEMES[weight_type][1]
    groups = int(g_idx.max()) + 1 if g_idx is not None else 1 if group_size == -1 else -(-columns // group_size)
    codes, size, overall = torch.randint(2**bits, (rows, columns), dtype=torch.uint8), columns**-0.5, None
    if weight_type == "fp8":
        codes, scales = codes.masked_fill(codes % 128 == 127, 0), (torch.randn(rows, groups) * size / 100).to(dtype)
    elif weight_type == "mxfp4":
        scales = torch.randint(120, 127, (rows, groups), dtype=torch.uint8) + round(math.log2(size))
    else:
        scales, overall = torch.randint(127, (rows, groups), dtype=torch.uint8), torch.rand(rows) * size / 200
    return QuantizedWeight(codes, scales, None, bits, group_size, g_idx, weight_type=weight_type, global_scales=overall)


@st.composite
def weight_arguments(draw):
    """Keyword arguments of `random_weight`."""
    columns, group_size = draw(st.integers(1, 600)), draw(st.sampled_from([-1, 32, 64, 96, 128, 256]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    shuffled = torch.randperm(columns, generator=generator) // max(group_size, 48)
    uneven = torch.randint(draw(st.integers(1, 12)), (columns,), generator=generator)
    return {
        "rows": draw(st.integers(1, 200)),
        "columns": columns,
        "bits": draw(st.sampled_from([4, 8])),
        "group_size": group_size,
        "zeros": draw(st.booleans()),
        "dtype": draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32])),
        "g_idx": draw(st.sampled_from([None, None, shuffled, uneven])),
    }


@st.composite
def float_weight_arguments(draw):
    """Keyword arguments of `random_float_weight`."""
    weight_type, columns = draw(st.sampled_from(list(FLOAT_SCHEMES))), draw(st.integers(1, 400))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    uneven = torch.randint(draw(st.integers(1, 12)), (columns,), generator=generator)
    return {
        "weight_type": weight_type,
        "rows": draw(st.integers(1, 200)),
        "columns": columns,
        "group_size": draw(st.sampled_from([-1, 32, 64, 96, 128, 256])) if weight_type == "fp8" else None,
        "dtype": draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32])),
        "g_idx": draw(st.sampled_from([None, None, None, uneven])),
    }


def moved(weight, device):
    return replace(weight, **{name: value.to(device) for name, value in vars(weight).items() if torch.is_tensor(value)})


def groups_of(weight):
    columns = weight.codes.shape[1]
    if weight.g_idx is not None:
        return weight.g_idx.tolist()
    return [0 if weight.group_size == -1 else column // weight.group_size for column in range(columns)]


def exact_steps(weight):
    """What each code's value is multiplied by."""
    steps = weight.scales[:, groups_of(weight)].double()
    return steps if weight.global_scales is None else steps * weight.global_scales[:, None]


def exact_values(weight):
    if weight.weight_type != "int":
        values = CODE_VALUES[weight.weight_type].to(weight.codes.device)[weight.codes.long()]
        values *= weight.scales[:, groups_of(weight)].double()
        return values if weight.global_scales is None else values * weight.global_scales[:, None]
    zeros = 2 ** (weight.bits - 1) if weight.zeros is None else weight.zeros[:, groups_of(weight)].double()
    return (weight.codes.double() - zeros) * weight.scales[:, groups_of(weight)].double()


def assert_same_packing(actual, expected):
    assert actual.format == expected.format
    torch.testing.assert_close(actual[1:], expected[1:], rtol=0, atol=0, check_device=False)


def draw_range(data, size):
    start = data.draw(st.integers(0, size - 1))
    return start, data.draw(st.integers(start + 1, size))
