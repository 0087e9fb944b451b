"""How many threads a context gets, and the one setting of BLAS that a process's contexts share."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from cluster.core import wording
from cluster.core.errors import InvalidArgumentError
from cluster.eager.limits import cgroup_folders

MAX_THREADS = 1024


@dataclass(frozen=True, slots=True)
class Threads:
    """The sizes of a context's intra-op and inter-op thread pools."""

    intra: int
    inter: int

    @classmethod
    def choose(cls, intra: int, inter: int, *, hosts: int = 1, width: int = 1) -> "Threads":
        """Fill in each 0 for one of `hosts` on this machine, with `width` things to do at once."""
        for name, count in (("intra_op_threads", intra), ("inter_op_threads", inter)):
            if type(count) is not int or not 0 <= count <= MAX_THREADS:
                raise InvalidArgumentError(
                    f"{name} must be an int from 1 to {MAX_THREADS}, or 0 to choose, not {count!r}"
                )
        share = min(max(1, usable_cores() // hosts), MAX_THREADS)
        if not intra and not inter:
            # BLAS has one pool for all its callers, so a mix of both kinds would leave cores idle.
            inter = share if width >= share else 1
        return cls(intra or max(1, share // inter), inter or max(1, share // intra))

    def __str__(self) -> str:
        return f"{self.intra} intra-op and {wording.count(self.inter, 'inter-op thread')}"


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


class _Blas:
    """BLAS gets the least that any open context asked for, and its own setting back after."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the collector may release a claim at any moment
        self._claims: list[int] = []
        self._libraries: Any = None
        self._original: Any = None

    def claim(self, threads: int) -> None:
        from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

        with self._lock:
            self._claims.append(threads)
            if self._libraries is None:
                self._libraries = ThreadpoolController().select(user_api="blas")
                self._original = self._libraries.limit(limits=None)
            self._libraries.limit(limits=min(self._claims))

    def release(self, threads: int) -> None:
        with self._lock:
            self._claims.remove(threads)
            if self._claims:
                self._libraries.limit(limits=min(self._claims))
            else:
                self._libraries = None
                self._original.restore_original_limits()


BLAS = _Blas()
