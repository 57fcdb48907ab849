"""PEFT finds weights among a model's parameters, where packed ones are not. It must not pass over them in silence."""

import os
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from functools import wraps
from typing import Any

from packaging.version import Version
from torch import nn

from dqgemm.checkpoints.errors import listing
from dqgemm.convert.float_model import check_has_values, dequantize_layers
from dqgemm.convert.model_classes import packed_parameter_count
from dqgemm.convert.originals import Originals, unwrapped
from dqgemm.convert.rollback import unchanged_on_error
from dqgemm.integrations import expert_adapters, merging
from dqgemm.integrations.expert_adapters import float_stacks, looking_like_float, note_float_form
from dqgemm.nn.embedding import QuantEmbedding
from dqgemm.nn.experts import RoutedExperts
from dqgemm.nn.linear import QuantLinear
from dqgemm.nn.packed_module import PackedModule


def register(model_class: Any) -> None:
    """Extend PeftModel and the classes that it uses. A PEFT that lacks one raises ImportError before any is changed."""
    from peft.config import PeftConfig
    from peft.tuners.lora.layer import ParamWrapper
    from peft.tuners.tuners_utils import BaseTuner

    expert_adapters.extend_wrapper(ParamWrapper)
    merging.extend_tuner(BaseTuner)
    _extend_config(PeftConfig)
    _extend_tuner(BaseTuner)
    _extend_model(model_class)


def _extend_config(config_class: Any) -> None:
    read_config = config_class.from_pretrained.__func__

    @wraps(read_config)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, subfolder: Any = None, **kwargs: Any) -> Any:
        config = read_config(cls, pretrained_model_name_or_path, subfolder, **kwargs)
        # A token is left out, because a config may be pickled or logged.
        where = {key: kwargs[key] for key in ("revision", "cache_dir", "local_files_only") if key in kwargs}
        config._dqgemm_origin = {"model_id": os.fspath(pretrained_model_name_or_path), "subfolder": subfolder, **where}
        return config

    config_class.from_pretrained = classmethod(from_pretrained)


def _extend_tuner(tuner_class: Any) -> None:
    """Every adapter but a learned prompt enters a model through this class."""
    inject = tuner_class.inject_adapter

    @wraps(inject)
    def inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        if not packed_parameter_count(model):
            return inject(tuner, model, adapter_name, *args, **kwargs)
        try:
            with unchanged_on_error(model):
                experts = _prepare(model, tuner.peft_config[adapter_name])
                with looking_like_float(experts):
                    result = inject(tuner, model, adapter_name, *args, **kwargs)
        except Exception:
            del tuner.peft_config[adapter_name]  # the model shares this dict if it has other adapters
            if not tuner.peft_config and getattr(model, "_hf_peft_config_loaded", False):
                model._hf_peft_config_loaded = False  # transformers' add_adapter sets it beforehand
            raise
        for module in experts:
            for name, child in module.named_children():
                if name.isdigit():  # a single expert, which PEFT did not see
                    child.requires_grad_(False)
        return result

    tuner_class.inject_adapter = inject_adapter


def _extend_model(model_class: Any) -> None:
    add_prompt, count = model_class._setup_prompt_encoder, model_class.get_nb_trainable_parameters

    @wraps(add_prompt)
    def _setup_prompt_encoder(model: Any, adapter_name: str) -> None:
        """A learned prompt may have modules_to_save too, as it has for a classifier."""
        with unchanged_on_error(model.base_model):
            _prepare(model.base_model, model.peft_config[adapter_name])
            add_prompt(model, adapter_name)

    @wraps(count)
    def get_nb_trainable_parameters(model: nn.Module) -> tuple[int, int]:
        trainable, total = count(model)
        return trainable, total + packed_parameter_count(model)

    model_class._setup_prompt_encoder = _setup_prompt_encoder
    model_class.get_nb_trainable_parameters = get_nb_trainable_parameters


def _prepare(model: nn.Module, config: Any) -> list[RoutedExperts]:
    """Dequantize the layers that the adapter trains in full, and return the experts that PEFT must see as float."""
    stacks, refused = _packed_targets(model, config)
    replaced = _replaced_layers(model, config)
    # A config may name more than its saved adapter holds, as it does if release 0.1 trained it.
    if (stacks or refused or replaced) and (saved := _saved_names(config)) is not None:
        stacks, refused = _held_targets(stacks, saved), _held_targets(refused, saved)
        replaced = [name for name in replaced if not any(f".{name}." in key and key.endswith("words") for key in saved)]
    if refused:
        raise ValueError(
            f"the adapter targets {listing(refused)}, but dqgemm cannot adapt the biases of quantized experts, or a "
            "quantized linear layer's weight as a parameter. List linear layers in target_modules, or call "
            "dqgemm.dequantize_model first"
        )
    if stacks and getattr(config, "layer_replication", None):  # PEFT would copy the stand-ins for their weights
        raise ValueError("an adapter on quantized experts cannot replicate layers: call dqgemm.dequantize_model first")
    dequantize_layers(model, replaced)
    experts, originals = _experts(model) if stacks else {}, Originals(model)
    for name, module in experts.items():
        if any(stack.startswith(f"{name}.") for stack in stacks):  # PEFT would put the adapter on the meta device too
            check_has_values(name, module)
        note_float_form(module, originals.get(name))
    return list(experts.values())


def _saved_names(config: Any) -> list[str] | None:
    """Those of the tensors beside the file that this config was read from, if they can be read."""
    from peft.utils import load_peft_weights

    if origin := getattr(config, "_dqgemm_origin", None):
        with suppress(OSError, ValueError):
            return [f".{key}" for key in load_peft_weights(**origin, device="cpu")]
    return None


def _held_targets(targets: list[str], saved: list[str]) -> list[str]:
    """Only the last part of a module's name is compared. Earlier parts differ between versions of transformers."""
    return [name for name in targets if any(f".{name.split('.')[-2]}." in key for key in saved)]


def _replaced_layers(model: nn.Module, config: Any) -> list[str]:
    """The quantized layers that the adapter trains in full, and so needs in float."""
    start = "." if _peft_is_at_least("0.22") else ""  # earlier, "classifier" names "pre_classifier" too
    targets = [f"{start}{target}." for target in getattr(config, "modules_to_save", None) or ()]
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, PackedModule | RoutedExperts)
        and any(target in f".{name}." for target in targets)
        and ".modules_to_save." not in name
    ]


def _peft_is_at_least(release: str) -> bool:
    import peft

    return Version(peft.__version__).release >= Version(release).release


def _experts(model: nn.Module) -> dict[str, RoutedExperts]:
    return {unwrapped(name): module for name, module in model.named_modules() if isinstance(module, RoutedExperts)}


def _packed_targets(model: nn.Module, config: Any) -> tuple[list[str], list[str]]:
    """The parameters that the adapter would change in the float model, and that this model lacks.

    First the experts' weights, then those that cannot be adapted.
    """
    experts = _experts(model)
    if experts and _peft_is_at_least("0.19"):
        config = _as_for_float_experts(config, model, experts.values())
    stacks = [f"{name}.{stack}" for name, module in experts.items() for stack in float_stacks(module)]
    with_weight = QuantLinear | QuantEmbedding
    weights = [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, with_weight)]
    # The experts' biases are parameters here too, but under other names and in another order.
    biases = [f"{stack}_bias" for stack in stacks if _has_biases(experts[stack.rpartition(".")[0]])]
    adapted = getattr(config, "target_parameters", None) or ()
    refused = [name for name in weights + biases if _ends_with(name, adapted)]
    if getattr(config, "bias", None) == "all":
        refused += biases
    return [name for name in stacks if _ends_with(name, adapted)], refused


def _as_for_float_experts(config: Any, model: Any, experts: Iterable[RoutedExperts]) -> Any:
    """For some families, PEFT turns targets such as "all-linear" and "up_proj" into the experts' parameters."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    config = deepcopy(config)
    with looking_like_float(experts):
        convert_peft_config_for_transformers(config, model=model, conversions=None)
    return config


def _has_biases(experts: nn.Module) -> bool:
    return any(name.endswith("bias") for name, _ in experts.named_parameters())


def _ends_with(name: str, targets: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)
