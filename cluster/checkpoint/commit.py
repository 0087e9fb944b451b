"""Turns durable data files into the checkpoint at a prefix. The index is the commit.

1. Claim a shard count N that no live or rival file uses, by creating shard 0 of N exclusively.
2. Give the data files their names, write the index under a temporary one, and sync all that.
3. Rename the index into place and sync again. From the rename on, readers see the new tensors.
4. Remove the data files that the replaced index named.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from cluster.checkpoint.bundle import NATIVE_BIG_ENDIAN, decode_header, encode_index
from cluster.checkpoint.paths import data_file, index_file, temporary
from cluster.checkpoint.storage import Storage, storage_for, write_new_file
from cluster.checkpoint.table import Table
from cluster.core import errors


def commit(
    prefix: str,
    files: Sequence[str],
    entries: Mapping[bytes, bytes],
    big_endian: bool = NATIVE_BIG_ENDIAN,
) -> None:
    """`files` become shards 0, 1, ... The caller removes their old names, which may remain.

    A failure before the index is in place leaves every file as it was.
    """
    storage, directory = storage_for(prefix), os.path.dirname(prefix)
    count = _claim(storage, prefix, len(files) or 1)
    staged_index, staged = temporary(index_file(prefix)), False
    moved: list[tuple[str, str]] = []
    try:
        for shard, file in enumerate(files):
            _place(storage, file, data_file(prefix, shard, count), moved)
        for shard in range(len(files) or 1, count):
            storage.discard(data_file(prefix, shard, count))
            storage.create(data_file(prefix, shard, count)).close()
        write_new_file(staged_index, encode_index(entries, count, big_endian))
        staged = True
        storage.sync(directory)
        # Under the lock just one writer replaces a given index, so just one removes its files.
        with storage.lock(directory):
            replaced = _live_count(storage, prefix)
            storage.rename(staged_index, index_file(prefix))
    except BaseException:
        with suppress(errors.Error):
            if not staged or storage.is_file(staged_index):  # else the rename did happen
                storage.discard(staged_index)
                for file, target in moved:
                    if not storage.is_file(file):
                        storage.rename(target, file)
                discard_data(storage, prefix, count)
        raise
    storage.sync(directory)
    if replaced != count:
        discard_data(storage, prefix, replaced)


def discard_data(storage: Storage, prefix: str, count: int) -> None:
    for shard in reversed(range(count)):  # shard 0 is the claim on `count`, so it goes last
        storage.discard(data_file(prefix, shard, count))


def _claim(storage: Storage, prefix: str, at_least: int) -> int:
    live = _live_count(storage, prefix)
    for count in itertools.count(at_least):
        if count != live:
            with suppress(errors.AlreadyExistsError):
                storage.create(data_file(prefix, 0, count)).close()
                break
    return count


def _place(storage: Storage, file: str, target: str, moved: list[tuple[str, str]]) -> None:
    """By a link where possible: then the file's old bundle stays whole even if we are killed."""
    link = temporary(target)
    try:
        if storage.link(file, link):
            storage.rename(link, target)
        else:
            moved.append((file, target))  # first, so that no interrupt comes between the two
            storage.rename(file, target)
    finally:
        storage.discard(link)


def _live_count(storage: Storage, prefix: str) -> int:
    """The shard count of the index at `prefix`; 0 if there is none that can be understood."""
    path = index_file(prefix)
    if not storage.is_file(path):
        return 0
    try:
        return decode_header(Table(path).get(b""), path).num_shards
    except (errors.NotFoundError, errors.DataLossError, errors.UnimplementedError):
        return 0
