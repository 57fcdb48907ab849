"""Follows #include lines, so that a binary is named by the files that it is made from and by no others."""

import functools
import hashlib
import os
import re
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

INCLUDE = re.compile(rb'#[ \t]*include[ \t]*["<]([^">\n]+)[">]')

_reading = threading.Lock()  # threads that start together would otherwise each read all of CUTLASS's headers
os.register_at_fork(before=_reading.acquire, after_in_parent=_reading.release, after_in_child=_reading.release)


class Included(NamedTuple):
    digest: str  # of the files' contents, but not of their timestamps or where the folders lie
    files: tuple[Path, ...]
    elsewhere: frozenset[str]  # the headers that none of the folders holds

    def changed_files(self) -> list[Path]:
        """Each file is read once in a process, so `digest` misses a later edit."""
        return [file for file in self.files if digest([file.read_bytes()]) != _read(file)[0]]


def digest(parts: Iterable[str | bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        total.update(len(data).to_bytes(8, "little"))
        total.update(data)
    return total.hexdigest()


def included_by(text: str, folders: tuple[Path, ...]) -> Included:
    """All that `text` includes, directly or not. An #include counts even where an #if would skip it."""
    with _reading:
        return _follow(_includes(text.encode()), folders)


@functools.cache
def _follow(names: tuple[str, ...], folders: tuple[Path, ...]) -> Included:
    digests: dict[Path, str] = {}
    elsewhere: set[str] = set()
    pending = [(name, folders) for name in names]
    while pending:
        name, places = pending.pop()
        if not (file := _locate(name, places)):
            elsewhere.add(name)
        elif file not in digests:
            digests[file], nested = _read(file)
            pending += ((name, (file.parent, *folders)) for name in nested)
    return Included(digest(digests.values()), tuple(digests), frozenset(elsewhere))


@functools.cache
def _locate(name: str, folders: tuple[Path, ...]) -> Path | None:
    return next((file.resolve() for folder in folders if (file := folder / name).is_file()), None)


@functools.cache
def _read(file: Path) -> tuple[str, tuple[str, ...]]:
    contents = file.read_bytes()
    return digest([contents]), _includes(contents)


def _includes(contents: bytes) -> tuple[str, ...]:
    return tuple(name.decode() for name in INCLUDE.findall(contents))
