"""quantize_model: replace a model's linear layers by QuantLinear and its experts by QuantExperts, in place."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from dqgemm.convert.calibrate import calibrate, check_can_calibrate
from dqgemm.convert.fused_experts import experts_activation, is_fused_experts
from dqgemm.convert.samples import Calibration
from dqgemm.nn.experts import QuantExperts
from dqgemm.nn.linear import QuantLinear, float_weight, linear_class
from dqgemm.quant import PackedWeight, to_device
from dqgemm.quant.formats import resolve_scheme
from dqgemm.quant.header import FORMAT_VERSION, METHOD
from dqgemm.quant.layout import SCALE_DTYPES

Model = TypeVar("Model", bound=nn.Module)
Skip = str | Iterable[str] | Callable[[str, nn.Module], bool]

OUTPUT_LAYERS = ("lm_head", "embed_out", "classifier", "score", "qa_outputs")
ROUTERS = ("gate", "router", "router_gate", "shared_expert_gate")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def quantize_model(
    model: Model,
    bits: int = 4,
    group_size: int = 128,
    *,
    symmetric: bool = False,
    weight_type: str = "int",
    skip: Skip | None = None,
    calibration: Calibration | None = None,
    progress: bool = False,
) -> Model:
    """Replace every nn.Linear and transformers Conv1D in `model` by a QuantLinear, and return `model`.

    transformers' fused experts modules become QuantExperts, which are always rounded to nearest.

    Args:
        weight_type: "int", "fp8", "mxfp4" or "nvfp4". The float types have their own bits, and FP4 its own groups.
        skip: layers to leave in float, instead of the default: the output layers and the experts' routers. Either
            patterns, each of which must match whole parts of some module's dotted name ("lm_head", "layers.0",
            "*_proj"), or a function of (name, layer).
            Layers whose weight is tied to another module's are always left.
        calibration: token ids ([samples, length], or a sequence of 1-D tensors) for which to minimize each linear
            layer's error, or "self" for text that the model writes. Without it, weights are rounded to nearest.
        progress: show a progress bar.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, but is a {type(model).__name__}: dqgemm.from_pretrained loads one")
    if linear_class(model) or is_fused_experts(model):
        raise TypeError(
            "a lone layer cannot be replaced in place: use QuantLinear.from_float or QuantExperts.from_float"
        )
    bits, group_size = resolve_scheme(bits, group_size, weight_type)
    scheme = {"bits": bits, "group_size": group_size, "symmetric": symmetric, "weight_type": weight_type}
    if calibration is not None:
        check_can_calibrate(weight_type)
    layers = choose_layers(model, skip)
    if not layers:
        warnings.warn("Nothing was quantized: every linear layer is skipped, tied or quantized already", stacklevel=2)
        return model
    for name, *_ in layers:
        _check_weights(name, model.get_submodule(name))
    calibrated: dict[str, PackedWeight] = {}
    if calibration is not None:
        linears = [name for name, *_ in layers if linear_class(model.get_submodule(name))]
        calibrated = calibrate(model, linears, calibration, bits, group_size, symmetric, progress)
    # Only names are held here, so each float weight is freed as soon as its layer is replaced.
    target = f"int{bits}" if weight_type == "int" else weight_type
    for names in tqdm(layers, desc=f"Quantizing to {target}", unit="layer", disable=not progress):
        layer = _converted(model.get_submodule(names[0]), calibrated.pop(names[0], None), scheme)
        for name in names:
            model.set_submodule(name, layer)
    _mark_as_quantized(getattr(model, "config", None), scheme)
    return model


def _mark_as_quantized(config: Any, scheme: dict[str, Any]) -> None:
    """Name our method in the config, so that transformers loads the saved model with our quantizer."""
    if hasattr(config, "save_pretrained") and not getattr(config, "quantization_config", None):
        config.quantization_config = {"quant_method": METHOD, "format_version": FORMAT_VERSION, **scheme}


def _converted(source: Any, packed: PackedWeight | None, scheme: dict[str, Any]) -> nn.Module:
    if activation := experts_activation(source):
        experts = QuantExperts.from_float(source.gate_up_proj, source.down_proj, activation=activation, **scheme)
        return experts.train(source.training)
    if packed is None:
        layer = QuantLinear.from_float(source, **scheme)
    else:
        layer = QuantLinear.from_packed(to_device(packed, source.weight.device), dtype=source.weight.dtype)
    layer.bias = source.bias  # the same Parameter: it may be tied, or known to an optimizer
    return layer.train(source.training)


def choose_layers(model: nn.Module, skip: Skip | None) -> list[list[str]]:
    """For each layer to convert, every name under which the model holds it."""
    names: defaultdict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if linear_class(module) or is_fused_experts(module):
            names[module].append(name)
    is_skipped = _skip_rule(model, skip)
    needed_in_float = _needed_in_float(model)
    chosen, customized = [], []
    for layer, aliases in names.items():
        if layer in needed_in_float or any(is_skipped(name, layer) for name in aliases):
            continue
        if is_customized(layer):
            customized.append(aliases[0])
        elif all(weight.numel() for weight in _weights(layer)):
            chosen.append(aliases)
    if customized:
        warnings.warn(
            "These layers stay in float, because a quantized layer would lose their own forward, hooks or state: "
            + ", ".join(customized),
            stacklevel=3,
        )
    return chosen


def _skip_rule(model: nn.Module, skip: Skip | None) -> Callable[[str, nn.Module], bool]:
    if callable(skip):
        return skip
    if skip is None:
        heads = [module.get_output_embeddings() for module in _modules_with(model, "get_output_embeddings")]
        return lambda name, layer: layer in heads or is_output_or_router(name)
    patterns = [skip] if isinstance(skip, str) else list(skip)
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    if unmatched := [pattern for pattern in patterns if not any(_matches(name, [pattern]) for name in names)]:
        raise ValueError(
            f"skip has patterns that match no module of {type(model).__name__}: {unmatched}. "
            "A pattern matches whole parts of a dotted name, as 'layers.0' and '*_proj' do"
        )
    return lambda name, _: _matches(name, patterns)


def is_output_or_router(name: str) -> bool:
    """Some routers are modules with layers inside, such as Gemma 4's router.proj and Hunyuan's gate.wg."""
    parts = name.split(".")
    return parts[-1] in OUTPUT_LAYERS or any(part in ROUTERS for part in parts)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _modules_with(model: nn.Module, attribute: str) -> list[Any]:
    return [module for module in model.modules() if getattr(module, attribute, None)]


def _needed_in_float(model: nn.Module) -> set[nn.Module]:
    """Layers whose conversion would save no memory or time, or would break the model."""
    owners = Counter(_place(p) for module in model.modules() for p in module.parameters(recurse=False))
    needed: set[nn.Module] = set()
    for module in model.modules():
        weight = module._parameters.get("weight")
        if weight is not None and owners[_place(weight)] > 1:
            needed.add(module)
        if isinstance(module, nn.MultiheadAttention):  # never calls it, but multiplies by its weight
            needed.add(module.out_proj)
    # transformers keeps some layers of a 16-bit model in float32, because their results overflow.
    for owner in _modules_with(model, "_keep_in_fp32_modules"):
        if any(parameter.itemsize == 2 for parameter in owner.parameters()):
            for name, parameter in owner.named_parameters():
                if parameter.dtype == torch.float32 and _matches(name, owner._keep_in_fp32_modules):
                    needed.add(owner.get_submodule(name.rpartition(".")[0]))
    return needed


def _place(parameter: Tensor) -> object:
    """Equal for tied parameters, whether they are one object or share their data."""
    is_stored = type(parameter) is nn.Parameter and parameter.layout == torch.strided and parameter.data_ptr()
    return (parameter.device, parameter.data_ptr()) if is_stored else id(parameter)


def is_customized(layer: nn.Module) -> bool:
    """Whether the layer has a forward, hooks or state of its own, which a quantized layer would lose."""
    if "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in _HOOKS):
        return True
    if is_fused_experts(layer):
        return experts_activation(layer) is None
    base: Any = linear_class(layer)
    return type(layer).forward is not base.forward or not layer.state_dict().keys() <= {"weight", "bias"}


def _weights(layer: Any) -> list[Tensor]:
    return [layer.gate_up_proj, layer.down_proj] if is_fused_experts(layer) else [float_weight(layer)]


def _check_weights(name: str, layer: nn.Module) -> None:
    for weight in _weights(layer):
        if weight.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values: load the model first")
        if weight.dtype not in SCALE_DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16 or float32, but is {weight.dtype}")
        if not weight.isfinite().all():
            raise ValueError(f"{name} has NaN or infinite weights; the model was not changed")
