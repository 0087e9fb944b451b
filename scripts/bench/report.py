"""From samples to medians and ratios, as data and as a Markdown table."""

import os
import platform
from contextlib import suppress
from importlib import metadata
from statistics import median
from typing import Any, TypeAlias

from bench.contenders import CONTENDERS
from bench.workload import Workload

Samples: TypeAlias = dict[str, dict[str, list[float]]]  # seconds by row, contender and round


def summarize(workload: Workload, samples: Samples, warm_ups: int, rounds: int) -> dict[str, Any]:
    return {
        "workload": {
            "name": workload.title,
            "tensors": len(workload.shapes),
            "bytes": workload.size,
        },
        "machine": {"platform": platform.platform(), "cores": os.cpu_count()},
        "versions": _versions(),
        "warm_ups": warm_ups,
        "rounds": rounds,
        "rows": {row: _row(times, warm_ups) for row, times in samples.items()},
    }


def markdown(summary: dict[str, Any]) -> str:
    workload, rows = summary["workload"], summary["rows"]
    names = [name for name in CONTENDERS if any(name in row for row in rows.values())]
    table = [["Work", *names], ["---"] * (len(names) + 1)]
    table += [[title, *(_cell(row.get(name)) for name in names)] for title, row in rows.items()]
    return "\n".join(
        [
            f"{workload['name']}: {workload['tensors']} tensors, {workload['bytes'] / 1e6:.0f} MB. "
            f"Median ms (least-most) of {summary['rounds']} rounds; "
            "a ratio above 1x means that podslice is faster.",
            "",
            *(f"| {' | '.join(cells)} |" for cells in table),
            "",
            ", ".join(f"{package} {version}" for package, version in summary["versions"].items()),
        ]
    )


def _row(times: dict[str, list[float]], warm_ups: int) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, seconds in times.items():
        timed = seconds[warm_ups:]
        row[name] = {
            "median_s": median(timed),
            "min_s": min(timed),
            "max_s": max(timed),
            "samples_s": timed,
            "warm_up_s": seconds[:warm_ups],
        }
    if "podslice" in row:
        for name in row.keys() - {"podslice"}:
            row[name]["ratio_to_podslice"] = row[name]["median_s"] / row["podslice"]["median_s"]
    return row


def _cell(result: dict[str, Any] | None) -> str:
    if result is None:
        return ""
    middle, least, most = (f"{result[key] * 1e3:.0f}" for key in ("median_s", "min_s", "max_s"))
    ratio = result.get("ratio_to_podslice")
    return f"{middle} ({least}-{most})" + (f", {ratio:.2f}x" if ratio else "")


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for entry in CONTENDERS.values():
        for package in entry.packages:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
    return versions
