"""Finds what a program has written to a working folder that Ray will delete."""

import os
from contextlib import suppress
from pathlib import Path

from cluster.core import ray_internals
from cluster.record.events import FilesLeft

MOST_NAMED = 10


def files_left(folder: Path, original: Path, since: float) -> FilesLeft | None:
    """`folder` is this host's copy of the driver's `original`, or that itself."""
    if folder == original and ray_internals.inside_code_copy(str(folder)) is None:
        return None
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (Path(parent, name) for name in files):
            with suppress(OSError):
                if path.lstat().st_ctime >= since:
                    names.append(str(path.relative_to(folder)))
    return FilesLeft(sorted(names)[:MOST_NAMED], len(names)) if names else None
