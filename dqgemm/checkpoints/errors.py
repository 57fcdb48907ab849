"""Errors that say where in a checkpoint the fault is."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_FAULTS_OF_THE_MACHINE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


class CheckpointError(ValueError):
    """A checkpoint is damaged, or in a format that dqgemm does not read."""


class MissingWeights(CheckpointError):
    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(f"the checkpoint lacks {listing(names)}")


class LfsPointer(CheckpointError):
    def __init__(self, path: object) -> None:
        super().__init__(f"{path} is a git-lfs pointer, not the file itself: run `git lfs pull` in its folder")


@contextmanager
def blame(where: object, *also: type[Exception]) -> Iterator[None]:
    """Put a file's or a layer's name in front of any complaint about its contents."""
    complaints: tuple[type[Exception], ...] = (TypeError, ValueError, *also)
    try:
        yield
    except complaints as error:
        if isinstance(error, OSError) and error.errno in _FAULTS_OF_THE_MACHINE:
            raise
        reason = f"{error} is not known" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{where}: {reason}") from error


def listing(names: Iterable[str], limit: int = 4) -> str:
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
