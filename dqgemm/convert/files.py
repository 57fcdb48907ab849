"""What a new file or folder needs before it may take the place of an old one."""

import os
import shutil
from pathlib import Path


def sync(path: Path) -> None:
    """Wait until the file, or the folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def copy_access(old: Path, new: Path) -> None:
    """The owner where that is allowed, the group, the mode and any access control list."""
    status = old.stat()
    shutil.copystat(old, new)
    os.utime(new)
    try:
        os.chown(new, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
    except OSError:  # the old group's rights must not go to another group
        new.chmod(status.st_mode & ~0o070)
