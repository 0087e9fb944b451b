"""The table of commands. Each imports what is heavy only when it runs."""

from collections.abc import Callable
from typing import Annotated

import typer

from cluster.cli.chaos import chaos
from cluster.cli.check import check
from cluster.cli.ckpt import ckpt
from cluster.cli.graph import graph
from cluster.cli.logs import logs
from cluster.cli.new import new
from cluster.cli.reporting import reporting_errors
from cluster.cli.run import run
from cluster.cli.show import show
from cluster.cli.status import status
from cluster.cli.submit import submit
from cluster.cli.topology import topology

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # usage errors quote what the user typed
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: list[Callable[..., None]] = [
    new,
    check,
    run,
    submit,
    chaos,
    status,
    show,
    logs,
    topology,
]
for command in _COMMANDS:
    app.command()(reporting_errors(command))
app.add_typer(ckpt)
app.add_typer(graph)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"podslice {version('podslice')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run one Python program on every host of a TPU slice or Ray cluster."""
