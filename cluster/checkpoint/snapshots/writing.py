"""Turns a snapshot into a checkpoint, with no need of the hosts that made it."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from cluster.checkpoint.directory import steps
from cluster.checkpoint.formats.bundle.writer import Destination
from cluster.checkpoint.pieces import nans
from cluster.checkpoint.reader import STREAM_BYTES
from cluster.checkpoint.snapshots.catalog import HeldSnapshot, Share
from cluster.checkpoint.snapshots.files import Chunks
from cluster.checkpoint.snapshots.reader import Place, SnapshotReader, entries_of
from cluster.core.errors import DataLossError
from cluster.storage.files import Appender, is_url, write_new_file
from cluster.storage.paths import files_to_write

log = logging.getLogger("podslice")
# It gives the tensors with NaNs, or None if its node does not see the checkpoint's folder.
Write: TypeAlias = Callable[[], set[str] | None]
# Carries out writes, each with the node that has its data, and gives their tensors with NaNs.
RunWrites: TypeAlias = Callable[[Sequence[tuple[str, Write]]], list[set[str]]]


class Written(NamedTuple):
    snapshot: HeldSnapshot
    prefix: str
    size: int
    seconds: float


def write_newest(
    candidates: Sequence[HeldSnapshot], commit: Callable[..., Any], run: RunWrites
) -> Written | None:
    """The first that is sound, if it is later than its directory's latest checkpoint.

    `commit` calls a method of the `Committer`.
    """
    for snapshot in candidates:
        if snapshot.step <= commit("ask", snapshot.spec, "latest_step"):
            break
        try:
            return _write(snapshot, commit, run)
        except DataLossError as error:
            log.warning("DAMAGED SNAPSHOT of step %d: %s", snapshot.step, error)
        finally:
            commit("abort")
    return None


def _write(snapshot: HeldSnapshot, commit: Callable[..., Any], run: RunWrites) -> Written:
    spec, shares, started = snapshot.spec, snapshot.shares, time.monotonic()
    prefix = os.path.join(spec.path, steps.name_of(snapshot.step))
    parts = [part for share in shares for part in share.indexes]
    places = dict(zip(parts, commit("begin", prefix, parts, spec), strict=True))
    writes = [
        (share.copies[0].node, partial(_write_share, share, {p: places[p] for p in share.indexes}))
        for share in shares
        if share.indexes
    ]
    commit("commit", snapshot.step, set[str]().union(*run(writes)), {})
    size = sum(index.size for share in shares for index in share.indexes.values())
    return Written(snapshot, prefix, size, time.monotonic() - started)


def _write_share(share: Share, places: Mapping[str, Destination]) -> set[str] | None:
    folder = os.path.dirname(next(iter(places.values())).data)  # new, and named by chance
    if not (is_url(folder) or os.path.isdir(folder)):
        return None
    data, with_nans = share.copies[0].open(), set[str]()
    for part, index in share.indexes.items():
        where = {0: Place(share.copies[0], part, None)}
        with_nans |= _check(SnapshotReader(part, entries_of(part, index), where))
        _write_part(places[part], data[part], index.size, index.table)
    return with_nans


def _check(part: SnapshotReader) -> set[str]:
    """Tests every checksum, lest damage replace a sound checkpoint. Gives the tensors with NaNs."""
    return {
        name
        for name in part.keys()  # noqa: SIM118
        for piece in part.pieces(name)
        for _, chunk in part.stream(name, piece, STREAM_BYTES)
        if nans.can_be_nan(chunk.dtype) and nans.has_nans(chunk.ravel())
    }


def _write_part(destination: Destination, chunks: Chunks, size: int, table: bytes) -> None:
    files = files_to_write(destination.data)
    with closing(files.create(destination.data)) as sink:
        sink.expect(size)
        appender = Appender(sink)
        for chunk in chunks:
            appender.write(chunk.data)
        sink.sync()
    write_new_file(destination.index, table, files)
