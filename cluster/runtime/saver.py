"""One host's side of its saves: a thread, and a collective sequence, of their own."""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from cluster.checkpoint.formats.bundle.writer import Destination, write_parts
from cluster.comm.channel import Channel
from cluster.comm.mailbox import ReleasedError
from cluster.core.callers import user_line
from cluster.core.errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from cluster.layout.hosts import Hosts
from cluster.runtime.hangs import Wait
from cluster.runtime.outages import Outage, OutageError
from cluster.runtime.save_task import Orders, SaveReport, SaveRequest
from cluster.runtime.snapshot import Snapshot, difference
from cluster.runtime.transport import Transport

log = logging.getLogger("podslice")
_MOST_DEVICES_LISTED = 16


class SupersededError(UnavailableError):
    """A save was waiting for its storage when the next step's came, which takes its place."""


class SaveHandle:
    """A save that may still be under way."""

    _future: Future[SaveReport]

    def __init__(self, prefix: str, step: int | None) -> None:
        self._prefix, self._step = prefix, step
        self._seen = self._is_awaited = self._is_superseded = False
        self._last_try = threading.Event()

    def done(self) -> bool:
        return self._future.done()

    def result(self) -> SaveReport:
        """Wait until the checkpoint is durable, or raise what kept it from being so."""
        self._finish()
        self._seen = True
        return self._future.result()

    def _finish(self) -> BaseException | None:
        self._is_awaited = True
        return self._future.exception()


class Saver:
    """Lasts for one run. At most one save is pending."""

    def __init__(
        self, channel: Channel, program: Channel, peers: Transport, hosts: Hosts, timeout: float
    ) -> None:
        self._program = program
        self._channel, self._peers, self._hosts, self._timeout = channel, peers, hosts, timeout
        self._thread = ThreadPoolExecutor(1, "podslice-save")
        self._lock = threading.Lock()
        self._pending: SaveHandle | None = None
        self._ending: Future[None] | None = None
        self._snapshot: Snapshot | None = None
        self._outage: Outage | None = None
        self._started = self._saves = 0
        # These two are known on host 0.
        self.is_saving = False  # every host has joined, and the rest is up to the storage
        self.last_checkpoint: str | None = None  # saved or restored

    def start(self, prefix: str, snapshot: Snapshot, step: int | None = None) -> SaveHandle:
        """With a `step`, `prefix` is in the job's directory, and becomes the latest there.

        If nobody has seen the last save's failure, this one starts and then raises that. So no
        save is dropped, and hosts stay in step even if only some of them read the handle.
        """
        if not snapshot.tensors:
            raise InvalidArgumentError(
                f"there is nothing to save as {prefix}: pass a `state` that holds at least one "
                "array or number, or make named variables with worker.variable first"
            )
        self.drain()
        self._program.announce(f"save({prefix!r})")
        with self._lock:
            if self._ending is not None:
                raise ReleasedError("this run is over, so it cannot start a save")
            # Only here, since the thread's arguments and a failure's frames outlive the save.
            last, self._snapshot = self._pending, snapshot
            handle = SaveHandle(prefix, step)
            handle._future = self._thread.submit(self._save, handle, user_line())
            self._pending, self._started = handle, self._started + 1
        error = None if last is None or last._seen else last._finish()
        if last is not None and error is not None and not isinstance(error, SupersededError):
            last._seen = True
            note = f"The earlier save of {last._prefix} failed; that of {prefix} has started"
            if type(error).__module__ == Error.__module__:
                raise type(error)(f"{note}. The cause: {error}") from error
            error.add_note(note)
            raise error
        return handle

    def drain(self) -> None:
        """Let the pending save finish."""
        if self._pending is not None:
            self._pending._finish()

    def make_way(self, keep_every: int | None) -> None:
        """`drain`, but a step that waits for its storage is dropped, unless it is one to keep."""
        pending = self._pending
        step = None if pending is None else pending._step
        if pending is not None and step is not None and (not keep_every or step % keep_every):
            pending._is_superseded = True
            pending._last_try.set()
        self.drain()

    def wait(self) -> None:
        """Let the pending save finish, and raise its failure if nobody has seen that."""
        if self._pending is not None and not self._pending._seen:
            self._pending.result()

    def current_wait(self) -> Wait | None:
        """The save that this host's program is waiting for."""
        pending = self._pending
        if pending is None or not pending._is_awaited or pending.done():
            return None
        return Wait(f"waited for the save of {pending._prefix}", self._started)

    def end(self) -> Future[None]:
        """Take no more saves. A host that still starts one then gets an error, not a hang."""
        with self._lock:
            if self._ending is None:
                self._ending = self._thread.submit(self._channel.end)
                self._thread.shutdown(wait=False)
            return self._ending

    def settle(self) -> None:
        """After a failed run: a save under way still finishes, and its failure is not lost."""
        self.end()
        if self._pending is not None:
            self._pending._last_try.set()
        try:
            self.wait()
        except Exception as error:
            if self._channel.host == 0:
                log.warning("the last save of the failed run was not completed: %s", error)

    def write_bundles(self, orders: Orders, with_nans: set[str] | None) -> dict[Destination, int]:
        snapshot = self._held()
        parts = {part: [snapshot.pieces(*each) for each in own] for part, own in orders.items()}
        return write_parts(parts, with_nans)

    def _save(self, handle: SaveHandle, line: str) -> SaveReport:
        prefix = handle._prefix
        channel, signature = self._channel, f"save({prefix!r})"

        def commit() -> SaveReport | int:
            odd = next((host for host, digest in enumerate(digests) if digest != digests[0]), None)
            if odd is not None:
                return odd
            self.is_saving = True
            try:
                return self._commit(handle)
            finally:
                self.is_saving = False

        channel.line = line
        try:
            digests = channel.gather(signature, self._held().digest())
            outcome = channel.on_first_host(signature, commit)
            if isinstance(outcome, SaveReport):
                return outcome
            manifest = self._held().manifest()
        finally:
            self._snapshot = None
        first, other = (channel.broadcast(signature, manifest, at) for at in (0, outcome))
        raise InvalidArgumentError(f"cannot save {prefix}: {difference(first, other, outcome)}")

    def _commit(self, handle: SaveHandle) -> SaveReport:
        """Runs the save task, and again for as long as the storage is away."""
        prefix = handle._prefix
        request = SaveRequest(prefix, self._held().specs(), handle._step)
        while True:
            began = time.monotonic()
            try:
                report = self._peers.run_save_task(request)
                break
            except OutageError as error:
                self._outage = self._outage or Outage(self._timeout, began)
                self._outage.wait(f"the save of {prefix}", error, handle._last_try)
                if handle._is_superseded:
                    log.warning("%s is dropped, and the next step's save takes its place", prefix)
                    raise SupersededError(
                        f"{prefix} was dropped for a later step: {error}"
                    ) from None
                if handle._last_try.is_set():
                    raise
        if self._outage is not None:
            log.warning("the storage is back, after %.0f s", self._outage.seconds)
            self._outage = None
        self._announce(report)
        return report

    def _held(self) -> Snapshot:
        if (snapshot := self._snapshot) is None:
            raise FailedPreconditionError("this host's save was given up before it was written")
        return snapshot

    def _announce(self, report: SaveReport) -> None:
        self._saves, self.last_checkpoint = self._saves + 1, report.prefix
        if self._saves == 1 and 1 < len(report.devices) <= _MOST_DEVICES_LISTED:
            log.info("%s\n%s", report, report.table())
        else:
            log.info("%s", report)
