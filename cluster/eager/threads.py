"""How many threads a context gets, and the one setting of BLAS that a process's contexts share."""

import threading
from dataclasses import dataclass
from typing import Any

from cluster.core import wording
from cluster.core.errors import InvalidArgumentError
from cluster.core.limits import usable_cores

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
