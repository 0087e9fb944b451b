"""A run's summary, and a comparison of several, for a terminal."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cluster.cli.ckpt_text import plain_text, table
from cluster.cli.run_text import nearby, number
from cluster.core import wording
from cluster.record import layout
from cluster.record.metric_lines import Series
from cluster.record.stragglers import slowness
from cluster.record.summary import FailureSummary, Summary

_BARS, _PLOT_WIDTH, _BAR_WIDTH = "▁▂▃▄▅▆▇█", 40, 24
_MOST_LISTED, _LONGEST_VALUE = 5, 60
_ABSENT = "-"


def story(run: Summary) -> str:
    sections = {
        "Metrics": _metrics(run),
        "Checkpoints": _checkpoints(run),
        "Failures": _failures(run),
        "Slow hosts": map(slowness, run.slow_hosts[-_MOST_LISTED:]),
        f"Goodput: {run.goodput:.1%} of {wording.duration(run.wall_seconds)}": _goodput(run),
    }
    lines = list(_header(run))
    for title, section in sections.items():
        if body := [f"  {line}".rstrip() for line in section]:
            lines += ["", title, *body]
    return plain_text(lines)


def comparison(runs: Sequence[Summary]) -> str:
    names, args = labels(runs), differing_args(runs)
    rows = [
        ("run", "status", "step", "time", "goodput", "restarts", *args),
        *(
            (
                name,
                run.status,
                _ABSENT if run.step is None else f"{run.step:,}",
                wording.duration(run.wall_seconds),
                f"{run.goodput:.0%}",
                str(len(run.restarts)),
                *(values[at] for values in args.values()),
            )
            for at, (name, run) in enumerate(zip(names, runs, strict=True))
        ),
    ]
    lines = [*table(rows), *([] if args else ["They have the same program and args."])]
    for metric in dict.fromkeys(name for run in runs for name in run.metrics):
        found = {
            n: r.metrics[metric] for n, r in zip(names, runs, strict=True) if metric in r.metrics
        }
        lines += ["", metric, *(f"  {line}" for line in _plots(found, shares_axes=True))]
    return plain_text(lines)


def labels(runs: Sequence[Summary]) -> list[str]:
    """Names that tell the runs apart."""
    if len({run.name for run in runs}) == len(runs):
        return [run.name for run in runs]
    paths = [run.record.removesuffix(f"/{layout.IN_CHECKPOINTS}").split("/") for run in runs]
    for depth in range(1, max(map(len, paths)) + 1):
        if len(set(found := ["/".join(path[-depth:]) for path in paths])) == len(runs):
            return found
    return [f"{run.name} ({number})" for number, run in enumerate(runs, 1)]


def differing_args(runs: Sequence[Summary]) -> dict[str, list[str]]:
    """By dotted name, with each run's value."""
    flat = [{"program": run.program, **dict(_flattened(run.args, "args"))} for run in runs]
    return {
        name: [_value(each[name]) if name in each else _ABSENT for each in flat]
        for name in dict.fromkeys(name for each in flat for name in each)
        if len({json.dumps([name in each, each.get(name)]) for each in flat}) > 1
    }


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(item, f"{name}.{key}")
    else:
        yield name, value


def _value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def _header(run: Summary) -> Iterator[str]:
    reached = "" if run.step is None else f" at step {run.step:,}"
    restarts = f", with {wording.count(len(run.restarts), 'restart')}" if run.restarts else ""
    yield f"{run.name}: {run.status}{reached}{restarts}"
    hosts = next((each.hosts for each in reversed(run.attempts) if each.hosts), [])
    until = "now" if run.status == "running" else _moment(run.end or 0)
    facts = {
        "program": run.program,
        "args": ", ".join(f"{k[1:]}={_value(v)}" for k, v in _flattened(run.args, "")),
        "hosts": hosts and f"{len(hosts)} ({hosts[0].platform})",
        "ran": run.start and f"{_moment(run.start)} to {until}",
        "commit": run.commit,
        "record": nearby(run.record),
    }
    yield from (f"  {label:<9}{text}" for label, text in facts.items() if text)


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(max(seconds, 0), 1e11)))


def _metrics(run: Summary) -> Iterator[str]:
    return _plots(run.metrics, shares_axes=False)


def _plots(metrics: Mapping[str, Series], shares_axes: bool) -> Iterator[str]:
    if not metrics:
        return
    rows: list[tuple[str, ...]] = [("", "", "last", "least", "most", "steps")]
    everyone = list(metrics.values())
    for name, series in metrics.items():
        finite = series.values[np.isfinite(series.values)]
        ends = map(number, (finite.min(), finite.max())) if len(finite) else (_ABSENT, _ABSENT)
        plot = _plot(series, everyone if shares_axes else [series])
        steps = f"{series.steps[0]:,} to {series.steps[-1]:,}"
        rows.append((name, plot, number(series.values[-1]), *ends, steps))
    yield from table(rows)


def _plot(series: Series, beside: Sequence[Series]) -> str:
    """Each bar is a mean of neighbouring steps, and ! marks one that is not finite."""
    first, last = min(int(s.steps[0]) for s in beside), max(int(s.steps[-1]) for s in beside)
    width = min(_PLOT_WIDTH, max(len(each.steps) for each in beside))

    def means(each: Series) -> tuple[Any, Any]:
        bars = np.rint((each.steps - first) / max(last - first, 1) * (width - 1)).astype(int)
        counts = np.bincount(bars, minlength=width)
        return counts, np.bincount(bars, each.values / counts[bars], width)

    with np.errstate(all="ignore"):
        every = np.concatenate([values[counts > 0] for counts, values in map(means, beside)])
        finite, (counts, values) = every[np.isfinite(every)], means(series)
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 0)
        is_flat = high - low <= 1e-9 * abs(high)  # but for rounding
        heights = np.nan_to_num((values - low) / (np.inf if is_flat else high - low)).clip(0, 1)
    return "".join(
        " " if not count else _BARS[round(height * 7)] if np.isfinite(value) else "!"
        for count, value, height in zip(counts, values, heights, strict=True)
    )


def _checkpoints(run: Summary) -> Iterator[str]:
    if (earlier := len(run.checkpoints) - _MOST_LISTED) > 0:
        yield f"{earlier:,} earlier, and then"
    yield from table(
        [
            (
                each.name,
                _moment(each.time),
                f"{wording.byte_size(each.bytes)} in {wording.duration(each.seconds)}",
            )
            for each in run.checkpoints[-_MOST_LISTED:]
        ]
    )


def _failures(run: Summary) -> Iterator[str]:
    """The first, and the latest few. Of those with details, the first and the last show them."""
    first, later = run.failures[:1], run.failures[1:]
    shown = first + later[-_MOST_LISTED:]
    detailed = [each for each in shown if each.details]
    for failure in shown:
        yield f"{_moment(failure.time)}  {_place(failure)}: {failure.cause}"
        if any(failure is each for each in detailed[:1] + detailed[-1:]):
            yield from (f"    {line}" for line in failure.details.split("\n"))
        if failure is shown[0] and len(later) > _MOST_LISTED:
            yield f"... and {len(later) - _MOST_LISTED:,} more, and then"


def _place(failure: FailureSummary) -> str:
    step = "" if failure.step is None else f", after step {failure.step:,}"
    return f"attempt {failure.attempt}{step}" if failure.attempt else "at the start"


def _goodput(run: Summary) -> Iterator[str]:
    shares = {use: spent / (run.wall_seconds or 1) for use, spent in run.seconds.items()}
    return table(
        [
            (
                use,
                wording.duration(run.seconds[use]).rjust(11),
                f"{share:6.1%}",
                "█" * round(share * _BAR_WIDTH),
            )
            for use, share in shares.items()
        ]
    )
