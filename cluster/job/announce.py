"""What the driver logs of a job: what it has come up on, and its events."""

import logging

from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.topology import Topology, describe, parse_slice
from cluster.eager.threads import Threads
from cluster.record import events
from cluster.record.stragglers import slowness

log = logging.getLogger("podslice")
_MOST_FILES_NAMED = 10


def announce(config: JobConfig, topology: Topology, threads: set[Threads]) -> None:
    kind = "virtual" if config.platform == "cpu" else config.platform.upper()
    hosts = wording.count(config.host_count, f"{kind} host")
    where = f"{hosts} of {wording.count(config.local_device_count, 'device')}"
    if config.slice:
        where = f"the {kind} slice {config.slice} ({describe(topology)})"
    if config.slice_count > 1:
        each = describe(parse_slice(str(config.slice)))
        where = f"{config.slice_count} {kind} slices {config.slice} (each {each})"
    axes = ", ".join(f"{axis}={size}" for axis, size in config.mesh_axes.items())
    backend = " under JAX" if config.backend == "jax" else ""
    log.info("%s is up%s on %s, with the mesh %s", config.name, backend, where, axes)
    if not backend:
        log.info("each host has %s", ", or ".join(sorted(map(str, threads))))


class Announcer:
    """The listener that speaks for the console, through the logger `podslice`."""

    def __init__(self) -> None:
        self._left: dict[str, None] = {}
        self._most_left = 0

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Logged(level, text, _, host):
                log.log(level, "%s%s", f"[host {host}] " if host else "", text)
            case events.Preempted(kind, reason) if kind != "driver_sigterm":
                log.warning("%s: should_stop() is now true", reason)
            case events.Restarted(cause, details, number, allowed):
                what = f"restart {number} of {allowed}"
                if number is None:
                    what = "moving to other nodes, which uses no restart"
                again = "The new hosts have no variables; the program runs again"
                log.warning("%s", f"{what}: {cause}. {again}\n{details}".rstrip())
            case events.Grew(hosts, step):
                log.info("growing to %d hosts, from the snapshot of step %d", hosts, step)
            case events.SlowHost():
                log.warning("%s", slowness(event))
            case events.FilesLeft(names, count):
                self._left |= dict.fromkeys(names)
                self._most_left = max(self._most_left, count, len(self._left))
            case events.JobEnded() if self._left:
                names = list(self._left)[:_MOST_FILES_NAMED]
                more = self._most_left - len(names)
                log.warning(
                    "Ray deletes this job's working folder, and with it what the program wrote "
                    "there: %s%s. To keep files, write them under worker.output_dir",
                    wording.some(names, len(names)),
                    f" and {more:,} more" if more else "",
                )
