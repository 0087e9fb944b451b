"""What a job is doing. Its driver keeps that in a file beside Ray's logs, for `podslice status`."""

import json
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from cluster.storage.locks import FileLock

_SUFFIX = ".podslice-status"
_ANSWER_SECONDS = 10.0


class Status:
    def __init__(self, folder: Path, job_id: str, name: str) -> None:
        self.file = str(folder / f"{job_id}{_SUFFIX}")
        self._alive = FileLock.take(f"{self.file}.alive")
        self._lock = threading.Lock()
        self._fields: dict[str, Any] = {
            "name": name,
            "id": job_id,
            "driver_pid": os.getpid(),
            "state": "starting",
            "generation": 1,
            "hosts": [],
            "last_checkpoint": None,
            "waiting_for": None,
            "restarts": [],
        }
        self.update()

    def update(self, **fields: Any) -> None:
        with self._lock:
            changed = self._fields | fields
            if changed != self._fields or not fields:
                self._fields = changed
                with suppress(OSError):  # a full disk must not end the job over this
                    Path(f"{self.file}.new").write_text(json.dumps(changed))
                    os.replace(f"{self.file}.new", self.file)

    def close(self) -> None:
        if self._alive is not None:
            self._alive.release()
        Path(self.file).unlink(missing_ok=True)


def on_this_machine() -> list[dict[str, Any]]:
    """The jobs whose drivers run here, on a private Ray or on a cluster."""
    roots = {os.environ.get("RAY_TMPDIR") or "/tmp", tempfile.gettempdir(), "/tmp"}
    jobs = {}
    for root in roots:
        for ray_folder in ("podslice-*", "ray"):
            for file in Path(root).glob(f"{ray_folder}/session_2*/logs/*{_SUFFIX}"):
                with suppress(OSError, ValueError):  # another user's, or one that has just ended
                    if FileLock.is_held(f"{file}.alive"):
                        jobs[file.name] = json.loads(file.read_bytes())
    return list(jobs.values())


def on_cluster(address: str) -> list[dict[str, Any]]:
    import ray

    from actors.system import NAMESPACE
    from cluster.job.connection import connect

    jobs: list[dict[str, Any]] = []
    with connect(address):
        for actor in ray.util.list_named_actors(all_namespaces=True):
            found: Any = actor
            if found["namespace"] == NAMESPACE:
                with suppress(ValueError, ray.exceptions.RayError):  # it has just ended
                    asked: Any = ray.get_actor(found["name"], NAMESPACE).status.remote()
                    jobs.append(json.loads(ray.get(asked, timeout=_ANSWER_SECONDS)))
    return jobs
