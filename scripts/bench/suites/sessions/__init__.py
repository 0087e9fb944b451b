"""V1 graphs of many small ops, where the time between kernels counts as much as that in them."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.suite import CLOSE_RACE, OURS, Contender, Goal, Row, Suite

MODELS = {"lstm": "LSTM loop, 100 steps", "cascade": "Convolutions over an image pyramid"}
FEED, FETCH = "input:0", "output:0"
_EXPORT_SECONDS = 600
_RUNS = 20
_TOLERANCE = 1e-4


class Runner(Contender):
    """`inputs` is the folder of each model's graph, and of an input with TensorFlow's output."""

    def __init__(self, inputs: Path, folder: Path) -> None:
        super().__init__(inputs, folder)
        self._sessions = {model: self.open(inputs / f"{model}.pb") for model in MODELS}

    def open(self, file: Path) -> Any:
        """A session of the graph in `file`."""
        raise NotImplementedError

    def infer(self, model: str, clock: Callable[[], float]) -> float:
        import numpy as np

        with np.load(self.inputs / f"{model}.npz") as values:
            feeds, expected = {FEED: values["input"]}, values["output"]
        session = self._sessions[model]
        session.run(FETCH, feeds)  # the others' turns have emptied the caches
        started = clock()
        for _ in range(_RUNS):
            output = session.run(FETCH, feeds)
        seconds = (clock() - started) / _RUNS
        np.testing.assert_allclose(output, expected, _TOLERANCE, _TOLERANCE, strict=True)
        return seconds

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()


def _export(folder: Path) -> Path:
    command = [sys.executable, "-P", "-m", f"{__name__}.export", str(folder)]
    subprocess.run(command, stdout=sys.stderr, check=True, timeout=_EXPORT_SECONDS)
    return folder


_PEERS = {
    "TensorFlow": f"{__name__}.peers:WithoutOneDnn",
    "TensorFlow with oneDNN": f"{__name__}.peers:WithOneDnn",
}
_ONE_THREAD = "podslice, 1 thread"
_GOAL = Goal(tuple(_PEERS), 1 / 3)
# BLAS's threads spin between products, which costs CPU time and no time on the clock.
_MEASURES = {
    "": (time.perf_counter, (_GOAL,)),
    ", CPU time": (time.process_time, (_GOAL, replace(_GOAL, ours=_ONE_THREAD))),
}

SUITE = Suite(
    {OURS: f"{__name__}.ours:OnNumPy", _ONE_THREAD: f"{__name__}.ours:OnOneThread", **_PEERS},
    tuple(
        Row(title + suffix, "infer", goals, (model, clock))
        for model, title in MODELS.items()
        for suffix, (clock, goals) in _MEASURES.items()
    ),
    _export,
    rounds=CLOSE_RACE,
)
