"""Runs a launch file's program under planned faults."""

import random
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from cluster.job.job import Job
from cluster.record import events
from cluster.runtime import fault_injection
from cluster.runtime.fault_injection import PlannedFault


def plan(steps: Sequence[int], hosts: int, faults: int, seed: int) -> list[PlannedFault]:
    """Among `steps`, which are at least two, so that there is work to do after each fault.

    The first is a kill once a step is safe, since a resume is what shows forgotten state.
    """
    chance, early = random.Random(seed), [step for step in steps[:-1] if step] or steps[:1]
    chosen = chance.sample(early, min(faults, len(early)))
    chosen += chance.choices(early, k=faults - len(chosen))
    return [
        PlannedFault(
            kind, chance.randrange(hosts), step, chance.random(), not at or chance.random() < 0.5
        )
        for at, (step, kind) in enumerate(zip(sorted(chosen), cycle(fault_injection.SIGNALS)))
    ]


class Trial:
    """The listener that moves on to the next fault whenever one has struck."""

    def __init__(self, planned: Sequence[PlannedFault] = ()) -> None:
        self.struck: list[PlannedFault] = []
        self._planned = list(planned)

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Restarted) and self._planned:
            self.struck.append(self._planned.pop(0))

    def __reduce__(self) -> tuple[Any, ...]:
        """Work is pickled anew for each attempt, which so gets the fault that is next."""
        return next, (iter(self._planned[:1]), None)

    def run(self, job: Job) -> list[int]:
        """The steps that the last attempt saved or took a snapshot of."""
        steps: list[int] = job._run_users(fault_injection.program, self)[0]
        return steps
