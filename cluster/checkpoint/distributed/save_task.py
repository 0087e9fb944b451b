"""The save task: plan who writes what, fan out one bundle per device, then merge and commit.

Every rank's save thread runs it, and rank 0's leads. Each rank writes its own shards to storage.
"""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.distributed import kinds
from cluster.checkpoint.distributed.disks import Disks
from cluster.checkpoint.distributed.observer import Observer
from cluster.checkpoint.distributed.report import DeviceReport, SaveReport
from cluster.checkpoint.distributed.save_plan import Order, Writer, plan_save
from cluster.checkpoint.distributed.snapshot import Offer, Snapshot, difference
from cluster.checkpoint.dtensor_prefixes import device_prefix
from cluster.checkpoint.formats.bundle.writer import Destination, write_parts
from cluster.comm.failure import Failure
from cluster.comm.group import Group, without_failures
from cluster.core.deadlines import within
from cluster.core.errors import (
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
)
from cluster.storage.base import Files


class Home(Protocol):
    """The storage that a group saves to."""

    timeout: float
    timeout_setting: str
    noun: str
    devices_each: int | None
    slices: int
    disks: Disks

    def commit(self, method: str, *arguments: Any) -> Any: ...


@dataclass(frozen=True, slots=True)
class SaveRequest:
    prefix: str
    directory: DirectorySpec | None = None  # whose latest it becomes, as `step`
    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    is_scratch: bool = False  # no checkpoint to tell of

    @property
    def signature(self) -> str:
        return f"save({self.prefix!r})"


class _Share(NamedTuple):
    """One rank's part of the plan."""

    orders: dict[Destination, list[Order]]
    partition: kinds.Partition | None  # None if it is the rank's own
    route: object


class _Written(NamedTuple):
    sizes: dict[Destination, int]
    with_nans: set[str]
    seconds: float


class SaveTask:
    """One save, on one rank. Every rank raises alike."""

    def __init__(
        self, group: Group, home: Home, snapshot: Snapshot, request: SaveRequest, observer: Observer
    ) -> None:
        self._group, self._home, self._snapshot, self._request = group, home, snapshot, request
        self._signature, self._observer = request.signature, observer

    def agree(self) -> None:
        """Waits for every rank, and refuses snapshots that are not parts of one state."""
        group, signature, snapshot = self._group, self._signature, self._snapshot
        odd, unheld = self._compare()
        if odd is not None and unheld:
            snapshot.leave_uncompared(unheld)
            odd, _ = self._compare()
        if odd is not None:
            snapshot.on_refusal()
            told = (snapshot.entries, snapshot.provenance) if group.rank in (0, odd) else None
            heard: list[Any] = group.gather(signature, told)
            noun = self._home.noun
            why = group.on_first(signature, lambda: difference(heard[0], heard[odd], noun, odd))
            raise InvalidArgumentError(f"cannot save {self._request.prefix}: {why}")

    def run(self) -> SaveReport:
        """One try. It can be repeated after a failure."""
        group, signature, started = self._group, self._signature, time.monotonic()
        try:
            share = group.deal(signature, self._begin)
            paths = [path for destination in share.orders for path in destination]
            own = self._home.disks.write(
                group, share.route, paths, lambda by: self._write(share, by)
            )
            who = f"{self._home.noun} {group.rank}"
            if isinstance(own, Failure) and group.size > 1 and who not in own.message:
                own = replace(own, message=f"{own.message} (on {who})")
            self._observer.shards_written()
            written = group.gather(signature, own)
            return group.on_first(signature, lambda: self._commit(written, started))
        except BaseException:
            if group.rank == 0:
                self._home.disks.forget_routes()
                with suppress(Error):
                    self._home.commit("abort")
            raise

    def _compare(self) -> tuple[int | None, set[str]]:
        """A rank that disagrees, if any does, and the tensors that some rank has no shard of."""
        self._offer = self._snapshot.offer(self._group.size)
        offers = self._group.gather(self._signature, self._offer)
        unheld = {name for offer in offers for name in offer.unheld}
        return self._group.on_first(self._signature, lambda: (self._plan(offers), unheld))

    def _plan(self, offers: Sequence[Offer]) -> int | None:
        """The first rank that disagrees with rank 0, if any does."""
        for rank, offer in enumerate(offers):
            if offer.digest != offers[0].digest:
                return rank
        self._partitions = [offer.partition for offer in offers]
        self._common = kinds.common(self._partitions)
        found = self._snapshot.kinds_of(offers, self._common)
        self._orders = plan_save(found, len(offers), self._home.slices)
        return None

    def _begin(self) -> list[_Share]:
        request, size = self._request, self._group.size
        each = self._home.devices_each or 1 + max(writer.device for writer in self._orders)
        self._devices = [writer.rank * each + writer.device for writer in self._orders]
        stem = os.path.basename(request.prefix)
        names = [device_prefix(stem, device, size * each) for device in self._devices]
        destinations = self._home.commit("begin", request.prefix, names, request.directory)
        self._parts: dict[Writer, Destination] = dict(zip(self._orders, destinations, strict=True))
        route = self._home.disks.route_save(request.prefix, os.path.dirname(destinations[0].data))
        common = self._common
        shares = [_Share({}, None if own == common else common, route) for own in self._partitions]
        for writer, destination in self._parts.items():
            shares[writer.rank].orders[destination] = self._orders[writer]
        return shares

    def _write(self, share: _Share, files: Files | None) -> _Written:
        snapshot, with_nans = self._snapshot, set[str]()
        members = kinds.members(share.partition or self._offer.partition)

        def write() -> dict[Destination, int]:
            parts = {
                destination: [snapshot.pieces(order, members) for order in orders]
                for destination, orders in share.orders.items()
            }
            return write_parts(parts, None if self._request.step is None else with_nans, files)

        who = f"{self._home.noun} {self._group.rank}"
        late = DeadlineExceededError(
            f"{who} did not write its shards within {self._home.timeout_setting} "
            f"({self._home.timeout:g} s): check the storage, or allow longer"
        )
        started = time.monotonic()
        sizes = within(self._home.timeout, write, late) if share.orders else {}
        if snapshot.is_void:
            raise FailedPreconditionError(f"{who} was interrupted, so its state may have changed")
        return _Written(sizes, with_nans, time.monotonic() - started)

    def _commit(self, outcomes: Sequence[_Written | Failure], started: float) -> SaveReport:
        request, written = self._request, without_failures(outcomes)
        with_nans = {name for each in written for name in each.with_nans}
        self._home.commit("commit", request.step, with_nans, request.metrics)
        devices = tuple(
            DeviceReport(
                writer.rank,
                device,
                sum(order.stop - order.start for order in self._orders[writer]),
                written[writer.rank].sizes[part],
                written[writer.rank].seconds,
            )
            for (writer, part), device in zip(self._parts.items(), self._devices, strict=True)
        )
        seconds = time.monotonic() - started
        return SaveReport(request.prefix, len(self._snapshot.names), devices, seconds)
