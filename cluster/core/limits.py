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


def check_fits(size: int) -> None:
    """Raises MemoryError for more bytes than this process may have.

    An allocation can succeed and the process be killed as it is filled, and a sparse file can back
    any size that it claims.
    """
    if size > (limit := memory_limit()):
        raise MemoryError(f"{size:,} bytes are needed, and this process may have {limit:,}")


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its cgroup has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([cores or 1, *cgroup_quotas(Path("/"))])))


@cache
def cgroup_quotas(root: Path) -> tuple[float, ...]:
    """The CPU quota, in cores, of this process's cgroups and their ancestors."""
    quotas = []
    for folder, version in cgroup_folders(root, "cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # no quota is "max", or -1 in version 1
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            if quota > 0:
                quotas.append(quota / period)
    return tuple(quotas)
