"""Runs a host's replicas on threads, and carries out their collectives with the other hosts.

The caller's thread waits until every replica has come to a collective or to its end. Then the hosts
compare where they are, so replicas that part ways get an error and never hang.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cluster.comm.failure import Failure, ReleasedError
from cluster.core.dtypes import Array, Shape, name_of
from cluster.core.errors import InvalidArgumentError
from cluster.eager.cross_replica import Collective, Sum, widened
from cluster.eager.tpu import Replica, TpuSystem
from cluster.graph.tpu.placing import Address, ReplicaPlacement
from cluster.graph.tpu.queues import INFEED, OUTFEED, FeedQueues, Item

T = TypeVar("T")
SIGNATURE = "a replicated TPU computation"
_POLL_SECONDS = 0.1  # so that the caller can be interrupted


class _Stop(NamedTuple):
    """Where a replica has come to. With no collective, that is its end."""

    collective: Collective | None = None
    dtype: Any = None
    shape: Shape = ()

    def __str__(self) -> str:
        if self.collective is None:
            return "has finished"
        return f"waits in {self.collective} of {name_of(self.dtype)}{list(self.shape)}"


class ThreadReplica(Replica):
    """The thread that runs one replica, for as long as its session lasts."""

    gathering: "Gathering"

    def __init__(self, index: int, count: int, address: Address, queues: FeedQueues) -> None:
        self.index, self.count, self._address, self._queues = index, count, address, queues

    def meet(self, collective: Collective, value: Array) -> Array:
        return self.gathering.meet(self.index, collective, value)

    def put(self, ordinal: int, values: Item) -> None:
        self._queues.put(OUTFEED, self._address, values)
        self.gathering.note_outfeed(self._address, values)

    def take(self, ordinal: int) -> Item:
        return self._queues.take(INFEED, self._address, self.gathering.check)


class Gathering:
    """One run of a cluster, on one host."""

    def __init__(self, system: TpuSystem, placement: ReplicaPlacement, queues: FeedQueues) -> None:
        self._system, self._hosts, self._queues = system, placement.hosts, queues
        self._changed = threading.Condition()
        self._stops: dict[int, _Stop] = {}
        self._operands: dict[int, Array] = {}
        self._answers: dict[int, Array] = {}
        self._outfeed: list[tuple[Address, Item]] = []  # that the other hosts do not have yet
        self._error: BaseException | None = None

    def run(self, programs: Mapping[int, Callable[[], T]]) -> dict[int, T]:
        """The results of this host's replicas. If any replica fails, every host raises."""
        results: dict[int, T] = {}

        def work(replica: int) -> None:
            try:
                results[replica] = programs[replica]()
            except BaseException as error:
                if len(self._hosts) > 1:
                    error.add_note(f"in replica {replica}")
                self._end(error)
            self._arrive(replica, _Stop())

        threads = [threading.Thread(target=work, args=(r,), daemon=True) for r in programs]
        try:
            for thread in threads:
                thread.start()
            while (collective := (stop := self._agree(len(threads))).collective) is not None:
                is_sum = isinstance(collective, Sum)
                answers = self._sums(stop) if is_sum else self._moves(collective)
                with self._changed:
                    self._stops, self._operands, self._answers = {}, {}, answers
                    self._changed.notify_all()
        finally:
            self._end(ReleasedError("the run has ended"))
        return results

    def meet(self, replica: int, collective: Collective, value: Array) -> Array:
        with self._changed:
            self._operands[replica] = value
            self._arrive(replica, _Stop(collective, value.dtype, value.shape))
            self._changed.wait_for(lambda: replica in self._answers or self._error is not None)
            self.check()
            return self._answers.pop(replica)

    def check(self) -> None:
        if self._error is not None:
            raise ReleasedError("another replica has failed")

    def note_outfeed(self, address: Address, item: Item) -> None:
        if self._system.hosts > 1:
            self._outfeed.append((address, item))

    def _arrive(self, replica: int, stop: _Stop) -> None:
        with self._changed:
            self._stops[replica] = stop
            self._changed.notify_all()

    def _end(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def _agree(self, local: int) -> _Stop:
        """Where all the replicas of all the hosts have come to."""
        system = self._system
        with self._changed:
            while not self._changed.wait_for(lambda: self._is_due(local), _POLL_SECONDS):
                pass
            error, stops = self._error, {s: r for r, s in sorted(self._stops.items(), reverse=True)}
            outfeed, self._outfeed = self._outfeed, []
        failure = None if error is None or system.hosts == 1 else Failure.of(error, system.host)
        heard = system.share(SIGNATURE, (failure, stops, outfeed))
        if error is not None:
            raise error
        for host, (failure, others, items) in enumerate(heard):
            if failure is not None:
                raise failure.original()
            stops = {**others, **stops}
            for address, item in items if host != system.host else ():
                self._queues.put(OUTFEED, address, item)
        if len(stops) > 1:
            ways = ", but ".join(f"replica {replica} {stop}" for stop, replica in stops.items())
            raise InvalidArgumentError(f"{ways}: all must make the same cross-replica ops")
        return next(iter(stops))

    def _is_due(self, local: int) -> bool:
        """A failure releases the others, so that no thread outlasts its run."""
        if self._error is None:
            return len(self._stops) == local
        return sum(stop.collective is None for stop in self._stops.values()) == local

    def _moves(self, collective: Collective) -> dict[int, Array]:
        system, hosts, own = self._system, self._hosts, self._operands
        pairs = [(s, r) for r in range(len(hosts)) for s in collective.sources(r)]
        sends: dict[int, dict[int, Array]] = {}
        for source, target in pairs:
            if hosts[source] == system.host != hosts[target]:
                sends.setdefault(hosts[target], {})[source] = own[source]
        sources = {hosts[s] for s, r in pairs if hosts[r] == system.host != hosts[s]}
        heard = system.swap(SIGNATURE, sends, sources).values()
        values = own | {replica: value for each in heard for replica, value in each.items()}
        return {replica: collective.result(np, values, replica) for replica in own}

    def _sums(self, stop: _Stop) -> dict[int, Array]:
        own, hosts, collective = self._operands, self._hosts, stop.collective
        assert isinstance(collective, Sum)
        groups = [[each for each in group if each in own] for group in collective.groups]
        with np.errstate(all="ignore"):
            if all(len({hosts[each] for each in group}) == 1 for group in collective.groups):
                totals: list[Any] = [g and collective.result(np, own, g[0]) for g in groups]
            else:
                totals = self._across_hosts(groups, stop.dtype, stop.shape)
        return {each: total for group, total in zip(groups, totals, strict=True) for each in group}

    def _across_hosts(self, groups: list[list[int]], dtype: Any, shape: Shape) -> list[Any]:
        """Each host adds up its own replicas of each group, and one all-reduce adds the hosts."""
        sums = widened(np.zeros((len(groups), *shape), dtype))
        for at, group in enumerate(groups):
            for replica in group:
                sums[at] += self._operands[replica]
        return [np.asarray(each, dtype) for each in self._system.add_up(sums)]
