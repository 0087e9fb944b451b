"""What is timed. Each row runs in the contender's own process, and is one entry of `ROWS`."""

import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.contenders import Checkpointer, Contender
from bench.workload import Cut, Digests


@dataclass(frozen=True, slots=True)
class Trial:
    """A contender, its own folder, and the right answers."""

    contender: Contender
    folder: Path
    expected: dict[Cut, Digests]


def durable_save(trial: Trial) -> float:
    # The path stays the same in every round, so that DTensor can reuse what it has compiled.
    if trial.folder.exists():
        shutil.rmtree(trial.folder)
    trial.folder.mkdir()
    trial.contender.before_save()
    os.sync()  # earlier writes and deletions are not this save's to pay for
    started = time.perf_counter()
    trial.contender.save(trial.folder)
    for path in [*trial.folder.rglob("*"), trial.folder]:
        _fsync(path)
    return time.perf_counter() - started


def restore(cut: Cut, trial: Trial) -> float | None:
    contender = trial.contender
    if not isinstance(contender, Checkpointer):
        return None
    contender.before_restore(cut)
    _read_into_page_cache(trial.folder)
    started = time.perf_counter()
    contender.restore(trial.folder, cut)
    seconds = time.perf_counter() - started
    found, expected = contender.restored(), trial.expected[cut]
    if wrong := sorted(
        name for name in {*found, *expected} if found.get(name) != expected.get(name)
    ):
        raise ValueError(f"{len(wrong)} tensors have wrong values or blocks, such as {wrong[0]}")
    return seconds


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read_into_page_cache(folder: Path) -> None:
    """A save may or may not leave its files there, and every restore must start alike."""
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


# In this order: a restore reads that round's save. None means that a contender sits the row out.
ROWS: dict[str, Callable[[Trial], float | None]] = {
    "durable save": durable_save,
    "restore, same layout": partial(restore, "rows"),
    "restore, rows to columns": partial(restore, "columns"),
}
