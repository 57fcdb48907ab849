"""Lists the kernels that layers can need, so that they can be compiled before they are."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from dqgemm.gemm.activations import ACTIVATIONS, is_gated
from dqgemm.gemm.cuda.arguments import Dense, Gather
from dqgemm.gemm.cuda.persistent import PersistentTile
from dqgemm.gemm.cuda.plan import plan, tiles_for
from dqgemm.gemm.cuda.problem import Encoding, Gemm
from dqgemm.gemm.cuda.rounding import rounded_type, rounding_kernel
from dqgemm.quant import WeightFormat, empty_packed
from dqgemm.quant.formats import Codec, codec_class
from dqgemm.quant.layout import PANEL_ROWS
from dqgemm.runtime import Device, Kernel, typical_device
from dqgemm.runtime.names import instance

GATHER = Kernel("gemm/gather.cuh", "dq::gather", Gather)
LIKELY_TOKENS = (8, 16, 32, 64, 128, 256, 512, 2048)


def dequantize_kernel(codec: Codec, dtype: torch.dtype) -> Kernel:
    """It decodes in bfloat16 whatever it writes, because only that type has the range for every format's scales."""
    encoding = Encoding(torch.bfloat16, torch.bfloat16, dtype, codec)
    return Kernel("gemm/dequantize.cuh", instance("dequantize", encoding.cpp_type), Dense, (codec.header,))


def layer_kernels(
    format: WeightFormat,
    dtype: torch.dtype,
    device: Device,
    activations: Sequence[str | None] = (None,),
    multistage: bool = False,
    input_bits: int = 16,
) -> list[Kernel]:
    """All that any call of this layer can need, the likeliest first."""
    likely = [Gemm(format, dtype, tokens, activation) for tokens in LIKELY_TOKENS for activation in activations]
    planned = [plan(gemm, device, multistage).kernel(gemm) for gemm in likely]
    return list(
        dict.fromkeys(planned + codec_kernels(format.codec, dtype, device, activations, multistage, input_bits))
    )


def codec_kernels(
    codec: Codec,
    dtype: torch.dtype,
    device: Device,
    activations: Iterable[str | None],
    multistage: bool = False,
    input_bits: int = 16,
) -> list[Kernel]:
    """All that layers of any shape can need. A gate that no tile can apply follows a GEMM without an activation."""
    encodings, found = [Encoding.of(codec, dtype)], []
    if input_bits == 8 and (rounded_to := rounded_type(codec, device, multistage)):
        encodings.append(Encoding.of(codec, dtype, rounded_to))
        found.append(rounding_kernel(dtype, rounded_to))
    for activation, encoding in itertools.product((None, *activations), encodings):
        for tile in tiles_for(encoding, device, multistage):
            if tile.can_gate or not is_gated(activation):
                found += tile.kernels(encoding, device, activation)
    return list(dict.fromkeys([*found, GATHER, dequantize_kernel(codec, dtype)]))


def kernels(
    arch: str,
    dtypes: Sequence[torch.dtype],
    bits: Sequence[int],
    group_sizes: Sequence[int],
    symmetric: Sequence[bool],
    scale_dtypes: Sequence[torch.dtype],
    weight_types: Sequence[str] = ("int",),
    input_bits: int = 16,
) -> list[Kernel]:
    """All that layers of these formats can need, for activations of `dtypes`."""
    device = typical_device(arch)
    pairs = itertools.product(dtypes, codecs(bits, group_sizes, symmetric, scale_dtypes, weight_types))
    found = (
        kernel
        for dtype, codec in pairs
        for kernel in codec_kernels(codec, dtype, device, ACTIVATIONS, False, input_bits)
    )
    return list(dict.fromkeys(found))


def routed_kernels(
    device: Device, dtypes: Sequence[torch.dtype], codecs: Sequence[Codec], input_bits: int = 16
) -> list[Kernel]:
    """What experts in these formats can need beyond the kernels of other layers."""
    found = []
    for dtype, codec in itertools.product(dtypes, codecs):
        for rounded_to in {None, rounded_type(codec, device) if input_bits == 8 else None}:
            encoding = Encoding.of(codec, dtype, rounded_to)
            tiles = [t for t in tiles_for(encoding, device, False) if isinstance(t, PersistentTile) and t.can_gate]
            activations = [*ACTIVATIONS, None] if rounded_to else ACTIVATIONS
            found += [tile.kernel(encoding, 0, name, routed=True) for tile in tiles for name in activations]
    return found


def codecs(
    bits: Sequence[int],
    group_sizes: Sequence[int],
    symmetric: Sequence[bool],
    scale_dtypes: Sequence[torch.dtype],
    weight_types: Sequence[str],
) -> list[Codec]:
    """Those of every combination. A type ignores the options that it lacks."""
    found = []
    for weight_type, width, size, centred, scale_dtype in itertools.product(
        weight_types, bits, group_sizes, symmetric, scale_dtypes
    ):
        kind = codec_class(weight_type)
        scheme = (width if len(kind.widths) > 1 else kind.widths[0], kind.fixed_group_size or size)
        packed = empty_packed(PANEL_ROWS, 1024, *scheme, centred, scale_dtype, "meta", weight_type=weight_type)
        found.append(packed.format.codec)
    return list(dict.fromkeys(found))
