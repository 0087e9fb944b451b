"""`checkpoint.merge`: joins bundles into one. Data is copied only where there are no hard links."""

import os
from collections.abc import Iterable
from contextlib import closing
from functools import partial

from cluster.checkpoint.commit.debris import Workspace, discard_data
from cluster.checkpoint.commit.merging import MergedIndex
from cluster.checkpoint.commit.posix import install
from cluster.checkpoint.commit.transaction import check_bundle_prefix
from cluster.checkpoint.formats.bundle.names import index_file
from cluster.checkpoint.formats.bundle.reader import Index
from cluster.checkpoint.pieces.threads import run_all
from cluster.checkpoint.writing import check_empty_save
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.storage.base import Storage
from cluster.storage.files import DISK, is_url
from cluster.storage.paths import PathLike, as_destination, as_path


def merge(parts: Iterable[PathLike], prefix: PathLike) -> None:
    """Moves the bundles at `parts` into one at `prefix`, durably. A failure changes nothing."""
    if isinstance(parts, str | os.PathLike):
        raise InvalidArgumentError(f"merge takes a list of prefixes: try [{parts!r}]")
    prefix = as_destination(prefix)
    check_bundle_prefix(prefix)
    storage = DISK
    sources = list(map(as_path, parts))
    for path in (prefix, *sources):
        if is_url(path):
            raise UnimplementedError(
                f"merge moves files, and the storage of {path} cannot: merge on a disk, then upload"
            )
    merged = MergedIndex()
    for part in sources:
        merged.add(Index(part))
    entries = merged.finish()
    if not entries:
        check_empty_save(prefix)
    run_all([partial(storage.sync, file) for file in merged.files])  # TensorFlow's writer does not
    with closing(Workspace(prefix)) as space:
        install(space, list(merged.files), entries, merged.big_endian)
    _discard_parts(storage, merged.shard_counts, prefix)


def _discard_parts(storage: Storage, shard_counts: dict[str, int], prefix: str) -> None:
    name, home = os.path.basename(prefix), storage.canonical(os.path.dirname(prefix))
    directories = {
        each: storage.canonical(each) for each in set(map(os.path.dirname, shard_counts))
    }
    for part, count in shard_counts.items():
        if (directories[os.path.dirname(part)], os.path.basename(part)) != (home, name):
            storage.discard(index_file(part))
            discard_data(storage, part, count)
    for directory in directories:
        DISK.discard_if_empty(directory)
