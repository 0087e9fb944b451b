"""`podslice submit`."""

import os
import shlex
import sys
from typing import Annotated

import typer

from cluster.cli.launch_file import File, Overrides, load_runnable
from cluster.cli.reporting import INTERRUPTED, say, show_progress
from cluster.core.errors import InvalidArgumentError


def submit(
    file: File,
    overrides: Overrides = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Ray's job server, such as http://head:8265. "
            "By default RAY_API_SERVER_ADDRESS, else a URL in RAY_ADDRESS.",
        ),
    ] = None,
    wait: Annotated[
        bool, typer.Option(help="Show the log and exit with the job's status, or return at once.")
    ] = True,
) -> None:
    """Send a launch file and its folder to a Ray cluster, and run it there."""
    config = load_runnable(file, overrides or [], runs_here=False)
    url = address or _address_from_environment()
    show_progress()

    from cluster.job.submit import submit_job

    job = submit_job(config, file, overrides or [], url)
    target = shlex.join(["--address", job.url, job.id])
    hints = f"  follow it: ray job logs --follow {target}\n  stop it:   ray job stop {target}"
    try:
        print(job.id, flush=True)
        if not wait:
            say(f"Submitted.\n{hints}")
            return
        outcome = job.follow(sys.stdout)
    except KeyboardInterrupt:
        say(f"\nThe job is still running.\n{hints}")
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        error.add_note(f"The job may still be running.\n{hints}")
        raise
    if outcome.exit_status:
        say(f"job {job.id} {outcome.summary}", label="error", color="red")
        raise typer.Exit(outcome.exit_status)


def _address_from_environment() -> str:
    if url := os.environ.get("RAY_API_SERVER_ADDRESS"):
        return url
    if (url := os.environ.get("RAY_ADDRESS", "")).startswith(("http://", "https://")):
        return url
    raise InvalidArgumentError(
        "no job server to submit to. Give its URL, such as --address http://127.0.0.1:8265."
    )
