"""metrics.jsonl: a `Row` on each line, with "NaN", "Infinity" and "-Infinity" in quotes.

Where rows give a metric's step twice, a later one replaces those that share a host with it, and
the others are averaged by their numbers of hosts.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, groupby
from typing import Any, NamedTuple

import msgspec
import numpy as np

from cluster.core.dtypes import Array
from cluster.record.events import Row
from cluster.record.layout import BOM

MAX_STEP = 1 << 53  # a report holds its step as a float
_MOST_HOSTS = 1 << 16
_DECODER = msgspec.json.Decoder(Row, strict=False)
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Series(NamedTuple):
    """One metric, with each step once and in rising order."""

    steps: Array
    values: Array


def as_json(value: float) -> float | str:
    return value if math.isfinite(value) else json.dumps(value)


def as_line(row: Row) -> bytes:
    if not math.isfinite(sum(row.metrics.values())):
        texts: dict[str, Any] = {name: as_json(value) for name, value in row.metrics.items()}
        row = msgspec.structs.replace(row, metrics=texts)
    return msgspec.json.encode(row) + b"\n"


def decoded(decoder: "msgspec.json.Decoder[Any]", content: bytes) -> tuple[list[Any], int]:
    """The values on its lines, and how many are damaged. A torn last line does not count."""
    content = content.removeprefix(BOM)
    with suppress(*UNREADABLE):
        return decoder.decode_lines(content), 0
    values, damaged = [], 0
    for line in content.splitlines(keepends=True):
        try:
            values.append(decoder.decode(line))
        except UNREADABLE:
            damaged += line.endswith(b"\n") and not line.isspace()
    return values, damaged


def without_redone(content: bytes, firsts: Mapping[str, int]) -> tuple[bytes, bool]:
    """A part without each metric's steps from its first on, and whether to look further back."""
    rows: list[Row] = decoded(_DECODER, content)[0]
    least, is_changed = min(firsts.values()), False
    for row in rows:
        if row.step >= least:
            for name in [name for name in row.metrics if row.step >= firsts.get(name, math.inf)]:
                is_changed = True
                del row.metrics[name]
    kept = b"".join(as_line(row) for row in rows if row.metrics) if is_changed else content
    return kept, not rows or rows[0].step >= least


def read_series(parts: Iterable[bytes]) -> tuple[dict[str, Series], int]:
    """By name, in the order of their first reports; and the number of damaged lines."""
    columns: dict[str, list[tuple[Array, Array, Array]]] = defaultdict(list)
    labels: dict[str, int] = defaultdict(lambda: len(labels))
    damaged = 0
    for content in parts:
        rows, lost = decoded(_DECODER, content)
        sound = [row for row in rows if -MAX_STEP <= row.step <= MAX_STEP]
        damaged += lost + len(rows) - len(sound)
        for name, column in _columns(sound, labels):
            columns[name].append(column)
    names, series = list(labels), {}
    for name in list(columns):
        steps, hosts, values = map(np.concatenate, zip(*columns.pop(name), strict=True))
        series[name] = _each_step_once(steps, hosts, values, names)
    return series, damaged


def _columns(
    rows: list[Row], labels: Mapping[str, int]
) -> Iterator[tuple[str, tuple[Array, Array, Array]]]:
    """Rows with the same names make one table, which is what keeps a long run quick to read."""
    steps = np.array([row.step for row in rows], np.int64)
    hosts = np.array([labels[row.hosts] for row in rows], np.int32)
    metrics = [row.metrics for row in rows]
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for at, names in enumerate(map(tuple, metrics)):
        alike[names].append(at)
    found: dict[str, list[tuple[Array, Array]]] = defaultdict(list)
    for names, places in alike.items():
        flat = chain.from_iterable(map(dict.values, map(metrics.__getitem__, places)))
        table = np.fromiter(flat, np.float64, len(places) * len(names)).reshape(len(places), -1)
        where = np.array(places)
        for column, name in enumerate(names):
            found[name].append((where, table[:, column]))
    for name, pieces in found.items():
        where, values = map(np.concatenate, zip(*pieces, strict=True))
        order = np.argsort(where, kind="stable")
        yield name, (steps[where[order]], hosts[where[order]], values[order])


def _each_step_once(steps: Array, hosts: Array, values: Array, labels: list[str]) -> Series:
    if (np.diff(steps) > 0).all():
        return Series(steps, values)
    order = np.argsort(steps, kind="stable")
    steps, hosts, values = steps[order], hosts[order], values[order]
    starts = np.flatnonzero(np.append(True, np.diff(steps) != 0))
    counts, means = np.diff(starts, append=len(steps)), values[starts]
    for count in np.unique(counts[counts > 1]):
        # Steps whose rows name the same hosts have the same weights.
        repeated = np.flatnonzero(counts == count)
        places = starts[repeated, None] + np.arange(count)
        by_hosts = np.lexsort(hosts[places].T)
        repeated, places, done = repeated[by_hosts], places[by_hosts], 0
        for pattern, same in groupby(hosts[places].tolist()):
            weights = _weights(tuple(labels[each] for each in pattern))
            at = slice(done, done := done + len(list(same)))
            counted = values[places[at]][:, weights > 0]
            with np.errstate(all="ignore"):
                mean = np.average(counted, axis=1, weights=weights[weights > 0])
            are_equal = (counted == counted[:, :1]).all(axis=1)
            means[repeated[at]] = np.where(are_equal, counted[:, 0], mean)
    return Series(steps[starts], means)


def _weights(labels: tuple[str, ...]) -> Array:
    weights, later = [], set[int]()
    for hosts in map(_hosts, reversed(labels)):
        weights.append(len(hosts) if later.isdisjoint(hosts) else 0)
        later |= hosts
    return np.array(weights[::-1])


@lru_cache(maxsize=4096)
def _hosts(label: str) -> frozenset[int]:
    found: set[int] = set()
    with suppress(ValueError):
        for span in label.split(","):
            first, _, last = span.partition("-")
            found.update(range(int(first), min(int(last or first) + 1, _MOST_HOSTS)))
    return frozenset(found or [0])
