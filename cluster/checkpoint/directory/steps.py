"""A directory of numbered checkpoints, on any storage: what it holds, and what to resume from."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from cluster.checkpoint.directory.manifest import (
    MANIFEST_FILE,
    OWN_NAME,
    Divergence,
    Ranking,
    digest_of,
    read_manifest,
)
from cluster.checkpoint.directory.state_file import STATE_FILE, read_state
from cluster.checkpoint.formats.bundle.names import index_file
from cluster.checkpoint.formats.foreign import find_foreign
from cluster.checkpoint.formats.orbax import runs as orbax
from cluster.core import wording
from cluster.core.errors import (
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
    UnavailableError,
)
from cluster.storage.files import URL, storage_for

_NUMBERED = re.compile(r"(.*)-([0-9]+)", re.DOTALL)
_V1_SHARDS = re.compile(r"-\?{5}-of-[0-9]{5}$")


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


def describe_divergences(divergences: Iterable[Divergence], prefix: str) -> str:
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


@dataclass(frozen=True, slots=True)
class History:
    prefixes: list[str] = field(default_factory=list)  # latest first
    warnings: list[str] = field(default_factory=list)
    version: str = ""  # the manifest's
    steps: dict[int, str] = field(default_factory=dict)  # the prefixes that are there, rising
    orbax: dict[str, int] = field(default_factory=dict)  # the prefixes that are Orbax's steps

    def step_at(self, prefix: str) -> int:
        return self.orbax[prefix] if prefix in self.orbax else step_of(prefix)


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


def _names_in(directory: str) -> list[str]:
    """A mount may keep an empty listing for ever. A look at a file that is there ends that."""
    storage = storage_for(directory)
    names = storage.names_in(directory)
    if not names and storage.is_file(os.path.join(directory, STATE_FILE)):
        return storage.names_in(directory) or [STATE_FILE]
    return names


def has_checkpoints(directory: str) -> bool:
    """Whether anything there, sound or not, has a step."""
    storage = storage_for(directory)
    names = _names_in(directory) if storage.is_directory(directory) else []
    if any(name.endswith(".index") and _numbered(name.removesuffix(".index")) for name in names):
        return True
    try:
        return bool(orbax.find_run(directory, names).finished)
    except FailedPreconditionError:  # which `history` raises, and which is no reason not to save
        return True


def history(directory: str) -> History:
    """What a job may resume from. It has no prefixes only if nothing was ever committed.

    Orbax's steps come after podslice's own, which went on from one of them.
    """
    storage = storage_for(directory)
    if not storage.is_directory(directory):
        _check_absent(directory)
        return History()
    names, warnings = set(_names_in(directory)), []
    try:
        listed = listed_in_state(directory, names)[::-1]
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
    try:
        run = orbax.find_run(directory, sorted(names))
    except FailedPreconditionError:  # folders that are private, or are of several runs
        if not found:
            raise
        run = orbax.Run()
    if not found:
        if not run.finished:
            _check_nothing_foreign(directory, run)
        if signs := sorted({STATE_FILE, MANIFEST_FILE, *map(index_file, numbered)} & names):
            raise DataLossError(
                f"{directory} holds {wording.some(signs)}, but no checkpoint to resume from: "
                f"bring back its checkpoints and `{STATE_FILE}` file, or use an empty directory"
            )
        warnings += run.passed_over()
        if present and not run.finished:
            warnings.append(
                f"starting from step 0: {wording.some(sorted(present))} in {directory} has no step"
            )
    prefixes = [os.path.join(directory, name) for name in found]
    if any(each.before for each in manifest.divergences or ()):
        warnings.append(
            f"DIVERGED: {describe_divergences(manifest.divergences or (), prefixes[0])}"
        )
    doomed = {name for name, entry in manifest.entries.items() if entry.doomed}
    there = {step_of(name): name for name in reversed(unlisted) if name not in doomed}
    own = {step: os.path.join(directory, name) for step, name in there.items()}
    if own and (furthest := max(run.finished, default=-1)) > max(own):
        warnings.append(
            f"Orbax's {run.finished[furthest]} is further on than any step that podslice saved "
            f"there, but those come first: to go on from it, restore with step={furthest}"
        )
    theirs = {folder: step for step, folder in reversed(run.finished.items())}
    steps = dict(sorted((run.finished | own).items()))
    return History([*prefixes, *theirs], warnings, manifest.version, steps, theirs)


def _check_nothing_foreign(directory: str, run: orbax.Run) -> None:
    """Starting at step 0 would pass over another tool's work."""
    if run.unfinished:
        raise orbax.unfinished(run.unfinished[max(run.unfinished)])
    if foreign := find_foreign(directory):
        raise FailedPreconditionError(
            f"{directory} holds {foreign.kind} and no step to resume from, and starting at step 0 "
            "would pass that work over: save to another directory, and begin with "
            f"checkpoint.restore({foreign.path!r}, like)"
        )


def listed_in_state(directory: str, names: set[str]) -> list[str]:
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
