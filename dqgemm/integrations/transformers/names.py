"""Finding each of a checkpoint's weights its place in a model, by transformers' own rules."""

import re
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from dqgemm.checkpoints import Checkpoint, CheckpointError, Plain, Quantized, blame
from dqgemm.checkpoints.native import NativeReader
from dqgemm.convert.fused_experts import experts_activation
from dqgemm.integrations.modules import PROJECTIONS

Weights = dict[str, Plain | Quantized]

_MIXTRAL_PROJECTIONS = dict(zip(("w1", "w3", "w2"), PROJECTIONS, strict=True))
_MIXTRAL_NAME = re.compile(r"(?<=\d\.)w[123](?=\.weight$)")


def by_model_name(checkpoint: Checkpoint, model: Any, conversions: Sequence[Any]) -> Weights:
    """The weights under the names of the model's state dict, except for experts that are stored one by one.

    Those are not merged yet, and have the names of `expert_names`. A weight that has no place keeps its own name.
    """
    conversions = deepcopy(conversions)  # they remember what they have matched
    renamings = [rule for rule in conversions if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in conversions if isinstance(rule, WeightConverter)]
    state = dict.fromkeys(model.state_dict(), True)
    singles = dict.fromkeys(
        (name for owner, module in model.named_modules() for name in expert_names(owner, module)), True
    )

    def place(key: str, is_native: bool) -> tuple[str, str | None]:
        """The name, and the pattern of the converter that leads there."""
        if is_native and key in state:
            return key, None
        respelled = _MIXTRAL_NAME.sub(lambda match: _MIXTRAL_PROJECTIONS[match[0]], key)
        for spelling, rules, targets in (
            (respelled, (renamings, []), singles),
            (key, (renamings, [] if is_native else converters), state),
            (key, ([], []), state),
        ):
            name, pattern = rename_source_key(spelling, *rules, model.base_model_prefix, targets)
            if name in targets:
                return name, pattern
        return key, None

    weights: Weights = {}
    inputs: defaultdict[str, list[tuple[str, Plain]]] = defaultdict(list)
    for key, weight in sorted(checkpoint.weights.items(), key=lambda item: dot_natural_key(item[0])):
        reader = weight.reader if isinstance(weight, Quantized) else checkpoint.reader
        name, pattern = place(key, isinstance(reader, NativeReader))  # we write weights that are converted already
        if pattern is None:
            if weights.setdefault(name, weight) is not weight:
                raise CheckpointError(f"{weight.where}: it is a second {name}, after {weights[name].keys[0]}")
        elif isinstance(weight, Plain):
            inputs[name].append((pattern, weight))
        else:
            raise CheckpointError(f"{weight.where}: it is quantized, but transformers must rearrange it into {name}")

    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    original = deepcopy(model) if inputs else model  # converters look at layers that are about to be replaced
    for name, sources in inputs.items():
        weights.update(_converted(original, name, converter_of[sources[0][0]], sources))
    return weights


def expert_names(owner: str, module: Any) -> list[str]:
    """Each expert's three weights, if `module` is one that a QuantExperts can replace."""
    count = len(module.down_proj) if experts_activation(module) else 0
    return [f"{owner}.{expert}.{projection}.weight" for expert in range(count) for projection in PROJECTIONS]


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
