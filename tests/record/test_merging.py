"""From the hosts' reports to lines, and back."""

import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.cli.report.page import thinned
from cluster.record import merging, metric_lines
from cluster.record.events import Pace, Reports, Row
from cluster.record.merging import Merger
from cluster.record.metric_lines import Series
from cluster.record.stragglers import Stragglers


def reports(host, names, *rows):
    return Reports(host, names, np.array([(0, *row) for row in rows], "<f8").tobytes())


def rows_of(merger, now, everything=False):
    return [row for rows in merger.rows(now, everything) for row in rows]


def read(rows):
    series, damaged = metric_lines.read_series(map(metric_lines.as_line, rows))
    assert not damaged
    return {name: dict(zip(*map(np.ndarray.tolist, s), strict=True)) for name, s in series.items()}


TURN = st.tuples(st.integers(0, 3), st.sampled_from(["a", "ab", "ba", "c"]), st.integers(1, 4))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(TURN, st.sampled_from([0, 0, 1, 5])), max_size=30))
def test_a_step_is_the_mean_of_its_hosts_however_they_drift(turns):
    merger, now, rows = Merger(4), 0, []
    reached, expected = defaultdict(int), defaultdict(lambda: defaultdict(list))
    for (host, names, count), pause in turns:
        steps = range(reached[host], reached[host] + count)
        reached[host] += count
        table = [(step, *(host * 10.0 + step + ord(name) for name in names)) for step in steps]
        for step, *values in table:
            for name, value in zip(names, values, strict=True):
                expected[name][step].append(value)
        merger.add(reports(host, list(names), *table), now)
        rows += rows_of(merger, now := now + pause)
    found = read(rows + rows_of(merger, now, everything=True))
    assert found.keys() == expected.keys()
    for name, by_step in expected.items():
        assert list(found[name]) == sorted(by_step)
        assert found[name] == pytest.approx({s: np.mean(each) for s, each in by_step.items()})


def test_a_step_waits_for_a_host_that_is_behind_but_not_for_one_that_is_silent():
    merger = Merger(3)
    merger.add(reports(0, ["a"], (1, 0.1), (2, 0.1)), 0)
    merger.add(reports(1, ["a"], (1, 0.1)), 2)
    assert rows_of(merger, 2) == []
    assert rows_of(merger, 4) == [Row(1, 0, "0, 1", {"a": 0.1})]
    assert rows_of(merger, 6) == [Row(2, 0, "0", {"a": 0.1})]


def test_equal_values_are_not_rounded_and_a_repeat_replaces():
    merger = Merger(3)
    for host in range(3):
        merger.add(reports(host, ["a"], (1, 7.0), (1, 0.1)), 0)
    assert rows_of(merger, 0) == [Row(1, 0, "0-2", {"a": 0.1})]
    assert read([Row(1, 0, "0-2", {"a": 5.0}), Row(1, 0, "0, 1", {"a": 6.0})]) == {"a": {1: 6}}


def test_the_merger_says_when_it_is_full(monkeypatch):
    monkeypatch.setattr(merging, "MOST_VALUES_WAITING", 3)
    merger = Merger(2)
    merger.add(reports(0, ["a", "b"], (1, 1, 1), (2, 2, 2)), 0)
    assert merger.is_full
    assert len(rows_of(merger, 0, everything=True)) == 2
    assert not merger.is_full


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.binary(max_size=4), st.integers(0, 3))
def test_a_damaged_line_costs_only_itself(at, junk, removed):
    lines = [metric_lines.as_line(Row(step, 0, "0-3", {"a": 0.5})) for step in (100, 200, 300)]
    at %= len(lines[1]) - 4
    lines[1] = lines[1][:at] + junk + lines[1][at + removed :]
    series, _ = metric_lines.read_series([b"".join(lines)])
    assert {100, 300} <= set(series["a"].steps.tolist())


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(13, 5000), st.data())
def test_thinning_keeps_the_spikes_the_gaps_and_the_ends(size, data):
    up, down, gap = data.draw(
        st.lists(st.integers(0, size - 1), min_size=3, max_size=3, unique=True)
    )
    values = np.random.default_rng(size).random(size)
    values[[up, down, gap]] = 9, -9, math.nan
    kept = dict(zip(*thinned(Series(np.arange(size), values), 12), strict=True))
    assert len(kept) <= 14
    assert [kept[up], kept[down], kept[gap]] == [9, -9, "NaN"]
    assert {0, size - 1} <= kept.keys()


@pytest.mark.parametrize(
    ("working", "named"),
    [
        pytest.param(lambda host, at: 0.8 if host == 2 else 0.5, [2], id="steady"),
        pytest.param(lambda host, at: 0.9 if host == at % 3 else 0.5, [], id="in-turn"),
        pytest.param(lambda host, at: 9 if (host, at) == (1, 4) else 0.5, [], id="once"),
        pytest.param(lambda host, at: 0.03 if host == 2 else 0.01, [], id="too-little-to-matter"),
    ],
)
def test_only_a_steadily_slow_host_is_named(working, named):
    stragglers, found = Stragglers(), []
    for at in range(20):
        for host in range(3):
            stragglers.add(Pace(host, 1.0, working(host, at)))
        found += stragglers.found()
    assert [each.host for each in found] == named
