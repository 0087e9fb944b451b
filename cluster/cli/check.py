"""`podslice check`."""

import logging
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cluster.cli.launch_file import File, Overrides, refuse_shadowing
from cluster.cli.reporting import FAILED, printable, show_progress
from cluster.cli.run import Address, unwinding_on_sigterm
from cluster.core import wording
from cluster.core.credentials import without_credentials

if TYPE_CHECKING:
    from cluster.job.checking import CheckReport, HostReport
    from cluster.runtime.self_test import Timing

# In place of the file's, so that a verdict comes quickly. The command line overrides these too.
_TIMEOUTS = ("init_timeout=45", "hang_timeout=15", "heartbeat_timeout=10")
_COLUMNS = ("compute", "link", "all_reduce", "write", "restore")


def check(
    file: File,
    overrides: Overrides = None,
    address: Address = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Test a launch file's hosts, devices, network and storage, without running its program."""
    from cluster.config import load_config

    config = load_config(file, [*_TIMEOUTS, *(overrides or [])])
    for folder in (config.folder, Path.cwd()):
        refuse_shadowing(folder)
    show_progress(logging.WARNING)
    with unwinding_on_sigterm():
        from cluster.job import checking

        report = checking.check(config, address)
    print(dumps(_as_json(report), indent=2) if json else "\n".join(map(printable, _lines(report))))
    if report.problems:
        raise typer.Exit(FAILED)


def _as_json(report: "CheckReport") -> dict[str, Any]:
    def host(index: int, own: "HostReport") -> dict[str, Any]:
        tests = {
            name: {"verified": bool(t.is_right), "seconds": t.seconds, "rate": t.size / t.seconds}
            for name, t in own.timings.items()
        }
        found = own.inventory._asdict()
        return {
            "host": index,
            "slice": own.slice,
            **found,
            "devices_asked": report.devices_asked,
            **tests,
        }

    return {
        "name": report.name,
        "ok": not report.problems,
        "problems": list(map(without_credentials, report.problems)),
        "seconds": report.seconds,
        "directory": report.directory and without_credentials(report.directory),
        "driver_versions": report.driver_versions,
        "hosts": [host(*each) for each in enumerate(report.hosts)],
    }


def _lines(report: "CheckReport") -> list[str]:
    lines = [*_table(report), ""] if report.hosts else []
    lines.append(f"driver: {_versions(report.driver_versions)}")
    odd = {
        index: _versions(dict(host.inventory.versions.items() - report.driver_versions.items()))
        for index, host in enumerate(report.hosts)
    }
    lines += wording.by_host({i: t for i, t in odd.items() if t}, "{hosts}: {text}").splitlines()
    where = report.directory or "not tested, since the file has no checkpoints.directory"
    lines.append(f"storage: {without_credentials(where)}")
    lines += [
        line
        for each in report.problems
        for line in without_credentials(f"problem: {each}").splitlines()
    ]
    took = wording.duration(report.seconds)
    if report.problems:
        return [*lines, f"FAILED in {took}, with {wording.count(len(report.problems), 'problem')}."]
    return [*lines, f"Passed in {took}: every result was verified, and no host is slow."]


def _table(report: "CheckReport") -> list[str]:
    tests = [name for name in _COLUMNS if name in report.hosts[0].timings]
    rows = [["host", "slice", "machine", "devices", *(name.replace("_", "-") for name in tests)]]
    for index, host in enumerate(report.hosts):
        machine, _, devices, kind = host.inventory
        found = "?" if devices is None else f"{devices} of {report.devices_asked} {kind}"
        rates = (_rate(name, host.timings[name]) for name in tests)
        rows.append([str(index), str(host.slice), machine, found, *rates])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _rate(name: str, timing: "Timing") -> str:
    if not timing.is_right:
        return "WRONG"
    rate = timing.size / timing.seconds
    return f"{rate / 1e9:,.1f} GFLOP/s" if name == "compute" else f"{wording.byte_size(rate)}/s"


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
