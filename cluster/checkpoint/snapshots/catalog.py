"""The snapshots that a job holds, and where their copies are."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.snapshots.files import Data, PartIndex
from cluster.core import wording

log = logging.getLogger("podslice")


class Copy(Protocol):
    """One host's data, on one node. It pickles without that data."""

    @property
    def node(self) -> str: ...

    def __hash__(self) -> int: ...

    def open(self) -> Data:
        """Raises DataLossError if it is gone."""


class Share(NamedTuple):
    """One host's parts of a snapshot."""

    indexes: dict[str, PartIndex]
    copies: list[Copy]


@dataclass(frozen=True, slots=True)
class HeldSnapshot:
    """A whole snapshot. Readers use each share's first copy."""

    spec: DirectorySpec
    step: int
    shares: Sequence[Share]  # by the host that made it
    time: float = field(default_factory=time.time)

    @property
    def name(self) -> str:
        return name_of(self.step)


def name_of(step: int) -> str:
    return f"the snapshot of step {step}"


class Catalog:
    """For each directory, the last two; or the last one, while the next is made."""

    def __init__(self) -> None:
        self._held: dict[str, list[HeldSnapshot]] = {}  # oldest first
        self._lock = threading.Lock()

    def all(self) -> list[HeldSnapshot]:
        with self._lock:
            return [each for held in self._held.values() for each in held]

    def newest(self) -> dict[str, int]:
        """The step of each directory that has any."""
        return {each.spec.path: each.step for each in self.all()}

    def make_way(self, directory: str, step: int) -> None:
        """Keeps the one that leads up to `step`. A later one is lost or damaged, or is outdated."""
        with self._lock:
            held = self._held.get(directory, [])
            held[:] = ([each for each in held if each.step < step] or held)[-1:]

    def add(self, snapshot: HeldSnapshot) -> None:
        with self._lock:
            held = self._held.get(snapshot.spec.path, [])
            earlier = [each for each in held if each.step < snapshot.step]
            self._held[snapshot.spec.path] = [*earlier[-1:], snapshot]

    def outdate(self, directory: str, step: int) -> None:
        """The program has gone back to `step`, so what came after it is of another history."""
        with self._lock:
            held = self._held.get(directory, [])
            held[:] = [each for each in held if each.step <= step]

    def clear(self) -> None:
        with self._lock:
            self._held.clear()

    def candidates(
        self, directory: str, find_lost: Callable[[set[str]], Collection[str]]
    ) -> list[HeldSnapshot]:
        """Newest first: each by its first copies, and then by its others, if it has any.

        `find_lost` says which of some nodes are gone.
        """
        held = [each for each in reversed(self.all()) if each.spec.path == directory]
        lost = find_lost({c.node for each in held for share in each.shares for c in share.copies})
        found = []
        for each in held:
            left = [[c for c in share.copies if c.node not in lost] for share in each.shares]
            if gone := [host for host, copies in enumerate(left) if not copies]:
                hosts = wording.numbered("host", gone)
                log.warning("%s is lost: no node with the shards of %s is left", each.name, hosts)
                continue
            for turn in range(max(map(len, left))):
                shares = [
                    Share(share.indexes, [copies[turn % len(copies)]])
                    for share, copies in zip(each.shares, left, strict=True)
                ]
                found.append(HeldSnapshot(each.spec, each.step, shares, each.time))
        return found
