"""A job with no Ray: the same hosts, phases and collectives, on threads of this process."""

import copy
import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from cluster.backends import jax_system
from cluster.backends.backend import Backend
from cluster.checkpoint.directory.lease import Holder
from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.distributed.committer import Committer
from cluster.checkpoint.snapshots.catalog import HeldSnapshot, Share
from cluster.checkpoint.snapshots.files import Data
from cluster.comm.mailbox import Message
from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.errors import DeadlineExceededError
from cluster.record import events
from cluster.record.bus import EventBus
from cluster.record.outputs import Collector, OutputPlan
from cluster.runtime.activity import Activity
from cluster.runtime.file_server import FileServerLink
from cluster.runtime.hangs import Clock, HangDetector, hang_error
from cluster.runtime.host import Host
from cluster.runtime.host_config import HostConfig
from cluster.runtime.paths import Paths
from cluster.runtime.runner import HostOutcome, Runner
from cluster.runtime.snapshot_store import SnapshotStore
from cluster.runtime.system import System
from cluster.runtime.work import Work


@dataclass(eq=False)
class _LocalCopy:
    data: Data
    node: str = ""

    def open(self) -> Data:
        return self.data


class _LocalSnapshotStore(SnapshotStore):
    def __init__(self, hosts: Sequence[Host], publish: events.Listener) -> None:
        super().__init__(publish)
        self._hosts, self.nodes = hosts, [""] * len(hosts)

    def keep(self, spec: DirectorySpec, step: int, sizes: Sequence[int]) -> None:
        self.catalog.make_way(spec.path, step)
        given = (host.outbox.give(step) for host in self._hosts)
        shares = [Share(indexes, [_LocalCopy(copy.deepcopy(data))]) for indexes, data in given]
        self.add(HeldSnapshot(spec, step, shares))


class ThreadGang:
    """A lone host runs on the caller's thread, where a debugger can follow it."""

    file_server: FileServerLink | None = None  # threads see the same disks
    shares_memory = True

    def __init__(
        self,
        config: JobConfig,
        paths: Paths,
        stream: EventBus,
        plan_outputs: Callable[[str, bool], tuple[OutputPlan, Collector]],
    ) -> None:
        self._events = stream
        self.send_events([events.AttemptStarted(1), events.Reserved()])
        staging = os.path.join(tempfile.gettempdir(), f"podslice-files-{uuid.uuid4().hex}")
        plan, self._collector = plan_outputs(staging, True)
        self.config, self.count = config, config.host_count
        own, backend = HostConfig.of(config), Backend()
        if config.backend == "jax":
            devices = jax_system.start_alone(own.hardware)
            from cluster.backends.jax_backend import JaxBackend

            backend = JaxBackend(devices)
        self.hosts = [Host(own, i, paths, self, backend, self, plan) for i in range(self.count)]
        self.system = System(self, config.topology.to_bytes(), config.init_timeout)
        self._committer = Committer(Holder.here(uuid.uuid4().hex, f"the job {config.name!r}"))
        self._snapshots = _LocalSnapshotStore(self.hosts, stream.publish)
        self._runner = Runner(self, config.init_timeout, min(config.hang_timeout / 4, 1))
        self._turn = threading.Lock()
        platform = "virtual" if config.platform == "cpu" else config.platform
        each = config.hosts_per_slice
        hosts = [
            events.HostInfo(i, os.getpid(), "", "", platform, i // each) for i in range(self.count)
        ]
        stream.publish(events.AttemptReady(hosts))

    def initialize(self) -> bytes:
        return self.system.initialize()

    def settled_config(self) -> JobConfig:
        return self.config

    def run_users(self, work: Work) -> list[Any]:
        self._events.publish(events.ProgramStarted())
        results = self.run([work] * self.count)
        self._events.publish(events.ProgramReturned())
        return results

    def run(self, work: Sequence[Work]) -> list[Any]:
        timeout, clock = self.config.hang_timeout, Clock()
        detector, activity = HangDetector(self.count, timeout), Activity(timeout)
        results: list[Any] = [None] * self.count

        def start(number: int, index: int) -> Future[HostOutcome]:
            def run_on_host() -> None:
                failure, results[index] = self.hosts[index].run(number, work[index])
                call.set_result(HostOutcome(failure))

            call: Future[HostOutcome] = Future()
            if self.count == 1:
                run_on_host()
            else:
                threading.Thread(target=run_on_host, daemon=True).start()
            return call

        def check_for_hang() -> None:
            now = clock.tick()
            for host in self.hosts:
                detector.observe(host.index, host.pulse(activity), now)
            if verdict := detector.verdict(now):
                raise hang_error(verdict, [host.stack() for host in self.hosts])

        with self._turn:
            self.initialize()
            if (failure := self._runner.run(start, check_for_hang).failure) is not None:
                raise failure.located()
        return results

    def close(self) -> None:
        with closing(self._collector), closing(self._committer):
            self.call("shut_down", dict.fromkeys(range(self.count), ()), self.config.hang_timeout)
            self._snapshots.write_out(self.commit, lambda writes: [w() or set() for _, w in writes])

    def ask_snapshot_store(self, method: str, *arguments: Any) -> Any:
        return getattr(self._snapshots, method)(*arguments)

    def finished(self, calls: Mapping[Any, int], timeout: float) -> Iterator[tuple[int, Any]]:
        with suppress(TimeoutError):
            for call in as_completed(calls, timeout):
                yield calls[call], call

    def outcome(self, host: int, call: Future[HostOutcome]) -> HostOutcome:
        return call.result()

    def release(self, run: int, cause: str, host_died: bool) -> None:
        for host in self.hosts:
            host.abort(run, cause, host_died)

    def call(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], timeout: float
    ) -> dict[int, Any]:
        pool = ThreadPoolExecutor(len(arguments) or 1)
        calls: dict[int, Future[Any]] = {
            index: pool.submit(getattr(self.hosts[index], method), *values)
            for index, values in arguments.items()
        }
        pool.shutdown(wait=False)
        wait(calls.values(), timeout)
        if late := [index for index, call in calls.items() if not call.done()]:
            hosts = wording.numbered("host", late)
            raise DeadlineExceededError(f"{hosts} did not finish {method} within {timeout:g} s")
        return {index: call.result() for index, call in calls.items()}

    def send(self, host: int, message: Message) -> None:
        self.hosts[host].deliver(message)

    def send_events(self, batch: Sequence[events.Event]) -> None:
        for event in batch:
            if isinstance(event, events.OutputStaged):
                self._collector.add_node()
            self._events.publish(event)

    def wait_until_heard(self, patience: float) -> None:
        """Each event has been, as it was sent."""

    def open(self, payload: Any) -> Any:
        return payload

    def commit(self, method: str, *arguments: Any) -> Any:
        return getattr(self._committer, method)(*arguments)
