"""Turning the steps that fill a quantized model into the tensors and settings of another tool's format."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dqgemm.checkpoints.errors import blame, listing
from dqgemm.checkpoints.foreign_writer import FUSED, Layer, Layouts
from dqgemm.checkpoints.formats import WRITERS
from dqgemm.integrations.transformers.steps import Step
from dqgemm.integrations.transformers.stored_names import StoredNames
from dqgemm.nn import QuantExperts, QuantLinear
from dqgemm.quant import PackedWeight, unpack
from dqgemm.quant.header import TENSORS, read_header
from dqgemm.quant.shards import padded_rows, view_rows

logger = logging.getLogger(__name__)
_EXPERTS_BIASES = ("gate_up_bias", "down_bias")


class Exporter:
    """Making one refuses what the format cannot hold, without reading a weight.

    `model` has the quantized modules that `steps` fill, and `skeleton` is the same model in float.
    """

    def __init__(self, format: str, model: Any, skeleton: Any, steps: Sequence[Step]) -> None:
        self.writer, self._names = WRITERS[format], StoredNames(skeleton)
        self._layouts: Layouts = {}
        self._global_scales: defaultdict[str, dict[str, float]] = defaultdict(dict)  # by the layer that vLLM makes
        self._members: defaultdict[str, list[Layer]] = defaultdict(list)  # each module's matrices, in stored order
        for layer in self._names.layers.values():
            self._members[layer.experts or layer.name].append(layer)
        self._ties, self._state = skeleton.all_tied_weights_keys, skeleton.state_dict()

        refused: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for step in steps:
            try:
                self._check(model, step)
            except ValueError as error:
                refused[str(error)][step.name] = None
        if refused:
            reasons = "; ".join(f"{listing(names)}: {reason}" for reason, names in refused.items())
            raise ValueError(f"{format} cannot hold {reasons}")

    def _check(self, model: Any, step: Step) -> None:
        module, _, last = step.name.rpartition(".")
        if not step.scheme:
            is_of_experts = module in self._names.layers or (module in self._members and last in _EXPERTS_BIASES)
            if step.name not in self._state and not is_of_experts:
                raise ValueError("other readers build the model from its config, which has no such tensor")
            return
        if (kind := type(model.get_submodule(step.name))) not in (QuantLinear, QuantExperts):
            raise ValueError(f"only QuantLinear and QuantExperts are exported, not {kind.__name__}")
        if not (layers := self._matrices(step.name)):
            raise ValueError("other readers build the model from its config, which has no such layer")
        for layer in layers:
            self.writer.check(layer, step.scheme)

    @property
    def layer_count(self) -> int:
        return len({layer.experts or layer.name for layer in self._layouts})

    def tensors(self, steps: Iterable[Step], device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Only one step's tensors are held at a time."""
        floats = []
        for step in steps:
            if step.scheme:
                yield from self._quantized(step.name, step.run(device))
            else:
                floats.append(step)
        quantized = {layer.name for layer in self._layouts}
        others = []
        for step in floats:
            module, _, last = step.name.rpartition(".")
            if last in _EXPERTS_BIASES and module in self._members:
                layers = self._stack(module, is_down=last == "down_bias")
                biases = step.run(device)[step.name].cpu().reshape(len(layers), -1)
                yield from ((f"{layer.stored}.bias", bias.clone()) for layer, bias in zip(layers, biases, strict=True))
            elif (layer := self._names.layers.get(module)) and (layer.experts or module in quantized):
                yield f"{layer.stored}.{last}", step.run(device)[step.name].cpu()
            else:
                others.append(step)
        yield from self._names.floats((step.name, step.run(device)[step.name].cpu()) for step in others)

    def _quantized(self, module: str, state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        prefix = next(key for key in state if key.endswith("header")).removesuffix("header")
        tensors: list[Any] = [state.get(prefix + name) for name in TENSORS]
        packed = PackedWeight(read_header(state[f"{prefix}header"]), *tensors)
        for index, layer in enumerate(self._stack(module, is_down=prefix == f"{module}.down_")):
            start = index * padded_rows(layer.shape[0])
            weight = unpack(view_rows(packed, start, start + layer.shape[0]))
            with blame(layer.name):
                parts, self._layouts[layer] = self.writer.encode(layer, weight)
            parent, _, last = layer.name.rpartition(".")
            if weight.global_scales is not None and last in FUSED:
                self._global_scales[f"{parent}.{FUSED[last]}"][layer.name] = float(weight.global_scales[0])
            yield from ((f"{layer.stored}.{name}", part.cpu()) for name, part in parts.items())

    def _matrices(self, module: str) -> list[Layer]:
        """An expert's projection is a module of its own where the experts could not be stacked."""
        return [self._names.layers[module]] if module in self._names.layers else self._members.get(module, [])

    def _stack(self, module: str, is_down: bool) -> list[Layer]:
        """The matrices in one packed weight of this module."""
        layers = self._matrices(module)
        return [layer for layer in layers if layer.name == module or layer.name.endswith(".down_proj") == is_down]

    def config(self, settings: dict[str, Any]) -> dict[str, Any]:
        """config.json, once the tensors are written. `settings` is that of the float model."""
        floats = [layer for layer in self._names.layers.values() if layer not in self._layouts]
        config = {**settings, "quantization_config": self.writer.settings(self._layouts, floats)}
        if any(f"{layer.name}.weight" in self._ties for layer in self._layouts):
            config["tie_word_embeddings"] = False
            if "text_config" in config:
                config["text_config"] = {**config["text_config"], "tie_word_embeddings": False}
        return config

    def warn_of_readers(self) -> None:
        """Name the layers that are valid in the format, and that one of its usual readers gets wrong."""
        caveats: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for layer, layout in self._layouts.items():
            for caveat in self.writer.caveats(layer, layout):
                caveats[caveat][layer.experts or layer.name] = None
        for scales in self._global_scales.values():
            if len(set(scales.values())) > 1:
                caveats["vLLM gives the NVFP4 layers that it fuses one global scale, and computes wrong results"] |= (
                    dict.fromkeys(scales)
                )
        for caveat, names in caveats.items():
            logger.warning("%s: %s", caveat, listing(names, limit=2))
