"""Deadlines for work that may block in the kernel, as on a hung file system.

Such work cannot be ended, but it can be left behind on a thread of its own.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from cluster.core.errors import Error

T = TypeVar("T")
_LOOKS = 4  # at the progress, within one timeout
_UNWIND_SECONDS = 2.0


class Abandoned(BaseException):
    """Unwinds work that nobody waits for, as Ctrl-C would on the caller's own thread."""


@dataclass(slots=True)
class _Progress:
    has_moved: bool = False
    is_abandoned: bool = False


_progress: ContextVar[_Progress | None] = ContextVar("progress", default=None)


def within(timeout: float, work: Callable[[], T], late: Error) -> T:
    """The result of `work`, or else `late` after `timeout` seconds."""
    return _watch(timeout, work, late, None)


def unless_stalled(timeout: float, work: Callable[[], T], late: Error) -> T:
    """Like `within`, but the time counts from the last `note_progress` of `work`."""
    return _watch(timeout, work, late, _Progress())


def note_progress() -> None:
    """Before each read or write. It raises only once, so that cleanup can still do those."""
    if (progress := _progress.get()) is not None:
        progress.has_moved = True
        if progress.is_abandoned:
            progress.is_abandoned = False
            raise Abandoned


def _watch(timeout: float, work: Callable[[], T], late: Error, shared: _Progress | None) -> T:
    # Not a future, which would tie an error to its own traceback, and so keep the work's arrays.
    outcomes: SimpleQueue[list[Any]] = SimpleQueue()

    def run() -> None:
        _progress.set(shared)
        try:
            outcomes.put([work(), None])
        except BaseException as error:
            outcomes.put([None, error])

    threading.Thread(target=run, name="podslice-storage", daemon=True).start()
    progress, still, outcome = shared or _Progress(), 0, None
    try:
        while outcome is None and still < _LOOKS:
            with suppress(Empty):
                outcome = outcomes.get(timeout=timeout / _LOOKS)
            still, progress.has_moved = 0 if progress.has_moved else still + 1, False
    except BaseException:  # Ctrl-C, after which the work should clean up before Python exits
        progress.is_abandoned = True
        with suppress(Empty):
            outcomes.get(timeout=_UNWIND_SECONDS)
        raise
    if outcome is None:
        progress.is_abandoned = True
        raise late
    if outcome[1] is not None:
        raise outcome.pop()
    result: T = outcome[0]
    return result
