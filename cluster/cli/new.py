"""`podslice new`."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from cluster.core.errors import InvalidArgumentError

_STARTER = Path(__file__).with_name("starter")
_FILES = ("job.yaml", "train.py")


def new(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to make or add to.")],
) -> None:
    """Write a starter launch file and program."""
    from cluster.config.values import folder_safe

    for name in _FILES:
        if os.path.lexists(directory / name):
            raise InvalidArgumentError(
                f"{directory / name} exists, and nothing was written. Choose another folder."
            )
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise InvalidArgumentError(
            f"{directory} cannot be a folder: a file is in the way."
        ) from None
    job_name = json.dumps(folder_safe(directory.resolve().name), ensure_ascii=False)
    for name in _FILES:
        text = (_STARTER / f"{name}.txt").read_text("utf-8").replace("$NAME", job_name)
        with open(directory / name, "x", encoding="utf-8") as file:
            file.write(text)
    print(f"Wrote {' and '.join(_FILES)} in {directory}. Run it with:")
    print(f"  podslice run {shlex.quote(str(directory / _FILES[0]))}")
