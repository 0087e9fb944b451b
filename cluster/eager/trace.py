"""The custom device that writes a Chrome trace.

The file is a JSON array with one event to a line. Each event is written over the closing bracket,
together with a new one, in one system call. So the file is whole at any moment that the process
may die, and nothing waits in memory.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO
from typing import Any

from cluster.core.callers import user_line
from cluster.core.errors import InvalidArgumentError
from cluster.eager.tensor import Tensor
from cluster.eager.watcher import Run, Watcher, describe, has_failed

_END = b"\n]\n"
_log = logging.getLogger("podslice")


class Trace(Watcher):
    """Writes each op to a file for Perfetto or chrome://tracing. `path` is where it went."""

    def __init__(
        self,
        path: str | os.PathLike[str] = "trace.json",
        *,
        max_ops: int = 1_000_000,
        all_ops: bool = True,
    ) -> None:
        super().__init__(all_ops)
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in str(path):
            raise InvalidArgumentError(f"a trace's path names a local file, not {path!r}")
        if type(max_ops) not in (int, float) or not max_ops >= 1:
            raise InvalidArgumentError(f"max_ops must be 1 or more, not {max_ops!r}")
        self.path, self._room = os.fspath(path), max_ops
        self._file: FileIO | None = None
        self._end = 0
        self._lock = threading.Lock()
        # Wall time lines up the hosts' files; the counter keeps it from jumping.
        self._epoch = time.time_ns() - time.perf_counter_ns()

    def _attach(self) -> None:
        in_job, path = self.context._in_job, self.path
        if in_job.hosts > 1 or in_job.host:
            stem, suffix = os.path.splitext(path)
            path = f"{stem}-host-{in_job.host}{suffix}"
        path = in_job.path_for_writing(path)
        label = {"name": f"host {in_job.host}"}
        first = {"name": "process_name", "ph": "M", "pid": in_job.host, "args": label}
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._file = FileIO(path, "w")
            self._append(f"[\n{json.dumps(first)}")
        except (OSError, ValueError) as error:
            self._detach()
            raise InvalidArgumentError(
                f"cannot write the trace {path}: {error}. Give Trace another path"
            ) from None
        self.path = path
        super()._attach()

    def _detach(self) -> None:
        with self._lock:
            file, self._file = self._file, None
        if file is not None:
            file.close()

    def _watch(self, name: str, inputs: Sequence[Any], run: Run) -> list[Tensor]:
        if self._file is None:
            return run()
        start = time.perf_counter_ns()
        try:
            outputs = run()
        except Exception as error:
            self._record(name, inputs, start, time.perf_counter_ns(), error=repr(error))
            raise
        for output in outputs:
            has_failed(output)  # so that an asynchronous op's time is its kernel's
        stop = time.perf_counter_ns()
        device = outputs[0].device if outputs else None
        self._record(name, inputs, start, stop, outputs=list(map(describe, outputs)), device=device)
        return outputs

    def _record(self, name: str, inputs: Any, start: int, stop: int, **details: Any) -> None:
        listed = list(map(describe, inputs)) if isinstance(inputs, list | tuple) else []
        event = {
            "name": str(name),
            "cat": "op",
            "ph": "X",
            "ts": (self._epoch + start) // 1000,
            "dur": (stop - start) / 1000,
            "pid": self.context._in_job.host,
            "tid": threading.get_native_id(),
            "args": {"inputs": listed, **details, "line": user_line()},
        }
        reason = "it has max_ops ops"
        with self._lock:
            if self._file is None:
                return
            try:
                if self._room >= 1:
                    self._room -= 1
                    self._append(f",\n{json.dumps(event)}")
                    return
            except OSError as error:  # a full disk must not end the training
                reason = str(error)
                with suppress(OSError):
                    self._file.truncate(self._end + len(_END))
                    self._append("")
        self._detach()
        _log.warning("the trace %s ends here: %s", self.path, reason)

    def _append(self, text: str) -> None:
        assert self._file is not None
        data = text.encode() + _END
        if os.pwrite(self._file.fileno(), data, self._end) != len(data):
            raise OSError("the disk is full")
        self._end += len(data) - len(_END)
