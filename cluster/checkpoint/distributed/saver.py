"""One rank's background saves: a thread of their own, with at most one save pending."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from cluster.checkpoint.distributed.observer import Observer
from cluster.checkpoint.distributed.outages import Outage, is_transient
from cluster.checkpoint.distributed.report import SaveReport
from cluster.checkpoint.distributed.save_task import Home, SaveRequest, SaveTask
from cluster.checkpoint.distributed.snapshot import Snapshot
from cluster.checkpoint.leaves.staging import BufferPool
from cluster.comm.failure import ReleasedError
from cluster.comm.group import Group
from cluster.core.callers import user_line
from cluster.core.errors import Error, UnavailableError

log = logging.getLogger("podslice")
_MOST_DEVICES_LISTED = 16


class SupersededError(UnavailableError):
    """A save was waiting for its storage when the next step's came, which takes its place."""


class SaveHandle:
    """A save that may still be under way."""

    _future: Future[SaveReport]

    def __init__(self, request: SaveRequest, observer: Observer) -> None:
        self._request, self._observer = request, observer
        self._seen = self._is_awaited = self._is_superseded = False
        self._last_try = threading.Event()

    def done(self) -> bool:
        """Whether the save has ended, well or not."""
        return self._future.done()

    def result(self) -> SaveReport:
        """Wait until the checkpoint is durable, or raise what kept it from being so."""
        self._finish()
        self._seen = True
        return self._future.result()

    def _finish(self) -> BaseException | None:
        self._is_awaited = True
        with self._observer.saving():
            return self._future.exception()


class Saver:
    """One rank's background save thread. At most one save is pending."""

    def __init__(self, observer: Observer) -> None:
        self.observer, self.pool = observer, BufferPool()
        self.started = 0
        self._thread = ThreadPoolExecutor(1, "podslice-save")
        self._lock = threading.Lock()
        self._pending: SaveHandle | None = None
        self._ending: Future[None] | None = None
        self._outage: Outage | None = None
        self._has_listed = False
        self.is_saving = False  # every rank has joined, and the rest is up to the storage

    def start(
        self, group: Group, home: Home, snapshot: Snapshot, request: SaveRequest
    ) -> SaveHandle:
        """The last save must have finished.

        If nobody has seen its failure, this one starts and then raises that. So no save is dropped,
        and ranks stay in step even if only some of them read the handle.
        """
        with self._lock:
            if self._ending is not None:
                raise ReleasedError("this run is over, so it cannot start a save")
            last, handle = self._pending, SaveHandle(request, self.observer)
            # In a list that the thread empties, since its arguments outlive the save.
            arguments = group, home, [snapshot], handle, user_line()
            handle._future = self._thread.submit(self._save, *arguments)
            self._pending, self.started = handle, self.started + 1
        error = None if last is None or last._seen else last._finish()
        if last is not None and error is not None and not isinstance(error, SupersededError):
            last._seen = True
            note = (
                f"The earlier save of {last._request.prefix} failed; "
                f"that of {request.prefix} has started"
            )
            if type(error).__module__ == Error.__module__:
                raise type(error)(f"{note}. The cause: {error}") from error
            error.add_note(note)
            raise error
        return handle

    @property
    def is_pending(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def drain(self) -> None:
        """Let the pending save finish."""
        if self._pending is not None:
            self._pending._finish()

    def make_way(self, request: SaveRequest) -> None:
        """`drain`, but a step that waits for its storage yields to the next, unless it is kept."""
        if (pending := self._pending) is not None and (spec := request.directory) is not None:
            old = pending._request
            is_kept = old.step is None or spec.retention.is_milestone(old.step)
            if old.directory == spec and not (is_kept or (old.metrics and spec.retention.ranking)):
                pending._is_superseded = True
                pending._last_try.set()
        self.drain()

    def wait(self) -> None:
        """Let the pending save finish, and raise its failure if nobody has seen that."""
        if self._pending is not None and not self._pending._seen:
            self._pending.result()

    def awaited(self) -> str | None:
        """The prefix of the save that the program is waiting for."""
        pending = self._pending
        is_awaited = pending is not None and pending._is_awaited and not pending.done()
        return pending._request.prefix if pending is not None and is_awaited else None

    def end(self, last: Callable[[], None]) -> Future[None]:
        """Take no more saves, and call `last` on the save thread."""
        with self._lock:
            if self._ending is None:
                self._ending = self._thread.submit(last)
                self._thread.shutdown(wait=False)
            self.release()
            return self._ending

    def settle(self, is_heard: bool) -> None:
        """After the program has failed: the save under way finishes, and a failure is logged."""
        if self._pending is not None:
            self._pending._last_try.set()
        try:
            self.wait()
        except Exception as error:
            if is_heard:
                log.warning("the last save was not completed: %s", error)

    def release(self) -> None:
        """Frees the memory that was kept for the next snapshot."""
        self.pool.buffers = []

    def _save(
        self, group: Group, home: Home, snapshots: list[Snapshot], handle: SaveHandle, line: str
    ) -> SaveReport:
        group.line, snapshot = line, snapshots.pop()
        try:
            task = SaveTask(group, home, snapshot, handle._request, self.observer)
            task.agree()
            self.is_saving = True
            report = self._persist(task, group, home, handle)
        except BaseException as error:
            group.leave(error)
            raise
        finally:
            self.is_saving = False
            snapshot.tensors.clear()  # which a failure's frames would keep
            group.finish()
        if not handle._request.is_scratch:
            self.observer.saved(report, handle._request.step)
            if group.rank == 0:
                self._announce(report)
        return report

    def _persist(self, task: SaveTask, group: Group, home: Home, handle: SaveHandle) -> SaveReport:
        """Runs the save task, and again for as long as the storage is away."""
        while True:
            began = time.monotonic()
            try:
                report = task.run()
                break
            except Error as error:
                if not is_transient(error):
                    raise
                pause = partial(self._pause, home, handle, error, began)
                group.on_first(handle._request.signature, pause)
        if self._outage is not None:
            log.warning("the storage is back, after %.0f s", self._outage.seconds)
            self._outage = None
        return report

    def _pause(self, home: Home, handle: SaveHandle, error: Error, began: float) -> None:
        prefix = handle._request.prefix
        if not home.commit("has_reached", prefix):
            raise error
        self._outage = self._outage or Outage(home.timeout, home.timeout_setting, began)
        self._outage.wait(f"the save of {prefix}", error, handle._last_try)
        if handle._is_superseded:
            log.warning("%s is dropped, and the next step's save takes its place", prefix)
            raise SupersededError(f"{prefix} was dropped for a later step: {error}")
        if handle._last_try.is_set():
            raise error

    def _announce(self, report: SaveReport) -> None:
        if not self._has_listed and 1 < len(report.devices) <= _MOST_DEVICES_LISTED:
            log.info("%s\n%s", report, report.table())
        else:
            log.info("%s", report)
        self._has_listed = True
