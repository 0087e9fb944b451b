"""Moves stored pieces from files into arrays, checking them on the way."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from cluster.checkpoint.pieces.checksum import MASKED_CRC32C, Crc, combine
from cluster.checkpoint.pieces.delivery import Wanted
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
        groups = 1 if threads == 1 else threads * _GROUPS_PER_THREAD
        return threads, _neighbours(tasks, total // groups)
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
            chunk.parts for chunk in wanted.chunks(box, CHUNK_BYTES // itemsize)
        )
        work = partial(_read_span, extent, wanted, box, offset)
        yield _Task(extent, wanted.name, offset, stop, reads_all, work)
        offset = stop


def _read_span(
    extent: Extent, wanted: Wanted, span: Box, start: int, source: Source
) -> tuple[int, int]:
    """Returns the span's CRC and length."""
    dtype, staging, is_checked = wanted.dtype, _staging(), extent.masked_crc is not None
    crc, offset, itemsize = 0, start, dtype.itemsize
    with naming(wanted.name):
        for chunk in wanted.chunks(span, CHUNK_BYTES // itemsize):
            size = chunk.size * itemsize
            if chunk.parts or is_checked:
                landed, values = wanted.landing_place(chunk)
                if values is None:
                    values = np.ndarray(chunk.shape, dtype, buffer := staging[:size])
                else:
                    linux.make_resident(buffer := values.reshape(-1).view(_BYTE).data)
                source.read_into(offset, buffer)
                if is_checked:
                    crc = extent.crc_kind.update(buffer, crc)
                if extent.swapped:
                    swap_bytes(values)
                wanted.deliver(chunk, values, landed)
            offset += size
    return crc, offset - start


def _staging(size: int = 0) -> memoryview:
    """This thread's, which stays in its core's cache. It has room for a chunk, and for `size`."""
    staging: memoryview | None = getattr(_thread, "staging", None)
    if staging is None or len(staging) < max(size, CHUNK_BYTES):
        staging = _thread.staging = linux.huge_buffer(max(size, CHUNK_BYTES))
    return staging


def _batches(reads: Sequence[Read]) -> Iterator[_Task]:
    """Groups pieces that lie next to each other in one file."""
    by_file: dict[str, list[Read]] = defaultdict(list)
    for read in reads:
        by_file[read[0].file].append(read)
    batches: list[list[Read]] = []
    for in_file in by_file.values():
        start = end = -CHUNK_BYTES
        for read in sorted(in_file, key=lambda read: read[0].offset):
            offset, size = read[0].offset, read[0].size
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
    size = last.offset + last.size - first.offset
    staging = _staging(size)[:size]
    with naming(wanted.name):
        source.read_into(first.offset, staging)
    for extent, wanted in batch:
        start = extent.offset - first.offset
        stored = staging[start : start + extent.size]
        kind = extent.crc_kind
        if extent.masked_crc is not None and extent.masked_crc != kind.mask(kind.update(stored, 0)):
            raise _damage(extent, wanted)
        chunk = wanted.as_one_chunk()
        values: Array = np.ndarray(chunk.shape, wanted.dtype, stored)
        if extent.swapped:
            swap_bytes(values)
        wanted.deliver(chunk, values)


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
