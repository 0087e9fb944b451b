"""The file server actor, and how hosts reach it.

Ray sends an argument or a result of under 100 KiB inside the call itself. Chunks travel as such
slices, so they never enter the object store, whose pages would stay mapped in both processes.
"""

import time
from collections.abc import Hashable
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayTaskError

from actors import output, signals
from actors.hosts import DEATHS
from cluster.core.errors import DeadlineExceededError, UnavailableError
from cluster.runtime.file_server import FileServer

THREADS = 8
_SLICE_BYTES = 96 << 10
_RESTART_SECONDS = 60.0
_OPENERS = {"run", "expect"}  # these begin a save or a restore, so a new file server is as good
WHO = "the process that keeps checkpoints on the driver's node"


def _slices(data: bytes) -> list[bytes]:
    return [data[start : start + _SLICE_BYTES] for start in range(0, len(data), _SLICE_BYTES)]


class FileServerActor:
    def __init__(self) -> None:
        signals.on_sigterm()  # it must last until the workers have saved, and ends with the job
        self._server = FileServer()

    def ready(self) -> None:
        """Answers once the process is up."""

    def call(self, method: str, *arguments: Any) -> tuple[Any, list[output.LogLine]]:
        with output.recording() as records:
            return self._server.call(method, *arguments), records

    def write(self, path: str, offset: int, *slices: bytes) -> None:
        self._server.write(path, offset, b"".join(slices))

    def read(self, path: str, version: Hashable, offset: int, size: int) -> Any:
        slices = _slices(self._server.read(path, version, offset, size))
        return slices if len(slices) > 1 else slices[0]


class RayFileServer:
    """A FileServerLink."""

    def __init__(self, actor: Any, timeout: float) -> None:
        self._actor, self._timeout = actor, timeout

    def call(self, method: str, *arguments: Any) -> Any:
        if method in _OPENERS:
            self._wait_for_restart()
        result, records = self._get(self._actor.call.remote(method, *arguments))
        output.replay(records)
        return result

    def write(self, path: str, offset: int, data: bytes) -> None:
        # Ray's record of a call holds its arguments until the next report, a second's worth.
        write = self._actor.write.options(enable_task_events=False)
        self._get(write.remote(path, offset, *_slices(data)))

    def read(self, path: str, version: Hashable, offset: int, size: int) -> bytes:
        count = -(-size // _SLICE_BYTES)
        slices = self._actor.read.options(num_returns=count).remote(path, version, offset, size)
        return b"".join(self._get(slices if count > 1 else [slices]))

    def _wait_for_restart(self) -> None:
        deadline = time.monotonic() + min(self._timeout, _RESTART_SECONDS)
        while (left := deadline - time.monotonic()) > 0:
            try:
                ray.get(self._actor.ready.remote(), timeout=left)
                return
            except ActorUnavailableError:
                time.sleep(0.1)
            except (*DEATHS, GetTimeoutError):
                return  # the call itself reports it

    def _get(self, references: Any) -> Any:
        try:
            return ray.get(references, timeout=self._timeout)
        except RayTaskError as error:
            raise error.cause from None
        except GetTimeoutError:
            raise DeadlineExceededError(
                f"{WHO} did not answer within hang_timeout ({self._timeout:g} s): "
                "check that node's disk"
            ) from None
        except DEATHS:
            raise UnavailableError(
                f"{WHO} died. Earlier checkpoints are whole, and it is being replaced: try again"
            ) from None
