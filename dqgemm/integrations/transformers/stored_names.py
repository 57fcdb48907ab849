"""The names that a model's weights have in other tools' checkpoints. This is the way back from names.py."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from dqgemm.checkpoints.foreign_writer import Layer
from dqgemm.convert.fused_experts import ExpertsForm, experts_form
from dqgemm.nn.linear import float_weight, linear_class

_MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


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

    def merges(self, layer: Layer) -> bool:
        """Whether transformers finds this expert's projection a place among the stacked experts."""
        return _renamed(f"{layer.stored}.weight", self._loading)[1]

    def floats(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The tensors as save_pretrained would store them. Only those that it fuses wait for each other."""
        waiting: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors:
            stored, is_rearranged = _renamed(key, self._saving, reverse=True)
            if is_rearranged:
                waiting[stored][key] = tensor
            else:
                yield stored, tensor
        while waiting:
            yield from revert_weight_conversion(self._skeleton, waiting.popitem()[1]).items()

    def _layers(self) -> Iterator[Layer]:
        output = self._skeleton.get_output_embeddings()
        for name, module in self._skeleton.named_modules():
            if form := experts_form(module):
                yield from self._projections(name, form)
            elif base := linear_class(module):
                rows, columns = float_weight(module).shape
                yield Layer(name, self._module(name), (rows, columns), None, base is not nn.Linear, module is output)
            elif _is_router(module):
                yield Layer(name, self._module(name), module.weight.shape)

    def _projections(self, owner: str, form: ExpertsForm) -> Iterator[Layer]:
        stored = self._module(owner)
        is_like_mixtral = _renamed(f"{stored}.0.w2.weight", self._loading)[1]
        for prefix in form.prefixes:
            for expert in range(form.num_experts):
                for name in form.projections(prefix):
                    last = _MIXTRAL_PROJECTIONS[name] if is_like_mixtral else name
                    yield Layer(
                        f"{owner}.{expert}.{name}", f"{stored}.{expert}.{last}", form.matrix_shape(prefix), owner
                    )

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
