"""The names that a model's weights have in other tools' checkpoints. This is the way back from names.py."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from dqgemm.checkpoints.foreign_writer import Layer, Release
from dqgemm.convert.fused_experts import ExpertsForm, experts_form
from dqgemm.integrations.transformers.names import MIXTRAL_PROJECTIONS
from dqgemm.nn.linear import float_weight, linear_class

_MIXTRAL = {projection: stored for stored, projection in MIXTRAL_PROJECTIONS.items()}


class StoredNames:
    """transformers renames and fuses weights as it loads them, but vLLM expects those of the released checkpoints.

    `skeleton` is the float model, on the meta device.
    """

    def __init__(self, skeleton: Any) -> None:
        self._skeleton = skeleton
        self._loading = get_model_conversion_mapping(skeleton, add_legacy=False)
        # As in save_pretrained: nothing tells whether the original had the prefix that such a rule removes.
        self._saving = [rule.reverse_transform() for rule in self._loading[::-1] if not isinstance(rule, PrefixChange)]
        self.layers = {layer.name: layer for layer in self._layers()}  # all that a format could quantize
        self.experts: dict[str, list[Layer]] = {}  # each experts module's projections, in the order of its stacks
        for layer in self.layers.values():
            if layer.experts:
                self.experts.setdefault(layer.experts, []).append(layer)

    def floats(self, keys: Iterable[str], load: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Tensors as save_pretrained would store them. Only those that it fuses are loaded together."""
        rearranged: defaultdict[str, list[str]] = defaultdict(list)
        for key in keys:
            module, _, last = key.rpartition(".")
            stored, is_rearranged = _renamed(key, self._saving, reverse=True)
            if module in self.experts and self.experts[module][0].release is Release.PROJECTIONS:
                # In a quantized checkpoint, transformers finds float experts only if they are stacked. vLLM takes
                # stacks too, except in Mixtral's family.
                yield f"{self._module(module)}.{last}", load(key)
            elif is_rearranged:
                rearranged[stored].append(key)
            else:
                yield stored, load(key)
        for group in rearranged.values():
            yield from revert_weight_conversion(self._skeleton, {key: load(key) for key in group}).items()

    def _layers(self) -> Iterator[Layer]:
        output = self._skeleton.get_output_embeddings()
        for name, module in self._skeleton.named_modules():
            if form := experts_form(module):
                yield from self._projections(name, form, module.down_proj.dtype)
            elif (base := linear_class(module)) or _is_router(module):
                weight = float_weight(module) if base else module.weight
                layer = Layer(name, self._module(name), (len(weight), weight.shape[1]), weight.dtype)
                yield layer._replace(is_conv1d=base not in (nn.Linear, None), is_output=module is output)

    def _projections(self, owner: str, form: ExpertsForm, dtype: torch.dtype) -> Iterator[Layer]:
        stored = self._module(owner)
        if _renamed(f"{stored}.0.w2.weight", self._loading)[1]:
            release = Release.MIXTRAL
        elif _renamed(f"{stored}.0.down_proj.weight", self._loading)[1]:
            release = Release.PROJECTIONS
        else:
            release = Release.LLAMA4 if form.weights_on_input else Release.STACKS
        for prefix, expert in product(form.prefixes, range(form.num_experts)):
            for last in form.projections(prefix):
                spelling = _MIXTRAL[last] if release is Release.MIXTRAL else last
                names = f"{owner}.{expert}.{last}", f"{stored}.{expert}.{spelling}"
                yield Layer(*names, form.matrix_shape(prefix), dtype, owner, release)

    def _module(self, name: str) -> str:
        """A layer keeps the model's name if transformers would rearrange its parts, or not rename them back."""
        stored, is_rearranged = _renamed(f"{name}.weight", self._saving, reverse=True)
        stored = stored.removesuffix(".weight")
        comes_back = _renamed(f"{stored}.part", self._loading)[0] == f"{name}.part"
        return stored if comes_back and not is_rearranged else name


def _renamed(key: str, rules: list[Any], reverse: bool = False) -> tuple[str, bool]:
    """The new name, and whether the tensor is also split, fused or permuted on the way."""
    renamings, converters = (
        [rule for rule in rules if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    name, pattern = rename_source_key(key, renamings, converters, reverse=reverse)
    return name, pattern is not None


def _is_router(module: Any) -> bool:
    """Routers are not linear layers in transformers, but they are in vLLM, where a config must exclude them."""
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 2 and not isinstance(module, nn.Embedding)
