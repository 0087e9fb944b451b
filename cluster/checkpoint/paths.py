"""Users' paths, and the names of a bundle's files."""

import os
import re
from pathlib import Path
from typing import TypeAlias

from cluster.checkpoint.storage import MOUNTS, storage_for
from cluster.core.errors import InvalidArgumentError, UnimplementedError

PathLike: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_BUNDLE_FILE = re.compile(r"(.+)\.(?:index|data-\d{5,}-of-\d{5,})", re.DOTALL)
_RAY_WORKING_DIRECTORY = "/runtime_resources/working_dir_files/"


def as_path(value: PathLike) -> str:
    """An absolute path, which keeps its meaning in other processes. No character is special."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise InvalidArgumentError(f"{value!r} is not a path: give one such as 'runs/ckpt-1'")
    if path.startswith(tuple(MOUNTS)):
        return path
    if _URL.match(path):
        raise UnimplementedError(f"{path} is a URL: give a path on a mounted file system")
    if os.path.isabs(path):
        return path
    names_directory = os.path.basename(path) in ("", ".")
    return str(Path(path).absolute()) + (os.sep if names_directory else "")


def as_destination(value: PathLike) -> str:
    """A prefix to save under."""
    prefix = as_path(value)
    directory, name = os.path.split(prefix)
    if name in ("", ".", ".."):
        raise InvalidArgumentError(
            f"{prefix} names a directory, not a prefix: try {os.path.join(prefix, 'ckpt')}"
        )
    if _RAY_WORKING_DIRECTORY in storage_for(prefix).canonical(directory) + "/":
        raise InvalidArgumentError(
            f"{prefix} is inside a Ray job's working directory, which Ray deletes: "
            "save to an absolute path outside it, such as one under your home directory"
        )
    return prefix


def index_file(prefix: str) -> str:
    return f"{prefix}.index"


def data_file(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{count:05d}"


def prefix_of(path: str) -> str | None:
    """The prefix, if `path` is named like an index or a data file."""
    match = _BUNDLE_FILE.fullmatch(path)
    return match[1] if match else None


def temporary(path: str) -> str:
    return f"{path}.podslice-tmp-{os.urandom(6).hex()}"
