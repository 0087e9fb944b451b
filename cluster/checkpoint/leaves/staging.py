"""Host memory for the copies that let a program go on while it is saved."""

from collections.abc import Callable
from functools import partial

import numpy as np

from cluster.checkpoint.pieces.threads import SPAN_BYTES, run_all
from cluster.checkpoint.pieces.tiling import split
from cluster.core import boxes
from cluster.core.dtypes import Array

_SMALL_BYTES = 64 << 10


class BufferPool:
    """The last snapshot's buffers. A copy into fresh pages takes several times as long."""

    def __init__(self) -> None:
        self.buffers: list[Array] = []


class Staging:
    """The copies of one snapshot. Without a `pool` the program waits, and so nothing is copied."""

    def __init__(self, pool: BufferPool | None) -> None:
        self._pool = pool
        self._free: dict[int, list[Array]] = {}
        self._tasks: list[Callable[[], object]] = []
        self._waits: list[Callable[[], object]] = []
        if pool is not None:
            for buffer in pool.buffers:
                self._free.setdefault(buffer.nbytes, []).append(buffer)
            pool.buffers = []

    @property
    def is_needed(self) -> bool:
        return self._pool is not None

    def copy(self, array: Array) -> Array:
        """An array that has these values once `finish` has returned."""
        if self._pool is None:
            return array
        if array.nbytes <= _SMALL_BYTES or array.dtype.hasobject:
            return np.array(array, order="C")
        spare = self._free.get(array.nbytes)
        self._pool.buffers.append(spare.pop() if spare else np.empty(array.nbytes, np.uint8))
        copy = self._pool.buffers[-1].view(array.dtype).reshape(array.shape)
        for box in split(boxes.whole(array.shape), SPAN_BYTES // array.itemsize):
            self._tasks.append(partial(np.copyto, copy[boxes.index(box)], array[boxes.index(box)]))
        return copy

    def before_release(self, wait: Callable[[], object]) -> None:
        """For a transfer from an accelerator: all of them start before any is awaited."""
        self._waits.append(wait)

    def finish(self) -> None:
        self._free = {}
        waits, tasks, self._waits, self._tasks = self._waits, self._tasks, [], []
        for wait in waits:
            wait()
        run_all(tasks)
