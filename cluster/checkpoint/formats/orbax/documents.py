"""Orbax's JSON files, and the file names that they give."""

import json
import os
import re
from typing import Any

from cluster.checkpoint.pieces.data_in import blame, damaged, too_large
from cluster.core.errors import Error
from cluster.storage.files import read_file

MAX_BYTES = 100_000_000  # of one file; a tree of 100,000 leaves takes about half


def read_document(path: str) -> bytes:
    try:
        return read_file(path, MAX_BYTES)
    except Error as error:
        blame(error, path)
        raise


def parse(text: bytes, path: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its JSON does not parse ({error})") from None
    except MemoryError:
        raise too_large(f"the JSON of {path}") from None


def read_object(path: str) -> dict[str, Any]:
    if not isinstance(parsed := parse(read_document(path), path), dict):
        raise damaged(path, "its JSON is not an object")
    return parsed


def within(folder: str, relative: str) -> str:
    """The path of a file that the checkpoint in `folder` names, which may not lead out of it."""
    if not re.search("[\0\ud800-\udfff]", relative):
        parts = relative.encode().split(b"/")
        if not {b"", b".", b".."}.intersection(parts) and max(map(len, parts)) < 256:
            return os.path.join(folder, relative)
    raise damaged(folder, f"it names {relative[:300]!r}, which is not a file in it")
