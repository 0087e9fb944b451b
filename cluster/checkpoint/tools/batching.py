"""Reads many tensors in bounded memory, and in about as few requests as a restore.

Small windows are read together, in the order of their bytes in the files, so that `read_into` can
join neighbours. A large one is streamed.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from cluster.checkpoint.pieces.data_in import Coded
from cluster.checkpoint.pieces.tiling import split
from cluster.checkpoint.reader import STREAM_BYTES, Reader, bytes_of
from cluster.checkpoint.tools.listing import FAULTS
from cluster.core import boxes, errors
from cluster.core.boxes import Box
from cluster.core.dtypes import STRING, Array, Opaque, as_array_dtype
from cluster.storage.files import is_url
from cluster.storage.posix import explained

BATCH_BYTES = 32 << 20
_PIECE_OVERHEAD = 1 << 10  # the Python objects that plan one read
_STRING_OVERHEAD = 64
_UNBATCHED = BATCH_BYTES + 1
_MAX_REQUESTS_PER_CHUNK = 16

Chunks: TypeAlias = Iterable[Array]  # in row-major order. Taking them raises their fault, if any


class Window(NamedTuple):
    """A whole tensor, or one of its stored pieces."""

    name: str
    box: Box
    place: tuple[str, int]  # the file and offset at which it starts
    size: int  # in memory

    @property
    def is_streamed(self) -> bool:
        return self.size > BATCH_BYTES


def stored_piece(reader: Reader, name: str, position: int) -> Window:
    tensor = reader._tensor(name)
    box, dtype = tensor.tiling.pieces[position], tensor.info.dtype
    try:
        location = tensor.locate(position)
    except FAULTS:
        return Window(name, box, ("", 0), _UNBATCHED)  # its stream raises that, with its name
    extent = location.extent if isinstance(location, Coded) else location
    count = boxes.size_of(box)
    if isinstance(dtype, Opaque) or not count:
        size = _UNBATCHED
    elif dtype == STRING:
        size = extent.size + count * _STRING_OVERHEAD if extent else _UNBATCHED
    else:
        size = count * dtype.itemsize
    place = (extent.file, extent.offset) if extent else ("", 0)
    return Window(name, box, place, size + _PIECE_OVERHEAD)


def whole_tensor(reader: Reader, name: str) -> Window:
    """Raises unless the files have room for all of it."""
    reader.check_sizes(name)
    whole = boxes.whole(reader.info(name).shape)
    if not boxes.size_of(whole):
        return Window(name, whole, ("", 0), _UNBATCHED)
    pieces = _stored_pieces(reader, name)
    return Window(name, whole, min(p.place for p in pieces), sum(p.size for p in pieces))


def _stored_pieces(reader: Reader, name: str) -> list[Window]:
    positions, _ = reader.tiling(name).covering(boxes.whole(reader.info(name).shape))
    return [stored_piece(reader, name, position) for position in positions]


def as_stored(windows: Iterable[Window]) -> list[Window]:
    """The order in which they take the fewest requests."""
    return sorted(windows, key=lambda window: (window.is_streamed, window.place))


def batches(windows: Iterable[Window]) -> Iterator[list[Window]]:
    """Runs of at most BATCH_BYTES. A window that is streamed comes alone."""
    batch: list[Window] = []
    used = 0
    for window in windows:
        if batch and used + window.size > BATCH_BYTES:
            yield batch
            batch, used = [], 0
        batch.append(window)
        used += window.size
    if batch:
        yield batch


def read_batch(reader: Reader, batch: list[Window]) -> list[Chunks]:
    """The values of each window. After a fault the batch is halved, to find whose it is."""
    if batch[0].is_streamed:
        return [_stream(reader, batch[0])]
    try:
        return [[array] for array in _read_together(reader, batch)]
    except FAULTS as error:
        if len(batch) == 1:
            return [_failing(error.with_traceback(None))]  # whose frames would keep the arrays
    half = len(batch) // 2
    return read_batch(reader, batch[:half]) + read_batch(reader, batch[half:])


def read_each(
    reader: Reader, windows: Iterable[Window], use: Callable[[Window, Chunks], None]
) -> None:
    """A callback, so that nothing holds one batch while the next is read."""
    for batch in batches(as_stored(windows)):
        values = read_batch(reader, batch)[::-1]
        for window in batch:
            use(window, values.pop())


class ReadAhead:
    """Gives whole tensors to a writer, which should ask for each once, in the order given."""

    def __init__(self, reader: Reader, windows: Iterable[Window]) -> None:
        self._reader = reader
        self._batch_of = {window.name: batch for batch in batches(windows) for window in batch}
        self._ready: dict[str, Chunks] = {}

    def take(self, name: str) -> Chunks:
        if name not in self._ready:
            self._ready.clear()
            batch = self._batch_of[name]
            names = (window.name for window in batch)
            self._ready = dict(zip(names, read_batch(self._reader, batch), strict=True))
        return self._ready.pop(name)


def _read_together(reader: Reader, batch: list[Window]) -> list[Array]:
    requests = [
        (name, box, np.empty(boxes.shape_of(box), as_array_dtype(reader.info(name).dtype)))
        for name, box, *_ in batch
    ]
    reader.read_into(requests)
    return [array for *_, array in requests]


def _failing(error: errors.Error) -> Iterator[Array]:
    yield from ()
    raise error


def _stream(reader: Reader, window: Window) -> Iterator[Array]:
    name, box, *_ = window
    if box in reader.tiling(name).positions:
        yield from (values for _, values in reader.stream(name, box, STREAM_BYTES))
    elif _is_worth_spooling(reader, window):
        yield from _spooled(reader, window)
    else:
        yield from (values for _, values in reader.chunks(name, STREAM_BYTES))


def _is_worth_spooling(reader: Reader, tensor: Window) -> bool:
    """A stream makes a request for each piece of each chunk, as when a tensor is cut by columns."""
    info, tiling = reader.info(tensor.name), reader.tiling(tensor.name)
    if not is_url(reader.path) or not (size := bytes_of(info)):
        return False
    chunks = split(tensor.box, STREAM_BYTES // as_array_dtype(info.dtype).itemsize)
    is_scattered = any(len(tiling.touching(each)) > _MAX_REQUESTS_PER_CHUNK for each in chunks)
    return is_scattered and 2 * size < shutil.disk_usage(tempfile.gettempdir()).free


def _spooled(reader: Reader, tensor: Window) -> Iterator[Array]:
    """Copies the pieces to a local file, in batches, and walks them side by side there."""
    tiling, dtype = reader.tiling(tensor.name), as_array_dtype(reader.info(tensor.name).dtype)
    offsets: dict[Box, int] = {}  # of what each piece gives next

    def append(piece: Window, chunks: Chunks) -> None:
        offsets[piece.box] = spool.tell()
        spool.writelines(values.reshape(-1).view(np.uint8).data for values in chunks)

    with (
        explained(f"spool tensor {tensor.name!r} in $TMPDIR,", tempfile.gettempdir()),
        tempfile.TemporaryFile() as spool,
    ):
        read_each(reader, _stored_pieces(reader, tensor.name), append)
        for chunk in split(tensor.box, STREAM_BYTES // dtype.itemsize):
            values = np.empty(boxes.shape_of(chunk), dtype)
            for piece in (tiling.pieces[position] for position in tiling.touching(chunk)):
                part = boxes.overlap(piece, chunk)
                assert part is not None
                spool.seek(offsets[piece])
                stored = spool.read(boxes.size_of(part) * dtype.itemsize)
                offsets[piece] += len(stored)
                values[boxes.index(part, chunk)] = np.ndarray(boxes.shape_of(part), dtype, stored)
            yield values
