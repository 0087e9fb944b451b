"""A directory of numbered checkpoints, on any storage: what a save adds, and what to resume from.

After a commit come the manifest, the state file, and only then removals, each durable before the
next. So a crash at any point leaves a state file that names a whole checkpoint.
"""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from cluster.checkpoint.commit.debris import discard_data, live_count
from cluster.checkpoint.directory.manifest import (
    MANIFEST_FILE,
    OWN_NAME,
    Divergence,
    Entry,
    Manifest,
    Ranking,
    digest_of,
    read_manifest,
    write_manifest,
)
from cluster.checkpoint.directory.retention import Retention, track
from cluster.checkpoint.directory.state_file import STATE_FILE, read_state, write_state
from cluster.checkpoint.formats.bundle.names import data_file, index_file
from cluster.checkpoint.formats.foreign import describe_foreign
from cluster.core import wording
from cluster.core.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
    NotFoundError,
    UnavailableError,
)
from cluster.storage.files import DISK, URL, is_url, locked, storage_for

log = logging.getLogger("podslice")
_NUMBERED = re.compile(r"(.*)-([0-9]+)", re.DOTALL)
_V1_SHARDS = re.compile(r"-\?{5}-of-[0-9]{5}$")
_STAGED = re.compile(r"(?:checkpoint|podslice(?:\.owner)?\.json)\.podslice-tmp-[0-9a-f]+")


def name_of(step: int) -> str:
    return f"ckpt-{step}"


def step_of(prefix: str) -> int:
    match = _numbered(prefix)
    if match is None:
        raise FailedPreconditionError(
            f"{prefix} does not end in a step number: restore it by its path instead"
        )
    return int(match[2])


def _numbered(prefix: str) -> re.Match[str] | None:
    return _NUMBERED.fullmatch(_V1_SHARDS.sub("", os.path.basename(prefix)))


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
            log.warning("DIVERGED: %s", _describe(divergences, prefix))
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


def _describe(divergences: Iterable[Divergence], prefix: str) -> str:
    """The earliest comes first, since what was saved after it holds NaNs too."""
    first, *later = (each for each in divergences if each.before)
    return (
        f"{_holding_nans(first)} in {prefix}. What was saved before the "
        f"first NaN, {', '.join(first.before)}, is kept for as long as they last: to go on "
        "from there, restore that step"
    ) + "".join(
        f". {_holding_nans(each)} too, and had none in {', '.join(each.before)}, also kept"
        for each in later
    )


def _holding_nans(divergence: Divergence) -> str:
    verb = "holds" if len(divergence.tensors) == 1 else "hold"
    return f"{wording.some(divergence.tensors)} {verb} NaNs"


def _still_listed(
    directory: str, names: set[str], manifest: dict[str, Entry], new: str
) -> list[str]:
    listed: list[str] = []
    with suppress(DataLossError):
        listed = _listed(directory, names)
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


@dataclass(frozen=True, slots=True)
class History:
    prefixes: list[str] = field(default_factory=list)  # latest first
    warnings: list[str] = field(default_factory=list)
    version: str = ""  # the manifest's
    steps: dict[int, str] = field(default_factory=dict)  # the prefixes that are there, rising


def best(directory: str, ranking: Ranking | None) -> int:
    """The step that comes first by `ranking`, or else by the one that the last save had."""
    manifest = read_manifest(directory)
    if (ranking := ranking or manifest.ranking) is None:
        raise FailedPreconditionError(
            f"nothing says which step in {directory} is best: give keep_best a metric, as in "
            "{'metric': 'loss'}, and save with metrics={'loss': ...}"
        )
    for name in ranking.best_first(manifest.entries):
        entry = manifest.entries[name]
        is_fit = not (entry.damaged or entry.doomed)
        if is_fit and digest_of(os.path.join(directory, name)) == entry.digest:
            return step_of(name)
    raise NotFoundError(
        f"no checkpoint in {directory} has a number for {ranking.metric!r}: "
        f"save with metrics={{{ranking.metric!r}: ...}}"
    )


def has_checkpoints(directory: str) -> bool:
    """Whether anything there, sound or not, has a step."""
    storage = storage_for(directory)
    names = storage.names_in(directory) if storage.is_directory(directory) else []
    return any(name.endswith(".index") and _numbered(name.removesuffix(".index")) for name in names)


def history(directory: str) -> History:
    """What a job may resume from. It has no prefixes only if nothing was ever committed."""
    storage = storage_for(directory)
    if not storage.is_directory(directory):
        _check_absent(directory)
        return History()
    names, warnings = set(storage.names_in(directory)), []
    try:
        listed = _listed(directory, names)[::-1]
    except DataLossError as error:
        listed = []
        warnings.append(f"resuming from the newest checkpoint that is there, because {error}")
    present = [name.removesuffix(".index") for name in names if name.endswith(".index")]
    numbered = {name: match[1] for name in present if (match := _numbered(name))}
    stems = {"ckpt", *(match[1] for name in listed[:1] if (match := _numbered(name)))}
    # The state file follows the commit, so a crash can leave a checkpoint that it does not list.
    manifest = read_manifest(directory)
    order = {name: place for place, name in enumerate(manifest.entries)}
    unlisted = [name for name, stem in numbered.items() if stem in stems]
    unlisted.sort(key=lambda name: (order.get(name, -1), step_of(name)), reverse=True)
    found = list(dict.fromkeys([*listed, *unlisted]))
    if not found:
        if foreign := describe_foreign(directory):
            raise FailedPreconditionError(
                f"{directory} holds {foreign}, which podslice cannot resume from, and starting at "
                "step 0 would pass that work over: use another checkpoints.directory, and load "
                "those weights with the library that wrote them"
            )
        if signs := sorted({STATE_FILE, MANIFEST_FILE, *map(index_file, numbered)} & names):
            raise DataLossError(
                f"{directory} holds {wording.some(signs)}, but no checkpoint to resume from: "
                f"bring back its checkpoints and `{STATE_FILE}` file, or use an empty directory"
            )
        if present:
            warnings.append(
                f"starting from step 0: {wording.some(sorted(present))} in {directory} has no step"
            )
    prefixes = [os.path.join(directory, name) for name in found]
    if any(each.before for each in manifest.divergences or ()):
        warnings.append(f"DIVERGED: {_describe(manifest.divergences or (), prefixes[0])}")
    doomed = {name for name, entry in manifest.entries.items() if entry.doomed}
    there = {step_of(name): name for name in reversed(unlisted) if name not in doomed}
    steps = {step: os.path.join(directory, there[step]) for step in sorted(there)}
    return History(prefixes, warnings, manifest.version, steps)


def _listed(directory: str, names: set[str]) -> list[str]:
    """What the state file lists, oldest first."""
    state = read_state(directory)
    if state is None:
        return []

    def here(prefix: str) -> str:
        """TensorFlow often stores absolute paths, which go stale in a moved or copied directory."""
        name = os.path.basename(prefix)
        is_here = index_file(name) in names or name.replace("?????", "00000") in names
        return name if is_here and (os.path.isabs(prefix) or URL.match(prefix)) else prefix

    newest_first = map(here, filter(None, [state.latest, *reversed(state.all_prefixes)]))
    return list(dict.fromkeys(newest_first))[::-1]


def _check_absent(directory: str) -> None:
    """A link that leads nowhere is storage that is not mounted, not a new directory."""
    path = directory.rstrip("/") or "/"
    if storage_for(path).is_file(path):
        raise FailedPreconditionError(f"{path} is a file: name a directory for the checkpoints")
    if OWN_NAME.fullmatch(os.path.basename(path)) and storage_for(path).is_file(index_file(path)):
        raise FailedPreconditionError(
            f"{path} is one checkpoint, not a directory of them: name {os.path.dirname(path)}, "
            f"and restore with step={step_of(path)}"
        )
    while os.path.isabs(path) and not os.path.isdir(path):
        if os.path.lexists(path):
            raise UnavailableError(
                f"cannot reach {directory}, since {path} leads to no directory: mount its storage"
            )
        path = os.path.dirname(path)
