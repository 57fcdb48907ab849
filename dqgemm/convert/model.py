"""quantize_model: replace a model's linear layers by QuantLinear and its experts by QuantExperts, in place."""

import warnings
from typing import Any, TypeVar

import torch
from torch import nn

from dqgemm.convert.calibrate import calibrate
from dqgemm.convert.float_share import report_float_share
from dqgemm.convert.fused_experts import experts_form, is_fused_experts, quantized_experts, replace_experts
from dqgemm.convert.model_classes import mark_as_quantized
from dqgemm.convert.progress import progress_bar
from dqgemm.convert.samples import Calibration
from dqgemm.convert.selection import (
    LayerBits,
    Skip,
    accept_packed_routers,
    bits_of,
    check_layer_bits_match,
    checked_layer_bits,
    choose_layers,
    float_weights,
)
from dqgemm.convert.tables import check_embedding_bits, find_tables, quantize_table
from dqgemm.gemm.checks import check_input_bits
from dqgemm.nn.experts import QuantExperts
from dqgemm.nn.linear import QuantLinear, linear_class
from dqgemm.nn.packed_module import PackedModule
from dqgemm.quant import PackedWeight, to_device
from dqgemm.quant.formats import resolve_scheme
from dqgemm.quant.layout import SCALE_DTYPES

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    bits: int = 4,
    group_size: int = 128,
    *,
    symmetric: bool = False,
    weight_type: str = "int",
    input_bits: int = 16,
    skip: Skip | None = None,
    layer_bits: LayerBits | None = None,
    embedding_bits: int | None = None,
    calibration: Calibration | None = None,
    device: torch.device | str | int | None = None,
    progress: bool = False,
) -> Model:
    """Replace every nn.Linear and transformers Conv1D in `model` by a QuantLinear, and return `model`.

    transformers' fused experts modules become QuantExperts.

    Args:
        weight_type: "int", "fp8", "mxfp4" or "nvfp4". The float types have their own bits, and FP4 its own groups.
        input_bits: 8 allows a GPU to round the new layers' activations to 8 bits, where that is faster.
        skip: layers to leave in float, instead of the default: the output layers and the experts' routers. Either
            patterns, each of which must match whole parts of some module's dotted name ("lm_head", "layers.0",
            "*_proj"), or a function of (name, layer).
            Layers whose weight is tied to another module's are left too.
        layer_bits: other bits for the layers that match a pattern, such as {"down_proj": 8}.
        embedding_bits: 8 or 4, to round the token embeddings and the output layer to integers too, whatever `skip`
            says. Tied ones stay tied, and are stored once.
        calibration: inputs on which to keep the model's results: token ids ([samples, length], or a sequence of 1-D
            tensors), batches of keyword arguments, or "self" for text that the model writes. Without it, weights are
            rounded to nearest.
        device: where to calibrate, with one block there at a time. The model itself stays where it is.
        progress: show progress bars, in a terminal or a notebook, unless transformers' are switched off.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, but is a {type(model).__name__}: dqgemm.from_pretrained loads one")
    if linear_class(model) or is_fused_experts(model):
        raise TypeError(
            "a lone layer cannot be replaced in place: use QuantLinear.from_float or QuantExperts.from_float"
        )
    bits, group_size = resolve_scheme(bits, group_size, weight_type)
    check_input_bits(input_bits)
    scheme = {"bits": bits, "group_size": group_size, "symmetric": symmetric, "weight_type": weight_type}
    if device is not None and calibration is None:
        raise ValueError("device says where to calibrate, so it needs calibration")
    layer_bits = checked_layer_bits(layer_bits, group_size, weight_type)
    layers, reasons = choose_layers(model, skip)
    check_layer_bits_match(layer_bits, [name for names in layers for name in names])
    check_embedding_bits(embedding_bits)
    tables = find_tables(model) if embedding_bits else []
    layers = [names for names in layers if not any(names[0] in table for table in tables)]
    schemes = {names[0]: scheme | {"bits": bits_of(names, layer_bits, bits)} for names in layers}
    if not layers and not tables:
        warnings.warn("Nothing was quantized: every linear layer is skipped, tied or quantized already", stacklevel=2)
        return model
    for name, *_ in layers + tables:
        _check_weights(name, model.get_submodule(name))
    calibrated: dict[str, list[PackedWeight]] = {}
    if calibration is not None and layers:
        calibrated = calibrate(model, schemes, calibration, None if device is None else torch.device(device), progress)
    # Only names are held here, so each float weight is freed as soon as its layer is replaced.
    target = f"int{bits}" if weight_type == "int" else weight_type
    for names in progress_bar(layers, desc=f"Quantizing to {target}", unit="layer", show=progress):
        layer = _converted(model.get_submodule(names[0]), calibrated.pop(names[0], None), schemes[names[0]])
        layer.input_bits = input_bits
        for name in names:
            if isinstance(layer, QuantExperts):
                replace_experts(model, name, layer)
            else:
                model.set_submodule(name, layer)
    for table in tables:
        quantize_table(model, table, embedding_bits)
        for name in table:
            model.get_submodule(name).input_bits = input_bits  # type: ignore[assignment]
    accept_packed_routers(model)
    report_float_share(model, reasons)
    choices = {"layer_bits": layer_bits, "embedding_bits": embedding_bits, "input_bits": input_bits}
    mark_as_quantized(model, scheme | {name: choice for name, choice in choices.items() if choice})
    return model


def _converted(source: Any, matrices: list[PackedWeight] | None, scheme: dict[str, Any]) -> PackedModule:
    if form := experts_form(source):
        return quantized_experts(source, form, scheme, matrices)
    if matrices is None:
        layer = QuantLinear.from_float(source, **scheme)
    else:
        layer = QuantLinear.from_packed(to_device(matrices[0], source.weight.device), dtype=source.weight.dtype)
    layer.bias = source.bias  # the same Parameter: it may be tied, or known to an optimizer
    return layer.train(source.training)


def _check_weights(name: str, layer: nn.Module) -> None:
    for weight in float_weights(layer):
        if weight.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values: load the model first")
        if weight.dtype not in SCALE_DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16 or float32, but is {weight.dtype}")
        if not weight.isfinite().all():
            raise ValueError(f"{name} has NaN or infinite weights; the model was not changed")
