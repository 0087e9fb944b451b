"""One stored array: the way from a piece of it to a chunk, and from the chunk to values."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from cluster.checkpoint.formats.orbax.stores import Database, Folder, Store
from cluster.checkpoint.formats.orbax.zarr import Zarr
from cluster.checkpoint.pieces.data_in import Coded, Location, damaged
from cluster.core import boxes
from cluster.core.dtypes import Array
from cluster.core.errors import DataLossError
from cluster.core.limits import check_fits
from cluster.storage.base import Files

log = logging.getLogger("podslice")
DECODING_BYTES = 128 << 20  # of chunks at once, in a process; a larger chunk goes alone


class _Budget:
    """A chunk is decoded whole and may have gigabytes, so not every thread can take one."""

    def __init__(self) -> None:
        self._used, self._changed = 0, threading.Condition()

    @contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        with self._changed:  # for as long as another thread's read, which has its own deadline
            self._changed.wait_for(lambda: not self._used or self._used + size <= DECODING_BYTES)
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify_all()


_BUDGET = _Budget()


@dataclass(frozen=True, slots=True)
class StoredArray:
    store: Store
    prefix: str  # of its keys
    zarr: Zarr
    may_lack: bool  # whether the checkpoint says that chunks of zeros were left out

    @property
    def most_stored_bytes(self) -> int:
        """Of a chunk: its values, what compression can add, and an index entry for each."""
        return 32 * self.zarr.chunk_bytes + 1024

    def key(self, position: int) -> str:
        return self.prefix + self.zarr.key(position)

    def locate(
        self, files: Files | None, fetched: Mapping[str, memoryview], position: int
    ) -> Location:
        """`fetched` has chunks that have been read already, by their keys."""
        key, extent = self.key(position), None
        if isinstance(self.store, Database):
            if (size := self.store.size_of(key)) is None:
                self._check_may_lack(key)
            else:
                with self._decoding(key):
                    self.zarr.check_size(size, self.may_lack)
            if extent := self.store.extent_of(key):
                extent = extent._replace(swapped=self.zarr.is_swapped, files=files)
                if self.zarr.is_raw(position) and key not in fetched:
                    return extent
        return Coded(extent, partial(self._load, position, files, fetched.get(key)))

    def _load(self, position: int, files: Files | None, stored: memoryview | None) -> Array:
        key = self.key(position)
        with _BUDGET.room_for(self.zarr.chunk_bytes):
            if stored is None:
                stored = self.store.read([key], files, self.most_stored_bytes).get(key)
            if stored is not None:
                with self._decoding(key):
                    return self.zarr.decode(position, stored, self.may_lack)
        self._check_may_lack(key)
        if isinstance(self.store, Folder):  # which has no index to tell that from a lost file
            log.warning(
                "%s is not there, and reads as zeros: this early Orbax left out chunks of zeros",
                self.store.file_of(key),
            )
        check_fits(self.zarr.chunk_bytes)
        return np.zeros(boxes.size_of(self.zarr.tiling.pieces[position]), self.zarr.dtype)

    def _check_may_lack(self, key: str) -> None:
        if not self.may_lack:
            raise lacking(self.store, f"the chunk {key!r}")

    @contextmanager
    def _decoding(self, key: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise damaged(self.store.file_of(key), f"for the chunk {key!r}, {error}") from None


def lacking(store: Store, what: str) -> DataLossError:
    return damaged(store.folder, f"it lacks {what}")
