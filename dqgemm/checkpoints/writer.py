"""Writing a checkpoint so that its folder is either complete or absent."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 500_000_000  # a shard is held in memory until it is written


def check_destination(out: Path, source: Path, force: bool) -> None:
    target, source = out.resolve(), source.resolve()
    if target.is_relative_to(source) or source.is_relative_to(target) or source.is_relative_to(_workshop(target)):
        raise ValueError(f"{out} overlaps the source {source}: write somewhere else")
    if not target.exists():
        return
    if not target.is_dir():
        raise NotADirectoryError(f"{out} is not a folder")
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise ValueError(f"{out} is a mount point or the working directory: name a new folder inside it")
    contents = list(target.iterdir())
    if any(path.is_dir() for path in contents):
        raise FileExistsError(f"{out} holds other folders, which even --force does not delete")
    if contents and not (target / "config.json").exists():
        raise FileExistsError(f"{out} holds files but no model, and even --force does not delete them")
    if contents and not force:
        raise FileExistsError(f"{out} already exists: pass --force to replace it")


@contextmanager
def staged(out: Path, force: bool) -> Iterator[Path]:
    """An empty folder that takes the place of `out` if the block succeeds."""
    target = out.resolve()
    workshop = _workshop(target)
    if workshop.is_symlink():
        raise FileExistsError(f"{workshop} is in the way")
    workshop.mkdir(parents=True, exist_ok=True)
    new, old, lock = workshop / "new", workshop / "old", FileLock(workshop / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another process is writing {out}") from None
    try:
        for leftover in (new, old):  # of a run that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        new.mkdir()
        yield new
        for path in (*new.iterdir(), new):
            _sync(path)
        if force and target.exists():
            target.rename(old)
        new.rename(target)  # fails if a folder with contents has appeared meanwhile
        _sync(target.parent)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(workshop, ignore_errors=True)
        lock.release()


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> int:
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
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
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
    if len(shards) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})
    return total


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _workshop(target: Path) -> Path:
    return target.parent / f".{target.name}.partial"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
