"""Turning the steps that fill a quantized model into the tensors and settings of another tool's format."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from dqgemm.checkpoints.errors import blame, listing
from dqgemm.checkpoints.foreign_writer import FUSED, Layer, Layouts, layers_by_layout
from dqgemm.checkpoints.formats import WRITERS
from dqgemm.integrations.transformers.steps import Step
from dqgemm.integrations.transformers.stored_names import StoredNames
from dqgemm.nn import QuantExperts, QuantLinear
from dqgemm.quant import PackedWeight, unpack
from dqgemm.quant.header import TENSORS, read_header
from dqgemm.quant.shards import padded_rows, view_rows

logger = logging.getLogger(__name__)
_UNKNOWN = "other readers build the model from its config, which has no such layers, or gives them other sizes"
_BIASED_EXPERTS = (
    "transformers and vLLM pass over quantized experts with biases, such as gpt-oss's, and would compute wrong results "
    "(export the float model with --skip experts,lm_head)"
)
_ONE_GLOBAL_SCALE = "vLLM gives the NVFP4 layers that it fuses one global scale, and computes wrong results"


class Exporter:
    """Making one refuses what the format cannot hold, without reading a weight.

    `model` has the quantized modules that `steps` fill, and `skeleton` is the same model in float.
    """

    def __init__(self, format: str, model: Any, skeleton: Any, steps: Iterable[Step]) -> None:
        self.writer, self._names = WRITERS[format], StoredNames(skeleton)
        self._ties, self._float_keys = skeleton.all_tied_weights_keys, skeleton.state_dict().keys()
        self._layouts: Layouts = {}  # of the layers that are written
        self._global_scales: defaultdict[str, dict[str, float]] = defaultdict(dict)  # by the layer that vLLM makes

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
        if not step.scheme:
            if step.name not in self._float_keys and not self._owners(step.name):
                raise ValueError(_UNKNOWN)
            return
        module = model.get_submodule(step.name)
        if type(module) is QuantLinear:
            shapes = [(module.out_features, module.in_features)]
        elif type(module) is QuantExperts:
            if module.down_bias is not None:
                raise ValueError(_BIASED_EXPERTS)
            shapes = [(module.hidden_size, module.intermediate_size)] * module.num_experts
        else:
            raise ValueError(f"only QuantLinear and QuantExperts are exported, not {type(module).__name__}")
        if shapes != [layer.shape for layer in self._matrices(step.name, "down_")]:
            raise ValueError(_UNKNOWN)
        for layer in self._names.experts.get(step.name) or [self._names.layers[step.name]]:
            self.writer.check(layer, step.scheme)

    def tensors(self, steps: Iterable[Step], device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Only one step's tensors are held at a time."""
        floats: dict[str, Step] = {}
        for step in steps:
            if step.scheme:
                yield from self._quantized(step.name, step.run(device))
            else:
                floats[step.name] = step

        def load(key: str) -> Tensor:
            return floats.pop(key).run(device)[key].cpu()

        for key in list(floats):  # a bias must lie beside its weight, and only now is it known which are quantized
            for layer in self._owners(key):
                if layer in self._layouts:
                    yield f"{layer.stored}.{key.rpartition('.')[2]}", load(key).clone()
        yield from self._names.floats(list(floats), load)

    def _quantized(self, module: str, state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        prefix = next(key for key in state if key.endswith("header")).removesuffix("header")
        tensors: list[Any] = [state.get(prefix + name) for name in TENSORS]
        packed = PackedWeight(read_header(state[f"{prefix}header"]), *tensors)
        for index, layer in enumerate(self._matrices(module, prefix.removeprefix(f"{module}."))):
            start = index * padded_rows(layer.shape[0])
            weight = unpack(view_rows(packed, start, start + layer.shape[0]))
            with blame(layer.name):
                parts, self._layouts[layer] = self.writer.encode(layer, weight)
            parent, _, last = layer.name.rpartition(".")
            if weight.global_scales is not None and last in FUSED:
                self._global_scales[f"{parent}.{FUSED[last]}"][layer.name] = float(weight.global_scales[0])
            yield from ((f"{layer.stored}.{name}", part.cpu()) for name, part in parts.items())

    def _matrices(self, module: str, buffer: str) -> list[Layer]:
        """The layers that a module keeps in a buffer whose name starts so. A linear layer has only itself."""
        if module in self._names.layers:
            return [self._names.layers[module]]
        layers = self._names.experts.get(module, [])
        return [layer for layer in layers if layer.name.endswith(".down_proj") == buffer.startswith("down_")]

    def _owners(self, key: str) -> list[Layer]:
        """The layers whose float weight or bias this tensor is."""
        module, _, last = key.rpartition(".")
        return self._matrices(module, last) if last in ("weight", "bias") else []

    def config(self, settings: dict[str, Any]) -> dict[str, Any]:
        """config.json, once the tensors are written. `settings` is that of the float model."""
        floats = [layer for layer in self._names.layers.values() if layer not in self._layouts]
        config = {**settings, "quantization_config": self.writer.settings(self._layouts, floats)}
        if any(f"{layer.name}.weight" in self._ties for layer in self._layouts):
            config["tie_word_embeddings"] = False
            if config.get("text_config"):
                config["text_config"] = {**config["text_config"], "tie_word_embeddings": False}
        return config

    def warn_of_readers(self) -> None:
        """Name the layers that are valid in the format, but that one of its usual readers refuses or gets wrong."""
        caveats: defaultdict[str, dict[str, None]] = defaultdict(dict)
        usual, *_ = layers_by_layout(self._layouts)
        for layer in self._names.layers.values():
            layout = self._layouts.get(layer)
            for caveat in self.writer.caveats(layer, layout, usual):
                caveats[caveat][layer.experts or layer.name] = None
        for scales in self._global_scales.values():
            if len(set(scales.values())) > 1:
                caveats[_ONE_GLOBAL_SCALE] |= dict.fromkeys(scales)
        for caveat, names in caveats.items():
            logger.warning("%s: %s", caveat, listing(names, limit=2))
