"""`podslice run`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.launch_file import File, Overrides, load_runnable, refuse_shadowing
from cluster.cli.reporting import show_progress


def run(
    file: File,
    overrides: Overrides = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="The Ray head to join, or `local` for a private Ray. "
            "By default RAY_ADDRESS, else this machine's head, else a private Ray.",
        ),
    ] = None,
) -> None:
    """Run a launch file's program on every host."""
    config = load_runnable(file, overrides or [])
    refuse_shadowing(Path.cwd())  # Ray puts the driver's folder on the workers' path
    show_progress()
    # Unwind, so that saves under way finish and the hosts are freed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    from cluster.job import start

    with start(config, address=address) as job:
        job.run_program()
