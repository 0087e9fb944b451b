"""Finds out at a job's start, not at its first save, that it cannot save to its directory.

A job that only reads must get no error and write nothing, and no job says which it is. So a
directory is probed only on a sure sign of a writer, and a likely one is only warned.
"""

import logging
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import Enum, auto

from cluster.checkpoint.directory.manifest import MANIFEST_FILE
from cluster.checkpoint.directory.owner import Owner, read_owner
from cluster.checkpoint.directory.retention import Retention
from cluster.core import errors
from cluster.storage import mounts
from cluster.storage.files import DISK, is_url, storage_for, temporary, write_new_file
from cluster.storage.paths import as_destination
from cluster.storage.posix import explained

log = logging.getLogger("podslice")


class Stage(Enum):
    START = auto()  # of a job, before its program
    RESUMED = auto()  # a restore has taken all of the latest step, or found none
    READ_PART = auto()  # likewise, with an option that lets it take a part


def sign_of_saving(
    directory: str, owner: Owner, retention: Retention, stage: Stage, has_checkpoints: bool
) -> str | None:
    """What shows that this job will save, and how one that only reads can avoid it."""
    by_keep = None
    if retention.keep or retention.keep_every:
        by_keep = "To only read there, leave out `keep` and `keep_every`"
    if not has_checkpoints and stage is not Stage.START:
        return by_keep or "To wait for another job's checkpoints there, use `watch`"
    if has_checkpoints and stage is not Stage.RESUMED:
        return None
    if not has_checkpoints:
        if not by_keep:
            _warn_if_read_only(directory)
        return by_keep
    if (stored := read_owner(directory)) is not None:
        try:
            owner.check_writer(directory, stored)
        except errors.FailedPreconditionError:
            return None  # it is another run's
    if by_keep or (owner.program is not None and owner == stored):
        return "To only read there, pass `restore` a `step`, or restore by path"
    _warn_if_read_only(directory)
    return None


def _warn_if_read_only(directory: str) -> None:
    if is_url(directory):
        return
    try:
        mounts.check_savable(directory)
    except errors.FailedPreconditionError as error:
        log.warning("any save will fail: %s", error)
    else:
        if not os.access(mounts.nearest_existing(directory), os.W_OK):
            log.warning("any save will fail: %s is read-only", directory)


def probe(directory: str, advice: str) -> None:
    """Does to a small file what a save does to its own. Nothing is left, not even `directory`."""
    try:
        _probe(directory)
    except errors.Error as error:
        text = f"checkpoints cannot be saved to {directory}: {error}"
        url = None if is_url(directory) else mounts.mount_of(directory).cure(directory)
        if url and "use its URL" not in text and isinstance(error, errors.FailedPreconditionError):
            text += f". Or go past the mount, with {url}"
        raise type(error)(f"{text}. {advice}") from error


def _probe(directory: str) -> None:
    as_destination(os.path.join(directory, "ckpt"))
    storage, (first, second) = storage_for(directory), (_new_name(directory) for _ in range(2))
    try:
        write_new_file(first, b"probe")
        if not is_url(directory):
            with suppress(errors.NotFoundError):  # a live writer has taken it for debris
                DISK.rename(first, second)
                with explained("rewrite", second), open(second, "r+b") as file:
                    file.write(b"lease")
    finally:
        storage.discard(first)
        if not is_url(directory):
            storage.discard(second)
    if storage.is_file(left := first if is_url(directory) else second):
        raise errors.FailedPreconditionError(f"cannot remove {left}: allow deleting")


def place_marker(directory: str) -> str:
    """A new file, which others who share the disk can see. The caller discards it."""
    DISK.create_empty(marker := _new_name(directory))
    return marker


def _new_name(directory: str) -> str:
    """The next save removes a file of such a name, should a kill leave it."""
    folder = directory if is_url(directory) else mounts.nearest_existing(directory)
    return temporary(os.path.join(folder, MANIFEST_FILE))


def unless_away(directory: str, was_reached: bool = True) -> AbstractContextManager[None]:
    """An outage of a store that has answered is no reason to stop: saves wait for it."""
    if is_url(directory) and was_reached:
        return suppress(errors.UnavailableError, errors.DeadlineExceededError)
    return nullcontext()
