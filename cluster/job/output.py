"""Brings the workers' output and events to the driver: all of it, once, in each host's order."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from actors import output
from actors.hosts import wait_for_some
from cluster.core.errors import UnavailableError
from cluster.job.console import LIBRARY_NOISE, Console, HostOutput
from cluster.job.nodes import draining, lost, on
from cluster.record import events
from cluster.record.merging import table_of
from cluster.record.metric_lines import decoded
from cluster.record.outputs import Collector

log = logging.getLogger("podslice")
_POLL_SECONDS = 60.0  # a host answers as soon as it has written anything
_READ_SECONDS = 20.0
_STANDBY_SECONDS = 3.0
_SKEW_SECONDS = 0.25  # a smaller difference between two clocks may be the delay of a call


@dataclass(slots=True, eq=False)
class _Source:
    actor: Any
    stem: str
    node: str
    outputs: tuple[HostOutput, HostOutput]
    offsets: output.Offsets = output.START
    is_dead: bool = False
    unended: bytes = b""  # of its events
    messages: deque[events.Logged] = field(default_factory=deque)  # that wait for earlier output
    lags: deque[float] = field(default_factory=lambda: deque(maxlen=16))  # of its clock

    @property
    def host(self) -> int:
        return self.outputs[0].host


class OutputRelay:
    """Reads one attempt's output files, and passes them to the console and the event bus."""

    def __init__(
        self,
        workers: Sequence[Any],
        stems: Sequence[str],
        nodes: Sequence[str],
        publish: events.Listener,
        collector: Collector,
        standby_on: Callable[[str], Any],
    ) -> None:
        self._standby_on = standby_on
        self._sources = [
            _Source(*each, (HostOutput(i, False), HostOutput(i, True)))
            for i, each in enumerate(zip(workers, stems, nodes, strict=True))
        ]
        self._publish, self._collector = publish, collector
        self._here = ray.get_runtime_context().get_node_id()
        self._console = Console(shows_hosts=len(workers) > 1)
        self._silent: Collection[int] = ()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="podslice-output", daemon=True)
        self._thread.start()

    def rename(self, numbers: Mapping[int, int]) -> None:
        """Give the workers the host numbers that they ended up with."""
        for worker, source in enumerate(self._sources):
            for stream in source.outputs:
                stream.host = numbers[worker]

    def bypass(self, silent: Collection[int]) -> None:
        """The hosts that are in `silent`, now or later, are not asked: their files are read."""
        self._silent = silent

    def catch_up(self, sizes: Mapping[int, output.Offsets] | None = None) -> None:
        """Show all that the hosts have written. Knowing the files' `sizes` spares idle calls."""
        sources = [
            each
            for each in self._sources
            if not each.is_dead and (sizes is None or sizes[each.host] != each.offsets)
        ]
        if sizes is None:
            gone = lost({each.node for each in sources})
            for source in [s for s in sources if s.host in self._silent or s.node in gone]:
                sources.remove(source)
                source.is_dead = source.node in gone
                self._read_files(source)
        while sources:
            reads = [(source, *self._request(source, 0)) for source in sources]
            sources = [source for source, *read in reads if self._collect(source, *read)]

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_READ_SECONDS)
        self.catch_up()
        for source in self._sources:
            self._end_lines(source)

    def _request(self, source: _Source, patience: float) -> tuple[output.Offsets, Any]:
        offsets = source.offsets
        return offsets, source.actor.read_output.remote(offsets, patience)

    def _follow(self) -> None:
        reads: dict[Any, tuple[_Source, output.Offsets]] = {}
        idle = list(self._sources)
        while not self._closing.is_set() and ray.is_initialized() and (idle or reads):
            for source in idle:
                offsets, read = self._request(source, _POLL_SECONDS)
                reads[read] = source, offsets
            idle = []
            for read in wait_for_some(list(reads), 0.05)[0]:
                source, offsets = reads.pop(read)
                try:
                    self._take(source, offsets, ray.get(read))
                except RayError:
                    continue  # catch_up fetches what a dead host left behind
                idle.append(source)
            with self._lock:
                for stream in (stream for source in self._sources for stream in source.outputs):
                    self._console.show_unended(stream)

    def _collect(self, source: _Source, offsets: output.Offsets, read: Any) -> bool:
        """Whether there may be more."""
        try:
            chunks: output.FileTails = ray.get(read, timeout=_READ_SECONDS)
        except ray.exceptions.GetTimeoutError:
            return False
        except RayError:
            source.is_dead = True
            self._read_files(source)
            self._end_lines(source)
            return False
        self._take(source, offsets, chunks)
        return any(len(data) == output.MOST_BYTES_PER_READ for data in chunks.data)

    def _read_files(self, source: _Source) -> None:
        while True:
            offsets = source.offsets
            try:
                chunks = self._call_beside(source, output.read, source.stem, offsets)
            except (UnavailableError, OSError):
                log.warning("the last output of host %d may be lost with its node", source.host)
                return
            if not any(chunks.data):
                return
            self._take(source, offsets, chunks)

    def _call_beside(self, source: _Source, function: Callable[..., Any], *arguments: Any) -> Any:
        """On a worker's node, whether or not the worker still answers."""
        if source.node == self._here:
            return function(*arguments)
        is_up = not source.is_dead and source.host not in self._silent
        try:
            if is_up:
                with suppress(ray.exceptions.RayActorError):
                    call = source.actor.call_here.remote(function, *arguments)
                    return ray.get(call, timeout=_READ_SECONDS)
            if lost([source.node]):
                raise UnavailableError(f"the node of host {source.host} is gone")
            if (spare := self._standby_on(source.node)) is not None:
                with suppress(ray.exceptions.RayActorError, ray.exceptions.GetTimeoutError):
                    call = spare.call_here.remote(function, *arguments)
                    return ray.get(call, timeout=_STANDBY_SECONDS)
            if source.node not in draining():  # which start no task
                task = output.call_on_node.options(scheduling_strategy=on(source.node))
                return ray.get(task.remote(function, *arguments), timeout=_READ_SECONDS)
        except RayTaskError as error:
            raise error.cause from None
        except RayError:
            pass
        raise UnavailableError(f"the node of host {source.host} does not answer")

    def _take(self, source: _Source, offsets: output.Offsets, chunks: output.FileTails) -> None:
        """Two threads read, so a chunk may begin with bytes that are already dealt with."""
        source.lags.append(time.time() - chunks.clock)
        with self._lock:
            out, err, lines = fresh = [
                data[done - start :]
                for data, start, done in zip(chunks.data, offsets, source.offsets, strict=True)
            ]
            lines, _, source.unended = (source.unended + lines).rpartition(b"\n")
            for event in decoded(events.DECODER, lines)[0]:
                self._pass_on(source, event)
            position = source.offsets[0]
            while source.messages and source.messages[0].offset <= position + len(out):
                before = max(source.messages[0].offset - position, 0)
                self._print(source, 0, out[:before])
                out, position = out[before:], position + before
                self._console.break_line()
                self._publish(source.messages.popleft())
            self._print(source, 0, out)
            self._print(source, 1, err)
            source.offsets = tuple(n + len(d) for n, d in zip(source.offsets, fresh, strict=True))

    def _print(self, source: _Source, stream: int, data: bytes) -> None:
        if data:
            self._console.write(source.outputs[stream], data)
            kept = (line for line in data.splitlines(True) if not LIBRARY_NOISE.match(line))
            self._publish(events.Printed(source.host, stream, b"".join(kept)))

    def _pass_on(self, source: _Source, event: events.Event) -> None:
        if source.node != self._here and abs(lag := min(source.lags)) > _SKEW_SECONDS:
            event.time += lag
            if isinstance(event, events.Reports):
                table = table_of(event).copy()
                table[:, 0] += lag
                event.table = table.tobytes()
        if isinstance(event, events.Logged):
            event.host = source.host
            source.messages.append(event)
            return
        if isinstance(event, events.OutputStaged):
            self._collector.add_node()
            if source.node != self._here:
                self._collector.add_node(source.node, partial(self._call_beside, source))
        self._publish(event)

    def _end_lines(self, source: _Source) -> None:
        with self._lock:
            for stream in source.outputs:
                self._console.end(stream)
            while source.messages:
                self._publish(source.messages.popleft())
