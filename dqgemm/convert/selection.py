"""Which of a model's layers are quantized, to how many bits, and why the others are not."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dqgemm.convert.earlier_states import accept_packed_state
from dqgemm.convert.fused_experts import can_replace_experts, experts_form, is_fused_experts
from dqgemm.nn.embedding import is_plain_embedding
from dqgemm.nn.linear import float_weight, linear_class
from dqgemm.quant.formats import check_scheme

Skip = str | Iterable[str] | Callable[[str, nn.Module], bool]
LayerBits = Mapping[str, int]

OUTPUT_LAYERS = ("lm_head", "embed_out", "classifier", "score", "qa_outputs")
ROUTERS = ("gate", "router", "router_gate", "shared_expert_gate")
TIED = "layers with a tied weight"
CUSTOMIZED = "layers with a forward, hooks or state of their own"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Selection(NamedTuple):
    layers: list[list[str]]  # for each layer to convert, every name under which the model holds it
    reasons: dict[str, str]  # why each of the other layers stays in float


def choose_layers(model: nn.Module, skip: Skip | None) -> Selection:
    names: defaultdict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if linear_class(module) or is_fused_experts(module):
            names[module].append(name)
    is_skipped = _skip_rule(model, skip)
    needed_in_float = _needed_in_float(model)
    chosen, reasons = [], {}
    for layer, aliases in names.items():
        name = aliases[0]
        if layer in needed_in_float:
            reasons[name] = needed_in_float[layer]
        elif any(is_skipped(alias, layer) for alias in aliases):
            reasons[name] = "output layers and routers" if skip is None else "layers that skip names"
        elif is_customized(layer) or (is_fused_experts(layer) and not can_replace_experts(model, name)):
            reasons[name] = CUSTOMIZED
        elif all(weight.numel() for weight in float_weights(layer)):
            chosen.append(aliases)
    if customized := [name for name, reason in reasons.items() if reason == CUSTOMIZED]:
        warnings.warn(
            "These layers stay in float, because a quantized layer would lose their own forward, hooks or state: "
            + ", ".join(customized),
            stacklevel=3,
        )
    return Selection(chosen, reasons)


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


def checked_layer_bits(layer_bits: LayerBits | None, group_size: int, weight_type: str) -> dict[str, int]:
    if layer_bits is None:
        return {}
    if not isinstance(layer_bits, Mapping) or not all(isinstance(pattern, str) for pattern in layer_bits):
        raise TypeError(f"layer_bits must map patterns to bits, as {{'down_proj': 8}} does, not {layer_bits!r:.80}")
    for pattern, bits in layer_bits.items():
        try:
            check_scheme(bits, group_size, weight_type=weight_type)
        except ValueError as error:
            raise ValueError(f"layer_bits for {pattern!r}: {error}") from None
    return dict(layer_bits)


def check_layer_bits_match(layer_bits: LayerBits, chosen: list[str]) -> None:
    if unmatched := [pattern for pattern in layer_bits if not any(_matches(name, [pattern]) for name in chosen)]:
        raise ValueError(
            f"layer_bits has patterns that match no layer to be quantized: {unmatched}. A pattern matches whole parts "
            "of a dotted name, as 'layers.0' and '*_proj' do, and skip decides which layers stay in float"
        )


def bits_of(names: list[str], layer_bits: LayerBits, default: int) -> int:
    """For the layer with these names. The most bits win, because config.json does not keep the patterns' order."""
    matching = [bits for pattern, bits in layer_bits.items() if any(_matches(name, [pattern]) for name in names)]
    return max(matching, default=default)


def is_output_or_router(name: str) -> bool:
    """Some routers are modules with layers inside, such as Gemma 4's router.proj and Hunyuan's gate.wg."""
    parts = name.split(".")
    return parts[-1] in OUTPUT_LAYERS or any(part in ROUTERS for part in parts)


def accept_packed_routers(model: nn.Module) -> None:
    """Release 0.1 packed the layers inside a router, and its state dicts must still load."""
    for name, module in model.named_modules():
        *outer, last = name.split(".")
        if linear_class(module) and (last == "router_gate" or any(part in ROUTERS for part in outer)):
            accept_packed_state(model, name)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _modules_with(model: nn.Module, attribute: str) -> list[Any]:
    return [module for module in model.modules() if getattr(module, attribute, None)]


def _needed_in_float(model: nn.Module) -> dict[nn.Module, str]:
    """Layers whose conversion would save no memory or time, or would break the model, each with its reason."""
    owners = Counter(place_of(p) for module in model.modules() for p in module.parameters(recurse=False))
    needed: dict[nn.Module, str] = {}
    for module in model.modules():
        weight = module._parameters.get("weight")
        if weight is not None and owners[place_of(weight)] > 1:
            needed[module] = TIED
        if isinstance(module, nn.MultiheadAttention):
            needed[module.out_proj] = "layers whose parent uses their weight and never calls them"
    # transformers keeps some layers of a 16-bit model in float32, because their results overflow.
    for owner in _modules_with(model, "_keep_in_fp32_modules"):
        if any(parameter.itemsize == 2 for parameter in owner.parameters()):
            for name, parameter in owner.named_parameters():
                if parameter.dtype == torch.float32 and _matches(name, owner._keep_in_fp32_modules):
                    needed[owner.get_submodule(name.rpartition(".")[0])] = "layers that overflow in 16 bits"
    return needed


def place_of(parameter: Tensor) -> object:
    """Equal for tied parameters, whether they are one object or share their data."""
    is_stored = type(parameter) is nn.Parameter and parameter.layout == torch.strided and parameter.data_ptr()
    return (parameter.device, parameter.data_ptr()) if is_stored else id(parameter)


def is_customized(layer: nn.Module) -> bool:
    """Whether the layer has a forward, hooks or state of its own, which a quantized layer would lose."""
    if "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in _HOOKS):
        return True
    if is_fused_experts(layer):
        return experts_form(layer) is None
    if isinstance(layer, nn.Embedding):
        return not is_plain_embedding(layer)
    base: Any = linear_class(layer)
    return type(layer).forward is not base.forward or not layer.state_dict().keys() <= {"weight", "bias"}


def float_weights(layer: nn.Module) -> list[Tensor]:
    if is_fused_experts(layer):
        return [stack for stack in layer.parameters() if stack.dim() == 3]
    return [layer.weight.detach() if isinstance(layer, nn.Embedding) else float_weight(layer)]
