"""Writes an object in parts."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from cluster.core import errors
from cluster.storage.buckets import Buckets, Transfer
from cluster.storage.parts import MAX_PARTS, Part, part_size

_THREADS = 16


class Upload:
    """A sink that is written in order. The object appears, whole, at `sync`."""

    def __init__(self, buckets: Buckets, url: str, expected: str | None) -> None:
        self._buckets, self._url, self._expected = buckets, url, expected
        self._total: int | None = None
        self._size = self._parts = 0
        self._filling: Part | None = None
        self._transfer: Transfer | None = None
        self._sending: deque[Future[None]] = deque()
        self._pool = ThreadPoolExecutor(_THREADS, "podslice-upload")
        self._complete = False

    def expect(self, total: int) -> None:
        """Told before the first write, it makes the parts equal and as small as they can be."""
        self._total = total

    def write_at(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None:
        if offset != self._size or self._complete:
            raise errors.InternalError(f"{self._url} must be written in order, and before `sync`")
        for buffer in buffers:
            view = memoryview(buffer)
            is_lent = self._total is not None and isinstance(buffer, memoryview) and view.readonly
            while len(view):
                part = self._part_with_room()
                room = part.capacity - part.size
                part.append(view[:room], is_lent)
                self._size += min(room, len(view))
                view = view[room:]

    def _part_with_room(self) -> Part:
        if self._filling and self._filling.size == self._filling.capacity:
            self._send(self._filling)
        if self._filling is None:
            if self._parts == MAX_PARTS:
                raise errors.ResourceExhaustedError(
                    f"{self._url} needs more than {MAX_PARTS:,} parts: save from more devices"
                )
            self._parts += 1
            self._filling = Part(part_size(self._parts, self._total))
        return self._filling

    def _send(self, part: Part) -> None:
        if self._transfer is None:
            self._transfer = self._buckets.start(self._url, self._expected)
        self._wait(leaving=_THREADS - 1 if self._transfer.parallel else 0)
        future = self._pool.submit(self._transfer.send, self._parts, part)
        future.add_done_callback(lambda _: part.release())
        self._sending.append(future)
        self._filling = None

    def _wait(self, leaving: int) -> None:
        while len(self._sending) > leaving:
            self._sending[0].result()  # a failed part stays, so that nothing completes without it
            self._sending.popleft()

    def sync(self) -> None:
        if self._complete:
            return
        if self._transfer is None:
            self._buckets.put(self._url, self._filling or b"", self._expected)
        else:
            if self._filling:
                self._send(self._filling)
            self._wait(leaving=0)
            self._transfer.complete()
        self._complete = True
        self._release()

    def _release(self) -> None:
        if self._filling:
            self._filling.release()
            self._filling = None

    def close(self) -> None:
        self._release()
        self._pool.shutdown(cancel_futures=True)
        transfer, self._transfer = self._transfer, None
        if transfer and not self._complete:
            with suppress(errors.Error):
                transfer.abort()
