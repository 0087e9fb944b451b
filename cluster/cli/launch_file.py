"""What `run` and `submit` share: their arguments, and the checks made before Ray is imported."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.core.errors import InvalidArgumentError

if TYPE_CHECKING:
    from cluster.config import JobConfig

File = Annotated[Path, typer.Argument(metavar="FILE", help="The launch file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Values that win over the file's: args.steps=5."),
]


def load_runnable(file: Path, overrides: list[str], *, runs_here: bool = True) -> "JobConfig":
    """A job that runs elsewhere is loaded again there, among the variables that count."""
    from cluster.config.loading import Draft

    config = Draft(file, overrides).check(require_variables=runs_here)
    if config.program is None:
        raise InvalidArgumentError(
            f"{file} names no program to run. Add a line such as `program: train.py:main`."
        )
    refuse_shadowing(config.folder)
    return config


def refuse_shadowing(folder: Path) -> None:
    """Check a folder that workers will search for modules before they find podslice's."""
    if (folder / "podslice.py").is_file() and (folder / "cluster" / "job").is_dir():
        return  # podslice's own source
    for package in ("cluster", "actors"):
        for module in (folder / f"{package}.py", folder / package / "__init__.py"):
            if module.is_file():
                found = module if module.parent == folder else module.parent
                raise InvalidArgumentError(
                    f"{found} hides podslice's own package `{package}`. Rename it."
                )
