"""A save from start to end: where its parts are written, and their commit as one checkpoint."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from cluster.checkpoint.commit import install
from cluster.checkpoint.debris import Workspace
from cluster.checkpoint.destinations import check_bundle_prefix
from cluster.checkpoint.merging import merge_indexes
from cluster.checkpoint.paths import as_destination, data_file, index_file
from cluster.checkpoint.storage import storage_for


class Destination(NamedTuple):
    """The two new files of one part."""

    data: str
    # Ends in ".index".
    index: str  # type: ignore[assignment]


class Transaction(Protocol):
    """Leaving it without a commit removes what was written."""

    @property
    def destinations(self) -> list[Destination]: ...

    def commit(self) -> None:
        """Checks that each part is whole, merges them, and returns once the result is durable."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...


def begin(prefix: str, parts: Sequence[str]) -> Transaction:
    """`parts` are distinct names. Their writers make each file durable before the commit."""
    prefix = as_destination(prefix)
    check_bundle_prefix(prefix)
    if storage_for(prefix).can_rename:
        return _Renaming(prefix, parts)
    from cluster.checkpoint import object_transaction

    return object_transaction.begin(prefix, parts)


class _Renaming:
    def __init__(self, prefix: str, parts: Sequence[str]) -> None:
        self._space = Workspace(prefix)
        stems = [os.path.join(self._space.folder, os.path.basename(part)) for part in parts]
        self.destinations = [Destination(data_file(s, 0, 1), index_file(s)) for s in stems]

    def commit(self) -> None:
        entries = merge_indexes(self.destinations)
        install(self._space, [part.data for part in self.destinations], entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._space.close()
