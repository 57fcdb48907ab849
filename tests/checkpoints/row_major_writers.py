"""Random FP8, FP4 and unpacked integer weights as each tool stores them. No code is shared with the readers."""

from typing import NamedTuple

import torch

from tests.checkpoints import writers as w

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


class Layer(NamedTuple):
    parts: dict
    exact: torch.Tensor  # float64

    def weight(self):
        return self.exact.float()


def spread(table, shape, block):
    """Each weight's entry in a table of blocks."""
    rows, columns = (torch.arange(size) // (step or size) for size, step in zip(shape, block, strict=True))
    return table.double()[rows][:, columns]


def table_shape(shape, block):
    return [-(-size // (step or size)) for size, step in zip(shape, block, strict=True)]


def e4m3_codes(shape):
    """Every byte but the two NaNs."""
    return (torch.randint(127, shape) + 128 * torch.randint(2, shape)).to(torch.uint8).view(E4M3)


def fp8(shape, block=(1, None), scale="weight_scale", dtype=torch.float32, respell=lambda table: table):
    """None in `block` stands for a whole dimension."""
    codes, size = e4m3_codes(shape), table_shape(shape, block)
    if dtype.itemsize == 1:
        exponents = torch.randint(112, 117, size)
        stored, values = exponents.to(torch.uint8).view(dtype), 2.0 ** (exponents - 127)
    else:
        stored = values = (torch.rand(size) / 1000 + 1e-4).to(dtype)
    return Layer({"weight": codes, scale: respell(stored)}, codes.double() * spread(values, shape, block))


def e2m1_codes(shape):
    codes = torch.randint(16, shape)
    return w.words(codes, 4, width=8).view(torch.uint8), E2M1[codes]


def mxfp4(shape, codes="weight", scale="weight_scale", dtypes=(torch.uint8, torch.uint8)):
    (packed, values), exponents = e2m1_codes(shape), torch.randint(119, 123, table_shape(shape, (1, 32)))
    parts = {codes: packed.view(dtypes[0]), scale: exponents.to(torch.uint8).view(dtypes[1])}
    return Layer(parts, values * spread(2.0 ** (exponents - 127), shape, (1, 32)))


def nvfp4(shape, divides=False):
    packed, values = e2m1_codes(shape)
    scales = torch.randint(127, table_shape(shape, (1, 16))).to(torch.uint8).view(E4M3)  # subnormal ones too
    values, overall = values * spread(scales, shape, (1, 16)), 4000 + 4000 * torch.rand(1)
    if divides:
        parts = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": overall}
        return Layer(parts, values / overall.double())
    parts = {"weight": packed, "weight_scale": scales, "weight_scale_2": 1 / overall[0]}
    return Layer(parts, values * parts["weight_scale_2"].double())


def unpacked_integers(shape, bits=8, block=(1, None), symmetric=True):
    half, size = 2 ** (bits - 1), table_shape(shape, block)
    codes, zeros = torch.randint(-half, half, shape), torch.randint(-half, half, size) * (not symmetric)
    scales = (torch.rand(size) / half / 8).bfloat16()
    parts = {"weight": codes.to(torch.int8), "weight_scale": scales}
    if not symmetric:
        parts["weight_zero_point"] = zeros.to(torch.int8)
    return Layer(parts, (codes - spread(zeros, shape, block)) * spread(scales, shape, block))


def packed_integers(shape):
    layer = w.integers(shape, symmetric=True)
    return Layer(w.compressed(layer), layer.weight().double())


def compressed_config(format, *groups, activations=None):
    """Each of `groups` holds the type, bits, strategy and any further settings of its weights."""
    weights = [{"type": type, "num_bits": bits, "strategy": by, **more} for type, bits, by, more in groups]
    groups = {f"group_{i}": {"weights": each, "input_activations": activations} for i, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def checkpoint(folder, config, layer_of, kind="llama", extra=None, **options):
    """`layer_of(name)` makes a layer from a shape, or is None to leave it in float. Returns the float32 twin."""
    return w.quantized_checkpoint(
        folder,
        lambda layer: layer.parts | (extra or {}),
        config,
        kind,
        scheme=lambda name: layer_of(name) and {"layer": layer_of(name)},
        make=lambda shape, layer: layer(tuple(shape)),
        **options,
    )
