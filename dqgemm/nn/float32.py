"""Float32 activations in a 16-bit model on a GPU, whose kernels take only 16 bits.

PEFT's `prepare_model_for_kbit_training` casts a model's parameters to float32, and expects its quantized layers to
go on computing in 16 bits. A layer whose own dtype is float32 rounds nothing, and so raises TypeError on a GPU.
"""

import torch
from torch import Tensor

COMPUTE_DTYPE = torch.bfloat16  # it has float32's range, so gradients need no loss scaling


def needs_rounding(x: Tensor, layer_dtype: torch.dtype) -> bool:
    """Whether a layer should round x to COMPUTE_DTYPE, and return its result as float32."""
    is_float32 = getattr(x, "dtype", None) is torch.float32  # a later check names an x that is no tensor
    return is_float32 and x.is_cuda and layer_dtype.itemsize == 2 and not torch.is_autocast_enabled("cuda")
