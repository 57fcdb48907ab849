"""Allocating, checking and moving the tensors of a packed weight, without reading their values."""

import functools

import torch
from torch import Tensor

from dqgemm.quant.formats import check_scheme, codec_class, resolve_scheme
from dqgemm.quant.layout import CHUNK_COLUMNS, SCALE_DTYPES
from dqgemm.quant.packed import PackedWeight, WeightFormat
from dqgemm.quant.placement import span_and_columns
from dqgemm.quant.quantized import check_matrix

ALIGNMENT = 16  # bytes in the kernels' vector loads
VECTOR_LOADED = ("words", "records", "columns")

TensorSpecs = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # each tensor's dtype and shape


def empty_packed(
    out_features: int,
    in_features: int,
    bits: int,
    group_size: int,
    symmetric: bool,
    scale_dtype: torch.dtype,
    device: torch.device | str | None = None,
    *,
    weight_type: str = "int",
) -> PackedWeight:
    """An all-zero weight, to load into. The options are those of `quantize`."""
    codec = codec_class(weight_type)
    bits, group_size = resolve_scheme(bits, group_size, weight_type)
    if scale_dtype in SCALE_DTYPES and scale_dtype not in codec.scale_dtypes:
        scale_dtype = codec.scale_dtypes[0]
    span, stored = span_and_columns(in_features, group_size, None, weight_type)
    has_zeros = codec.allows_zeros and not symmetric
    format = WeightFormat(
        out_features, in_features, bits, group_size, scale_dtype, has_zeros, span, stored, weight_type
    )
    _check_format(format, act_order=False)
    return allocate(format, act_order=False, device=device)


def allocate(format: WeightFormat, act_order: bool, device: torch.device | str | None) -> PackedWeight:
    specs = _tensor_specs(format, act_order)
    with torch.inference_mode(False):  # a compiled backward pass could not save an inference tensor
        tensors = [torch.zeros(shape, dtype=dtype, device=device) for dtype, shape in specs.values()]
    return PackedWeight(format, *tensors)


def check_packed(packed: PackedWeight) -> None:
    """Raise unless the tensors are what the format says, so that a kernel can index them by the format alone."""
    if not isinstance(packed, PackedWeight):
        raise TypeError(f"expected a PackedWeight, as prepack returns, not {type(packed).__name__}")
    act_order = packed.columns is not None or packed.g_idx is not None
    for name, (dtype, shape) in _checked_specs(packed.format, act_order).items():
        tensor = getattr(packed, name)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"the packed weight's {name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype != dtype:
            raise TypeError(f"the packed weight's {name} must be {dtype}, not {tensor.dtype}")
        if tensor.shape != shape:
            raise ValueError(f"the packed weight's {name} must have shape {list(shape)}, not {list(tensor.shape)}")
        if tensor.device != packed.words.device:
            raise ValueError(f"the packed weight's {name} is on {tensor.device}, its words on {packed.words.device}")
        if not tensor.is_contiguous():
            raise ValueError(f"the packed weight's {name} must be contiguous")
        if name in VECTOR_LOADED and tensor.data_ptr() % ALIGNMENT:
            raise ValueError(f"the packed weight's {name} must be aligned to {ALIGNMENT} bytes")


def to_device(packed: PackedWeight, device: torch.device | str | int) -> PackedWeight:
    """The weight on `device`, contiguous and aligned. Tensors that are so already are shared."""

    def moved(tensor: Tensor) -> Tensor:
        tensor = tensor.to(device).contiguous()
        return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor

    return PackedWeight(packed.format, *(moved(tensor) for tensor in packed[1:] if tensor is not None))


@functools.lru_cache(maxsize=1024)  # the CPU GEMM checks its weight on every call
def _checked_specs(format: WeightFormat, act_order: bool) -> TensorSpecs:
    _check_format(format, act_order)
    return _tensor_specs(format, act_order)


def _tensor_specs(format: WeightFormat, act_order: bool) -> TensorSpecs:
    """In the order of `PackedWeight`'s fields."""
    specs: TensorSpecs = {
        "words": (torch.int32, (format.panels, format.stored_columns * format.bits // 256, 4, 32, 4)),
        "records": (torch.uint8, (format.panels, format.records_per_panel, format.record_bytes)),
        "exponent": (torch.int32, (1,)),
    }
    if act_order:
        specs.update(columns=(torch.int32, (format.stored_columns,)), g_idx=(torch.int32, (format.in_features,)))
    return specs


def _check_format(format: WeightFormat, act_order: bool) -> None:
    check_scheme(format.bits, format.group_size, has_g_idx=act_order, weight_type=format.weight_type)
    check_matrix("the weight", (format.out_features, format.in_features))
    if format.scale_dtype not in SCALE_DTYPES:
        raise TypeError(f"scales must be float16, bfloat16 or float32, not {format.scale_dtype}")
    codec, span, stored = format.codec, format.record_span, format.stored_columns
    if format.scale_dtype not in codec.scale_dtypes or (format.has_zeros and not codec.allows_zeros):
        raise ValueError(f"{format.weight_type} has no such scales or zero points as {format}")
    if act_order:
        spans = [scale_span * codec.scales_per_record for scale_span in codec.scale_spans]
        consistent = span in spans and stored >= format.in_features and stored % max(span, CHUNK_COLUMNS) == 0
    else:
        consistent = (span, stored) == span_and_columns(format.in_features, format.group_size, None, format.weight_type)
    if not consistent:
        raise ValueError(f"record_span and stored_columns contradict the rest of {format}")
