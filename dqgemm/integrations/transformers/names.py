"""Finding each of a checkpoint's weights its place in a model, by transformers' own rules."""

import re
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from dqgemm.checkpoints import Checkpoint, CheckpointError, Plain, Quantized, blame
from dqgemm.checkpoints.native import NativeReader
from dqgemm.convert.fused_experts import experts_form
from dqgemm.integrations.transformers.experts import stored_names
from dqgemm.integrations.transformers.rows import join_rows, split_rows
from dqgemm.integrations.transformers.steps import Weights

MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_MIXTRAL_NAME = re.compile(r"(?<=\d\.)w[123](?=\.weight$)")
_PLURAL_NAME = re.compile(r"\.(gate_up_proj|down_proj)s\.(\d+)\.")  # quantizers' lists of gpt-oss's experts


def by_model_name(checkpoint: Checkpoint, model: Any, conversions: Sequence[Any]) -> Weights:
    """The weights under the names of the model's state dict, except for experts that are stored one by one.

    Those are not merged yet, and have the names of `stored_names`. A weight that has no place keeps its own name.
    """
    conversions = deepcopy(conversions)  # they remember what they have matched
    renamings = [rule for rule in conversions if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in conversions if isinstance(rule, WeightConverter)]
    state = dict.fromkeys(model.state_dict(), True)
    expert_parts = {
        name: True
        for owner, module in model.named_modules()
        if (form := experts_form(module))
        for name in stored_names(owner, module, form)
    }

    # A reader itself transposes a quantized stack of experts, so only converters that join two stacks apply to one.
    joiners = [converter for converter in converters if _joins_stacks(converter)]

    def place(key: str, is_converted: bool, applicable: list[Any]) -> tuple[str, str | None]:
        """The name, and the pattern of the converter that leads there."""
        if is_converted and (key in state or key in expert_parts):
            return key, None
        respelled = _MIXTRAL_NAME.sub(lambda match: MIXTRAL_PROJECTIONS[match[0]], key)
        for spelling, rules, targets in (
            (_PLURAL_NAME.sub(r".\2.\1.", respelled), (renamings, []), expert_parts),
            (key, (renamings, applicable), state),
            (key, ([], []), state),
        ):
            name, pattern = rename_source_key(spelling, *rules, model.base_model_prefix, targets)
            if name in targets:
                return name, pattern
        return key, None

    weights: Weights = {}
    inputs: defaultdict[str, list[tuple[str, Any]]] = defaultdict(list)
    for key, weight in sorted(checkpoint.weights.items(), key=lambda item: dot_natural_key(item[0])):
        reader = weight.reader if isinstance(weight, Quantized) else checkpoint.reader
        if isinstance(reader, NativeReader):  # we write weights that are converted already
            name, pattern = place(key, True, [])
        elif isinstance(weight, Quantized) and weight.expert_count is not None:
            name, pattern = place(key, True, joiners)
        else:
            name, pattern = place(key, False, converters)
        if pattern is not None:
            inputs[name].append((pattern, weight))
        elif weights.setdefault(name, weight) is not weight:
            raise CheckpointError(f"{weight.where}: it is a second {name}, after {weights[name].keys[0]}")

    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    original = deepcopy(model) if inputs else model  # converters look at layers that are about to be replaced
    for name, sources in inputs.items():
        converter = converter_of[sources[0][0]]
        halves = [name.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")]
        if converter in joiners and halves[0] in expert_parts:
            weights.update({halves[converter.source_patterns.index(pattern)]: weight for pattern, weight in sources})
        elif all(isinstance(weight, Plain) for _, weight in sources):
            weights.update(_converted(original, name, converter, sources))
        else:
            weights.update(_rearranged(name, converter, sources))
    return weights


def _joins_stacks(converter: Any) -> bool:
    """Whether it puts a stack of gate projections and one of up projections together, as Step 3.7's does."""
    operations = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    is_gate_up = converter.target_patterns[0].endswith("experts.gate_up_proj")
    return is_gate_up and operations == [(Concatenate, 1)] and len(converter.source_patterns) == 2


def _rearranged(name: str, converter: Any, sources: list[tuple[str, Any]]) -> Weights:
    """What a converter makes of quantized weights, if it only joins them or splits one evenly, by rows."""
    by_pattern, targets = dict(sources), converter.target_patterns
    quantized = [weight for _, weight in sources if isinstance(weight, Quantized)]
    operation, *more = converter.operations
    if (
        not more
        and getattr(operation, "dim", None) == 0
        and len(quantized) == len(sources) == len(converter.source_patterns)
    ):
        if type(operation) is Concatenate:
            return {name: join_rows([by_pattern[pattern] for pattern in converter.source_patterns])}
        if type(operation) is Chunk and targets[0] in name:
            names = [name.replace(targets[0], target) for target in targets]
            return {each: split_rows(quantized[0], len(names), index) for index, each in enumerate(names)}
    raise CheckpointError(f"{quantized[0].where}: it is quantized, but transformers must rearrange it into {name}")


def _converted(model: Any, name: str, converter: Any, sources: list[tuple[str, Plain]]) -> Weights:
    """What a converter splits, merges or transposes its sources into. Only shapes are worked out now."""

    def convert(on_meta: bool) -> dict[str, Tensor]:
        run = deepcopy(converter)
        for pattern, source in sources:
            run.add_tensor(name, source.keys[0], pattern, source.like.to("meta") if on_meta else source.load())
        with blame(sources[0][1].where, RuntimeError, KeyError):
            results = run.convert(name, model=model, config=model.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in results.items()}

    def load(target: str) -> Tensor:
        return convert(on_meta=False)[target]

    keys = [key for _, source in sources for key in source.keys]
    likes = convert(on_meta=True)
    return {target: Plain(keys, sources[0][1].where, like, partial(load, target)) for target, like in likes.items()}
