"""The limits that the system puts on this process."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


def cgroup_folders(root: Path, controller: str) -> Iterator[tuple[Path, int]]:
    """The folder and version of each cgroup of this process, and of their ancestors."""
    lines = []
    with suppress(OSError):
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    for line in lines:
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / folder, 1 if controllers else 2


@cache
def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or less under a cgroup's limit or `ulimit -v`."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    for folder, version in cgroup_folders(root, "memory"):
        file = folder / ("memory.limit_in_bytes" if version == 1 else "memory.max")
        with suppress(OSError, ValueError):  # no limit is "max"
            limits.append(int(file.read_text()))
    return min(limits)
