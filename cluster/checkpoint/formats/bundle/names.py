"""The names of a bundle's files."""

import re

from cluster.storage.files import temporary as temporary

_BUNDLE_FILE = re.compile(r"(.+)\.(?:index|data-\d{5,}-of-\d{5,})", re.DOTALL)


def index_file(prefix: str) -> str:
    return f"{prefix}.index"


def data_file(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{count:05d}"


def prefix_of(path: str) -> str | None:
    """The prefix, if `path` is named like an index or a data file."""
    match = _BUNDLE_FILE.fullmatch(path)
    return match[1] if match else None
