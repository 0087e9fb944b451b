"""Finds what a program has written to a working folder that Ray will delete."""

import os
from contextlib import suppress
from pathlib import Path

from cluster.record.events import FilesLeft
from cluster.runtime.paths import is_ray_copy

MOST_NAMED = 10


def files_left(folder: Path, since: float) -> FilesLeft | None:
    names = []
    for parent, folders, files in os.walk(folder) if is_ray_copy(str(folder)) else ():
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (Path(parent, name) for name in files):
            with suppress(OSError):
                if path.lstat().st_ctime >= since:
                    names.append(str(path.relative_to(folder)))
    return FilesLeft(sorted(names)[:MOST_NAMED], len(names)) if names else None
