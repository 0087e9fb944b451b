"""`podslice logs`."""

import sys
import time
from typing import Annotated

import typer

from cluster.cli.reporting import say
from cluster.core import wording
from cluster.core.errors import InvalidArgumentError

RUN_HELP = "A run's record, or a checkpoint directory that holds one. It may be a URL."
_DISK_SECONDS, _STORE_SECONDS = 0.2, 2.0


def logs(
    run: Annotated[str, typer.Argument(metavar="RUN", help=RUN_HELP)],
    host: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Only this host's log.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing until the job ends.")
    ] = False,
) -> None:
    """Print what a run's hosts have printed, host by host."""
    from cluster.record import events
    from cluster.record.reading import LogReader, Record
    from cluster.storage.files import is_url

    record = Record(run)
    reader, has_printed = LogReader(record), False
    if host is not None and host not in reader.hosts():
        ready = (each for each in record.events() if isinstance(each, events.AttemptReady))
        count = max((len(each.hosts) for each in ready), default=0)
        if 0 < count <= host:
            had = wording.numbered("host", range(count))
            raise InvalidArgumentError(f"{run} has no host {host}: its jobs have had {had}")
    while True:
        is_last = not follow or record.status() != "running"
        for each, lines in reader.new_lines(reader.hosts() if host is None else [host]):
            prefix, has_printed = f"[host {each}] " if host is None else "", True
            sys.stdout.write("".join(f"{prefix}{line}\n" for line in lines))
        if is_last:
            break
        time.sleep(_STORE_SECONDS if is_url(record.folder) else _DISK_SECONDS)
    if not has_printed:
        say(f"{'No host has' if host is None else f'Host {host} has not'} printed anything.")
