"""Records a committed step in its directory, and removes the steps that have expired.

After a commit come the manifest and the state file, and only then removals. So a crash at any point
leaves a state file that names a whole checkpoint.
"""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from cluster.checkpoint.commit.debris import discard_data, live_count
from cluster.checkpoint.commit.objects import remove_data
from cluster.checkpoint.directory.manifest import (
    OWN_NAME,
    Divergence,
    Entry,
    Manifest,
    digest_of,
    read_manifest,
    write_manifest,
)
from cluster.checkpoint.directory.retention import Retention, track
from cluster.checkpoint.directory.state_file import STATE_FILE, write_state
from cluster.checkpoint.directory.steps import (
    describe_divergences,
    listed_in_state,
    name_of,
    step_of,
)
from cluster.checkpoint.directory.survey import Survey, survey_of
from cluster.checkpoint.formats.bundle.names import data_file, index_file
from cluster.checkpoint.pieces.threads import in_one_round_trip
from cluster.core.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
)
from cluster.storage.files import DISK, is_url, locked
from cluster.storage.object_store import buckets_for

log = logging.getLogger("podslice")
_STAGED = re.compile(r"(?:checkpoint|podslice(?:\.owner)?\.json)\.podslice-tmp-[0-9a-f]+")
_Decision = tuple[set[str], list[Divergence], Divergence | None]  # expired, lasting, new


def record(
    directory: str,
    step: int,
    retention: Retention,
    with_nans: Collection[str] = (),
    metrics: Mapping[str, float] | None = None,
) -> str:
    """Makes the committed `step` the latest, and removes what has expired. Gives the version."""
    name = name_of(step)
    prefix = os.path.join(directory, name)
    with locked(os.path.join(directory, STATE_FILE)):
        there = survey_of(directory)
        reads = partial(read_manifest, directory), partial(_listed, directory, set(there.files))
        known, listed = there.look([name], reads)
        digest, shards = there.digest(name), there.shard_count(name)
        if digest is None or shards is None:
            raise DataLossError(f"{index_file(prefix)} was lost as it was saved: check the storage")
        replaced = known.entries.pop(name, None)
        known.entries[name] = Entry(digest, shards, metrics=dict(metrics or {}))
        manifest = _after_retention(known, there, retention, with_nans, prefix)
        prefixes = [*_still_listed(listed, there, manifest.entries, name), name]
        writes = [
            partial(write_manifest, directory, manifest),
            partial(write_state, directory, name, prefixes),
        ]
        in_one_round_trip(directory, writes)
        try:
            if is_url(directory):
                _remove_from_store(directory, manifest)
            else:
                _remove_from_disk(directory, manifest)
                if replaced is not None and replaced.damaged:
                    with locked(prefix):  # a damaged index could not name its files to the commit
                        if live_count(DISK, prefix) not in (None, replaced.shards):
                            discard_data(DISK, prefix, replaced.shards)
        except Error as error:
            log.warning("old checkpoints stay in %s until the next save: %s", directory, error)
        if not is_url(directory):  # the lock shows that their writers are dead
            for staged in filter(_STAGED.fullmatch, there.files):
                DISK.discard(os.path.join(directory, staged))
    return manifest.version


def _after_retention(
    known: Manifest, there: Survey, retention: Retention, with_nans: Collection[str], prefix: str
) -> Manifest:
    """`known` ends with the new checkpoint. In the result, those that are to go are doomed."""
    entries = known.entries

    def decide(is_sound: Callable[[str], bool]) -> _Decision:
        *earlier, new = [name for name in entries if there.may_have_index(name)]
        divergences, onset = track(known.divergences, with_nans, earlier, is_sound)
        steps = [*map(step_of, earlier), step_of(new)]
        expired = set(map(name_of, retention.expired(steps, lambda at: is_sound(name_of(at)))))
        expired -= {kept for each in divergences for kept in each.before}
        if retention.ranking is not None:
            ranked = retention.ranking.best_first({n: entries[n] for n in (*earlier, new)})
            expired -= set(islice((n for n in ranked if is_sound(n)), retention.keep_best))
        return expired, divergences, onset

    def is_sound(name: str) -> bool:
        entry = entries[name]
        is_whole = not entry.damaged and there.shards_there(name, entry.shards) == entry.shards
        return is_whole and there.digest(name) == entry.digest

    # A first pass takes all for sound, to learn which ones matter and look at them side by side.
    relevant = {name for name, entry in entries.items() if entry.doomed}

    def assume_sound(name: str) -> bool:
        relevant.add(name)
        return not (entries[name].damaged or entries[name].doomed)

    expired, _, _ = decide(assume_sound)
    there.look(relevant | expired)
    expired, divergences, onset = decide(is_sound)
    if onset is not None and onset.before:
        log.warning("DIVERGED: %s", describe_divergences(divergences, prefix))
    kept = {}
    for name, entry in entries.items():
        if not there.may_have_index(name):
            # On a disk, a removal that was cut short may have left its lock too.
            if entry.doomed and (not is_url(prefix) or there.shards_there(name, entry.shards)):
                kept[name] = entry
        elif name not in expired or there.digest(name) == entry.digest:  # else it is another's
            kept[name] = replace(entry, doomed=name in expired)
    return Manifest(kept, divergences, retention.ranking or known.ranking)


def _listed(directory: str, files: set[str]) -> list[str]:
    with suppress(DataLossError):
        return listed_in_state(directory, files)
    return []


def _still_listed(
    listed: list[str], there: Survey, manifest: dict[str, Entry], new: str
) -> list[str]:
    unfit = {new, *(name for name, entry in manifest.items() if entry.doomed or entry.damaged)}
    foreign = [name for name in listed if name not in manifest]
    present = [n for n in foreign if not OWN_NAME.fullmatch(n) or there.may_have_index(n)]
    return [name for name in [*present, *manifest] if name not in unfit]


def _remove_from_store(directory: str, manifest: Manifest) -> None:
    """Their entries stay until the next save, so that this one writes the manifest only once."""
    entries, delete = manifest.entries.items(), buckets_for(directory).delete
    doomed = {os.path.join(directory, name): each.shards for name, each in entries if each.doomed}
    in_one_round_trip(directory, [partial(delete, index_file(prefix)) for prefix in doomed])
    remove_data(doomed)


def _remove_from_disk(directory: str, manifest: Manifest) -> None:
    doomed = {name: entry for name, entry in manifest.entries.items() if entry.doomed}
    for name, entry in doomed.items():
        prefix = os.path.join(directory, name)
        with locked(prefix):
            if digest_of(prefix) in (None, entry.digest):
                DISK.discard(index_file(prefix))
                if DISK.is_file(index_file(prefix)):
                    raise FailedPreconditionError(f"cannot remove {prefix}: check the permissions")
                DISK.sync(directory)  # no index may outlive its data
                discard_data(DISK, prefix, entry.shards)
                if DISK.is_file(data_file(prefix, 0, entry.shards)):
                    continue
        del manifest.entries[name]
    if doomed:
        write_manifest(directory, manifest)


def mark(directory: str, prefix: str, damaged: bool) -> None:
    """Notes what a restore found."""
    name = os.path.basename(prefix)
    known = read_manifest(directory).entries.get(name)
    if known is None or known.damaged == damaged or prefix != os.path.join(directory, name):
        return  # so that a restore from a sound directory writes nothing
    with locked(os.path.join(directory, STATE_FILE)):
        manifest = read_manifest(directory)
        if manifest.entries.get(name) == known:
            manifest.entries[name].damaged = damaged
            write_manifest(directory, manifest)
