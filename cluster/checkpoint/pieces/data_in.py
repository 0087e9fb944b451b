"""Moves stored pieces from files into arrays, checking them on the way."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from cluster.checkpoint.pieces.arena import aligned
from cluster.checkpoint.pieces.checksum import MASKED_CRC32C, Crc, combine
from cluster.checkpoint.pieces.threads import SPAN_BYTES, THREADS, own_cores, run_all
from cluster.checkpoint.pieces.tiling import split
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array
from cluster.core.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
    ResourceExhaustedError,
)
from cluster.storage import linux
from cluster.storage.base import Files, Source
from cluster.storage.buckets import Stat
from cluster.storage.files import expect_reads, is_url, storage_for
from cluster.storage.object_store import READERS, WINDOW_BYTES, ObjectSource

# One system call reads a chunk, which is then still in the processor's cache for the checksum.
CHUNK_BYTES = 2 << 20
_SMALL_BYTES = 64 << 10  # up to here a copy costs less than a system call
_GROUPS_PER_THREAD = 16  # enough for the threads to end together
_BYTE = np.dtype(np.uint8)
_thread = threading.local()
_E = TypeVar("_E", bound=Error)


class Extent(NamedTuple):
    """Where a piece's raw, row-major bytes are."""

    file: str
    offset: int
    size: int
    masked_crc: int | None
    swapped: bool = False  # stored in the byte order that is not this machine's
    version: Hashable = (
        None  # the file's, on a store, or where no checksum would show a replacement
    )
    files: Files | None = None  # the way to the file, if its path does not say
    crc_kind: Crc = MASKED_CRC32C  # of `masked_crc`


@dataclass(frozen=True, slots=True)
class Coded:
    """A piece that is not raw bytes. `load` checks it and decodes it into a flat array."""

    extent: Extent | None  # None inside a table
    load: Callable[[], Array]


Location: TypeAlias = Extent | Coded


@dataclass(slots=True)
class Wanted:
    """A stored piece, and the arrays that want some of it, each with the box that it holds."""

    name: str
    box: Box
    dtype: np.dtype[Any]  # as stored; a target's may differ
    targets: list[tuple[Box, Array]] = field(default_factory=list)

    def deliver(self, box: Box, values: Array, done: Array | None = None) -> None:
        """Copies `values`, the part `box` of the piece, to each target but `done`."""
        for window, array in self.targets:
            if array is done:
                continue
            if window == box:
                array[...] = values
            elif shared := _shared_part(window, box):
                array[shared[0]] = values[shared[1]]


@lru_cache(maxsize=1 << 12)  # tensors of one shape are mostly cut alike
def _shared_part(window: Box, box: Box) -> tuple[Any, Any] | None:
    """The index of what both boxes hold, within each of them."""
    shared = boxes.overlap(window, box)
    return None if shared is None else (boxes.index(shared, window), boxes.index(shared, box))


Read = tuple[Extent, Wanted]


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Adds the tensor's name to an error that names a file."""
    try:
        yield
    except Error as error:
        raise with_name(name, error) from error.__cause__
    except MemoryError:
        raise too_large(f"a stored piece of tensor {name!r}") from None


def too_large(what: str) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"{what} does not fit in memory: check that it is the right file, or use a larger machine"
    )


def with_name(name: str, error: Error) -> Error:
    return blame(type(error)(f"cannot read tensor {name!r}: {error}"), file_at_fault(error))


def blame(error: _E, file: str | None) -> _E:
    """Records which file an error is about, so that a report can list the files."""
    error.__dict__.setdefault("file", file)
    return error


def file_at_fault(error: Error) -> str | None:
    return getattr(error, "file", None)


class _Task(NamedTuple):
    """Work on the bytes from `start` to `stop` of the file of `extent`."""

    extent: Extent
    name: str  # of a tensor, for errors
    start: int
    stop: int
    reads_all: bool
    run: Callable[[Source], Any]


def read_all(reads: Sequence[Read]) -> None:
    large = [read for read in reads if read[0].size > _SMALL_BYTES]
    spans = [list(_spans(*read)) for read in large]
    batches = _batches([read for read in reads if read[0].size <= _SMALL_BYTES])
    results = iter(_run([*chain.from_iterable(spans), *batches]))
    for read, parts in zip(large, spans, strict=True):
        kind = read[0].crc_kind
        crc = combine([next(results) for _ in parts], kind.polynomial)
        if read[0].masked_crc not in (None, kind.mask(crc)):
            raise _damage(*read)


def _run(tasks: list[_Task]) -> list[Any]:
    threads, groups = _schedule(tasks)
    results: list[Any] = [None] * len(tasks)

    def run(group: list[int]) -> None:
        first, last = tasks[group[0]], tasks[group[-1]]
        with ExitStack() as stack:
            with naming(first.name):
                source = stack.enter_context(opened(first.extent))
            if first.reads_all:
                expect_reads(source, first.start, last.stop - first.start)
            for at in group:
                try:
                    results[at] = tasks[at].run(source)
                except Error as error:
                    vars(error)["file"] = first.extent.file
                    raise

    run_all([partial(run, group) for group in groups], threads)
    return results


def _schedule(tasks: list[_Task]) -> tuple[int, list[list[int]]]:
    """How many threads to use, and the groups of tasks that each open a file once."""
    if tasks and is_url(tasks[0].extent.file):  # where a request costs more than its bytes
        return READERS, _neighbours(tasks, WINDOW_BYTES)
    # Reads from the page cache never wait, so more threads than cores would only take turns.
    threads = min(own_cores(), THREADS)
    if len(tasks) > threads and _is_cached(tasks[len(tasks) // 2]):
        total = sum(task.stop - task.start for task in tasks)
        return threads, _neighbours(tasks, total // (threads * _GROUPS_PER_THREAD))
    return THREADS, [[at] for at in range(len(tasks))]


def _is_cached(task: _Task) -> bool:
    return task.extent.files is None and linux.is_cached(task.extent.file, task.start)


def _neighbours(tasks: list[_Task], window: int) -> list[list[int]]:
    """The positions of the tasks, in groups that lie within `window` bytes of one file."""
    groups: list[list[int]] = []
    for at in sorted(range(len(tasks)), key=lambda at: (tasks[at].extent.file, tasks[at].start)):
        task = tasks[at]
        first, last = (tasks[groups[-1][end]] if groups else None for end in (0, -1))
        if not (
            first
            and last
            and last.extent.file == task.extent.file
            and last.reads_all & task.reads_all
            and 0 <= task.start - last.stop <= _SMALL_BYTES
            and task.stop - first.start <= window
        ):
            groups.append([])
        groups[-1].append(at)
    # Longest first, or the last few would keep all the other threads waiting.
    return sorted(groups, key=lambda group: tasks[group[0]].start - tasks[group[-1]].stop)


def _spans(extent: Extent, wanted: Wanted) -> Iterator[_Task]:
    itemsize, offset = wanted.dtype.itemsize, extent.offset
    for box in split(wanted.box, SPAN_BYTES // itemsize):
        stop = offset + boxes.size_of(box) * itemsize
        reads_all = extent.masked_crc is not None or all(
            _landing_place(wanted, chunk)[2] for chunk in split(box, CHUNK_BYTES // itemsize)
        )
        work = partial(_read_span, extent, wanted, box, offset)
        yield _Task(extent, wanted.name, offset, stop, reads_all, work)
        offset = stop


def _read_span(
    extent: Extent, wanted: Wanted, span: Box, start: int, source: Source
) -> tuple[int, int]:
    """Returns the span's CRC and length."""
    dtype = wanted.dtype
    staging = _staging(CHUNK_BYTES, dtype)
    crc, offset = 0, start
    with naming(wanted.name):
        for box in split(span, len(staging)):
            count = boxes.size_of(box)
            owner, values, needed = _landing_place(wanted, box)
            if needed or extent.masked_crc is not None:
                if values is None:
                    values = staging[:count].reshape(boxes.shape_of(box))
                buffer = values.reshape(-1).view(np.uint8).data
                if owner is not None:
                    linux.make_resident(buffer)
                source.read_into(offset, buffer)
                if extent.masked_crc is not None:
                    crc = extent.crc_kind.update(buffer, crc)
                if extent.swapped:
                    swap_bytes(values)
                wanted.deliver(box, values, done=owner)
            offset += count * dtype.itemsize
    return crc, offset - start


def _staging(size: int, dtype: np.dtype[Any]) -> Array:
    """This thread's, which stays in its core's cache."""
    if len(getattr(_thread, "staging", b"")) < size:
        _thread.staging = aligned((size,), _BYTE)
    return np.frombuffer(_thread.staging, dtype, size // dtype.itemsize)


def _landing_place(wanted: Wanted, box: Box) -> tuple[Array | None, Array | None, bool]:
    """A target that holds all of `box` in one run, that run, and whether any target needs `box`."""
    needed = False
    for window, array in wanted.targets:
        if (shared := _shared_part(window, box)) is None:
            continue
        needed, view = True, array[shared[0]]
        is_all = view.size == boxes.size_of(box) and array.dtype == wanted.dtype
        if is_all and view.flags.c_contiguous:
            return array, view, True
    return None, None, needed


def _batches(reads: Sequence[Read]) -> Iterator[_Task]:
    """Groups pieces that lie next to each other in one file."""
    by_file: dict[str, list[Read]] = defaultdict(list)
    for read in reads:
        by_file[read[0].file].append(read)
    batches: list[list[Read]] = []
    for in_file in by_file.values():
        start = end = -CHUNK_BYTES
        for read in sorted(in_file, key=lambda read: read[0].offset):
            _, offset, size, *_ = read[0]
            if offset != end or offset + size > start + CHUNK_BYTES:
                batches.append([])
                start = offset
            batches[-1].append(read)
            end = offset + size
    for batch in batches:
        (first, wanted), (last, _) = batch[0], batch[-1]
        stop = last.offset + last.size
        yield _Task(first, wanted.name, first.offset, stop, True, partial(_read_batch, batch))


def _read_batch(batch: list[Read], source: Source) -> None:
    (first, wanted), (last, _) = batch[0], batch[-1]
    staging = _staging(last.offset + last.size - first.offset, _BYTE).data
    with naming(wanted.name):
        source.read_into(first.offset, staging)
    for extent, wanted in batch:
        start = extent.offset - first.offset
        stored = staging[start : start + extent.size]
        kind = extent.crc_kind
        if extent.masked_crc is not None and extent.masked_crc != kind.mask(kind.update(stored, 0)):
            raise _damage(extent, wanted)
        values: Array = np.ndarray(boxes.shape_of(wanted.box), wanted.dtype, stored)
        if extent.swapped:
            swap_bytes(values)
        wanted.deliver(wanted.box, values)


@contextmanager
def open_file(path: str, files: Files | None = None, version: Hashable = None) -> Iterator[Source]:
    """With the `version` that an earlier opening found, a store is not asked again."""
    try:
        if files is None and isinstance(version, Stat):
            source: Source = ObjectSource(path, version)
        else:
            source = (files or storage_for(path)).open(path)
        with closing(source):
            yield source
    except Error as error:
        blame(error, path)
        raise


@contextmanager
def opened(extent: Extent) -> Iterator[Source]:
    with open_file(extent.file, extent.files, extent.version) as source:
        if extent.version not in (None, source.version):
            raise FailedPreconditionError(f"{extent.file} changed after it was opened: reopen it")
        yield source


def swap_bytes(values: Array) -> None:
    width = values.itemsize // (2 if values.dtype.kind == "c" else 1)
    values.reshape(-1).view(f"u{width}").byteswap(inplace=True)


def _damage(extent: Extent, wanted: Wanted) -> Error:
    return with_name(wanted.name, bad_checksum(extent))


def bad_checksum(extent: Extent) -> DataLossError:
    reason = f"the {extent.size:,} bytes at {extent.offset:,} fail their checksum"
    return damaged(extent.file, reason)


def damaged(file: str, reason: object) -> DataLossError:
    cure = "Use another copy, or an earlier checkpoint"
    return blame(DataLossError(f"{file} is damaged: {reason}. {cure}"), file)


def check_apart(path: str, locations: Iterable[Location]) -> None:
    """Pieces that share bytes would let a small file claim a tensor of any size."""
    file, end = "", 0
    extents = (each if isinstance(each, Extent) else each.extent for each in locations)
    for home, offset, size in sorted(each[:3] for each in extents if each and each.size):
        if home == file and offset < end:
            raise damaged(path, f"two pieces claim byte {offset:,} of {file}")
        file, end = home, offset + size


def check_within(extent: Extent, file_size: int) -> None:
    end = extent.offset + extent.size
    if end > file_size:
        raise damaged(extent.file, f"it is truncated to {file_size:,} bytes, and needs {end:,}")
