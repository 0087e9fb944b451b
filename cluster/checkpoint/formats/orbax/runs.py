"""Finds Orbax's steps, and tells the finished from the unfinished.

    run    a folder of steps, each named [PREFIX_]NUMBER
    step   _CHECKPOINT_METADATA and a folder for each item, or the files of its only item
    item   _METADATA and a pytree's arrays, or one JSON file

Where it can rename, Orbax writes a step under a temporary name. On GCS it writes in place, and
commit_success.txt comes last.
"""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from cluster.checkpoint.formats.orbax.documents import read_object
from cluster.checkpoint.pieces.threads import run_all
from cluster.core import errors, wording
from cluster.storage.files import is_url, storage_for

STEP_METADATA = "_CHECKPOINT_METADATA"
COMMIT_FILE = "commit_success.txt"
STEP_MARKERS = frozenset({STEP_METADATA, "orbax.checkpoint"})
ITEM_MARKERS = frozenset({"_METADATA", "_sharding", "manifest.ocdbt", "ocdbt.process_0"})
REQUESTS = 16  # at once

_TEMPORARY = r"(\.orbax-checkpoint-tmp.*|\.partial_save)"
# Orbax ends a prefix with `_`. A name such as `gemma2` or `v1` is no step.
_STEP = re.compile(rf"(.*_|(?:step|ckpt|checkpoint)-?|)([0-9]{{1,18}}){_TEMPORARY}?", re.DOTALL)
# A directory may hold thousands of numbered folders that are not Orbax's, and each costs a listing.
_MOST_PREFIXES, _MOST_PROBES, _MOST_ITEM_PROBES = 8, 8, 3
# An entry that is gone, is a file, or is private, as lost+found is. Not an outage.
_NO_FOLDER = (errors.NotFoundError, errors.InvalidArgumentError, errors.FailedPreconditionError)


@dataclass(frozen=True, slots=True)
class Run:
    """The folders of a directory's steps, by their numbers, rising."""

    finished: dict[int, str] = field(default_factory=dict)
    unfinished: dict[int, str] = field(default_factory=dict)

    def passed_over(self) -> list[str]:
        """A warning for each unfinished step that is later than all the finished ones."""
        latest = max(self.finished, default=-1)
        return [
            f"passing over {folder}, which Orbax has not finished"
            for step, folder in self.unfinished.items()
            if step > latest
        ]


def find_run(directory: str, names: list[str]) -> Run:
    """It is empty if none of `names`, the entries of `directory`, is a step of Orbax's."""
    numbered: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for name in names:
        if match := _STEP.fullmatch(name):
            numbered[match[1]].append((int(match[2]), os.path.join(directory, name)))
    likeliest = sorted(numbered, key=lambda prefix: (bool(prefix), -len(numbered[prefix]), prefix))
    groups = [sorted(numbered[prefix]) for prefix in likeliest[:_MOST_PREFIXES]]
    states = _states([folder for group in groups for _, folder in group[-_MOST_PROBES:]])
    groups = [group for group in groups if any(folder in states for _, folder in group)]
    if len(groups) > 1:
        examples = wording.some(os.path.basename(group[-1][1]) for group in groups)
        raise errors.FailedPreconditionError(
            f"{directory} holds Orbax's checkpoints under several prefixes, as in {examples}, so "
            "none is the latest: restore one by its own path, or keep one run in a directory"
        )
    run = Run()
    for group in groups:
        states |= _states([folder for _, folder in group[:-_MOST_PROBES]])
        for step, folder in group:
            if folder in states:
                (run.finished if states[folder] else run.unfinished)[step] = folder
    return run


def is_checkpoint(names: list[str]) -> bool:
    """Whether a folder with these entries is a step or an item."""
    return not (STEP_MARKERS | ITEM_MARKERS | {COMMIT_FILE}).isdisjoint(names)


def is_early_step(folder: str, names: list[str]) -> bool:
    """Early versions of Orbax wrote no marker in the step itself."""
    if not _STEP.fullmatch(os.path.basename(folder)):
        return False
    items = [name for name in names if "." not in name][:_MOST_ITEM_PROBES]
    return any(ITEM_MARKERS.intersection(entries(os.path.join(folder, item))) for item in items)


def check_finished(folder: str, names: list[str]) -> None:
    """For a step or an item. An item is finished if its step is."""
    parent = os.path.dirname(folder)
    if STEP_MARKERS.isdisjoint(names) and is_url(parent) == is_url(folder):  # a bucket has none
        is_file = storage_for(folder).is_file
        above = [n for n in (STEP_METADATA, COMMIT_FILE) if is_file(os.path.join(parent, n))]
        if above or _is_temporary(parent):
            folder, names = parent, above
    if not _is_finished(folder, names):
        raise unfinished(folder)


def unfinished(folder: str) -> errors.Error:
    cure = (
        ""
        if _is_temporary(folder)
        else f". If it is a copy of a whole checkpoint, add an empty {COMMIT_FILE} to it"
    )
    return errors.FailedPreconditionError(
        f"Orbax has not finished {folder}: wait for that save, or remove what it left and use "
        f"another checkpoint{cure}"
    )


def entries(folder: str) -> list[str]:
    """Nothing, if it is no folder."""
    try:
        return storage_for(folder).names_in(folder)
    except _NO_FOLDER:
        if storage_for(folder).is_directory(folder):  # a step that may not be listed still counts
            raise
        return []


def _states(folders: list[str]) -> dict[str, bool]:
    """For each folder that is a step, whether it is finished."""
    found = run_all([partial(_state, folder) for folder in folders], REQUESTS)
    return {folder: each for folder, each in zip(folders, found, strict=True) if each is not None}


def _state(folder: str) -> bool | None:
    if _is_temporary(folder):
        return False
    names = entries(folder)
    is_step = is_checkpoint(names) or is_early_step(folder, names)
    return _is_finished(folder, names) if is_step else None


def _is_temporary(folder: str) -> bool:
    return re.search(f"{_TEMPORARY}$", os.path.basename(folder)) is not None


def _is_finished(folder: str, names: list[str]) -> bool:
    if _is_temporary(folder):
        return False
    if COMMIT_FILE in names:
        return True
    if folder.startswith(("gs://", "gcs://")):
        return False
    # A mounted bucket, or a copy of one, shows what Orbax was writing in place.
    try:
        stamps = read_object(os.path.join(folder, STEP_METADATA)) if STEP_METADATA in names else {}
    except (errors.DataLossError, errors.NotFoundError):
        return True  # whoever opens it is told of the damage
    return bool(stamps.get("commit_timestamp_nsecs") or not stamps.get("init_timestamp_nsecs"))
