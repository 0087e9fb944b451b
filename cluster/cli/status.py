"""`podslice status`."""

import os
from json import dumps, loads
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.cli.reporting import printable

if TYPE_CHECKING:
    from cluster.record.status import Status


def status(
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="The Ray head to ask. By default RAY_ADDRESS, else the drivers on this machine.",
        ),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each running job's attempt, hosts, last checkpoint and whom it waits for."""
    from cluster.job.status import encode, on_cluster, on_this_machine

    address = address or os.environ.get("RAY_ADDRESS")
    jobs = on_this_machine() if address in (None, "", "local") else on_cluster(str(address))
    jobs.sort(key=lambda job: job.id)
    if json:
        print(dumps([loads(encode(job)) for job in jobs], indent=2))
    elif jobs:
        print("\n\n".join("\n".join(map(printable, _lines(job))) for job in jobs))
    elif address:
        print(f"No job is running on {address}.")
    else:
        print("No job's driver runs on this machine. For a cluster, give --address HOST:PORT.")


def _lines(job: "Status") -> list[str]:
    from cluster.cli.run_text import progress

    has_slices = any(host.slice for host in job.hosts)
    return [
        f"{job.name}: {job.state}, attempt {job.attempt} (driver process {job.driver_pid})",
        *([f"  {progress(job)}"] if job.step is not None else []),
        *(
            f"  {f'slice {host.slice}, ' if has_slices else ''}host {host.index}: "
            f"process {host.pid} on {host.address} "
            f"(node {host.node[:8]}, {host.platform})"
            for host in job.hosts
        ),
        f"  last checkpoint: {job.last_checkpoint or 'none yet'}",
        f"  waiting for: {job.waiting_for or 'nobody'}",
        *(f"  restart {number}: {cause}" for number, cause in enumerate(job.restarts, 1)),
        *([f"  record: {job.record}"] if job.record else []),
    ]
