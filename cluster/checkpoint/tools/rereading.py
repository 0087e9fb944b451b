"""Reads checkpoints that a live job may remove or replace meanwhile."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

from cluster.checkpoint import opening
from cluster.checkpoint.pieces.threads import run_all
from cluster.checkpoint.reader import Reader
from cluster.core import errors
from cluster.storage.files import storage_for
from cluster.storage.posix import is_stale_handle

T = TypeVar("T")
MAX_ATTEMPTS = 5
_SYMPTOMS = (errors.NotFoundError, errors.DataLossError, errors.FailedPreconditionError)


def read_live(paths: Sequence[str], work: Callable[..., T], is_faulty: Callable[[T], object]) -> T:
    """`work(*readers)`, begun again if it finds a fault in a checkpoint that is no longer there."""
    for _ in range(MAX_ATTEMPTS):
        opened = run_all([partial(_open, path) for path in paths])
        readers, versions = [each[0] for each in opened], [each[1] for each in opened]
        try:
            result = work(*readers)
        except _SYMPTOMS:
            if _are_current(readers, versions):
                raise
        except errors.UnavailableError as error:
            if not is_stale_handle(error):
                raise
        else:
            if not is_faulty(result) or _are_current(readers, versions):
                return result
    raise errors.UnavailableError(
        f"a checkpoint of {' or '.join(paths)} was removed or replaced while it was read, "
        f"{MAX_ATTEMPTS} times in a row: name a step that `keep_every` keeps, or raise `keep`"
    )


def _open(path: str) -> tuple[Reader, Hashable]:
    reader = opening.open(path)
    return reader, _version(reader)


def _are_current(readers: list[Reader], versions: list[Hashable]) -> bool:
    return None not in versions and list(map(_version, readers)) == versions


def _version(reader: Reader) -> Hashable:
    """That of the index, which goes before any data does. None if it has gone."""
    index = reader.files()[0]
    try:
        with closing(storage_for(index).open(index)) as source:
            return source.version
    except errors.NotFoundError:
        return None
