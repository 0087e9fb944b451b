"""Turns the hosts' reports into one row for each step, in bounded memory.

A step waits for every host that is still reporting its metric. A host that comes later all the
same gets a row of its own, and readers combine the two.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cluster.core import wording
from cluster.core.dtypes import Array
from cluster.record.events import Reports, Row

PATIENCE_SECONDS = 3.0
MOST_VALUES_WAITING = 3_000_000
_ROWS_AT_ONCE = 5000


class _Chunk(NamedTuple):
    host: int
    times: Array
    steps: Array
    values: Array

    def where(self, chosen: Array) -> "_Chunk":
        return _Chunk(self.host, self.times[chosen], self.steps[chosen], self.values[chosen])


@dataclass(slots=True)
class _Metric:
    chunks: list[_Chunk] = field(default_factory=list)
    since: float = 0.0  # when it last went from no chunks to some
    reached: dict[int, float] = field(default_factory=dict)  # each host's latest step
    heard: dict[int, float] = field(default_factory=dict)
    quiet: set[int] = field(default_factory=set)  # hosts that are not waited for

    def complete_up_to(self, hosts: int, now: float, patience: float) -> float:
        furthest, limit = max(self.reached.values()), math.inf
        for host in set(range(hosts)) - self.quiet:
            if (reached := self.reached.get(host, -math.inf)) < furthest:
                if now - max(self.heard.get(host, 0.0), self.since) < patience:
                    limit = min(limit, reached)
                else:
                    self.quiet.add(host)
        return limit

    def take(self, limit: float) -> list[_Chunk]:
        taken, left = [], []
        for chunk in self.chunks:
            is_due = chunk.steps <= limit
            if is_due.all():
                taken.append(chunk)
            elif is_due.any():
                taken.append(chunk.where(is_due))
                left.append(chunk.where(~is_due))
            else:
                left.append(chunk)
        self.chunks = left
        return taken


class Merger:
    """For one program. `delay` is how long a host may hold a report back."""

    def __init__(self, hosts: int, delay: float = 0.0) -> None:
        self._hosts, self._patience = hosts, PATIENCE_SECONDS + delay
        self._metrics: dict[str, _Metric] = {}
        self._waiting = 0

    @property
    def is_full(self) -> bool:
        return self._waiting > MOST_VALUES_WAITING

    def add(self, reports: Reports, now: float) -> None:
        host, table = reports.host, table_of(reports)
        for column, name in enumerate(reports.names, 2):
            if (metric := self._metrics.get(name)) is None:
                metric = self._metrics[name] = _Metric()
            metric.since = metric.since if metric.chunks else now
            metric.chunks.append(_Chunk(host, table[:, 0], table[:, 1], table[:, column]))
            metric.reached[host], metric.heard[host] = table[-1, 1], now
            metric.quiet.discard(host)
            self._waiting += len(table)

    def note_save(self, host: int) -> None:
        """A host that has come to a save without a metric is not one that reports it."""
        for metric in self._metrics.values():
            if host not in metric.reached:
                metric.quiet.add(host)

    def rows(self, now: float, everything: bool = False) -> Iterator[list[Row]]:
        """The steps that wait for no host, in rising order and in batches."""
        means = {}
        for name, metric in self._metrics.items():
            if metric.chunks:
                limit = metric.complete_up_to(self._hosts, now, self._patience)
                if chunks := metric.take(math.inf if everything else limit):
                    self._waiting -= sum(len(chunk.steps) for chunk in chunks)
                    means[name] = _Means.of(chunks)
        steps = np.unique(np.concatenate([[], *(each.steps for each in means.values())]))
        for start in range(0, len(steps), _ROWS_AT_ONCE):
            first, last = steps[start], steps[start : start + _ROWS_AT_ONCE][-1]
            rows: dict[tuple[int, str], Row] = {}
            for name, each in means.items():
                for step, time, hosts, value in each.between(first, last):
                    if (row := rows.get((step, hosts))) is None:
                        row = rows[step, hosts] = Row(step, time, hosts, {})
                    row.metrics[name] = value
            yield [rows[key] for key in sorted(rows)]


def table_of(reports: Reports) -> Array:
    return np.frombuffer(reports.table, "<f8").reshape(-1, 2 + len(reports.names))


class _Means(NamedTuple):
    steps: Array
    times: Array
    hosts: list[str]
    values: Array

    @classmethod
    def of(cls, chunks: list[_Chunk]) -> "_Means":
        """A host's later report of a step replaces its earlier one."""
        chunks = sorted(chunks, key=lambda chunk: chunk.host)
        hosts = np.repeat([chunk.host for chunk in chunks], [len(chunk.steps) for chunk in chunks])
        times, steps, values = (np.concatenate([chunk[at] for chunk in chunks]) for at in (1, 2, 3))
        order = np.argsort(steps, kind="stable")
        order = order[np.append((np.diff(steps[order]) != 0) | (np.diff(hosts[order]) != 0), True)]
        hosts, times, steps, values = hosts[order], times[order], steps[order], values[order]
        starts = np.flatnonzero(np.append(True, np.diff(steps) != 0))
        counts, everyone = np.diff(starts, append=len(steps)), {chunk.host for chunk in chunks}
        labels = [_label(tuple(everyone))] * len(starts)
        for at in np.flatnonzero(counts < len(everyone)):
            labels[at] = _label(tuple(hosts[starts[at] :][: counts[at]].tolist()))
        with np.errstate(all="ignore"):
            least = np.minimum.reduceat(values, starts)
            are_equal = least == np.maximum.reduceat(values, starts)  # then nothing may round
            means = np.where(are_equal, least, np.add.reduceat(values, starts) / counts)
        latest = np.maximum.reduceat(times, starts).round(3)
        return cls(steps[starts].astype(np.int64), latest, labels, means)

    def between(self, first: float, last: float) -> Iterator[tuple[int, float, str, float]]:
        at = slice(*np.searchsorted(self.steps, [first, last + 1]))
        columns = self.steps[at].tolist(), self.times[at].tolist(), self.hosts[at]
        return zip(*columns, self.values[at].tolist(), strict=True)


@lru_cache(maxsize=4096)
def _label(hosts: tuple[int, ...]) -> str:
    return wording.numbered("host", hosts).partition(" ")[2]
