"""How every command reports progress and failure."""

import functools
import io
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ParamSpec

import typer

from cluster.comm.failure import LostError, TerminatedError, host_of
from cluster.core.errors import Error, InvalidArgumentError

FAILED = 1
WRONG_CALL = 2
INTERRUPTED = 130
TERMINATED = 143

_P = ParamSpec("_P")


def reporting_errors(command: Callable[_P, None]) -> Callable[_P, None]:
    """Turn the errors that a user can cure into a few lines and an exit status."""

    @functools.wraps(command)
    def reporting(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # Keep a piped log in order with stderr, and never fail over a letter it cannot encode.
            sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
        try:
            command(*args, **kwargs)
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
        except BrokenPipeError as error:
            if host_of(error) is None:
                raise  # the reader has had enough, and typer ends quietly
            raise _reported(error) from None
        except Exception as error:
            if not (isinstance(error, Error | OSError) or host_of(error) is not None):
                raise
            raise _reported(error) from None

    return reporting


def _reported(error: Exception) -> typer.Exit:
    from_program = host_of(error) is not None
    kind = f"{type(error).__name__}: " if from_program and type(error) is not LostError else ""
    say("\n".join([f"{kind}{error}", *getattr(error, "__notes__", ())]), label="error", color="red")
    if isinstance(error, TerminatedError):
        return typer.Exit(TERMINATED)
    is_wrong_call = isinstance(error, InvalidArgumentError) and not from_program
    return typer.Exit(WRONG_CALL if is_wrong_call else FAILED)


def say(message: str, *, label: str = "", color: str | None = None) -> None:
    """Write to stderr, so that stdout holds only the program's output. Text is never markup."""
    text = (typer.style(f"{label}: ", color, bold=True) if label else "") + message
    with suppress(OSError, ValueError):  # a SIGTERM that ends `tee` must not cost the last save
        typer.echo(text, err=True)


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning" if record.levelno >= logging.WARNING else ""
        say(self.format(record), label=label, color="yellow")


def show_progress(level: int = logging.INFO) -> None:
    """Print what the driver logs."""
    logger = logging.getLogger("podslice")
    logger.handlers = [_Progress()]
    logger.setLevel(level)
    logger.propagate = False


def printable(text: str) -> str:
    """Escapes what a terminal would act on, so that a name in a file is only ever text."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Gives a function of the bytes done and in all; None unless stderr is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
