"""Says what a job has come up on."""

import logging

from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.topology import Topology, describe
from cluster.eager.threads import Threads

log = logging.getLogger("podslice")


def announce(config: JobConfig, topology: Topology, threads: set[Threads]) -> None:
    kind = "virtual" if config.platform == "cpu" else config.platform.upper()
    hosts = wording.count(config.host_count, f"{kind} host")
    where = f"{hosts} of {wording.count(config.local_device_count, 'device')}"
    if config.slice:
        where = f"the {kind} slice {config.slice} ({describe(topology)})"
    axes = ", ".join(f"{axis}={size}" for axis, size in config.mesh_axes.items())
    backend = " under JAX" if config.backend == "jax" else ""
    log.info("%s is up%s on %s, with the mesh %s", config.name, backend, where, axes)
    if not backend:
        log.info("each host has %s", ", or ".join(sorted(map(str, threads))))
