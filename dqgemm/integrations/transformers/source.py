"""A model's folder as transformers' objects, built from files that we have read and checked ourselves."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from dqgemm.checkpoints import Checkpoint, CheckpointError, Folder, blame
from dqgemm.checkpoints.config import as_utf8, read_json, sections
from dqgemm.checkpoints.file_names import VOCABULARIES
from dqgemm.checkpoints.formats import read_config
from dqgemm.quant.layout import SCALE_DTYPES

# Keys by which a config could make transformers fetch and run kernels, or read other files.
_NOT_DATA = ("attn_implementation", "experts_implementation", "configuration_files", "transformers_weights")
_NOT_SETTINGS = ("generation_config", "distributed_config")  # arguments of from_pretrained that some configs also have
_LOWER_CASE = ("dtype", "torch_dtype", "hidden_act", "hidden_activation", "activation_function", "rope_type")
# The settings for which building a model makes one Python object per item.
_LAYER_COUNT = re.compile(r"(num|n)_\w{0,30}layers?|(en|de)coder_layers|depth")
_EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_\w{0,30}experts")
MAX_EXPERTS, MAX_LABELS = 100_000, 1_000_000


class Source:
    """Opening one reads its configs and maps its weights. `settings` is config.json, less the quantization."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
        **hub_options: Any,
    ) -> None:
        self.folder = Folder(name, with_code=trust_remote_code, **hub_options)
        self._trust_remote_code = trust_remote_code
        self.settings, reader = read_config(self.folder, allow_pickle)
        self.where = self.folder.path / "config.json"
        _normalize(self.settings)
        self.weight_files = self.folder.weight_files(allow_pickle)
        self.checkpoint = Checkpoint(self.weight_files, reader, allow_pickle)
        with blame(self.where, Exception):  # transformers' checks raise errors of every kind
            _check_counts(self.settings, self.checkpoint.tensors)
            self.config, self.model_class = self._classes()
        self.config.name_or_path = self.folder.name

    @property
    def dtype(self) -> torch.dtype:
        """The config's, or else that of the largest float tensor."""
        if self.config.dtype in SCALE_DTYPES:
            return self.config.dtype
        floats = [tensor for tensor in self.checkpoint.tensors.values() if tensor.dtype in SCALE_DTYPES]
        return max(floats, key=torch.Tensor.numel).dtype if floats else torch.float32

    def generation_config(self) -> GenerationConfig | None:
        """From generation_config.json, or else from config.json, where older models keep these settings."""
        for path in self.folder.find("generation_config.json"):
            content = read_json(path)
            with blame(path):
                return GenerationConfig.from_dict(content)
        if not self.model_class.can_generate():
            return None
        with blame(self.where):
            return GenerationConfig.from_model_config(deepcopy(self.settings))

    def tokenizer(self) -> Any:
        options = {"config": self.config, "trust_remote_code": self._trust_remote_code}
        files = [self.folder.locate(name) for name in self.folder.names(*self.folder.companions)]
        texts = {path.name: as_utf8(path) for path in files if path.suffix in (".json", ".jinja")}
        try:
            with (
                self._readable_folder(texts) as path,
                blame(f"{self.folder.name}: cannot load its tokenizer", Exception),
            ):
                tokenizer = AutoTokenizer.from_pretrained(path, **options)
                # Without its files, transformers makes up a tokenizer that knows no words.
                if (names := tokenizer.vocab_files_names.values()) and not self.folder.names(*VOCABULARIES, *names):
                    raise ValueError(f"there is no {' or '.join(names)}")
        except CheckpointError:
            self.folder.find(*self.folder.companions)  # raises the true cause if one is a git-lfs pointer or unreadable
            for name in self.folder.names("tokenizer*.json", "special_tokens_map.json", "vocab.json"):
                with blame(f"{self.folder.path / name} is not valid JSON"):  # transformers does not say which file
                    json.loads(texts[name])
            raise
        if not self.folder.names("tokenizer.json"):
            self.folder.find(*names)  # transformers would read a pointer in place of vocab.txt as three words
        return tokenizer

    def override(self, options: dict[str, Any]) -> None:
        """Move the options that name settings of the config into it, as transformers does when it reads one."""
        for key in [key for key in options if hasattr(self.config, key) and key not in _NOT_SETTINGS]:
            current, value = getattr(self.config, key), options.pop(key)
            if isinstance(current, PreTrainedConfig) and isinstance(value, dict):
                value = type(current)(**(current.to_dict() | value))
            setattr(self.config, key, value)

    def skeleton(self) -> Any:
        """The model on the meta device."""
        with blame(self.where, Exception), torch.device("meta"):
            return self.model_class._from_config(deepcopy(self.config), dtype=self.dtype)

    @contextmanager
    def _readable_folder(self, texts: dict[str, bytes]) -> Iterator[Path]:
        """A temporary folder for transformers, with our config.json, `texts`, and links to the model's other files."""
        texts = {**texts, "config.json": json.dumps(self.settings).encode()}
        with ExitStack() as stack:
            try:
                # transformers names its cache of a model's own code after the folder, so that name is kept.
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), self.folder.path.resolve().name)
                folder.mkdir(exist_ok=True)
                for name, text in texts.items():
                    (folder / name).write_bytes(text)
                for name in set(os.listdir(self.folder.path)) - texts.keys():
                    (folder / name).symlink_to(self.folder.path.absolute() / name)
            except OSError as error:
                raise OSError(
                    error.errno, f"cannot write to the temporary folder (TMPDIR): {error.strerror}"
                ) from error
            yield folder

    def _classes(self) -> tuple[Any, Any]:
        remote = self.settings.get("auto_map") or {}
        if self._trust_remote_code and any("Model" in name for name in remote):
            return _remote_classes(self.folder.path, self.settings)
        if (model_type := self.settings.get("model_type")) not in transformers.CONFIG_MAPPING:
            advice = "its own code needs trust_remote_code=True (--trust-remote-code)" if remote else "try a newer one"
            raise ValueError(f"transformers {transformers.__version__} has no model_type {model_type!r:.60}: {advice}")
        with self._readable_folder({}) as folder:  # AutoConfig corrects some configs, but only those in files
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for name in config.architectures or ():
            model_class = getattr(transformers, name, None)
            if isinstance(model_class, type) and issubclass(model_class, PreTrainedModel):
                return config, model_class
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"architectures names no model of transformers: {config.architectures!r:.100}")
        return config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _remote_classes(folder: Path, settings: dict[str, Any]) -> tuple[Any, Any]:
    references = settings["auto_map"]
    auto_models = [name for name in ("AutoModelForCausalLM", *references) if "Model" in name and name in references]
    model_class = get_class_from_dynamic_module(references[auto_models[0]], folder)
    model_class.register_for_auto_class(auto_models[0])  # so that save_pretrained copies the code
    if "AutoConfig" in references:
        model_class.config_class.register_for_auto_class()
    return model_class.config_class.from_dict(dict(settings)), model_class


def _normalize(settings: dict[str, Any]) -> None:
    for section in sections(settings):
        for key, value in list(section.items()):
            if any(word in key for word in _NOT_DATA):
                del section[key]
            elif key in _LOWER_CASE and isinstance(value, str):
                section[key] = value.lower().removeprefix("torch.")
            elif key == "model_type" and isinstance(value, str) and value.lower() in transformers.CONFIG_MAPPING:
                section[key] = value.lower()


def _check_counts(settings: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    """Building a billion layers, experts or labels would take for ever, even without their weights."""
    longest = max((size for tensor in tensors.values() if tensor.numel() for size in tensor.shape), default=0)
    for section in sections(settings):
        for key, count in section.items():
            if not isinstance(count, int):
                continue
            if _LAYER_COUNT.fullmatch(key) and count > max(len(tensors), 1000):
                raise ValueError(f"{key} is {count}, but the checkpoint has only {len(tensors)} tensors")
            limit = MAX_LABELS if key == "num_labels" else MAX_EXPERTS if _EXPERT_COUNT.fullmatch(key) else None
            if limit and count > max(longest, limit):
                raise ValueError(f"{key} is {count}, but no tensor of the checkpoint is longer than {longest}")
