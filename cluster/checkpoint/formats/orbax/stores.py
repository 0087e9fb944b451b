"""Where an item keeps its arrays' descriptions and chunks: in OCDBT, or in a file for each."""

import copy
import os
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Self, TypeAlias

import numpy as np

from cluster.checkpoint.formats.orbax.documents import within
from cluster.checkpoint.formats.orbax.ocdbt import MANIFEST, read_index
from cluster.checkpoint.formats.orbax.runs import REQUESTS
from cluster.checkpoint.pieces.data_in import Extent, check_within, damaged, open_file, opened
from cluster.checkpoint.pieces.threads import SPAN_BYTES, run_all
from cluster.core.errors import FailedPreconditionError, NotFoundError
from cluster.core.limits import check_fits
from cluster.storage.base import Files, Source
from cluster.storage.files import is_url

_GAP_BYTES = 64 << 10  # up to here, reading through a gap costs less than another request


class Database:
    """OCDBT. A data file has a random name and never changes, so no later save can be mixed in."""

    def __init__(self, folder: str) -> None:
        self.folder, self._index = folder, read_index(folder)

    def __len__(self) -> int:
        return len(self._index)

    def only(self, keys: Iterable[str]) -> Self:
        twin = copy.copy(self)
        twin._index = {key: self._index[key] for key in keys if key in self._index}
        return twin

    def files(self, keys: Iterable[str]) -> list[str]:
        return [os.path.join(self.folder, MANIFEST), *map(self.file_of, keys)]

    def file_of(self, key: str) -> str:
        extent = self.extent_of(key)
        return extent.file if extent else os.path.join(self.folder, MANIFEST)

    def extent_of(self, key: str) -> Extent | None:
        return value if isinstance(value := self._index.get(key), Extent) else None

    def size_of(self, key: str) -> int | None:
        value = self._index.get(key)
        return None if value is None else value.size if isinstance(value, Extent) else len(value)

    def read(self, keys: Sequence[str], files: Files | None, limit: int) -> dict[str, memoryview]:
        """The values that are there. Those that are near each other take one request."""
        found, runs = {}, list[tuple[Extent, list[tuple[str, Extent]]]]()
        for key in keys:
            if isinstance(value := self._index.get(key), bytes):
                found[key] = memoryview(value)
        for extent, key in sorted((at, key) for key in keys if (at := self.extent_of(key))):
            _check_limit(extent.file, extent.size, limit)
            if runs and (joined := _joined(runs[-1][0], extent)):
                runs[-1] = joined, runs[-1][1]
            else:
                runs.append((extent, []))
            runs[-1][1].append((key, extent))
        for values in run_all([partial(_read_span, *each, files) for each in runs], REQUESTS):
            found |= values
        return found


class Folder:
    """A key is a file's path. A save over the item reuses them, and replaces its `witness` too."""

    def __init__(self, folder: str, witness: str, version: Hashable) -> None:
        self.folder, self._witness, self._version = folder, witness, version

    def only(self, keys: Iterable[str]) -> Self:
        return self

    def files(self, keys: Iterable[str]) -> list[str]:
        return list(map(self.file_of, keys))

    def file_of(self, key: str) -> str:
        return within(self.folder, key)

    def read(self, keys: Sequence[str], files: Files | None, limit: int) -> dict[str, memoryview]:
        """The values that are there."""
        values = run_all([partial(self._read, key, files, limit) for key in keys], REQUESTS)
        with open_file(self._witness, files) as source:
            if source.version != self._version:
                raise FailedPreconditionError(
                    f"{self.folder} changed after it was opened: reopen it"
                )
        return {key: each for key, each in zip(keys, values, strict=True) if each is not None}

    def _read(self, key: str, files: Files | None, limit: int) -> memoryview | None:
        try:
            with open_file(path := self.file_of(key), files) as source:
                _check_limit(path, source.size, limit)
                return _read_range(source, Extent(path, 0, source.size, None, files=files))
        except NotFoundError:
            return None


Store: TypeAlias = Database | Folder


def _check_limit(path: str, size: int, limit: int) -> None:
    if size > limit:
        raise damaged(path, f"a value in it has {size:,} bytes, where {limit:,} is the most")


def _joined(span: Extent, extent: Extent) -> Extent | None:
    size = max(span.size, extent.offset + extent.size - span.offset)
    is_near = extent.file == span.file and extent.offset <= span.offset + span.size + _GAP_BYTES
    return span._replace(size=size) if is_near and size <= SPAN_BYTES else None


def _read_span(
    span: Extent, members: list[tuple[str, Extent]], files: Files | None
) -> dict[str, memoryview]:
    with open_file(span.file, files) as source:
        check_within(span, source.size)
        content = _read_range(source, span._replace(files=files))
    if len(members) == 1:
        return {members[0][0]: content}
    # Copies, so that the gaps between them are freed.
    return {
        key: memoryview(bytes(content[at.offset - span.offset :][: at.size])) for key, at in members
    }


def _read_range(source: Source, extent: Extent) -> memoryview:
    """From a store, a large range comes on several connections."""
    check_fits(extent.size)
    content = np.empty(extent.size, np.uint8).data
    if extent.size <= SPAN_BYTES or not is_url(extent.file):
        source.read_into(extent.offset, content)
        return content

    def read_part(start: int) -> None:
        with opened(extent._replace(version=source.version)) as own:
            own.read_into(extent.offset + start, content[start : start + SPAN_BYTES])

    run_all([partial(read_part, start) for start in range(0, extent.size, SPAN_BYTES)])
    return content
