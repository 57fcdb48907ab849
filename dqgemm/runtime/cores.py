"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """A container often sees all of its host's cores, but has a quota of a few."""
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _quotas() -> Iterator[int]:
    """The limits of this process's control group and of those above it, in version 2 or 1 of cgroups."""
    for line in _words(MEMBERSHIPS):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for folder in (CGROUPS / controllers / part for part in (relative, *relative.parents)):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match [word for name in names for word in _words(folder / name)]:
                case [quota, period] if quota.isdecimal():  # "max" and "-1" mean no limit
                    yield math.ceil(int(quota) / int(period))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
