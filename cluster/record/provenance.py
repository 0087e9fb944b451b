"""The code that a job runs: versions of packages, and the git commit."""

import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

COMMIT_VARIABLE = "PODSLICE_COMMIT"  # a submitted job's folder comes without its .git
_PACKAGES = ("podslice", "ray", "numpy", "jax", "jaxlib", "libtpu", "flax", "optax", "torch")
_GIT_SECONDS = 5


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def commit_of(folder: Path) -> str | None:
    """It ends in -dirty if tracked files have changed."""
    if sent := os.environ.get(COMMIT_VARIABLE):
        return sent
    with suppress(OSError, subprocess.SubprocessError):
        commit = _git(folder, "rev-parse", "HEAD")
        changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
        return f"{commit}-dirty" if changes else commit
    return None


def _git(folder: Path, *arguments: str) -> str:
    done = subprocess.run(
        ["git", "--no-optional-locks", *arguments],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=_GIT_SECONDS,
    )
    return done.stdout.decode(errors="replace").strip()
