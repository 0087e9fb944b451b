"""Keeps a job's snapshots in Ray's object store, on each host's node and on one other."""

import logging
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import (
    GetTimeoutError,
    ObjectStoreFullError,
    OutOfDiskError,
    RayError,
    RayTaskError,
)

from actors.hosts import wait_for_some
from actors.snapshots import StoredCopy
from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.snapshots.catalog import HeldSnapshot, Share
from cluster.checkpoint.snapshots.copies import check_room, partners
from cluster.checkpoint.snapshots.writing import Write
from cluster.comm.failure import Failure
from cluster.core.errors import (
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    ResourceExhaustedError,
    UnavailableError,
)
from cluster.job import nodes
from cluster.job.monitor import Member
from cluster.job.services import Services
from cluster.record import events
from cluster.runtime.snapshot_store import SnapshotStore

log = logging.getLogger("podslice")
_POLL_SECONDS = 0.02  # how soon the end of an attempt is noticed
_IDLE_SECONDS = 0.25
_FULL = (ObjectStoreFullError, OutOfDiskError)


class RaySnapshotStore(SnapshotStore):
    """A job's snapshots as objects that the driver owns."""

    def __init__(self, services: Services, timeout: float, publish: events.Listener) -> None:
        super().__init__(publish)
        self._services, self._timeout = services, timeout
        self._closing, self._answering = threading.Event(), threading.Lock()

    @contextmanager
    def serving(self, hosts: Sequence[Member], hosts_per_slice: int) -> Iterator[None]:
        """Answers these hosts, on a thread that ends with the block."""
        self._hosts, self.nodes, self.last = hosts, [host.node for host in hosts], None
        known, here = nodes.by_id(), self._services.node
        self._stores = {i: n["Resources"].get("object_store_memory", 0) for i, n in known.items()}
        slices = {node: str(host // hosts_per_slice) for host, node in enumerate(self.nodes)}
        self._partners = [hosts[each] for each in partners(self.nodes, slices) or ()]
        if not self._partners and here not in self.nodes:
            self._partners = [Member(self._services.system, here, 0)] * len(hosts)
        self._closing = closing = threading.Event()
        arguments = (hosts[0].actor, closing)
        threading.Thread(target=self._serve, args=arguments, daemon=True).start()
        try:
            yield
        finally:
            closing.set()
            with self._answering:  # so that nothing of these hosts' is added later
                pass

    def find_lost(self, held_on: set[str]) -> Collection[str]:
        return nodes.lost(held_on)

    def find(self, directory: str) -> tuple[list[HeldSnapshot], Sequence[str]]:
        found, hosts = super().find(directory)
        beside = {host.node: host.actor for host in self._hosts}
        for _, copies in (share for snapshot in found for share in snapshot.shares):
            assert isinstance(copies[0], StoredCopy)
            copies[0] = replace(copies[0], beside=beside.get(copies[0].node))
        return found, hosts

    def keep(self, spec: DirectorySpec, step: int, sizes: Sequence[int]) -> None:
        check_room(sizes, self.nodes, [each.node for each in self._partners], self._stores)
        self.catalog.make_way(spec.path, step)
        given = [host.actor.give_snapshot.remote(step) for host in self._hosts]
        if (indexes := self._get([each[0] for each in given])) is None:
            return  # a host has died, which the run itself reports
        shares = [
            Share(own, [StoredCopy(data, node, self._timeout)])
            for own, (_, data), node in zip(indexes, given, self.nodes, strict=True)
        ]
        self.add(
            HeldSnapshot(spec, step, shares)
        )  # whole already, if it is only a process that dies
        copying = [
            partner.actor.copy_snapshot.remote(share.copies[0])
            for partner, share in zip(self._partners, shares, strict=False)
        ]
        for partner, share, (done, data) in zip(self._partners, shares, copying, strict=False):
            if self._get([done]) is not None:
                share.copies.append(StoredCopy(data, partner.node, self._timeout))

    def save(self, workers: Sequence[Member], fence: str | None) -> None:
        """Writes the newest snapshots to storage. Those of `workers` that live do their part."""
        if not self.catalog.newest():
            return
        self.tell()
        with self._services.committing(fence) as commit:
            if workers:
                with suppress(UnavailableError, DeadlineExceededError):
                    self.write_out(commit, partial(self._write, {w.node: w.actor for w in workers}))
                    return
            self.write_out(commit, partial(self._write, {}))

    def _write(
        self, actors: Mapping[str, Any], writes: Sequence[tuple[str, Write]]
    ) -> list[set[str]]:
        """The system actor takes those that have no actor beside their data, or no way from it."""
        home = self._services.system
        first = [actors.get(node, home).write_snapshot.remote(write) for node, write in writes]
        try:
            ray.wait(first, num_returns=len(first), timeout=self._timeout)  # also if one fails
            outcomes = ray.get(first, timeout=_POLL_SECONDS)
            for at, (_, write) in enumerate(writes):
                if outcomes[at] is None:
                    outcomes[at] = ray.get(home.write_snapshot.remote(write), timeout=self._timeout)
        except RayTaskError as error:
            raise error.cause from None
        except GetTimeoutError:
            raise DeadlineExceededError(
                f"it was not written within hang_timeout ({self._timeout:g} s)"
            ) from None
        except RayError:
            raise UnavailableError("the process that wrote it died") from None
        if None in outcomes:
            raise FailedPreconditionError("its folder was removed while it was written")
        return list(outcomes)

    def _serve(self, first_host: Any, closing: threading.Event) -> None:
        answered, outcome = None, None
        while not closing.is_set():
            call = first_host.next_request.remote(answered, outcome)
            answered = outcome = None
            while not ray.wait([call], timeout=_IDLE_SECONDS)[0]:
                if closing.is_set() or not ray.is_initialized():
                    return
            with self._answering:
                if closing.is_set() or (heard := self._get([call])) is None:
                    return
                if (request := heard[0]) is not None:
                    answered = request.number
                    try:
                        outcome = getattr(self, request.method)(*request.arguments)
                    except Exception as error:
                        outcome = Failure.of(error, 0)

    def _get(self, calls: list[Any]) -> list[Any] | None:
        """None if the attempt ends first, or one of the actors does."""
        waiting = calls
        while waiting := wait_for_some(waiting, _POLL_SECONDS)[1]:
            if self._closing.is_set() or not ray.is_initialized():
                return None
        try:
            return list(ray.get(calls))
        except (RayError, Error) as error:
            if isinstance(getattr(error, "cause", error), _FULL):
                raise ResourceExhaustedError(
                    "Ray's object store is too full for a snapshot: free the objects that others "
                    "hold there, or start the nodes with a larger `--object-store-memory`"
                ) from None
            log.debug("a snapshot's call failed: %s", error)
            return None
