"""A job with no Ray: the same hosts, phases and collectives, on threads of this process."""

import queue
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any, TypeAlias

from cluster.backends import jax_system
from cluster.checkpoint.directory.lease import Holder
from cluster.checkpoint.directory.run_directory import RunDirectory
from cluster.comm.failure import Failure, still_busy
from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.errors import DeadlineExceededError
from cluster.runtime.activity import Activity
from cluster.runtime.file_server import FileServerLink
from cluster.runtime.hangs import Clock, HangDetector, hang_error
from cluster.runtime.host import Host
from cluster.runtime.host_config import HostConfig
from cluster.runtime.paths import Paths
from cluster.runtime.save_task import SaveReport, SaveRequest, SaveTask
from cluster.runtime.system import System
from cluster.runtime.transport import Message
from cluster.runtime.work import Work

_Outcomes: TypeAlias = queue.SimpleQueue[tuple[int, tuple[Failure | None, Any]]]


class ThreadGang:
    """A lone host runs on the caller's thread, where a debugger can follow it."""

    keeper: FileServerLink | None = None  # threads see the same disks
    shares_memory = True

    def __init__(self, config: JobConfig, paths: Paths) -> None:
        self.config, self.count = config, config.host_count
        own = HostConfig.of(config)
        devices = jax_system.start_alone(own.hardware) if config.backend == "jax" else []
        self.hosts = [
            Host(own, index, paths, self, jax_devices=devices) for index in range(self.count)
        ]
        self.system = System(self, config.topology.to_bytes(), config.init_timeout)
        spec, holder = own.directory_spec(paths), Holder.here(uuid.uuid4().hex, config.name)
        directory = None if spec is None else RunDirectory(spec, holder)
        self._saves = SaveTask(self, own.hosts, config.hang_timeout, directory, self.keeper)
        self._timeout = config.init_timeout
        self._turn = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._runs = 0

    def initialize(self) -> bytes:
        return self.system.initialize()

    def settled_config(self) -> JobConfig:
        return self.config

    def run_users(self, work: Work) -> list[Any]:
        return self.run([work] * self.count)

    def run(self, work: Sequence[Work]) -> list[Any]:
        with self._turn:
            self.initialize()
            self._wait_for_last_run()
            self._runs += 1
            outcomes = self._start(self._runs, work)
            try:
                return self._collect(outcomes)
            except BaseException as error:
                for host in self.hosts:
                    host.abort(self._runs, f"the run failed: {error}", host_died=False)
                raise

    def _collect(self, outcomes: _Outcomes) -> list[Any]:
        results: dict[int, Any] = {}
        timeout, clock = self.config.hang_timeout, Clock()
        detector, activity = HangDetector(self.count, timeout), Activity(timeout)
        while len(results) < self.count:
            try:
                index, (failure, results[index]) = outcomes.get(timeout=min(timeout / 4, 1))
            except queue.Empty:
                failure, now = None, clock.tick()
                for host in self.hosts:
                    detector.observe(host.index, host.pulse(activity), now)
                if verdict := detector.verdict(now):
                    raise hang_error(verdict, [host.stack() for host in self.hosts]) from None
            if failure is not None:
                raise failure.located()
        return [results[index] for index in range(self.count)]

    def _start(self, number: int, work: Sequence[Work]) -> _Outcomes:
        outcomes: _Outcomes = queue.SimpleQueue()

        def run_on(index: int) -> None:
            outcomes.put((index, self.hosts[index].run(number, work[index])))

        if self.count == 1:
            run_on(0)
            return outcomes
        self._threads = [
            threading.Thread(target=run_on, args=(index,), daemon=True)
            for index in range(self.count)
        ]
        for thread in self._threads:
            thread.start()
        return outcomes

    def _wait_for_last_run(self) -> None:
        deadline = time.monotonic() + self._timeout
        for host, thread in zip(self.hosts, self._threads, strict=False):
            thread.join(deadline - time.monotonic())
            if thread.is_alive():
                raise still_busy(host.index, host.stack(), self._timeout)

    def close(self) -> None:
        with closing(self._saves):
            self.call("shut_down", dict.fromkeys(range(self.count), ()), self.config.hang_timeout)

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

    def open(self, payload: Any) -> Any:
        return payload

    def run_save_task(self, request: SaveRequest) -> SaveReport:
        return self._saves.run(request)

    def ask_directory(self, method: str, *arguments: Any) -> Any:
        return self._saves.ask_directory(method, *arguments)
