"""What a benchmark is made of: contenders, the rows that they are timed on, and goals."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OURS = "podslice"
CLOSE_RACE = 15  # rounds, where five differ among themselves by more than the goal's margin


@dataclass(frozen=True, slots=True)
class Goal:
    """The best peer's time over ours must reach `ratio`. So "within 3x" is 1 / 3."""

    peers: tuple[str, ...]
    ratio: float
    ours: str = OURS


@dataclass(frozen=True, slots=True)
class Row:
    """Each contender's `method(*arguments)` does the work once, checks it, and gives seconds.

    A contender that lacks the method, or returns None, sits the row out.
    """

    title: str
    method: str
    goals: tuple[Goal, ...]
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True)
class Suite:
    """Rows that share their contenders' processes.

    Contenders are named as "module:Class", so that only their own processes import their
    libraries. `prepare` gets a scratch folder, and makes the picklable `inputs` of them all.
    """

    contenders: Mapping[str, str]
    rows: tuple[Row, ...]
    prepare: Callable[[Path], Any] = lambda folder: None
    # Runs the servers that the contenders need, and sets the variables that lead to them.
    around: Callable[[Path], AbstractContextManager[object]] = nullcontext
    # Suspends those who wait, for goals so close that an idle Ray would tip them. Turns must be
    # short, or a suspended cluster takes its peers for dead.
    alone: bool = False
    rounds: int = 5


class Contender:
    """Lives in a process of its own. `folder` is its own too, and is empty at first."""

    def __init__(self, inputs: Any, folder: Path) -> None:
        self.inputs, self.folder = inputs, folder

    def close(self) -> None:
        return


def seconds_each(work: Callable[[], object], repeats: int) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - started) / repeats
