"""Generation settings. transformers itself reads them, so they mean exactly what they mean there."""

import copy
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

DEFAULT_NEW_TOKENS = 64
# The arguments of transformers' generate that are no part of a GenerationConfig.
ARGUMENTS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "tokenizer", "negative_prompt_ids")
INNER_STATES = ("output_attentions", "output_hidden_states")
# These raise if a call passes them, but only warn in a model's generation config: release 0.1 ran such models.
IGNORED_IF_STORED = {"token_healing": False, "constraints": None, "force_words_ids": None, "dola_layers": None}
# Settings that need another decoding loop or the model's inner states, and the values with which they do nothing.
UNIMPLEMENTED = {"num_beams": 1, "penalty_alpha": 0, **dict.fromkeys(INNER_STATES, False), **IGNORED_IF_STORED}
# Settings that change only how transformers gets its result, which a Decoder decides for itself.
OVERRIDDEN = {
    **{"use_cache": True, "cache_implementation": None, "prefill_chunk_size": None},
    **{"prompt_lookup_num_tokens": None, "assistant_early_exit": None, "is_assistant": False},
}


class Generation(NamedTuple):
    """What transformers hands to a decoding loop."""

    processors: Any
    criteria: Any
    config: Any
    model_arguments: dict[str, Any]  # the mask, the positions and an empty cache, under the names that the model takes


def checked_settings(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The caller's settings, over those of the caller's generation_config, as arguments for `prepare`."""
    settings = dict(given)
    if (config := settings.pop("generation_config", None)) is not None:
        chosen = {name: value for name, value in vars(config).items() if value is not None and name[0] != "_"}
        settings = {name: value for name, value in chosen.items() if name != "transformers_version"} | settings
    stored = vars(model.generation_config)
    if unknown := sorted(settings.keys() - stored.keys() - {*ARGUMENTS, *UNIMPLEMENTED}):
        raise NotImplementedError(f"Decoder.generate does not implement {', '.join(unknown)}")
    # An empty list asks for nothing, but transformers refuses most of them.
    settings |= {name: None for name, value in (stored | settings).items() if isinstance(value, list) and not value}
    if not setting("return_dict_in_generate", model, settings):  # so what the model's config asks for is not returned
        settings = dict.fromkeys(INNER_STATES, False) | settings
    for name, neutral in UNIMPLEMENTED.items():
        if (value := setting(name, model, settings)) in (None, neutral):
            continue
        origin = "" if name in settings else f", from the model's generation config: pass {name}=None"
        if name in settings or name not in IGNORED_IF_STORED:
            raise NotImplementedError(f"Decoder.generate does not implement {name}={value}{origin}")
        warnings.warn(f"Decoder.generate ignores {name}={value}{origin}", stacklevel=4)
        settings[name] = None
    if misplaced := ", ".join(model.config._get_generation_parameters()):
        warnings.warn(f"Decoder.generate ignores {misplaced} in model.config: use generation_config", stacklevel=4)
    if settings.get("do_sample") and (settings.get("top_p") or 0) > 1:  # transformers would ignore it
        raise ValueError(f"top_p must be from 0 to 1, not {settings['top_p']}")
    for name in ("temperature", "repetition_penalty"):  # transformers refuses any other kind of number for these
        if (value := setting(name, model, settings)) is not None:
            settings[name] = float(value)
    settings["eos_token_id"] = stop_tokens(setting("eos_token_id", model, settings)) or None
    return settings | {"num_beams": 1, "do_sample": bool(settings.get("do_sample"))}


def stop_tokens(eos_token_id: Any) -> list[int]:
    return [] if eos_token_id is None else torch.as_tensor(eos_token_id, device="cpu").flatten().tolist()


def setting(name: str, model: Any, settings: dict[str, Any]) -> Any:
    """The caller's value, or else that of the model's generation config. Passing None turns a setting off."""
    return settings.get(name, getattr(model.generation_config, name, None))


def prepare(model: Any, ids: Tensor, mask: Tensor, settings: dict[str, Any]) -> Generation:
    """Runs transformers' generate up to where it would call its decoding loop."""
    from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

    def loop(*_: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **rest: Any) -> Generation:
        return Generation(logits_processor, stopping_criteria, generation_config, rest)

    arguments = settings | OVERRIDDEN | {"stop_strings": None, "max_length": None}
    # transformers does not pass the tokenizer on to a loop other than its own, and then refuses stop strings.
    if (stop_strings := setting("stop_strings", model, settings)) is not None:
        if settings.get("tokenizer") is None:
            raise ValueError(f"stop_strings={stop_strings!r} needs the model's tokenizer: pass tokenizer=")
        criteria = [StopStringCriteria(settings["tokenizer"], stop_strings), *(settings.get("stopping_criteria") or ())]
        arguments["stopping_criteria"] = StoppingCriteriaList(criteria)
    model = _without_misplaced_settings(model)
    with torch.device("cpu"):  # whatever PyTorch's default device is
        return GenerationMixin.generate(model, ids, attention_mask=mask.long(), custom_generate=loop, **arguments)


def _without_misplaced_settings(model: Any) -> Any:
    """transformers refuses generation settings in `model.config`, so it gets a shallow copy of a model with any."""
    if misplaced := model.config._get_generation_parameters():
        model = copy.copy(model)
        model.config = copy.copy(model.config)
        vars(model.config).update(dict.fromkeys(misplaced))
    return model
