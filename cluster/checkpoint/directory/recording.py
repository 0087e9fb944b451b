"""Records a committed step in its directory, and removes the steps that have expired.

After a commit come the manifest, the state file, and only then removals, each durable before the
next. So a crash at any point leaves a state file that names a whole checkpoint.
"""

import logging
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import islice

from cluster.checkpoint.commit.debris import discard_data, live_count
from cluster.checkpoint.directory.manifest import (
    OWN_NAME,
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
from cluster.checkpoint.formats.bundle.names import data_file, index_file
from cluster.core.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
)
from cluster.storage.files import DISK, is_url, locked, storage_for

log = logging.getLogger("podslice")
_STAGED = re.compile(r"(?:checkpoint|podslice(?:\.owner)?\.json)\.podslice-tmp-[0-9a-f]+")


def record(
    directory: str,
    step: int,
    retention: Retention,
    with_nans: Collection[str] = (),
    metrics: Mapping[str, float] | None = None,
) -> str:
    """Makes the committed `step` the latest, and removes what has expired. Gives the version."""
    storage, name = storage_for(directory), name_of(step)
    prefix = os.path.join(directory, name)
    with locked(os.path.join(directory, STATE_FILE)):
        names = set(storage.names_in(directory))
        manifest = read_manifest(directory)
        replaced = manifest.entries.pop(name, None)
        entries = {n: e for n, e in manifest.entries.items() if e.doomed or index_file(n) in names}
        digest, shards = digest_of(prefix), live_count(storage, prefix)
        if digest is None or shards is None:
            raise DataLossError(f"{index_file(prefix)} was lost as it was saved: check the storage")

        def is_sound(name: str) -> bool:
            entry = entries[name]
            files = (data_file(name, shard, entry.shards) for shard in range(entry.shards))
            whole = not entry.damaged and names.issuperset(files)
            return whole and digest_of(os.path.join(directory, name)) == entry.digest

        earlier = [each for each in entries if index_file(each) in names]
        divergences, onset = track(manifest.divergences, with_nans, earlier, is_sound)
        if onset is not None and onset.before:
            log.warning("DIVERGED: %s", describe_divergences(divergences, prefix))
        entries[name] = Entry(digest, shards, metrics=dict(metrics or {}))
        steps = [*map(step_of, earlier), step]
        expired = set(map(name_of, retention.expired(steps, lambda at: is_sound(name_of(at)))))
        expired -= {kept for each in divergences for kept in each.before}
        if retention.ranking is not None:
            ranked = retention.ranking.best_first({n: entries[n] for n in (*earlier, name)})
            expired -= set(islice((n for n in ranked if is_sound(n)), retention.keep_best))
        for each, entry in list(entries.items()):
            if each in expired and digest_of(os.path.join(directory, each)) != entry.digest:
                del entries[each]  # no longer what was saved here
            else:
                entry.doomed = each in expired or index_file(each) not in names
        manifest = Manifest(entries, divergences, retention.ranking or manifest.ranking)
        write_manifest(directory, manifest)
        write_state(directory, name, [*_still_listed(directory, names, entries, name), name])
        try:
            _remove_doomed(directory, manifest)
            if replaced is not None and replaced.damaged and not is_url(directory):
                with locked(prefix):  # a damaged index could not name its files to the commit
                    if live_count(storage, prefix) not in (None, replaced.shards):
                        discard_data(storage, prefix, replaced.shards)
        except Error as error:
            log.warning("old checkpoints stay in %s until the next save: %s", directory, error)
        if not is_url(directory):  # the lock shows that their writers are dead
            for staged in filter(_STAGED.fullmatch, names):
                storage.discard(os.path.join(directory, staged))
    return manifest.version


def _still_listed(
    directory: str, names: set[str], manifest: dict[str, Entry], new: str
) -> list[str]:
    listed: list[str] = []
    with suppress(DataLossError):
        listed = listed_in_state(directory, names)
    unfit = {new, *(name for name, entry in manifest.items() if entry.doomed or entry.damaged)}
    foreign = [name for name in listed if name not in manifest]
    present = [n for n in foreign if not OWN_NAME.fullmatch(n) or index_file(n) in names]
    return [name for name in [*present, *manifest] if name not in unfit]


def _remove_doomed(directory: str, manifest: Manifest) -> None:
    storage = storage_for(directory)
    doomed = {name: entry for name, entry in manifest.entries.items() if entry.doomed}
    for name, entry in doomed.items():
        prefix = os.path.join(directory, name)
        with locked(prefix):
            if digest_of(prefix) in (None, entry.digest):
                storage.discard(index_file(prefix))
                if storage.is_file(index_file(prefix)):
                    raise FailedPreconditionError(f"cannot remove {prefix}: check the permissions")
                if not is_url(directory):
                    DISK.sync(directory)  # no index may outlive its data
                discard_data(storage, prefix, entry.shards)
                if storage.is_file(data_file(prefix, 0, entry.shards)):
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
