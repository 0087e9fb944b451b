"""A job's default name, and where a default is not enough."""

import os
import re
from pathlib import Path

from cluster.core import ray_internals

GENERIC_STEMS = ("job", "config")
FALLBACK_NAME = "job"

_URL = re.compile(r"(?!file:|local:)[a-z][a-z0-9+.-]*://", re.IGNORECASE)


def default_name(file: Path, folder: Path) -> str:
    name = folder.name if file.stem in GENERIC_STEMS else file.stem
    # Ray names its copy of a folder by content, so that name changes with every edit.
    return FALLBACK_NAME if name.startswith(ray_internals.PACKAGE_PREFIX) else name


def is_ray_copy(folder: Path) -> bool:
    """Whether `folder` is in the temporary copy of the code that a Ray job runs in."""
    return ray_internals.inside_code_copy(str(folder)) is not None


def is_relative(path: str) -> bool:
    local = re.sub(r"(?i)\A(?:file|local)://", "", path)
    return not _URL.match(path) and not os.path.isabs(os.path.expanduser(local))


def needs_name(path: object, default: str) -> str:
    """The message for a relative checkpoint path in a Ray job that has no name."""
    return (
        f"this Ray job has no `name`, so {path} would go under ~/podslice_results/{default}, "
        f"with the checkpoints of every other job that is called {default!r} by default. "
        "Give the job a name of its own, as in `name: my-model`, or use an absolute path or a "
        f"URL. To resume from what is there already, write `name: {default}`"
    )
