"""Starts a launch file's hosts, has each test itself, and judges them against each other."""

import os
import secrets
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster.comm.failure import LostError, host_of
from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.errors import DeadlineExceededError, Error
from cluster.job.job import Job, launch, paths_of
from cluster.job.telemetry import Telemetry
from cluster.record import provenance
from cluster.runtime import self_test
from cluster.runtime.self_test import Inventory, Timing
from cluster.storage.files import is_url

# A host is slow if it takes this many times as long as its peers, and this much longer.
SLOW_FACTOR, SLOW_SECONDS = 3.0, 0.25
# The tests in which a host waits for no slower one, and what they try.
_OWN_TESTS = {"compute": "its devices", "link": "its network", "write": "its writes to storage"}


@dataclass(slots=True)
class HostReport:
    slice: int
    inventory: Inventory
    timings: dict[str, Timing] = field(default_factory=dict)


@dataclass(slots=True)
class CheckReport:
    """`problems` is empty if the job is fit to run."""

    name: str
    devices_asked: int  # of each host
    directory: str | None
    driver_versions: dict[str, str] = field(default_factory=provenance.versions)
    hosts: list[HostReport] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    seconds: float = 0.0


def check(config: JobConfig, address: str | None = None, in_process: bool = False) -> CheckReport:
    started, paths = time.monotonic(), paths_of(config)
    directory = paths.for_saving(config.checkpoints.directory) if config.checkpoints else None
    report = CheckReport(config.name, config.local_device_count, directory)
    # With no directory and no output, a job keeps no record and takes no lease.
    quiet: dict[str, Any] = {"checkpoints": None, "output": None, "restarts": 0}
    quiet["env"] = config.env | {"JAX_ENABLE_COMPILATION_CACHE": "false"}

    def start(**keys: Any) -> Job:
        bare = config.model_copy(update=quiet | keys)
        return launch(bare, paths, Telemetry(bare, paths), address, in_process)

    with _scratch(directory) as scratch:
        try:
            job = start()
        except Error as error:
            report.problems.append(f"the hosts did not start: {error}")
            if config.backend == "jax" and not isinstance(error, DeadlineExceededError):
                with suppress(Error), start(backend="numpy") as job:  # versions may be the cause
                    report.hosts = _hosts(job, self_test.identify)
        else:
            with job, suppress(LostError):
                _run_tests(job, report, scratch)
    report.problems += judge(report.hosts, report.driver_versions)
    report.seconds = time.monotonic() - started
    return report


def _hosts(job: Job, describe: Callable[..., Inventory]) -> list[HostReport]:
    found = enumerate(job.run(describe))
    return [HostReport(host // job.config.hosts_per_slice, each) for host, each in found]


def _run_tests(job: Job, report: CheckReport, scratch: str | None) -> None:
    with _noting("the inventory", report):
        report.hosts = _hosts(job, self_test.inventory)
    tests = {
        "compute": self_test.compute,
        "link": self_test.link,
        "all_reduce": self_test.all_reduce,
    }
    if job.config.host_count == 1:
        del tests["link"]
    for name, test in tests.items() if report.hosts else ():
        with _noting(f"the {name} test", report):
            for host, timing in zip(report.hosts, job.run(test), strict=True):
                host.timings[name] = timing
    if scratch is not None and report.hosts:
        try:
            with _noting("the save and restore", report):
                outcomes = job.run(self_test.storage, scratch)
                for host, (write, restore) in zip(report.hosts, outcomes, strict=True):
                    host.timings |= {"write": write, "restore": restore}
        finally:
            with suppress(Error):
                job.run(self_test.remove_on_first, scratch)


@contextmanager
def _noting(what: str, report: CheckReport) -> Iterator[None]:
    """A failure is a problem of the report. Only a lost host ends the tests."""
    try:
        yield
    except Exception as error:
        host = host_of(error)
        if host is None and not isinstance(error, Error):
            raise
        is_named = host is None or isinstance(error, LostError)
        report.problems.append(f"{what} failed{'' if is_named else f' on host {host}'}: {error}")
        if isinstance(error, LostError):
            raise


@contextmanager
def _scratch(directory: str | None) -> Iterator[str | None]:
    """A new folder in `directory`. It goes again, with any folders that were made to hold it."""
    if directory is None:
        yield None
        return
    folder = os.path.join(directory, f".podslice-check-{secrets.token_hex(8)}")
    made = [] if is_url(folder) else [p for p in Path(folder).parents if not os.path.lexists(p)]
    try:
        yield folder
    finally:
        if not is_url(folder):
            shutil.rmtree(folder, ignore_errors=True)
        for parent in made:
            with suppress(OSError):
                parent.rmdir()


def judge(hosts: Sequence[HostReport], driver_versions: Mapping[str, str]) -> list[str]:
    return [*_odd_versions(hosts, driver_versions), *_wrong_results(hosts), *_slow_hosts(hosts)]


def _odd_versions(hosts: Sequence[HostReport], driver: Mapping[str, str]) -> Iterator[str]:
    """The driver need not have the accelerator's packages, and ships podslice itself."""
    packages = {name for host in hosts for name in host.inventory.versions} - {"podslice"}
    for name in sorted(packages):
        found = [host.inventory.versions.get(name, "none") for host in hosts]
        usual = max(Counter(found).items(), key=lambda each: (each[1], each[0] == driver.get(name)))
        for version in sorted(set(found) - {usual[0]}):
            odd = wording.numbered("host", (at for at, own in enumerate(found) if own == version))
            yield (
                f"{name} is {version} on {odd}, and {usual[0]} on "
                f"{wording.count(usual[1], 'other')}: install one version everywhere"
            )


def _wrong_results(hosts: Sequence[HostReport]) -> Iterator[str]:
    wrong: dict[str, list[int]] = {}
    for index, host in enumerate(hosts):
        for name, timing in host.timings.items():
            if not timing.is_right:
                wrong.setdefault(name, []).append(index)
    for name, indices in wrong.items():
        yield (
            f"the {name} test gave wrong numbers on {wording.numbered('host', indices)}: "
            "do not train on this hardware"
        )


def _slow_hosts(hosts: Sequence[HostReport]) -> Iterator[str]:
    for name, what in _OWN_TESTS.items():
        times = {
            at: host.timings[name].seconds for at, host in enumerate(hosts) if name in host.timings
        }
        usual = statistics.median_low(times.values()) if times else 0
        for index, seconds in times.items():
            if seconds > max(SLOW_FACTOR * usual, usual + SLOW_SECONDS):
                yield (
                    f"host {index} ({hosts[index].inventory.machine}) is slow: the test of {what} "
                    f"took {wording.duration(seconds)}, against {wording.duration(usual)} on its "
                    "peers. Look for other load on its node, or replace the node"
                )
