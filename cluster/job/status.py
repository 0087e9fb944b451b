"""Each live job's status, in a file beside Ray's logs, where `podslice status` finds it."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from cluster.core import ray_internals
from cluster.record import events, metric_lines
from cluster.record.status import Status
from cluster.storage.locks import FileLock

_SUFFIX = ".podslice-status"
_ANSWER_SECONDS = 10.0
_FREQUENT = (events.Reports, events.Metrics, events.Printed, events.Pace, events.Committing)


class StatusFile:
    """The listener that keeps the file up to date."""

    def __init__(self, folder: Path, status: Status) -> None:
        self.path, self._status, self._written = str(folder / f"{status.id}{_SUFFIX}"), status, b""
        self._alive = FileLock.take(f"{self.path}.alive")
        self(events.Tick())

    def __call__(self, event: events.Event) -> None:
        if not isinstance(event, _FREQUENT) and (content := encode(self._status)) != self._written:
            with suppress(OSError):  # a full disk must not end the job over this
                Path(f"{self.path}.new").write_bytes(content)
                os.replace(f"{self.path}.new", self.path)
                self._written = content

    def close(self) -> None:
        if self._alive is not None:
            self._alive.release()
        Path(self.path).unlink(missing_ok=True)


def encode(status: Status) -> bytes:
    """As JSON, which has no NaN and takes only whole letters."""
    fields = msgspec.to_builtins(status)
    fields["metrics"] = {name: metric_lines.as_json(v) for name, v in status.metrics.items()}
    return json.dumps(fields).encode()


def _decode(content: str | bytes) -> Status:
    return msgspec.convert(json.loads(content), Status, strict=False)


def on_this_machine() -> list[Status]:
    """The jobs whose drivers run here, on a private Ray or on a cluster."""
    roots = {os.environ.get("RAY_TMPDIR") or "/tmp", tempfile.gettempdir(), "/tmp"}
    jobs = {}
    for root in roots:
        for ray_folder in ("podslice-*", "ray"):
            for file in Path(root).glob(f"{ray_folder}/{ray_internals.LOGS_PATTERN}/*{_SUFFIX}"):
                with suppress(OSError, ValueError):  # another user's, or one that has just ended
                    if FileLock.is_held(f"{file}.alive"):
                        jobs[file.name] = _decode(file.read_bytes())
    return list(jobs.values())


def on_cluster(address: str) -> list[Status]:
    import ray

    from actors.system import NAMESPACE
    from cluster.job.connection import connect

    jobs: list[Status] = []
    with connect(address):
        for actor in ray.util.list_named_actors(all_namespaces=True):
            found: Any = actor
            if found["namespace"] == NAMESPACE:
                with suppress(ValueError, ray.exceptions.RayError):  # it has just ended
                    asked: Any = ray.get_actor(found["name"], NAMESPACE).status.remote()
                    jobs.append(_decode(ray.get(asked, timeout=_ANSWER_SECONDS)))
    return jobs
