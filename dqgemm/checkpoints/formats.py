"""Telling a checkpoint's format from its configuration files."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from dqgemm.checkpoints.auto_round import auto_round_reader
from dqgemm.checkpoints.awq import AwqReader
from dqgemm.checkpoints.checkpoint import read_tensors
from dqgemm.checkpoints.compressed_tensors import CompressedTensorsWriter, compressed_tensors_reader
from dqgemm.checkpoints.config import Settings, read_json
from dqgemm.checkpoints.errors import blame
from dqgemm.checkpoints.file_names import MODELOPT_SETTINGS, QUANTIZATION_SETTINGS
from dqgemm.checkpoints.folder import Folder
from dqgemm.checkpoints.foreign_writer import ForeignWriter
from dqgemm.checkpoints.fp8 import Fp8Reader, Mxfp8Reader
from dqgemm.checkpoints.gptq import GptqReader, GptqWriter
from dqgemm.checkpoints.modelopt import ModelOptReader, modelopt_reader
from dqgemm.checkpoints.mxfp4 import Mxfp4Reader
from dqgemm.checkpoints.native import NativeReader
from dqgemm.checkpoints.reader import Reader
from dqgemm.quant.header import METHOD

logger = logging.getLogger(__name__)

# By quant_method. Settings that leave every weight in float give no reader.
READERS: dict[str, Callable[[Settings], Reader | None]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "compressed-tensors": compressed_tensors_reader,
    "auto-round": auto_round_reader,
    "fp8": Fp8Reader,
    "mxfp8": Mxfp8Reader,
    "mxfp4": Mxfp4Reader,
    "modelopt": modelopt_reader,
    METHOD: NativeReader,
}
WRITERS: dict[str, ForeignWriter] = {"compressed-tensors": CompressedTensorsWriter(), "gptq": GptqWriter()}
_OTHER_SPELLINGS = {"compressed_tensors": "compressed-tensors", "modelopt_fp4": "modelopt"}
_SECTIONS = ("quantization_config", "compression_config")
# The spellings of the settings that each layer's tensors confirm or refute, so that a wrong value cannot go unnoticed.
_SHOWN_BY_TENSORS = (("bits", "wbits", "w_bit"), ("group_size", "groupsize", "q_group_size"), ("desc_act",))


def read_config(folder: Folder, allow_pickle: bool = False) -> tuple[dict[str, Any], Reader | None]:
    """config.json without its quantization settings, and the reader that those call for."""
    path = folder.file("config.json")
    config = read_json(path)
    section = pop_section(config)

    def keys() -> Iterator[str]:
        for file in folder.weight_files(allow_pickle):
            yield from read_tensors(file, allow_pickle)

    names = without_stray_file(folder.names(*QUANTIZATION_SETTINGS), path, section, keys())
    return config, choose_reader(path, section, {file: read_json(file) for file in map(folder.file, names)})


def pop_section(config: dict[str, Any]) -> object:
    """Takes the quantization settings out of a config.json's content. None if it has none."""
    owners = [config, *(value for value in config.values() if isinstance(value, dict))]  # the text model may hold them
    sections = [owner.pop(key) for owner in owners for key in list(owner) if key.lower() in _SECTIONS]
    return next((section for section in sections if section is not None), None)


def without_stray_file(names: list[str], path: Path, section: object, keys: Iterable[str] | None) -> list[str]:
    """ModelOpt's side file often stays behind when a model is converted to float or to another format.

    `names` are those of the side files, and `keys` those of the tensors, or None if they cannot be listed. Keys are
    read only if there is no `section`, and only up to the first of ModelOpt's.
    """
    if MODELOPT_SETTINGS not in names or _may_be_from_modelopt(path, section, keys):
        return names
    logger.warning("ignoring %s: the weights are not ModelOpt's", path.with_name(MODELOPT_SETTINGS))
    return [name for name in names if name != MODELOPT_SETTINGS]


def _may_be_from_modelopt(path: Path, section: object, keys: Iterable[str] | None) -> bool:
    if section is not None:
        with blame(path):
            return _method(_settings(section), None) == "modelopt"
    return keys is None or any(key.endswith(ModelOptReader.markers + ModelOptReader.ignored) for key in keys)


def choose_reader(path: Path, section: object, side_files: dict[Path, Any]) -> Reader | None:
    """`section` holds the quantization settings of the config.json at `path`, if it has any."""
    with blame(path):
        settings = None if section is None else _settings(section)
        method = settings and _method(settings, None)

    sources = [path]
    for side_file, side_section in side_files.items():
        with blame(side_file):
            content, implied = _settings(side_section), QUANTIZATION_SETTINGS[side_file.name]
            if settings is None:
                sources, settings, method = [side_file], content, _method(content, implied)
            elif method != METHOD and method == _method(content, implied):
                sources.append(side_file)
                for conflict in _merge(settings, content):
                    logger.warning("%s contradicts %s on %s: following the latter", side_file, sources[0], conflict)
    if settings is None:
        return None
    with blame(" and ".join(map(str, sources))):
        if method not in READERS:
            found = f"quant_method {method!r:.60} is not supported" if method else "quant_method is missing"
            raise ValueError(f"{found}: dqgemm reads {', '.join(READERS)} and float checkpoints")
        return READERS[method](settings)


def _merge(settings: Settings, more: Settings) -> list[str]:
    """transformers drops the keys that it does not know from config.json, such as the version of GPTQ's zero points.

    A key with two different values is kept twice, so that a reader which needs it raises. Where the tensors are checked
    against the value anyway, the first one stands, and the key is returned. Tools rewrite tables of per-layer schemes,
    so those are not compared.
    """
    known, overruled = list(settings.items), []
    for key, value in more.items:
        spellings = next((spellings for spellings in _SHOWN_BY_TENSORS if key in spellings), None)
        values = {_spelling(own) for name, own in known if name in (spellings or (key,))}
        if values and (isinstance(value, dict) or _spelling(value) in values):
            continue
        if values and spellings:
            overruled.append(key)
        else:
            settings.items.append((key, value))
    return overruled


def _spelling(value: object) -> str:
    """The same for 4, 4.0 and "4"."""
    return str(value).lower().removesuffix(".0")


def _settings(section: object) -> Settings:
    """ModelOpt may keep its settings one level down."""
    settings = Settings(section)
    nested = [value for key, value in settings.items if key == "quantization" and isinstance(value, dict)]
    settings.items += [item for inner in nested for item in Settings(inner).items]
    return settings


def _method(settings: Settings, default: str | None) -> str | None:
    default = "modelopt" if settings.has("quant_algo") else default
    method = settings.get("quant_method", str, None) or settings.get("method", str, default)
    return method and _OTHER_SPELLINGS.get(method, method)
