"""PEFT finds weights among a model's parameters, where packed ones are not. It must not pass over them in silence."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from functools import wraps
from typing import Any

import torch
from torch import nn

from dqgemm.checkpoints.errors import listing
from dqgemm.convert.model_classes import packed_parameter_count
from dqgemm.integrations.modules import SeparateExperts
from dqgemm.nn import QuantExperts, QuantLinear
from dqgemm.nn.experts import stack_prefixes


def register(tuner_class: Any, model_class: Any, config_class: Any) -> None:
    """Extend PEFT's BaseTuner, through which every adapter enters a model, its PeftModel and its PeftConfig."""
    inject, count = tuner_class.inject_adapter, model_class.get_nb_trainable_parameters
    read_config = config_class.from_pretrained.__func__

    @wraps(read_config)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, subfolder: Any = None, **kwargs: Any) -> Any:
        config = read_config(cls, pretrained_model_name_or_path, subfolder, **kwargs)
        # A token is left out, because a config may be pickled or logged.
        where = {key: kwargs[key] for key in ("revision", "cache_dir", "local_files_only") if key in kwargs}
        config._dqgemm_origin = {"model_id": os.fspath(pretrained_model_name_or_path), "subfolder": subfolder, **where}
        return config

    @wraps(inject)
    def inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        config = tuner.peft_config[adapter_name]
        targets, replaced = _packed_targets(model, config), _replaced_layers(model, config)
        # A config may name more than its saved adapter holds, as it does if it was trained on a quantized model.
        if (targets or replaced) and (saved := _saved_names(config)) is not None:
            targets = _held_targets(model, targets, saved)
            replaced = [name for name in replaced if not any(key.endswith(f".{name}.words") for key in saved)]
        if targets := targets + [name for name in replaced if not _can_dequantize(model, name)]:
            del tuner.peft_config[adapter_name]  # the model shares this dict if it has other adapters
            if not tuner.peft_config and getattr(model, "_hf_peft_config_loaded", False):
                model._hf_peft_config_loaded = False  # transformers' add_adapter sets it beforehand
            raise ValueError(
                f"the adapter targets {listing(targets)}, but dqgemm cannot adapt quantized experts, or a quantized "
                "weight as a parameter. Merge the adapter into the float model and quantize that, or list only linear "
                "layers in target_modules, such as q_proj and v_proj ('all-linear' may include the experts)"
            )
        for name in replaced:
            model.set_submodule(name, _dequantized(model.get_submodule(name)))
        return inject(tuner, model, adapter_name, *args, **kwargs)

    @wraps(count)
    def get_nb_trainable_parameters(model: nn.Module) -> tuple[int, int]:
        trainable, total = count(model)
        return trainable, total + packed_parameter_count(model)

    tuner_class.inject_adapter, model_class.get_nb_trainable_parameters = inject_adapter, get_nb_trainable_parameters
    config_class.from_pretrained = classmethod(from_pretrained)


def _saved_names(config: Any) -> list[str] | None:
    """Those of the tensors beside the file that this config was read from, if they can be read."""
    from peft.utils import load_peft_weights

    if origin := getattr(config, "_dqgemm_origin", None):
        with suppress(OSError, ValueError):
            return [f".{key}" for key in load_peft_weights(**origin, device="cpu")]
    return None


def _held_targets(model: nn.Module, targets: list[str], saved: list[str]) -> list[str]:
    """Only the last part of a module's name is compared. Earlier parts differ between versions of transformers."""
    modules = dict(model.named_modules())
    owners = {name: name.split(".")[-1 if name in modules else -2] for name in targets}
    return [name for name in targets if any(f".{owners[name]}." in key for key in saved)]


def _replaced_layers(model: nn.Module, config: Any) -> list[str]:
    """The quantized layers that the adapter trains in full, and so needs in float."""
    targets = getattr(config, "modules_to_save", None) or ()
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, QuantLinear) and _lies_in(name, targets) and not _lies_in(name, ["modules_to_save"])
    ]


def _can_dequantize(model: nn.Module, name: str) -> bool:
    """Not an offloaded layer, nor one that may have been a Conv1D, whose saved weight would be transposed."""
    parent = model.get_submodule(name.rpartition(".")[0])
    is_conv1d = hasattr(sys.modules.get(type(parent).__module__), "Conv1D")
    return not is_conv1d and not model.get_buffer(f"{name}.words").is_meta


def _dequantized(layer: Any) -> nn.Linear:
    linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    linear.weight = nn.Parameter(layer.dequantize().to(layer.weight.dtype), requires_grad=False)
    linear.bias = layer.bias
    return linear.train(layer.training)


def _packed_targets(model: nn.Module, config: Any) -> list[str]:
    """The parameters that the adapter would change in the float model, and that this model lacks."""
    modules = dict(model.named_modules())
    experts = {name: module for name, module in modules.items() if isinstance(module, QuantExperts | SeparateExperts)}
    if experts:
        config = _as_for_float_experts(config, model, list(experts.values()))
    stacks = [f"{name}.{stack}" for name, module in experts.items() for stack in _float_stacks(module)]
    weights = [f"{name}.weight" for name, module in modules.items() if isinstance(module, QuantLinear)]
    adapted, replaced = (getattr(config, key, None) or () for key in ("target_parameters", "modules_to_save"))
    # The experts' biases are parameters here too, but under other names and in another order.
    biases = [
        f"{name}.{stack}_bias"
        for name, module in experts.items()
        for stack in _float_stacks(module)
        if _has_biases(module)
    ]
    return [
        *(name for name in stacks + weights + biases if _ends_with(name, adapted)),
        *(name for name in experts if _lies_in(name, replaced)),
        *(biases if getattr(config, "bias", None) == "all" else ()),
    ]


def _as_for_float_experts(config: Any, model: Any, experts: list[Any]) -> Any:
    """For some families, PEFT turns targets such as "all-linear" and "up_proj" into the experts' parameters.

    It looks for those parameters to decide, so empty ones stand in for them meanwhile.
    """
    if not hasattr(getattr(model, "config", None), "model_type"):
        return config
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    config, own_parameters = deepcopy(config), [module._parameters for module in experts]
    try:
        for module in experts:
            empty = torch.empty(0, 0, 0, device="meta")
            module._parameters = {stack: nn.Parameter(empty) for stack in _float_stacks(module)}
        convert_peft_config_for_transformers(config, model=model, conversions=None)
    finally:
        for module, parameters in zip(experts, own_parameters, strict=True):
            module._parameters = parameters
    return config


def _float_stacks(experts: Any) -> list[str]:
    """The names of the weights of the float module that these experts replaced."""
    return [f"{prefix}proj" for prefix in stack_prefixes(experts.activation)]


def _has_biases(experts: nn.Module) -> bool:
    return any(name.endswith("bias") for name, _ in experts.named_parameters())


def _ends_with(name: str, targets: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def _lies_in(name: str, targets: Iterable[str]) -> bool:
    return any(f".{target}." in f".{name}." for target in targets)
