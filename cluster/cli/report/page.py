"""One self-contained page about one run or several.

The page gets its data as JSON, and puts it on the screen only as text nodes.
"""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cluster.cli.show_text import differing_args, labels
from cluster.core import wording
from cluster.record import events, layout
from cluster.record.events import Use
from cluster.record.metric_lines import Series, as_json
from cluster.record.stragglers import slowness
from cluster.record.summary import Summary

MOST_POINTS = 100_000  # of all charts together
_POINTS_EACH = 12, 3000  # the least and the most
_MOST_ITEMS, _LONGEST_DETAILS = 200, 5000  # of each run's lists
_TIMELINE_CELLS, _HOST_ROWS = 1500, 16
_BRIEF = (Use.COMPILING, Use.SAVING, Use.RESTORING)  # whose spans lie within others
_FOLDER = Path(__file__).parent
_STYLES = ("uplot/uPlot.min.css", "report.css")
_SCRIPTS = ("uplot/uPlot.iife.min.js", "report.js")


def page(runs: Sequence[Summary]) -> str:
    names, curves = labels(runs), sum(len(run.metrics) for run in runs)
    points = int(np.clip(MOST_POINTS // (curves or 1), *_POINTS_EACH))
    data = {
        "runs": [_run(run, name, points, len(runs)) for run, name in zip(runs, names, strict=True)],
        "differences": list(differing_args(runs).items()),
    }
    style, script = ("\n".join(map(_asset, files)) for files in (_STYLES, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    inert = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{html.escape(events.printable(", ".join(names)))} - podslice</title>
<style>{style}</style>
</head>
<body>
<noscript>This report needs JavaScript. <code>podslice show</code> prints it as text.</noscript>
<main></main>
<script type="application/json" id="data">{inert}</script>
<script>{script}</script>
</body>
</html>
"""


def _asset(name: str) -> str:
    return (_FOLDER / name).read_text("utf-8")


def _run(run: Summary, label: str, points: int, runs: int) -> dict[str, Any]:
    most = max(_MOST_ITEMS // runs, 10)
    failures = [
        msgspec.structs.replace(each, details=each.details[-_LONGEST_DETAILS:])
        for each in run.failures[:1] + run.failures[1:][-most:]
    ]
    saves = sorted({each.step for each in run.checkpoints if each.step is not None})
    fields = ("status", "program", "commit", "versions", "step", "jobs", "goodput")
    return {name: getattr(run, name) for name in fields} | {
        "label": label,
        "wall": wording.duration(run.wall_seconds),
        "uses": [
            [use.name.lower(), use.value, spent, wording.duration(spent)]
            for use, spent in zip(Use, run.seconds.values(), strict=True)
        ],
        "metrics": [[name, *thinned(series, points)] for name, series in run.metrics.items()],
        "saves": saves[:: -(-len(saves) // most) or 1],
        "counts": [len(run.restarts), len(run.checkpoints), len(run.failures)],
        "restarts": msgspec.to_builtins(run.restarts[-most:]),
        "failures": msgspec.to_builtins(failures),
        "checkpoints": [
            [each.name, each.time, wording.byte_size(each.bytes), wording.duration(each.seconds)]
            for each in run.checkpoints[-most:]
        ],
        "attempts": [
            msgspec.to_builtins(each) | {"hosts": len(each.hosts)} for each in run.attempts[-most:]
        ],
        "hostRows": _HOST_ROWS,
        "slow": [[each.host, slowness(each)] for each in run.slow_hosts[-most:]],
        "band": _band(run),
        "launch": layout.as_yaml(run.launch).decode(),
    }


def thinned(series: Series, points: int) -> tuple[list[int], list[float | str]]:
    """The ends, and of each stretch of steps its least, its most, and any that is not finite."""
    steps, values = series
    if len(steps) > points:
        size = -(-len(steps) // max(points // 3, 1))
        stretches = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
        is_finite = np.isfinite(stretches)
        within = [
            np.where(is_finite, stretches, np.inf).argmin(axis=1),
            np.where(is_finite, stretches, -np.inf).argmax(axis=1),
        ]
        within.append(np.where(is_finite.all(axis=1), within[0], is_finite.argmin(axis=1)))
        kept = np.array(within) + size * np.arange(len(stretches))
        kept = np.unique(np.append(kept, [0, len(steps) - 1]).clip(max=len(steps) - 1))
        steps, values = steps[kept], values[kept]
    return steps.tolist(), [as_json(float(f"{value:.7g}")) for value in values.tolist()]


def _band(run: Summary) -> list[tuple[str, float, float]]:
    """What the time went to, as uses with their starts and ends, to the nearest cell."""
    if not (run.spans and run.wall_seconds):
        return []
    edges = np.concatenate(
        [
            np.linspace(start, end, 2 + round(_TIMELINE_CELLS * (end - start) / run.wall_seconds))
            for start, end in run.jobs
        ]
    )
    edges.sort()
    middles, uses = (edges[:-1] + edges[1:]) / 2, [*Use, None]
    cells = np.full(len(middles), len(Use))
    for span in sorted(run.spans, key=lambda span: span.use in _BRIEF):
        cells[slice(*np.searchsorted(middles, span[:2]))] = uses.index(span.use)
    starts = np.flatnonzero(np.diff(cells, prepend=-1))
    return [
        (use.name.lower(), edges[start], edges[stop])
        for start, stop in zip(starts, [*starts[1:], len(cells)], strict=True)
        if (use := uses[cells[start]]) is not None
    ]
