"""Has transformers refuse a model that our attention cannot run, as it is built or switched to it.

A registered attention has no say in that, so three methods of the models' base class are wrapped.
"""

import functools
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from transformers.modeling_utils import PreTrainedModel

from dqgemm.integrations.transformers.attention_errors import ADVICE, unsupported
from dqgemm.integrations.transformers.attention_support import NAME, OWN_ATTENTION, model_obstacle, usable_part


@functools.cache  # so that nothing is wrapped twice
def guard_models() -> None:
    base: Any = PreTrainedModel
    choose, finish, switch = base.get_correct_attn_implementation, base.post_init, base.set_attn_implementation

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        if (name := choose(model, *args, **kwargs)) == NAME:
            _enter_in_class_tables(model)
        return name

    @functools.wraps(finish)
    def post_init(model: PreTrainedModel) -> None:
        if _asks_for_us(model) and not _is_built_as_a_part(model) and (obstacle := _reason_to_refuse(model)):
            raise unsupported(obstacle)
        finish(model)

    @functools.wraps(switch)
    def set_attn_implementation(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        before = [(config, config._attn_implementation) for config in _configs(model)]
        switch(model, *args, **kwargs)
        if _asks_for_us(model) and (obstacle := _reason_to_refuse(model)):
            for config, name in before:
                config._attn_implementation_internal = name
            raise unsupported(obstacle)

    base.get_correct_attn_implementation = get_correct_attn_implementation
    base.post_init, base.set_attn_implementation = post_init, set_attn_implementation


def _reason_to_refuse(model: PreTrainedModel) -> str | None:
    """A program may want only a part of the model. If one can run, this warns, and the others raise when used."""
    if (obstacle := model_obstacle(model)) and (part := usable_part(model)):
        limit = f"Only parts of this {type(model).__name__} can run, such as {part}"
        warnings.warn(f"dqgemm attention does not support {obstacle}. {limit}. {ADVICE}", stacklevel=3)
        return None
    return obstacle


def _asks_for_us(model: PreTrainedModel) -> bool:
    return any(config._attn_implementation == NAME for config in _configs(model))


def _configs(model: PreTrainedModel) -> list[Any]:
    parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    return [config for part in parts for config in _with_sub_configs(part.config)]


def _with_sub_configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if hasattr(sub_config := getattr(config, name, None), "sub_configs"):
            yield from _with_sub_configs(sub_config)


def _is_built_as_a_part(model: PreTrainedModel) -> bool:
    """Only the whole knows whether it needs this part. A part has no link to it, so the call stack has to tell."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "__init__")
    builders = (frame.f_locals.get("self") for frame in frames)
    return any(isinstance(builder, PreTrainedModel) and builder is not model for builder in builders)


def _enter_in_class_tables(model: PreTrainedModel) -> None:
    """Older models, such as GPT-Neo and SAM, look their attention class up by name, and would raise a KeyError."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(OWN_ATTENTION)

    for model_class in type(model).__mro__:
        for name, table in getattr(sys.modules.get(model_class.__module__), "__dict__", {}).items():
            if name.endswith("_ATTENTION_CLASSES") and isinstance(table, dict):
                table.setdefault(NAME, refuse)
