"""Reads many small ranges of files, such as zips' headers, in few round trips."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Protocol, TypeAlias, TypeVar

from cluster.checkpoint.pieces.data_in import Extent, damaged, opened
from cluster.checkpoint.pieces.threads import run_all
from cluster.core.errors import DataLossError, Error, NotFoundError, UnimplementedError
from cluster.storage.base import Files, Source
from cluster.storage.files import read_range

REQUESTS = 32  # in flight at once
# Faults of one part of a checkpoint, after which the others can still be read.
FAULTS = (DataLossError, NotFoundError, UnimplementedError)
_GAP_BYTES = 128 << 10  # reading this much costs less than another request
_RUN_BYTES = 1 << 20
_RUNS_KEPT = 3  # a zip is read from its end, and its start is in the run before

Range: TypeAlias = tuple[int, int]  # start, stop
T = TypeVar("T")


class Part(Protocol):
    """Something in a file that has a header to parse."""

    @property
    def extent(self) -> Extent: ...

    def ranges(self) -> list[Range]:
        """What parsing it will probably read."""


P = TypeVar("P", bound=Part)


class Buffered:
    """An open file. A read within one of `runs` fetches all of that run."""

    def __init__(self, path: str, source: Source, runs: Sequence[Range]) -> None:
        self.size, self.version = source.size, source.version
        self._path, self._source, self._runs = path, source, runs
        self._fetch = lru_cache(_RUNS_KEPT)(partial(read_range, source))

    def read(self, offset: int, size: int) -> bytes:
        self.check_within(offset + size)
        if (at := bisect.bisect_right(self._runs, offset, key=lambda run: run[0])) > 0:
            start, stop = self._runs[at - 1]
            if offset + size <= stop:
                run = self._fetch(start, min(stop, self.size) - start)
                return run[offset - start : offset - start + size]
        return read_range(self._source, offset, size)

    def check_within(self, end: int) -> None:
        if end > self.size:
            raise damaged(self._path, f"it is truncated to {self.size:,} bytes, and needs {end:,}")


def merged(ranges: Iterable[Range]) -> list[Range]:
    runs: list[Range] = []
    for start, stop in sorted(ranges):
        if runs and start <= runs[-1][1] + _GAP_BYTES and stop <= runs[-1][0] + _RUN_BYTES:
            runs[-1] = runs[-1][0], max(stop, runs[-1][1])
        else:
            runs.append((start, stop))
    return runs


def parse_all(
    parts: Iterable[P], parse: Callable[[P, Buffered], T], files: Files | None
) -> dict[P, T | Error]:
    """What `parse` makes of each part, or its fault. Neighbors share requests."""
    by_file: dict[str, list[P]] = defaultdict(list)
    for part in dict.fromkeys(parts):
        by_file[part.extent.file].append(part)
    groups = [_neighbors(in_file) for in_file in by_file.values()]
    step = -(-sum(map(len, groups)) // REQUESTS)
    shares = [
        [part for group in in_file[first : first + step] for part in group]
        for in_file in groups
        for first in range(0, len(in_file), step)
    ]
    results = run_all([partial(_parse_share, share, parse, files) for share in shares], REQUESTS)
    return {part: result for found in results for part, result in found.items()}


def _neighbors(parts: list[P]) -> list[list[P]]:
    """Groups of one file's parts that start in the same run."""
    starts = [start for start, _ in merged(each for part in parts for each in part.ranges())]
    groups: dict[int, list[P]] = defaultdict(list)
    for part in sorted(parts, key=lambda part: part.extent.offset):
        groups[bisect.bisect_right(starts, part.extent.offset)].append(part)
    return list(groups.values())


def _parse_share(
    parts: list[P], parse: Callable[[P, Buffered], T], files: Files | None
) -> dict[P, T | Error]:
    found: dict[P, T | Error] = {}
    first, runs = parts[0].extent, merged(each for part in parts for each in part.ranges())
    try:
        with opened(first._replace(files=files)) as source:
            file = Buffered(first.file, source, runs)
            for part in parts:
                try:
                    found[part] = parse(part, file)
                except FAULTS as error:
                    found[part] = detached(error)
    except FAULTS as error:
        return dict.fromkeys(parts, detached(error))
    return found


def detached(error: Error) -> Error:
    """The error without the frames, and so the buffers, that it refers to."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
