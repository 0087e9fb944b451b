"""Ends what a standalone `Checkpointer` has begun, if the program never closes it.

It may be dropped, be replaced by another as a notebook's cell runs again, or last until the exit.
In each case its last save ends, a failure is logged, and the directory's lease is given up.
"""

import itertools
import os
import threading
import weakref
from contextlib import suppress

from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.distributed.save_group import SaveGroup
from cluster.storage.files import storage_for

_numbers = itertools.count()
_uses: "weakref.WeakValueDictionary[int, DirectoryUse]" = weakref.WeakValueDictionary()


class DirectoryUse:
    """One checkpointer's. It begins once this process's earlier saves there have ended."""

    def __init__(
        self, checkpointer: object, ranks: SaveGroup, spec: DirectorySpec, lock: "threading.RLock"
    ) -> None:
        """The checkpointer holds `lock` while it starts a save."""
        self._ranks, self._spec, self._number = ranks, spec, next(_numbers)
        self._place = storage_for(spec.path).canonical(spec.path).rstrip("/")
        self._lock, self._is_writer = lock, False
        _uses[self._number] = self
        weakref.finalize(checkpointer, self._end_in_background).atexit = False
        for earlier in self._earlier():
            earlier._ranks.saver.drain()

    def take_over(self) -> None:
        """Before a save. Earlier checkpointers yield, and the lease then bars them."""
        for earlier in self._earlier():
            earlier.end()
        self._is_writer = True

    def end(self) -> None:
        with self._lock:
            if self._is_writer:
                self._ranks.saver.settle(is_heard=True)
                self._ranks.release(self._spec)
                self._is_writer = False

    def _earlier(self) -> list["DirectoryUse"]:
        return [use for use in _all() if use._place == self._place and use._number < self._number]

    def _end_in_background(self) -> None:
        """The garbage collector calls this on any thread, and so it must not wait."""

        def end() -> None:
            self._ranks.saver.drain()
            self.end()

        if self._is_writer and self._number in _uses:
            with suppress(RuntimeError):  # Python is exiting, and `_end_all` has run
                threading.Thread(target=end, name="podslice-close").start()


def _all() -> list[DirectoryUse]:
    return [use for reference in _uses.valuerefs() if (use := reference()) is not None]


def _end_all() -> None:
    for use in _all():
        use.end()


# `atexit` would be too late: by then Python starts no more threads, and a save needs some.
threading._register_atexit(_end_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_uses.clear)  # a child has no share in a save or a lease
