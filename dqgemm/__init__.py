"""Linear layers with int4, int8, FP8 and FP4 weights, and fused attention, for PyTorch, on CUDA and the CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dqgemm import _autoregister
from dqgemm.convert import quantize_model
from dqgemm.convert.float_model import dequantize_model
from dqgemm.decoder import Decoder
from dqgemm.gemm.activations import Gate
from dqgemm.gemm.linear import linear
from dqgemm.nn import QuantEmbedding, QuantExperts, QuantLinear
from dqgemm.quant import (
    PackedWeight,
    QuantizedWeight,
    dequantize,
    join,
    prepack,
    quantize,
    slice_columns,
    slice_rows,
    unpack,
)
from dqgemm.warmup import warm_up

if TYPE_CHECKING:
    from dqgemm.convert.loading import load as load
    from dqgemm.convert.saving import save as save
    from dqgemm.integrations.quantizer import DqgemmConfig as DqgemmConfig
    from dqgemm.integrations.transformers.export import export as export
    from dqgemm.integrations.transformers.pretrained import from_pretrained as from_pretrained

__version__ = "0.2.0"

__all__ = [
    "Decoder",
    "Gate",
    "PackedWeight",
    "QuantEmbedding",
    "QuantExperts",
    "QuantLinear",
    "QuantizedWeight",
    "dequantize",
    "dequantize_model",
    "join",
    "linear",
    "prepack",
    "quantize",
    "quantize_model",
    "slice_columns",
    "slice_rows",
    "unpack",
    "warm_up",
]

# These import transformers or safetensors, which are optional. So `import *` leaves them out.
_LAZY = {
    "DqgemmConfig": "dqgemm.integrations.quantizer",
    "export": "dqgemm.integrations.transformers.export",
    "from_pretrained": "dqgemm.integrations.transformers.pretrained",
    "load": "dqgemm.convert.loading",
    "save": "dqgemm.convert.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'dqgemm' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


_autoregister.install()
