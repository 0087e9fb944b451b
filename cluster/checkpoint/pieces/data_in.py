"""Moves stored pieces from files into arrays, checking them on the way."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise, takewhile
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
CHUNK_BYTES = 1 << 20
_SMALL_BYTES = 64 << 10  # up to here a copy costs less than a system call
_MOST_OPEN = 32  # files at a time, far below the least `ulimit -n` in use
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


class naming:
    """Adds the tensor's name to an error that names a file. Cheaper than a generator."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error):
            raise with_name(self._name, error) from error.__cause__
        if isinstance(error, MemoryError):
            raise too_large(f"a stored piece of tensor {self._name!r}") from None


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
    """The tasks' results, by a schedule that suits where their bytes are."""
    results: list[Any] = [None] * len(tasks)

    def perform(at: int, source: Source) -> None:
        try:
            results[at] = tasks[at].run(source)
        except Error as error:
            vars(error)["file"] = tasks[at].extent.file
            raise

    def in_turn(group: list[int]) -> None:
        first, last = tasks[group[0]], tasks[group[-1]]
        with ExitStack() as stack:
            source = _open_for(first, stack)
            if first.reads_all:
                expect_reads(source, first.start, last.stop - first.start)
            for at in group:
                perform(at, source)

    def is_cached(group: list[int]) -> bool:
        middle = tasks[group[len(group) // 2]]
        return middle.extent.files is None and linux.is_cached(middle.extent.file, middle.start)

    def from_cache(files: list[list[int]]) -> None:
        # In the arrays' order, not the files': a fresh page is then filled while the kernel's
        # zeros are still in the processor's cache.
        with ExitStack() as stack:
            sources: dict[int, Source] = {}
            for group in files:
                sources |= dict.fromkeys(group, _open_for(tasks[group[0]], stack))
            run_all([partial(perform, at, sources[at]) for at in sorted(sources)], cores)

    if tasks and is_url(tasks[0].extent.file):  # where a request costs more than its bytes
        run_all([partial(in_turn, group) for group in _neighbours(tasks)], READERS)
        return results
    # Reads from the page cache never wait, so more threads than cores would only take turns.
    cores, files = min(own_cores(), THREADS), _by_file(tasks)
    cached = list(takewhile(is_cached, files)) if len(tasks) > cores else []
    for first in range(0, len(cached), _MOST_OPEN):
        from_cache(cached[first : first + _MOST_OPEN])
    run_all([partial(in_turn, [at]) for at in sorted(chain.from_iterable(files[len(cached) :]))])
    return results


def _open_for(task: _Task, stack: ExitStack) -> Source:
    with naming(task.name):
        return stack.enter_context(opened(task.extent))


def _by_file(tasks: list[_Task]) -> list[list[int]]:
    """The positions of each file's tasks, in the order of their bytes."""
    files: dict[str, list[int]] = defaultdict(list)
    for at in sorted(range(len(tasks)), key=lambda at: tasks[at].start):
        files[tasks[at].extent.file].append(at)
    return [files[file] for file in sorted(files)]


def _neighbours(tasks: list[_Task]) -> list[list[int]]:
    """The positions of the tasks, in groups that one request to a store can serve."""
    groups: list[list[int]] = []
    for in_file in _by_file(tasks):
        groups.append(in_file[:1])
        for before, at in pairwise(in_file):
            first, last, task = tasks[groups[-1][0]], tasks[before], tasks[at]
            if not (
                last.reads_all & task.reads_all
                and 0 <= task.start - last.stop <= _SMALL_BYTES
                and task.stop - first.start <= WINDOW_BYTES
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
