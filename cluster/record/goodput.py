"""Gives every second of a run's jobs to one use, by host 0's events.

Seconds stay *open* until an event shows what they were for. Work counts as redone once a later
program has gone on from a checkpoint that came before it.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.record import events
from cluster.record.events import Event, Use

_MOST_MARKS = 10_000


class Span(NamedTuple):
    start: float
    end: float
    use: Use


class _Mark(NamedTuple):
    """The productive seconds that a checkpoint holds."""

    seconds: float
    time: float


@dataclass(slots=True)
class _Program:
    restored: events.Restored | None = None
    first_step: int | None = None
    first_is_report: bool = False
    has_reports: bool = False
    # Before the first step ended. Part of it was that step, which only the second can tell.
    lead: float = 0.0
    lead_use: Use = Use.STARTUP
    since_first: float = 0.0
    interval: float | None = None  # between its last two steps
    saves: list[str] = field(default_factory=list)  # while the lead is not yet divided


class Ledger:
    """Its memory is bounded, unless it `keeps_spans` for a timeline."""

    def __init__(self, keeps_spans: bool = False) -> None:
        self.spans: list[Span] | None = [] if keeps_spans else None
        self._totals = dict.fromkeys(Use, 0.0)
        self._now = self._opened = self._open = 0.0
        self._use = self._idle = Use.STARTUP  # of the open seconds; of those outside steps
        self._program: _Program | None = None
        self._marks: dict[str, _Mark] = {}
        self._finished = _Mark(0.0, 0.0)  # what programs that returned have done
        self._is_live = self._may_redo = False

    def seconds(self, now: float = 0.0) -> dict[Use, float]:
        """They add up to the jobs' wall time. That of a live one counts until `now`."""
        open_ = self._open + (max(now - self._now, 0.0) if self._is_live else 0.0)
        return self._totals | {self._use: self._totals[self._use] + open_}

    def __call__(self, event: Event) -> None:
        if isinstance(event, events.JobStarted):
            self._now = self._opened = event.time
            self._is_live, self._use, self._idle = True, Use.STARTUP, Use.STARTUP
        if not self._is_live:
            return
        match event:
            case events.AttemptStarted():
                self._end_program(event.time, has_returned=False)
                self._settle(event.time)
                self._use, self._may_redo = Use.HARDWARE, True
            case events.Reserved():
                self._settle(event.time)
                self._use = self._idle
            case events.ProgramStarted():
                self._end_program(event.time, has_returned=False)
                self._settle(event.time)
                self._program = _Program()
            case events.Spent(use, seconds):
                self._spend(use, seconds, event.time)
            case events.Restored():
                self._note_restore(event)
            case events.Progress(step, count):
                self._step(step, event.time, count, is_report=True)
            case events.SaveStarted(prefix, step):
                self._step(step, event.time, 1, is_report=False)
                self._mark(os.path.basename(prefix), event.time)
            case events.Snapshotted(name, step):
                if event.time > self._opened:
                    self._step(step, event.time, 1, is_report=False)
                self._mark(name, event.time, self._opened - event.time)
            case events.ProgramReturned() | events.Faulted():
                self._end_program(event.time, isinstance(event, events.ProgramReturned))
            case events.Restarted():
                self._use = self._idle = Use.RECOVERY
            case events.JobEnded():
                self._end_program(event.time, has_returned=False)
                self._settle(event.time)
                self._is_live = False

    def _advance(self, time: float) -> None:
        self._open += max(time - self._now, 0.0)
        self._now = max(self._now, time)

    def _settle(self, time: float, use: Use | None = None) -> float:
        self._advance(time)
        use, seconds = use or self._use, self._open
        self._totals[use] += seconds
        if self.spans is not None and self._now > self._opened:
            self.spans.append(Span(self._opened, self._now, use))
        self._open, self._opened = 0.0, self._now
        return seconds

    def _move(self, seconds: float, source: Use, target: Use) -> float:
        seconds = max(min(seconds, self._totals[source]), 0.0)
        self._totals[source] -= seconds
        self._totals[target] += seconds
        return seconds

    def _spend(self, use: Use, seconds: float, time: float) -> None:
        self._advance(time)
        taken = min(seconds, self._open)
        self._open -= taken
        self._totals[use] += taken
        self._move(seconds - taken, self._use, use)  # short spells are told late, and together
        if self.spans is not None:
            self.spans.append(Span(time - seconds, time, use))

    def _note_restore(self, event: events.Restored) -> None:
        """Weights from elsewhere say nothing of where this run goes on."""
        is_own = event.step is not None or os.path.basename(event.prefix or "") in self._marks
        if is_own and self._program is not None and self._program.first_step is None:
            self._program.restored = event

    def _step(self, step: int | None, time: float, count: int, is_report: bool) -> None:
        if (program := self._program) is None:
            return
        if program.first_step is None:
            program.first_step, program.first_is_report = step or 0, is_report
            program.lead_use, program.lead = self._use, self._settle(time)
            self._use, self._idle = Use.PRODUCTIVE, Use.STARTUP
            self._rewind(program.restored)
        else:
            seconds = self._settle(time)
            program.since_first += seconds
            if is_report or not program.has_reports:
                program.interval = seconds / count
            if (step or 0) > program.first_step and (is_report or not program.first_is_report):
                self._credit_first(program, (step or 0) - program.first_step)
        program.has_reports |= is_report

    def _credit_first(self, program: _Program, stride: int | None) -> None:
        """The steps before the first sign of one took as long as those after it."""
        assert program.first_step is not None
        steps = program.first_step - ((program.restored and program.restored.step) or 0)
        if program.first_is_report:
            steps = min(max(steps, 1), stride or 1)
        seconds = program.lead if stride is None else program.since_first / stride * steps
        moved = self._move(min(seconds, program.lead), program.lead_use, Use.PRODUCTIVE)
        for name in program.saves:
            if mark := self._marks.get(name):
                self._marks[name] = mark._replace(seconds=mark.seconds + moved)
        program.lead, program.saves = 0.0, []

    def _mark(self, name: str, time: float, since: float = 0.0) -> None:
        """`since` is the productive seconds that have been counted after `time`."""
        self._marks.pop(name, None)
        self._marks[name] = _Mark(max(self._totals[Use.PRODUCTIVE] - since, 0.0), time)
        if len(self._marks) > _MOST_MARKS:
            del self._marks[next(iter(self._marks))]
        if self._program and self._program.lead and name not in self._program.saves:
            self._program.saves.append(name)

    def _rewind(self, restored: events.Restored | None) -> None:
        if not self._may_redo:
            return
        self._may_redo, kept = False, self._finished if restored is None else _Mark(0.0, 0.0)
        if restored is not None and restored.prefix is not None:
            if (mark := self._marks.get(os.path.basename(restored.prefix))) is None:
                return
            kept = mark
        self._move(self._totals[Use.PRODUCTIVE] - kept.seconds, Use.PRODUCTIVE, Use.REDONE)
        self._finished = min(self._finished, kept)
        spans = self.spans or []
        for at in reversed(range(len(spans))):
            if spans[at].use is Use.PRODUCTIVE:
                if spans[at].start < kept.time:
                    break
                spans[at] = spans[at]._replace(use=Use.REDONE)

    def _end_program(self, time: float, has_returned: bool) -> None:
        program, self._program = self._program, None
        if program is None:
            return
        if program.first_step is not None:
            self._credit_first(program, None)
        if has_returned:
            # With no reports, nothing shows where the steps ended.
            self._settle(time, Use.STARTUP if program.has_reports else Use.PRODUCTIVE)
            self._finished, self._idle = _Mark(self._totals[Use.PRODUCTIVE], time), Use.STARTUP
        elif program.first_step is None:
            self._settle(time)
        else:
            # The step under way is lost. What is longer than a step went to finding the fault.
            self._advance(time)
            step = min(self._open, self._open if program.interval is None else program.interval)
            self._open -= step
            self._totals[Use.REDONE] += step
            if self.spans is not None:
                self.spans.append(Span(self._opened, self._opened + step, Use.REDONE))
                self._opened += step
            self._settle(time, Use.RECOVERY)
        self._use = self._idle


def goodput(seconds: Mapping[Use, float]) -> float:
    return seconds[Use.PRODUCTIVE] / (sum(seconds.values()) or 1)
