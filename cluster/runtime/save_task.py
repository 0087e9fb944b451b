"""The save task: plan who writes what, fan out one bundle per device, then merge and commit.

It runs on the driver's node, whose copy of a directory is the one that counts, and in a process
that is already there, since a node that is being drained starts no more.
"""

import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from cluster.checkpoint.commit import transaction
from cluster.checkpoint.directory.run_directory import RunDirectory
from cluster.checkpoint.distributed.save_plan import TensorSpec, saving_spec
from cluster.checkpoint.dtensor_prefixes import device_prefix
from cluster.checkpoint.formats.bundle.writer import Destination
from cluster.core import wording
from cluster.core.boxes import Box
from cluster.core.errors import Error
from cluster.layout.hosts import Hosts
from cluster.runtime import probes
from cluster.runtime.fence import committing_under
from cluster.runtime.file_server import FileServerLink
from cluster.runtime.outages import OutageError, is_transient
from cluster.runtime.paths import is_url
from cluster.runtime.remote_disk import MOST_WRITING_HOSTS
from cluster.runtime.transport import HostGroup

# A part's files, and its blocks. A name stands for every tensor of its shape, dtype and layout.
Orders: TypeAlias = dict[Destination, list[tuple[str, Box]]]


@dataclass(frozen=True, slots=True)
class SaveRequest:
    prefix: str
    specs: Mapping[TensorSpec, int]  # one tensor of each kind, and how many there are
    step: int | None = None  # of a checkpoint in the job's directory


class Written(NamedTuple):
    """What one host wrote."""

    sizes: dict[str, int]  # by data file
    with_nans: set[str]  # names of tensors


@dataclass(frozen=True, slots=True)
class DeviceReport:
    host: int
    device: int
    blocks: int
    size: int


@dataclass(frozen=True, slots=True)
class SaveReport:
    """Who saved what. It can be passed wherever the prefix can."""

    prefix: str
    tensors: int
    devices: tuple[DeviceReport, ...]
    seconds: float

    def __fspath__(self) -> str:
        return self.prefix

    def __str__(self) -> str:
        size = wording.byte_size(sum(device.size for device in self.devices))
        writers = wording.count(len(self.devices), "device")
        return (
            f"saved {wording.count(self.tensors, 'tensor')} ({size}) from {writers} "
            f"to {self.prefix} in {self.seconds:.2f} s"
        )

    def table(self) -> str:
        return "\n".join(
            f"  host {each.host}, device {each.device}: {wording.count(each.blocks, 'block')}, "
            f"{wording.byte_size(each.size)}"
            for each in self.devices
        )


class SaveTask:
    """One attempt's saves, one at a time. Hosts write their own blocks; no tensor comes here."""

    def __init__(
        self,
        group: HostGroup,
        hosts: Hosts,
        timeout: float,
        directory: RunDirectory | None,
        keeper: FileServerLink | None = None,
        office: str | None = None,  # see cluster.runtime.fence
    ) -> None:
        self._group, self._hosts, self._timeout = group, hosts, timeout
        self._directory, self._keeper, self._office = directory, keeper, office
        self._reached: set[str] = set()

    def run(self, request: SaveRequest) -> SaveReport:
        try:
            return self._save(request)
        except Error as error:
            if self._directory is not None and self._directory.was_reached():
                self._reached.add(_storage_of(self._directory.path))
            if is_transient(error) and _storage_of(request.prefix) in self._reached:
                raise OutageError(str(error)) from None
            raise

    def ask_directory(self, method: str, *arguments: Any) -> Any:
        return getattr(self._directory, method)(*arguments)

    def close(self) -> None:
        if self._directory is not None:
            self._directory.close()

    def _save(self, request: SaveRequest) -> SaveReport:
        started, hosts, step = time.monotonic(), self._hosts, request.step
        directory = None if step is None else self._directory
        plan = saving_spec(request.specs)
        stem, total = os.path.basename(request.prefix), hosts.count * hosts.devices_each
        names = [device_prefix(stem, device, total) for device in plan]
        if directory is not None:
            directory.claim()
        with ExitStack() as committing, ExitStack() as cleanup:
            saving = cleanup.enter_context(transaction.begin(request.prefix, names))
            self._reached.add(_storage_of(request.prefix))
            parts = dict(zip(plan, saving.destinations, strict=True))
            orders: dict[int, Orders] = {}
            for device, blocks in plan.items():
                named = [(spec.name, box) for spec, box in blocks]
                orders.setdefault(hosts.host_of(device), {})[parts[device]] = named
            written = self._fan_out(request, orders, os.path.dirname(saving.destinations[0].data))
            committing.enter_context(committing_under(self._office))
            if directory is not None:
                directory.claim()  # a lease can run out during a long upload
            saving.commit()
            cleanup.close()
            if directory is not None and step is not None:
                directory.record(step, {name for each in written for name in each.with_nans})
        sizes = {file: size for each in written for file, size in each.sizes.items()}
        counts = {spec.name: count for spec, count in request.specs.items()}
        stored = {device: sum(counts[spec.name] for spec, _ in plan[device]) for device in plan}
        devices = tuple(
            DeviceReport(hosts.host_of(device), device, stored[device], sizes[files.data])
            for device, files in parts.items()
        )
        return SaveReport(request.prefix, sum(counts.values()), devices, time.monotonic() - started)

    def _fan_out(
        self, request: SaveRequest, orders: Mapping[int, Orders], folder: str
    ) -> list[Written]:
        """Hosts that do not see `folder` stream their parts to the keeper."""

        def write(hosts: list[int], relayed: bool) -> list[Written]:
            arguments = {host: (orders[host], relayed, request.step is not None) for host in hosts}
            return list(self._group.call("write_bundles", arguments, self._timeout).values())

        if self._keeper is None or is_url(request.prefix):
            return write(list(orders), False)
        if strangers := self._strangers(folder):
            warning = (os.path.dirname(request.prefix), strangers)
            self._group.call("warn_unshared", {0: warning}, self._timeout)
        direct = [host for host in orders if host not in strangers]
        streaming = [host for host in orders if host in strangers]
        if not streaming:
            return write(direct, False)
        files = [file for host in streaming for part in orders[host] for file in part]
        self._keeper.call("expect", files)
        at_once, in_turns = ThreadPoolExecutor(1), ThreadPoolExecutor(MOST_WRITING_HOSTS)
        try:
            calls = [at_once.submit(write, direct, False)]
            calls += [in_turns.submit(write, [host], True) for host in streaming]
            return [each for call in as_completed(calls) for each in call.result()]
        finally:
            for pool in (at_once, in_turns):
                pool.shutdown(wait=False, cancel_futures=True)
            with suppress(Error):  # a dead keeper has nothing open
                self._keeper.call("dismiss", files)

    def _strangers(self, folder: str) -> set[int]:
        """The hosts whose files would not appear in this node's `folder`."""
        if (probe := probes.place(folder)) is None:
            return set(range(self._group.count))
        replies = {host: f"{probe}-{host}" for host in range(self._group.count)}
        try:
            questions = {host: (probe, at) for host, at in replies.items()}
            self._group.call("answer_probe", questions, self._timeout)
            return {host for host, reply in replies.items() if not probes.is_seen(reply)}
        finally:
            for file in (probe, *replies.values()):
                probes.remove(file)


def _storage_of(path: str) -> str:
    """A URL's bucket, or nothing for this node's file systems."""
    return "/".join(path.split("/")[:3]) if is_url(path) else ""
