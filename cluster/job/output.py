"""Shows the workers' output on the driver: every line, once, in each host's own order."""

import logging
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors import output
from actors.hosts import wait_for_some
from cluster.job.console import Console, Stream
from cluster.job.local_ray import draining_nodes

log = logging.getLogger("podslice")
_POLL_SECONDS = 60.0  # a host answers as soon as it has written anything
_READ_SECONDS = 20.0


class Relay:
    def __init__(self, workers: Sequence[Any], stems: Sequence[str], nodes: Sequence[str]) -> None:
        self._workers, self._stems, self._nodes = workers, stems, nodes
        self._offsets = [(0, 0)] * len(workers)
        self._here = ray.get_runtime_context().get_node_id()
        self._console = Console(shows_hosts=len(workers) > 1)
        self._streams = [(Stream(i, False), Stream(i, True)) for i in range(len(workers))]
        self._silent: Collection[int] = ()
        self._dead: set[int] = set()
        self._numbers = {host: host for host in range(len(workers))}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="podslice-output", daemon=True)
        self._thread.start()

    def rename(self, numbers: Mapping[int, int]) -> None:
        """Give the workers the host numbers that they ended up with."""
        self._numbers = dict(numbers)
        for worker, streams in enumerate(self._streams):
            for stream in streams:
                stream.host = numbers[worker]

    def bypass(self, silent: Collection[int]) -> None:
        """The hosts that are in `silent`, now or later, are not asked: their files are read."""
        self._silent = silent

    def catch_up(self, sizes: Mapping[int, output.Offsets] | None = None) -> None:
        """Show all that the hosts have written. Knowing the files' `sizes` spares idle calls."""
        hosts = [
            host
            for host, offsets in enumerate(self._offsets)
            if host not in self._dead and (sizes is None or sizes[self._numbers[host]] != offsets)
        ]
        if sizes is None:
            for host in [host for host in hosts if self._numbers[host] in self._silent]:
                hosts.remove(host)
                self._read_files(host)
        while hosts:
            reads = [(host, *self._request(host, 0)) for host in hosts]
            hosts = [host for host, offsets, read in reads if self._collect(host, offsets, read)]

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_READ_SECONDS)
        self.catch_up()
        for host in range(len(self._workers)):
            self._end_lines(host)

    def _request(self, host: int, patience: float) -> tuple[output.Offsets, Any]:
        offsets = self._offsets[host]
        return offsets, self._workers[host].read_output.remote(offsets, patience)

    def _follow(self) -> None:
        reads: dict[Any, tuple[int, output.Offsets]] = {}
        idle = list(range(len(self._workers)))
        while not self._closing.is_set() and ray.is_initialized() and (idle or reads):
            for host in idle:
                offsets, read = self._request(host, _POLL_SECONDS)
                reads[read] = host, offsets
            idle = []
            for read in wait_for_some(list(reads), 0.1)[0]:
                host, offsets = reads.pop(read)
                try:
                    self._show(host, offsets, ray.get(read))
                except RayError:
                    continue  # catch_up fetches what a dead host left behind
                idle.append(host)
            with self._lock:
                for stream in (stream for pair in self._streams for stream in pair):
                    self._console.show_unended(stream)

    def _collect(self, host: int, offsets: output.Offsets, read: Any) -> bool:
        """Whether there may be more."""
        try:
            chunks = ray.get(read, timeout=_READ_SECONDS)
        except ray.exceptions.GetTimeoutError:
            return False
        except RayError:
            self._dead.add(host)
            self._read_files(host)
            self._end_lines(host)
            return False
        self._show(host, offsets, chunks)
        return any(len(chunk) == output.MOST_BYTES_PER_READ for chunk in chunks)

    def _read_files(self, host: int) -> None:
        while True:
            offsets = self._offsets[host]
            if (chunks := self._left_behind(host, offsets)) is None:
                log.warning(
                    "the last output of host %d may be lost with its node", self._numbers[host]
                )
            if not chunks or not any(chunks):
                return
            self._show(host, offsets, chunks)

    def _left_behind(self, host: int, offsets: output.Offsets) -> list[bytes] | None:
        node, stem = self._nodes[host], self._stems[host]
        with suppress(RayError, OSError):
            if node == self._here:
                return output.read(stem, offsets, 0)
            if node not in draining_nodes():  # which start no task
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                reader = output.read_left_behind.options(scheduling_strategy=there)
                return list(ray.get(reader.remote(stem, offsets, 0), timeout=_READ_SECONDS))
        return None

    def _show(self, host: int, offsets: output.Offsets, chunks: list[bytes]) -> None:
        """Two threads read, so a chunk may begin with bytes that are already shown."""
        with self._lock:
            shown = list(self._offsets[host])
            for stream, chunk in enumerate(chunks):
                fresh = chunk[shown[stream] - offsets[stream] :]
                shown[stream] += len(fresh)
                self._console.write(self._streams[host][stream], fresh)
            self._offsets[host] = shown[0], shown[1]

    def _end_lines(self, host: int) -> None:
        with self._lock:
            for stream in self._streams[host]:
                self._console.end(stream)
