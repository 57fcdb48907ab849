"""Our quantizer for transformers, which quantizes float checkpoints as they load and reads prepacked ones."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, auto, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from dqgemm.checkpoints import Checkpoint, Folder, blame
from dqgemm.checkpoints.native import NativeReader, check_version
from dqgemm.convert.float_model import dequantize_model
from dqgemm.convert.selection import LayerBits, checked_layer_bits
from dqgemm.convert.tables import check_embedding_bits
from dqgemm.gemm.checks import check_input_bits
from dqgemm.integrations.transformers.plan import LoadingPlan
from dqgemm.integrations.transformers.steps import Recipe, Step
from dqgemm.quant.formats import resolve_scheme
from dqgemm.quant.header import FORMAT_VERSION, METHOD


def register() -> None:
    register_quantization_config(METHOD)(DqgemmConfig)
    register_quantizer(METHOD)(DqgemmQuantizer)
    # Only for the classes in this list does transformers let a caller's config amend that of a quantized folder.
    auto.LOADING_ATTRIBUTES_CONFIG_TYPES = (*getattr(auto, "LOADING_ATTRIBUTES_CONFIG_TYPES", ()), DqgemmConfig)


class DqgemmConfig(QuantizationConfigMixin):
    """Quantizes a float checkpoint while transformers loads it. The options are those of `quantize_model`.

    Only `input_bits` also applies to a folder that is quantized already. None keeps what the folder stores, or 16.
    """

    given: dict[str, Any]  # set only by `requested_config`
    # For pickles that lack them.
    weight_type = "int"
    layer_bits: dict[str, int] | None = None
    embedding_bits: int | None = None
    input_bits: int | None = None

    def __init__(
        self,
        bits: int = 4,
        group_size: int = 128,
        symmetric: bool = False,
        skip: str | Iterable[str] | None = None,
        *,
        weight_type: str = "int",
        layer_bits: LayerBits | None = None,
        embedding_bits: int | None = None,
        input_bits: int | None = None,
    ) -> None:
        bits, group_size = resolve_scheme(bits, group_size, weight_type)
        if callable(skip):
            raise TypeError("skip must be patterns here, because it is saved in config.json")
        self.quant_method, self.format_version = METHOD, FORMAT_VERSION
        self.bits, self.group_size, self.symmetric, self.weight_type = bits, group_size, symmetric, weight_type
        self.skip = skip if skip is None or isinstance(skip, str) else list(skip)
        self.layer_bits = checked_layer_bits(layer_bits, group_size, weight_type) or None
        check_embedding_bits(embedding_bits)
        self.embedding_bits = embedding_bits
        self.input_bits = None if input_bits is None else check_input_bits(input_bits)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        with blame("quantization_config"):
            check_version(config_dict.get("format_version", FORMAT_VERSION))
            if (input_bits := config_dict.get("input_bits")) is not None:
                check_input_bits(input_bits)
        known: dict[str, Any] = {key: value for key, value in config_dict.items() if key in vars(cls())}
        # Not through the constructor: another tool's weights may have groups that we would not choose ourselves.
        return super().from_dict({}, return_unused_kwargs, **(known | kwargs))

    def to_dict(self) -> dict[str, Any]:
        """What transformers saves in config.json."""
        return {key: value for key, value in super().to_dict().items() if key != "given"}

    def get_loading_attributes(self) -> dict[str, Any]:
        return {} if self.input_bits is None else {"input_bits": self.input_bits}

    def recipe(self) -> Recipe:
        options = self.bits, self.group_size, self.symmetric, self.skip, self.weight_type, self.layer_bits or {}
        return Recipe(*options, self.embedding_bits, getattr(self, "given", {}), self.input_bits)

    @classmethod
    def as_stored(cls, plan: LoadingPlan) -> "DqgemmConfig":
        """For weights that came quantized: their commonest scheme. It only informs, as each layer has its header."""
        config = cls(input_bits=plan.input_bits)
        for scheme, _ in Counter(step.scheme for step in plan.steps if step.scheme).most_common(1):
            config.update(
                bits=scheme.bits, group_size=scheme.group_size, symmetric=None, weight_type=scheme.weight_type
            )
        return config


def requested_config(
    bits: int | None,
    group_size: int | None,
    symmetric: bool | None,
    weight_type: str | None = None,
    skip: str | Iterable[str] | None = None,
    layer_bits: LayerBits | None = None,
    embedding_bits: int | None = None,
    *,
    input_bits: int | None = None,
) -> DqgemmConfig:
    """None stands for an option that was not given. A quantized checkpoint must agree with those for weights."""
    options = {"weight_type": weight_type, "bits": bits, "group_size": group_size, "symmetric": symmetric}
    choices = {"skip": skip, "layer_bits": layer_bits, "embedding_bits": embedding_bits}
    given: dict[str, Any] = {name: value for name, value in (options | choices).items() if value is not None}
    config = DqgemmConfig(**given, input_bits=input_bits)
    config.given = given
    return config


class DqgemmQuantizer(HfQuantizer):
    """Loads every tensor by a `LoadingPlan`. transformers still builds, places, offloads and ties the model."""

    quantization_config: DqgemmConfig
    pre_quantized: bool

    def __init__(self, quantization_config: DqgemmConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._loader: Any = None
        self._device_map: Any = None
        # dqgemm.from_pretrained reads the files itself, and can reach us only through the config.
        self._checkpoint, self._device = quantization_config.__dict__.pop("request", (None, None))

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._device_map = device_map  # transformers calls this again once it has worked out "auto"

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise ValueError("dqgemm does not support transformers' tensor or expert parallelism: use device_map")
        is_foreign_call = self._checkpoint is None
        self._new_head = is_foreign_call and type(model).__name__ not in (model.config.architectures or ())
        if is_foreign_call:
            files = _checked(checkpoint_files, model.config.name_or_path)
            self._checkpoint = Checkpoint(files, NativeReader() if self.pre_quantized else None)
        self._model = model
        self.pre_quantized = False  # otherwise transformers would read every tensor ahead, in threads

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any) -> list[Any]:
        """Layers are swapped only here, because the plan needs these rules, which may include the caller's own."""
        if self._checkpoint is None:  # the model is loaded, and this is for an adapter
            return weight_conversions
        plan = LoadingPlan(
            self._model, self._checkpoint, weight_conversions, self.quantization_config.recipe(), self._new_head
        )
        if self._checkpoint.is_quantized:
            self.quantization_config = DqgemmConfig.as_stored(plan)
        self._loader = _Loader(self._model, plan.steps, self)
        return [self._loader]

    def device_of(self, name: str) -> torch.device:
        return self._device or torch.device(get_device(self._device_map, name, valid_torch_device=True))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._loader.targets.clear()  # transformers may use the same loader for an adapter next
        self._checkpoint = self._loader = self._model = None
        model._weight_conversions = []  # the model must not keep our loader, which save_pretrained could not undo
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """What transformers' `model.dequantize()` calls."""
        return dequantize_model(model) if dtype is None else dequantize_model(model.to(dtype))

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class _Loader(WeightConverter):
    """A converter that claims every tensor of the plan, and answers with what the steps make of them."""

    def __init__(self, model: Any, steps: list[Step], quantizer: DqgemmQuantizer) -> None:
        super().__init__(METHOD, METHOD, operations=[None])
        self.model, self.quantizer = model, quantizer
        self.slots = model.state_dict()
        self.steps: defaultdict[str, list[Step]] = defaultdict(list)
        self.targets: dict[str, str] = {}  # transformers calls `convert` once for each distinct value
        for step in steps:
            slot = step.name
            if step.scheme:
                slot += "." + next(iter(model.get_submodule(step.name)._buffers))
            target = self.targets.get(step.keys[0], slot)  # steps that split one tensor run together
            self.steps[target].append(step)
            self.targets.update(dict.fromkeys(step.keys, target))

    def __deepcopy__(self, memo: Any) -> "_Loader":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.targets[source_key], METHOD) if source_key in self.targets else (source_key, None)

    def add_tensor(self, *args: Any) -> None:
        """The steps read for themselves: transformers would cast the scales and move whole float layers."""

    def convert(self, layer_name: str, **kwargs: Any) -> dict[str, Tensor]:
        loaded = {}
        for step in self.steps.pop(layer_name):
            device = self.quantizer.device_of(step.name)
            state = step.run(device)
            if step.scheme:
                layer = self.model.get_submodule(step.name)
                own = {name.removeprefix(f"{step.name}."): tensor for name, tensor in state.items()}
                layer.load_state_dict(own, strict=False, assign=True)  # it takes on the weight's exact format
                loaded.update({f"{step.name}.{key}": buffer for key, buffer in layer.named_buffers() if key in own})
            else:
                loaded[step.name] = state[step.name].to(device, self.slots[step.name].dtype)
        return loaded


def _checked(files: list[str] | None, name: object) -> list[Path]:
    """The files that transformers found, once they are known to lie in the model's folder."""
    if not files:
        raise ValueError("dqgemm loads from files: for a model in memory, use dqgemm.quantize_model")
    if not os.path.isdir(str(name)):
        return [Path(file) for file in files]
    folder = Folder(str(name))
    return [folder.file(os.path.relpath(file, folder.path)) for file in files]
