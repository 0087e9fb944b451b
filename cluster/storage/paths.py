"""Users' paths, made absolute and checked."""

import os
from pathlib import Path
from typing import TypeAlias

from cluster.core import ray_internals
from cluster.core.errors import InvalidArgumentError
from cluster.storage.base import Files
from cluster.storage.files import URL, is_url, storage_for
from cluster.storage.mounts import check_savable, mount_of
from cluster.storage.posix import LocalDisk

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(value: PathLike) -> str:
    """An absolute path, which keeps its meaning in other processes. Only a first ~ is special."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise InvalidArgumentError(f"{value!r} is not a path: give one such as 'runs/ckpt-1'")
    if url := URL.match(path):
        if url[0].lower() not in ("file://", "local://"):
            return _as_url(url[0].lower(), path[url.end() :])
        path = path[url.end() :]
    path = os.path.expanduser(path)
    if os.path.isabs(path):
        return path
    names_directory = os.path.basename(path) in ("", ".")
    return str(Path(path).absolute()) + (os.sep if names_directory else "")


def _as_url(scheme: str, rest: str) -> str:
    # Stores, and the clients in front of them, disagree on what such names mean.
    if "//" in rest or {".", ".."} & set(rest.split("/")) or not rest.strip("/"):
        raise InvalidArgumentError(
            f"{scheme}{rest} has an empty name, `.` or `..` in it: "
            f"spell it out, as in {scheme}bucket/runs/ckpt-1"
        )
    return scheme + rest + ("" if "/" in rest else "/")  # BUCKET.index would be another bucket


def as_destination(value: PathLike) -> str:
    """A prefix to save under."""
    prefix = as_path(value)
    directory, name = os.path.split(prefix)
    if name in ("", ".", ".."):
        raise InvalidArgumentError(
            f"{prefix} names a directory, not a prefix: try {os.path.join(prefix, 'ckpt')}"
        )
    if ray_internals.inside_code_copy(storage_for(prefix).canonical(directory)) is not None:
        raise InvalidArgumentError(
            f"{prefix} is inside a Ray job's working directory, which Ray deletes: "
            "save to an absolute path outside it, such as one under your home directory"
        )
    if not is_url(prefix):
        check_savable(prefix)
    return prefix


def files_to_write(path: str) -> Files:
    """What makes the data files at or beside `path`. On a mounted bucket each goes in order."""
    if is_url(path):
        return storage_for(path)
    return LocalDisk(takes_any_order=not mount_of(path).is_fuse)
