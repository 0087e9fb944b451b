"""A live job, in a line or a few."""

import os
import shlex
from collections.abc import Mapping

from cluster.core import wording
from cluster.record import layout
from cluster.record.events import Use
from cluster.record.goodput import goodput
from cluster.record.status import Status

_MOST_METRICS, _MOST_LOSSES = 6, 3


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def progress(status: Status) -> str:
    rate = status.steps_per_second
    speed = [] if rate is None else [f"{number(round(rate, 2 if rate > 0.1 else 4))} steps/s"]
    return "  ".join([f"step {status.step:,}", *speed, *_latest(status)])


def live(status: Status) -> str:
    parts = [] if status.step is None else [progress(status)]
    if status.state != "running" or not parts:
        waits = status.waiting_for and status.state != "running"
        parts.insert(0, f"waiting for {status.waiting_for}" if waits else status.state)
    if status.last_checkpoint is not None:
        parts.append(f"last checkpoint {os.path.basename(status.last_checkpoint)}")
    return f"[{status.name}] " + "  ".join(parts)


def ending(status: Status, seconds: Mapping[Use, float]) -> list[str]:
    """Of this job alone, where `podslice show` tells of the whole run."""
    reached = "" if status.step is None else f" at step {status.step:,}"
    restarts = f", with {wording.count(len(status.restarts), 'restart')}" if status.restarts else ""
    total = wording.duration(sum(seconds.values()))
    lines = [f"{status.name} {status.state}{reached} after {total}{restarts}"]
    if status.metrics:
        lines.append("  " + "  ".join(_latest(status)))
    if status.last_checkpoint is not None:
        lines.append(f"  last checkpoint: {nearby(status.last_checkpoint)}")
    if status.step is not None:
        losses = sorted(set(Use) - {Use.PRODUCTIVE}, key=seconds.__getitem__, reverse=True)
        worst = (use for use in losses[:_MOST_LOSSES] if seconds[use] >= 0.05)
        lost = ", ".join(f"{use} {wording.duration(seconds[use])}" for use in worst)
        lines.append(f"  goodput {goodput(seconds):.0%}" + (f" ({lost})" if lost else ""))
    if status.record is not None:
        run = status.record.removesuffix(f"/{layout.IN_CHECKPOINTS}")
        lines.append(f"  see more: podslice show {shlex.quote(nearby(run))}")
    return lines


def nearby(path: str) -> str:
    """From the current folder, if it is below that."""
    short = path.removeprefix(os.path.join(os.getcwd(), ""))
    return f"./{short}" if short.startswith(("-", "~")) else short


def _latest(status: Status) -> list[str]:
    shown = [f"{name} {number(value)}" for name, value in status.metrics.items()]
    more = len(shown) - _MOST_METRICS
    return shown[:_MOST_METRICS] + ([f"and {more} more"] if more > 0 else [])
