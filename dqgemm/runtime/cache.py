"""Compiled kernels on disk: one checksummed file each, published by an atomic rename."""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import uuid
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from dqgemm.runtime.kernel import Compiled

SUFFIX = ".kernel"
LOCK_TIMEOUT_SECONDS = 60  # after this we compile it ourselves, since the lock's holder may have been suspended

logger = logging.getLogger("dqgemm")


def folder() -> Path:
    root = os.environ.get("DQGEMM_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dqgemm")
    return Path(os.path.expanduser(root), "kernels")


def check_private(path: Path) -> None:
    """Whoever can write to the folder chooses the code that we run."""
    status = path.stat()
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {path}")


def prepare() -> Path:
    """The cache's folder, created if need be. Raises OSError if it cannot be used."""
    path = folder()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    check_private(path)
    return path


def read(path: Path, key: str) -> Compiled | None:
    """None if the entry is absent or damaged."""
    try:
        checksum, _, body = (path / (key + SUFFIX)).read_bytes().partition(b"\0")
    except OSError:
        return None
    if checksum != _checksum(key, body):
        _warn_once(f"ignoring the damaged kernel {path / (key + SUFFIX)}")
        return None
    *texts, cubin = body.split(b"\0", 3)
    return Compiled(cubin, *(text.decode() for text in texts))


def write(path: Path, key: str, compiled: Compiled) -> None:
    texts = (compiled.symbol, compiled.log.replace("\0", ""), compiled.compiler)
    body = b"\0".join([*(text.encode() for text in texts), compiled.cubin])
    draft = path / f"{key}.{uuid.uuid4().hex}.draft"
    try:
        draft.write_bytes(_checksum(key, body) + b"\0" + body)
        draft.replace(path / (key + SUFFIX))
    finally:
        draft.unlink(missing_ok=True)


def find(key: str) -> Compiled | None:
    try:
        return read(prepare(), key)
    except OSError:
        return None


def get_or_build(key: str, build: Callable[[], Compiled]) -> Compiled:
    """Of many processes that miss together, one builds. Trouble with the folder never fails a build."""
    try:
        path = prepare()
    except OSError as error:
        _warn_not_saved(error)
        return build()
    if found := read(path, key):
        return found
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # the lock saves work; correctness does not need it
            held.enter_context(FileLock(path / f"{key}.lock", timeout=LOCK_TIMEOUT_SECONDS))
        if found := read(path, key):
            return found
        compiled = build()
        try:
            write(path, key, compiled)
        except OSError as error:
            _warn_not_saved(error)
        return compiled


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode()


def _warn_not_saved(error: OSError) -> None:
    cause = error.strerror or error
    _warn_once(f"keeping kernels in memory only: cannot use {folder()} ({cause}); DQGEMM_CACHE_DIR picks another")


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
