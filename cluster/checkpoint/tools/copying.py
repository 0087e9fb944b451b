"""Feeds a writer from a checkpoint: each tensor under its new name, and as its new dtype."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from cluster.checkpoint.reader import Reader, TensorInfo, bytes_of
from cluster.checkpoint.tools.batching import ReadAhead, Window, as_stored
from cluster.checkpoint.tools.casting import cast
from cluster.checkpoint.tools.listing import Meter, Progress
from cluster.core.dtypes import Array, as_array_dtype


class Copy(NamedTuple):
    """A tensor to write, and the one that its values come from."""

    source: Window
    info: TensorInfo


def in_reading_order(copies: Mapping[str, Copy]) -> dict[str, Copy]:
    names = {each.source: name for name, each in copies.items()}
    return {names[window]: copies[names[window]] for window in as_stored(names)}


def in_file_order(copies: Mapping[str, Copy]) -> dict[str, Copy]:
    """The order in which the writer of safetensors will ask for them: the widest first."""
    listed = in_reading_order(copies).items()
    return dict(sorted(listed, key=lambda each: -as_array_dtype(each[1].info.dtype).itemsize))


def copier(
    reader: Reader, copies: Mapping[str, Copy], progress: Progress | None
) -> Callable[[str], Iterator[Array]]:
    """From a new name to its row-major chunks. It reads ahead, in the order of `copies`."""
    ahead = ReadAhead(reader, (each.source for each in copies.values()))
    meter = Meter((each.info for each in copies.values()), progress)

    def values_of(name: str) -> Iterator[Array]:
        source, info = copies[name]
        for values in cast(source.name, ahead.take(source.name), info.dtype):
            yield values
            meter.advance(0 if bytes_of(info) is None else values.nbytes)

    return values_of
