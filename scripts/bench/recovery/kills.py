"""How soon training goes on after a kill, and the goodput of a run with many."""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.recovery import training
from bench.recovery.rays import apart, ray_with
from bench.recovery.training import HOSTS, SAVE_EVERY, STEP_SECONDS, read_log
from bench.report import table
from cluster.record.goodput import goodput
from cluster.record.reading import Record
from cluster.record.summary import summarize

KILLS = [SAVE_EVERY * n + SAVE_EVERY // 2 for n in (1, 2, 3)]
GOALS = {"worker": 7, "node": 4}
MINUTES = 10
_Runner = Callable[[Path, int], None]


class Recovery(NamedTuple):
    again: float  # seconds from the kill to the end of the first step after it
    back: float  # to the end of the step that was hit
    redone: int  # steps, with the one that was hit


def trial(run: _Runner, victim: str, folder: Path, kills: Sequence[int]) -> list[Recovery]:
    """Host 1, or its node, is killed halfway through the step after each of `kills`."""
    folder.mkdir()
    (folder / "log").touch()
    times: list[float] = []

    def kill_in_turn() -> None:
        for step in kills:
            while not (hit := [e for e in read_log(folder) if (e.step, e.host) == (step, 1)]):
                time.sleep(0.05)
            time.sleep(max(hit[0].time + STEP_SECONDS / 2 - time.time(), 0))
            times.append(time.time())
            if victim == "node":
                local.kill_node(hit[0].node)
            else:
                os.kill(hit[0].pid, signal.SIGKILL)

    with ray_with(*((HOSTS + len(kills), 0) if victim == "node" else (0, HOSTS))) as local:
        threading.Thread(target=kill_in_turn, daemon=True).start()
        run(folder, kills[-1] + SAVE_EVERY // 2)
    log, found = [line for line in read_log(folder) if line.host == 1], []
    for killed in times:
        before = [line for line in log if line.time < killed][-1]
        after = [line for line in log if line.time > killed and line.pid != before.pid]
        back = next(line for line in after if line.step > before.step)
        redone = before.step + 2 - after[0].step
        found.append(Recovery(after[0].time - killed, back.time - killed, redone))
    return found


def study(folder: Path) -> str:
    lines = []
    for victim, goal in GOALS.items():
        ours, theirs = (
            apart(trial, run, victim, folder / f"{victim}-{run.__name__}", KILLS)
            for run in (training.podslice, training.ray_train)
        )
        for at, title in enumerate(("training again", "back at the step that was hit")):
            times = [[each[at] for each in side] for side in (ours, theirs)]
            cells = [f"{median(t):.2f} s ({min(t):.2f}-{max(t):.2f})" for t in times]
            ratio = median(times[1]) / median(times[0])
            verdict = [f"**{ratio:.1f}x**", f"{goal}x", "yes" if ratio >= goal else "no"]
            lines.append([f"A killed {victim}: {title}", *cells, *verdict])
        most = [max(each.redone for each in side) for side in (ours, theirs)]
        verdict = ["", "2", "yes" if most[0] <= 2 else "no"]
        lines.append([f"A killed {victim}: most steps redone", *map(str, most), *verdict])
    return table(("Fault", "podslice", "Ray Train with Orbax", "Ratio", "Goal", "Holds"), lines)


def goodput_study(folder: Path) -> str:
    each = round(60 / STEP_SECONDS)
    kills = range(each - SAVE_EVERY // 2, each * MINUTES, each)
    found = apart(trial, training.podslice, "worker", folder / "job", kills)
    seconds = summarize(Record(folder / "job" / "run")).seconds
    steps, wall = max(line.step for line in read_log(folder / "job")), sum(seconds.values())
    cells = [f"{wall:.0f} s", str(len(found)), str(sum(each.redone for each in found))]
    cells += [f"{steps * STEP_SECONDS / wall:.1%}", f"{goodput(seconds):.1%}"]
    head = ("Wall time", "Kills", "Steps redone", "Steps' time over wall time", "Recorded goodput")
    return table(head, [cells])
