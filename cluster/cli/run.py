"""`podslice run`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.launch_file import File, Overrides, load_runnable, refuse_shadowing
from cluster.cli.reporting import show_progress

Address = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="The Ray head to join, or `local` for a private Ray. "
        "By default RAY_ADDRESS, else this machine's head, else a private Ray.",
    ),
]


def run(file: File, overrides: Overrides = None, address: Address = None) -> None:
    """Run a launch file's program on every host."""
    config = load_runnable(file, overrides or [])
    refuse_shadowing(Path.cwd())  # Ray puts the driver's folder on the workers' path
    show_progress()
    with unwinding_on_sigterm():
        from cluster.cli.live import watching
        from cluster.job.job import launch, paths_of
        from cluster.job.telemetry import Telemetry

        paths = paths_of(config)
        telemetry = Telemetry(config, paths, by_command=True)
        with watching(telemetry), launch(config, paths, telemetry, address, False) as job:
            job.run_program()


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that the job closes, but exit with its own status."""
    terminated = False

    def interrupt(*_: object) -> None:
        nonlocal terminated
        terminated = True
        raise KeyboardInterrupt  # Ray's waits would turn a SystemExit into status 1

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        if terminated:
            raise typer.Exit(128 + signal.SIGTERM) from None
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
