"""Where a reservation gets whole slices from. A virtual one is a group of ordinary hosts."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.ray_internals import free_resources
from cluster.job.bundles import Allocation, Bundle, allocate, request, room_for, totals
from cluster.job.waiting import GRANT_SECONDS, HardwareWait

_GLANCE_SECONDS = 0.05


class SliceSource(ABC):
    """In each method, `away` are the nodes that must not be used."""

    def __init__(self, config: JobConfig) -> None:
        self._config = config

    @abstractmethod
    def count_free(self, away: set[str]) -> int:
        """By a count that may be a moment old."""

    def take(
        self, least: int, most: int, away: set[str], used: set[str], wait: HardwareWait
    ) -> list[Allocation]:
        """Up to `most` slices that are free now. It may stop early if there are not `least`.

        The job's other slices are on the nodes `used`.
        """
        taken: list[Allocation] = []
        with ExitStack() as unless_done:
            for new in self._offers(least, away, set(used), wait) if most else ():
                unless_done.callback(new.release)
                taken.append(new)
                if len(taken) == most:
                    break
            unless_done.pop_all()
        return taken

    @abstractmethod
    def _offers(
        self, least: int, away: set[str], used: set[str], wait: HardwareWait
    ) -> Iterator[Allocation]:
        """Reserves one free slice after another."""

    @abstractmethod
    def demand(self, count: int, away: set[str], held: ExitStack) -> Callable[[set[str]], bool]:
        """Keeps a request open in `held`, for an autoscaler to see.

        The result says, given the nodes that are away by then, whether to try again.
        """

    @abstractmethod
    def shortage(self, count: int, away: set[str], held: int) -> tuple[str, bool]:
        """Why `count` more than the `held` cannot be had, and whether that takes more nodes."""

    def variables(self, bundles: Sequence[Bundle]) -> Sequence[Mapping[str, str | None]]:
        """What each host needs to reach the other slices."""
        return [{}] * len(bundles)


class VirtualSlices(SliceSource):
    """Each has nodes of its own if the cluster has enough, so that one loss takes one slice."""

    def count_free(self, away: set[str]) -> int:
        return self._room(have for node, have in free_resources().items() if node not in away)

    def _offers(
        self, least: int, away: set[str], used: set[str], wait: HardwareWait
    ) -> Iterator[Allocation]:
        config = self._config
        for count in itertools.count(1):
            # What was just given back may not show as free yet, so the totals decide.
            if self._room(totals(away).values()) < max(least, count):
                return
            apart = [away | used] if used and self._room(totals(away | used).values()) else []
            for avoided in [*apart, away]:
                with ExitStack() as held:
                    group = request(config, config.hosts_per_slice, avoided, held)
                    if group.wait(GRANT_SECONDS) and (
                        new := allocate(group, config.host_resources, held)
                    ):
                        break
            else:
                return
            used.update(new[0].node_ids)
            yield new[0]

    def demand(self, count: int, away: set[str], held: ExitStack) -> Callable[[set[str]], bool]:
        group = request(self._config, count * self._config.hosts_per_slice, away, held)
        return lambda now_away: now_away != away or bool(group.wait(_GLANCE_SECONDS))

    def shortage(self, count: int, away: set[str], held: int) -> tuple[str, bool]:
        config, room = self._config, self._room(totals(away).values())
        need = " and ".join(f"{amount:g} {name}" for name, amount in config.host_resources.items())
        hosts = wording.count(config.hosts_per_slice, "host")
        text = f"each needs {hosts} with {need}, and the idle cluster would have room for {room}"
        return text, room < count + held

    def _room(self, nodes: Iterable[Mapping[str, float]]) -> int:
        return room_for(self._config.host_resources, nodes) // self._config.hosts_per_slice
