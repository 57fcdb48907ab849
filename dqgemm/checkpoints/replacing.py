"""Replacing the model in a folder, without losing the folder's other files or its privacy."""

import filecmp
import logging
import os
import shutil
from pathlib import Path

from dqgemm.checkpoints import file_names as names
from dqgemm.checkpoints.config import read_json
from dqgemm.checkpoints.errors import CheckpointError
from dqgemm.checkpoints.folder import Folder
from dqgemm.convert.files import copy_access

logger = logging.getLogger(__name__)
_MODEL_FILES = (*names.STANDARD_FILES, *names.STANDARD_WEIGHTS, *names.QUANTIZATION_SETTINGS)
# transformers applies an adapter that lies beside a model, vLLM reads every safetensors file there, and people would
# take the old licence for the new model's.
_MISLEADING = ("adapter_config.json", "*.safetensors", "*.safetensors.index.json", *names.LICENCES)


def check_is_model(folder: Path) -> None:
    """Many programs write a config.json, so a model is one that names its type and has weights beside it."""
    try:
        config = read_json(folder / "config.json")
    except (CheckpointError, FileNotFoundError):
        config = {}
    if not (config.get("model_type") or config.get("architectures")) or not _weights(folder):
        raise FileExistsError(f"{folder} holds files but no model, and even --force does not replace them")


def check_sub_folders(old: Path, new: Path) -> None:
    """A folder that belongs to neither model suggests that `old` is somebody's project."""
    if not old.exists():
        return
    own = {Path(name).parts[0] for name in Folder(old).sub_folders()}
    for path in old.iterdir():
        if path.is_dir() and path.name not in own and not (new / path.name).is_dir():
            raise FileExistsError(f"{old} holds the folder {path.name}, which is no part of a model: move it away")


def keep_other_files(old: Path, new: Path) -> None:
    """Put every file of `old` that is no part of its model into `new` as well. `old` does not change."""
    sub_folders = {old / name for name in Folder(old).sub_folders()}

    def keep(folder: Path, into: Path) -> None:
        model_files = ("*.jinja",) if folder.name == names.CHAT_TEMPLATES else _MODEL_FILES
        for path in sorted(folder.iterdir()):
            place = into / path.name
            if path.is_dir() and not path.is_symlink():
                keep(path, place if place.is_dir() else _free_name(place, path))
            elif (folder == old or folder in sub_folders) and names.matches(path.name, model_files):
                continue
            elif not (path.is_file() and place.is_file() and filecmp.cmp(path, place, shallow=False)):
                is_misleading = folder == old and names.matches(path.name, _MISLEADING)
                _link(path, _free_name(place, path, is_misleading))
        if into.exists():
            copy_access(folder, into)

    keep(old, new)


def keep_access(old: Path, new: Path) -> None:
    """Each new file gets the permissions of its namesake, and new shards those of the old weights."""
    weights = _weights(old)
    for path in new.rglob("*"):
        namesake = old / path.relative_to(new)
        if path.is_file() and namesake.is_file():
            copy_access(namesake, path)
        elif weights and path.parent == new and path.suffix == ".safetensors":
            copy_access(weights[0], path)


def _weights(folder: Path) -> list[Path]:
    patterns = (*names.STANDARD_WEIGHTS, "*.safetensors")
    return sorted(path for path in folder.iterdir() if names.matches(path.name, patterns) and path.is_file())


def _free_name(wanted: Path, original: Path, must_change: bool = False) -> Path:
    place = wanted
    while os.path.lexists(place) or (
        must_change if place == wanted else os.path.lexists(original.with_name(place.name))
    ):
        place = place.with_name(place.name + ".old")
    if place != wanted:
        logger.warning("keeping %s as %s", original, place.name)
    return place


def _link(path: Path, place: Path) -> None:
    """A hard link takes no room, and a program that has the file open goes on writing to it."""
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(path, place, follow_symlinks=False)
    except OSError:  # some file systems have no hard links
        shutil.copy2(path, place, follow_symlinks=False)
