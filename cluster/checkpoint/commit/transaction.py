"""A save from start to end: where its parts are written, and their commit as one checkpoint."""

import os
from collections.abc import Sequence
from typing import Protocol, Self

from cluster.checkpoint.commit.debris import Workspace
from cluster.checkpoint.commit.merging import merge_indexes
from cluster.checkpoint.commit.objects import Uploading
from cluster.checkpoint.commit.posix import install
from cluster.checkpoint.formats.bundle.names import data_file, index_file
from cluster.checkpoint.formats.bundle.writer import Destination
from cluster.checkpoint.formats.foreign import is_torch_file
from cluster.checkpoint.formats.safetensors.reader import INDEX_SUFFIX, SUFFIX
from cluster.core.errors import InvalidArgumentError
from cluster.storage.files import is_url
from cluster.storage.paths import as_destination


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
    if not is_url(prefix):
        return _Renaming(prefix, parts)
    return Uploading(prefix, len(parts))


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


def check_bundle_prefix(prefix: str) -> None:
    """Refuses a name under which other tools look for a file that a bundle would not replace."""
    if prefix.endswith((SUFFIX, INDEX_SUFFIX)):
        stem = prefix.removesuffix(".index.json").removesuffix(SUFFIX)
        raise InvalidArgumentError(
            f"this would save a TensorFlow bundle, but {prefix} is a name for safetensors: "
            f"write those with export({os.path.dirname(prefix)!r}, state), of `checkpoint` or of "
            f"a job's worker; or save to a prefix such as {stem}, then run `podslice ckpt convert "
            f"{stem} {stem}{SUFFIX}`"
        )
    if is_torch_file(prefix):
        stem = os.path.splitext(prefix)[0]
        raise InvalidArgumentError(
            f"{prefix} is a PyTorch file, which podslice cannot write, and others would go on "
            f"loading its old weights: save to another prefix, such as {stem}, or write "
            f"{stem}{SUFFIX} with checkpoint.write, which PyTorch can load"
        )
