"""Results as Markdown and as JSON."""

import json
import os
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from statistics import median

from bench.results import Result, Verdict, duration, spread
from bench.suite import OURS

_PACKAGES = ("numpy", "ray", "jax", "orbax-checkpoint", "tensorflow-cpu", "tensorflow", "torch")


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows])


def markdown(results: list[Result]) -> str:
    head = ("Work", "Rounds", "podslice", "Best peer", "Ratio", "Goal", "Holds", "Other peers")
    return "\n\n".join(
        [
            "Median (least-most). The ratio is the peer's time over ours.",
            table(head, (line for result in results for line in _lines(result))),
            ", ".join(f"{name} {version}" for name, version in _versions().items()),
        ]
    )


def as_json(results: list[Result]) -> str:
    rows = {
        result.row.title: {
            "warm_up_s": result.warm_ups,
            "samples_s": result.samples,
            "goals": [
                {"ours": v.goal.ours, "peer": v.peer, "ratio": v.ratio, "goal": v.goal.ratio}
                for v in result.verdicts()
            ],
        }
        for result in results
    }
    machine = {"platform": platform.platform(), "cores": os.cpu_count()}
    return json.dumps({"machine": machine, "versions": _versions(), "rows": rows}, indent=2)


def title(verdict: Verdict) -> str:
    """A suite with two of our contenders names them as "podslice, JAX"."""
    return verdict.title + verdict.goal.ours.removeprefix(OURS)


def ratio(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}x"


def _lines(result: Result) -> list[list[str]]:
    verdicts = result.verdicts()
    shown = {name for verdict in verdicts for name in (verdict.peer, verdict.goal.ours)}
    others = ", ".join(
        f"{name} {duration(median(samples))}"
        for name, samples in sorted(result.samples.items())
        if name not in shown
    )
    return [
        [
            title(verdict),
            str(len(verdict.ours)),
            spread(verdict.ours),
            f"{verdict.peer} {spread(verdict.theirs)}",
            f"**{ratio(verdict.ratio)}**",
            f"{verdict.goal.ratio:.3g}x",
            "yes" if verdict.holds else "no",
            others if verdict is verdicts[0] else "",
        ]
        for verdict in verdicts
    ] or [[result.row.title, "", "", "", "", "", "", others]]


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
