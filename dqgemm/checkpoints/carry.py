"""Copying everything but a model's weights into the folder that gets its new weights."""

import glob
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from dqgemm.checkpoints import file_names as names
from dqgemm.checkpoints.config import as_utf8
from dqgemm.checkpoints.errors import CheckpointError, LfsPointer, listing
from dqgemm.checkpoints.folder import Folder, is_lfs_pointer

logger = logging.getLogger(__name__)


def carry_over(source: Folder, weights: Sequence[Path], out: Path) -> None:
    """`weights` are the files that the model was read from. A fault raises only if the model needs the file."""
    indexes = source.names("*.safetensors.index.json")
    read = map(glob.escape, [*indexes, *(path.relative_to(source.path).as_posix() for path in weights)])
    superseded = ["config.json", *names.QUANTIZATION_SETTINGS, *names.STANDARD_WEIGHTS, *read]
    left_out = [*superseded, *names.OTHER_WEIGHTS, *names.HIDDEN]
    source.download(*names.STANDARD_FILES, ignore=["*/*"])
    needed = [*names.STANDARD_FILES, *(f"{glob.escape(folder)}/*" for folder in source.sub_folders())]
    try:
        source.download("*", ignore=left_out)
    except OSError as error:  # offline, the cache may hold all that the model needs, but not its README
        source.download(*needed, ignore=left_out)
        logger.warning("copying only the files that are in the cache: %s", error)

    copies = []
    for name in _walk(source, source.path, left_out):
        if names.matches(name, left_out):
            copies += [name] if names.matches(name, names.OTHER_WEIGHTS) else []
            continue
        is_needed = names.matches(name, needed) or names.matches(name + "/", needed)
        try:
            _copy(source, name, out, is_needed)
        except (CheckpointError, PermissionError) as error:
            if is_needed:
                raise
            logger.warning("leaving out a file: %s", error)
    if copies:
        logger.info("leaving out other copies of the weights: %s", listing(copies))


def carry_companions(source: Folder, out: Path) -> None:
    """Only the tokenizer, processor, code and licence, for a model that may have changed since it was loaded."""
    templates = [f"{names.CHAT_TEMPLATES}/{path.name}" for path in source.path.glob(f"{names.CHAT_TEMPLATES}/*.jinja")]
    for name in source.names(*source.companions, *names.LICENCES) + templates:
        _copy(source, name, out, is_needed=True)


def _walk(source: Folder, folder: Path, left_out: Sequence[str], parents: Sequence[Path] = ()) -> Iterator[str]:
    """Relative paths. A folder is not entered if it is left out, outside, unreadable or a link to its own parent."""
    parents = [*parents, folder.resolve()]
    for path in sorted(folder.iterdir()):
        name = path.relative_to(source.path).as_posix()
        is_folder = os.path.isdir(path)
        if is_folder and names.matches(name + "/", left_out):
            yield name + "/"
        elif is_folder and source.holds(path) and path.resolve() not in parents and os.access(path, os.R_OK | os.X_OK):
            yield from _walk(source, path, left_out, parents)
        else:
            yield name


def _copy(source: Folder, name: str, out: Path, is_needed: bool) -> None:
    path, copy = source.locate(name), out / name
    if is_lfs_pointer(path):
        if is_needed and path.suffix in (".json", ".txt", ".safetensors"):  # any other is usually a spare form of these
            raise LfsPointer(path)
        logger.warning("%s", LfsPointer(path))
    copy.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".json", ".jinja") and (is_needed or names.matches(name, names.COMPANIONS)):
        copy.write_bytes(as_utf8(path))
    else:
        shutil.copyfile(path, copy)
    for part in (Path(name), *Path(name).parents[:-1]):  # a private file or sub-folder stays private
        (out / part).chmod((out / part).stat().st_mode & ((source.path / part).stat().st_mode | 0o7700))
