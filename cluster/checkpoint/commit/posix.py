"""Turns durable data files into the checkpoint at a prefix. The index is the commit.

With the prefix locked:
1. Claim a shard count N that no live or rival file uses, by creating shard 0 of N exclusively.
2. Give the data files their names, write the index under a temporary one, and sync all that.
3. Rename the index into place and sync again. From the rename on, readers see the new tensors.
4. Remove the data files that the replaced index named.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress

from cluster.checkpoint.commit.debris import Workspace, discard_data, live_count
from cluster.checkpoint.formats.bundle.names import data_file, index_file
from cluster.checkpoint.formats.bundle.reader import NATIVE_BIG_ENDIAN, encode_index
from cluster.checkpoint.pieces.threads import SPAN_BYTES
from cluster.core import errors
from cluster.storage.base import Storage
from cluster.storage.files import read_range, write_new_file


def install(
    space: Workspace,
    files: Sequence[str],
    entries: Mapping[bytes, bytes],
    big_endian: bool = NATIVE_BIG_ENDIAN,
) -> None:
    """`files` become shards 0, 1, ... Those outside the workspace keep their old names too.

    A failure before the index is in place leaves every file as it was.
    """
    storage, prefix, directory = space.storage, space.prefix, os.path.dirname(space.prefix)
    staged_index, staged = os.path.join(space.folder, "merged"), False
    with storage.lock(prefix):
        count = _claim(space, len(files) or 1)
        try:
            for shard, file in enumerate(files):
                _place(space, file, data_file(prefix, shard, count))
            for shard in range(len(files) or 1, count):
                storage.discard(data_file(prefix, shard, count))
                storage.create_empty(data_file(prefix, shard, count))
            write_new_file(staged_index, encode_index(entries, count, big_endian))
            staged = True
            storage.sync(directory)
            replaced = live_count(storage, prefix)
            if replaced and replaced != count:
                space.own(replaced)
            storage.rename(staged_index, index_file(prefix))
        except BaseException:
            with suppress(errors.Error):
                # A mounted bucket may rename by a copy, and then fail to remove the source.
                is_staged = staged and storage.is_file(staged_index)
                if not staged or (is_staged and live_count(storage, prefix) != count):
                    discard_data(storage, prefix, count)
                    space.disown(count)
            raise
        storage.sync(directory)
        space.disown(count)
        if replaced and replaced != count:
            discard_data(storage, prefix, replaced)
            space.disown(replaced)


def _claim(space: Workspace, at_least: int) -> int:
    storage, live = space.storage, live_count(space.storage, space.prefix)
    for count in itertools.count(at_least):
        first = data_file(space.prefix, 0, count)
        if count != live and not storage.is_file(first):
            space.own(count)
            try:
                storage.create_empty(first)
                break
            except errors.AlreadyExistsError:
                space.disown(count)
    return count


def _place(space: Workspace, file: str, target: str) -> None:
    """A user's file is linked or copied, so that its bundle stays whole if we are killed."""
    storage = space.storage
    if os.path.dirname(file) != space.folder:
        twin = os.path.join(space.folder, f"link-{target.rpartition('.')[2]}")
        if not storage.link(file, twin):
            _copy(storage, file, twin)
        file = twin
    storage.rename(file, target)


def _copy(storage: Storage, file: str, target: str) -> None:
    with closing(storage.open(file)) as source, closing(storage.create(target)) as sink:
        for offset in range(0, source.size, SPAN_BYTES):
            size = min(SPAN_BYTES, source.size - offset)
            sink.write_at(offset, [read_range(source, offset, size)])
        sink.sync()
