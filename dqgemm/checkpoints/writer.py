"""Writing a checkpoint so that its folder is either complete or absent."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from dqgemm.checkpoints import replacing
from dqgemm.convert.files import copy_access, sync

logger = logging.getLogger(__name__)
SHARD_BYTES = 500_000_000  # a shard is held in memory until it is written


def check_destination(out: Path, source: Path | None, force: bool) -> None:
    """It first puts back a model that a killed run had moved out of `out`."""
    target, source = _absolute(out), source and _absolute(source)
    if source and (target.is_relative_to(source) or any(map(source.is_relative_to, (target, _workshop(target))))):
        raise ValueError(f"{out} overlaps the source {source}: write somewhere else")
    if _workshop(target).exists():
        with _locked_workshop(target):
            pass
    if not target.exists():
        return
    if not target.is_dir():
        raise NotADirectoryError(f"{out} is not a folder")
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise ValueError(f"{out} is a mount point or the working directory: name a new folder inside it")
    if not os.access(target, os.W_OK):
        raise PermissionError(f"{out} is read-only")
    if any(target.iterdir()):
        replacing.check_is_model(target)
        if not force:
            raise FileExistsError(f"{out} already exists: pass --force to replace it")


@contextmanager
def staged(out: Path, force: bool) -> Iterator[Path]:
    """An empty folder that takes the place of `out` if the block succeeds."""
    target = _absolute(out)
    with _locked_workshop(target) as workshop:
        new = workshop / "new"
        new.mkdir()
        yield new
        if target.exists():
            replacing.keep_access(target, new)
            copy_access(target, new)
        for path in (*new.rglob("*"), new):
            sync(path)
        if force and target.exists() and any(target.iterdir()):
            replacing.check_is_model(target)  # again, as hours may have passed
            replacing.keep_other_files(target, new)
            sync(new)
            target.rename(workshop / "old")
        new.rename(target)  # fails if a folder with contents has appeared meanwhile
        sync(target.parent)


@contextmanager
def _locked_workshop(target: Path) -> Iterator[Path]:
    """The private folder beside `target` in which its replacement is built. It is cleared before and after."""
    workshop = _workshop(target)
    if workshop.is_symlink():
        raise FileExistsError(f"{workshop} is in the way")
    workshop.mkdir(0o700, parents=True, exist_ok=True)
    lock = FileLock(workshop / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another process is writing {target}") from None
    try:
        _clear(workshop, target)
        try:
            yield workshop
        finally:
            _clear(workshop, target)
    finally:
        with suppress(OSError):
            (workshop / "lock").unlink()
            workshop.rmdir()
        lock.release()


def _clear(workshop: Path, target: Path) -> None:
    """Undo a replacement that stopped between its two renames, and delete what is no longer needed."""
    new, old, discarded = workshop / "new", workshop / "old", workshop / "discarded"
    if old.exists() and (new.exists() or not target.exists()):
        if target.exists() and any(target.iterdir()):
            raise FileExistsError(f"a run that was killed left the earlier {target} in {old}: move or delete that")
        old.rename(target)
        logger.warning("put back %s, which an interrupted run had moved away", target)
    if old.exists():
        shutil.rmtree(discarded, ignore_errors=True)
        old.rename(discarded)  # so that a half-deleted model is never put back
    for leftover in (new, discarded):
        shutil.rmtree(leftover, ignore_errors=True)


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]], always_index: bool = False) -> int:
    """Write safetensors shards, named as transformers names them, and return the tensors' size in bytes."""
    shards: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    addresses: set[int] = set()
    total = written = 0

    def flush() -> None:
        path = folder / f"{len(shards)}.part"
        try:
            save_file(shard, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the weights: {error}") from error
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private, whatever the umask says
        shards.append(list(shard))
        shard.clear()
        addresses.clear()

    for name, tensor in tensors:
        if shard and total - written + tensor.nbytes > SHARD_BYTES:
            flush()
            written = total
        # A pickle's tied weights share their memory, which safetensors refuses.
        shard[name] = tensor.clone() if tensor.data_ptr() in addresses else tensor.contiguous()
        addresses.add(shard[name].data_ptr())
        total += tensor.nbytes
    flush()

    places = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        places.update(dict.fromkeys(names, file))
    if len(shards) > 1 or always_index:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})
    return total


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _absolute(path: Path) -> Path:
    return Path(os.path.expanduser(path)).resolve()


def _workshop(target: Path) -> Path:
    return target.parent / f".{target.name}.partial"
