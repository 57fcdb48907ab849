"""Round-to-nearest quantization."""

import torch
from torch import Tensor

from dqgemm.quant.formats import codec_class, resolve_scheme
from dqgemm.quant.layout import FLOAT_DTYPES
from dqgemm.quant.quantized import QuantizedWeight, check_matrix


def quantize(
    weight: Tensor, bits: int = 4, group_size: int = 128, symmetric: bool = False, *, weight_type: str = "int"
) -> QuantizedWeight:
    """Round `weight` [out_features, in_features] to the nearest codes, with a scale for each group of columns.

    `weight_type` is "int", "fp8", "mxfp4" or "nvfp4". The float types have their own bits and are always symmetric,
    and the FP4 ones have their own group size.
    """
    bits, group_size = resolve_scheme(bits, group_size, weight_type)
    if not isinstance(weight, Tensor) or weight.dtype not in (*FLOAT_DTYPES, torch.float64):
        found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise TypeError(f"weight must be a float16, bfloat16, float32 or float64 tensor, not {found}")
    check_matrix("weight", weight.shape)
    codes, (scales, zeros, channels) = codec_class(weight_type).round(weight.detach(), bits, group_size, symmetric)
    return QuantizedWeight(codes, scales, zeros, bits, group_size, weight_type=weight_type, global_scales=channels)
