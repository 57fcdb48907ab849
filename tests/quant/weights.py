"""Random quantized weights of every format, and their values by the definition."""

import math

import torch
from hypothesis import strategies as st

from dqgemm.quant import QuantizedWeight

FLOAT_SCHEMES = {"fp8": (8, 128), "mxfp4": (4, 32), "nvfp4": (4, 16)}  # bits, and the usual group size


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


def groups_of(weight):
    columns = weight.codes.shape[1]
    if weight.g_idx is not None:
        return weight.g_idx.tolist()
    return [0 if weight.group_size == -1 else column // weight.group_size for column in range(columns)]


def exact_values(weight):
    zeros = 2 ** (weight.bits - 1) if weight.zeros is None else weight.zeros[:, groups_of(weight)].double()
    return (weight.codes.double() - zeros) * weight.scales[:, groups_of(weight)].double()


def assert_same_packing(actual, expected):
    assert actual.format == expected.format
    torch.testing.assert_close(actual[1:], expected[1:], rtol=0, atol=0, check_device=False)
