"""`podslice.json`: the proof of which checkpoints in a directory podslice saved there.

An entry holds a name and the digest of its index, so it stays true when the directory moves, and
stops being true when anyone else saves under that name. Entries are in the order of saving.
"""

import hashlib
import json
import logging
import os
import re
from contextlib import closing
from dataclasses import asdict, dataclass, field

from cluster.checkpoint.formats.bundle.names import index_file
from cluster.core.errors import NotFoundError
from cluster.storage.files import read_file, read_range, replace_file, storage_for

log = logging.getLogger("podslice")
MANIFEST_FILE = "podslice.json"
OWN_NAME = re.compile(r"ckpt-(?:0|[1-9][0-9]*)")
_MAX_BYTES = 256 << 20
_CHUNK_BYTES = 8 << 20
_MAX_SHARDS = 1_000_000


@dataclass(slots=True)
class Entry:
    digest: str
    shards: int
    damaged: bool = False  # a restore found it so
    doomed: bool = False  # its removal has begun, so data files may outlive the index

    def __post_init__(self) -> None:
        types = tuple(map(type, (self.digest, self.shards, self.damaged, self.doomed)))
        if types != (str, int, bool, bool) or not 0 <= self.shards <= _MAX_SHARDS:
            raise ValueError("an entry is not valid")


@dataclass(slots=True)
class Divergence:
    """Tensors that have held NaNs ever since one save."""

    tensors: list[str]
    before: list[str]  # the checkpoints to keep for that; none if they never were without NaNs

    def __post_init__(self) -> None:
        if not all(type(name) is str for name in (*self.tensors, *self.before)):
            raise ValueError("a divergence is not valid")


@dataclass(slots=True)
class Manifest:
    entries: dict[str, Entry] = field(default_factory=dict)
    divergences: list[Divergence] | None = None  # None if no save has looked for NaNs


def read_manifest(directory: str) -> Manifest:
    """Returns an empty manifest if the file is missing or corrupt."""
    path = os.path.join(directory, MANIFEST_FILE)
    if not storage_for(path).is_file(path):
        return Manifest()
    try:
        stored = json.loads(read_file(path, _MAX_BYTES))
        entries, found = stored["checkpoints"].items(), stored.get("divergences")
        return Manifest(
            {name: Entry(**each) for name, each in entries if OWN_NAME.fullmatch(name)},
            None if found is None else [Divergence(**each) for each in found],
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        log.warning("%s is damaged, so `keep` will leave the checkpoints saved so far", path)
        return Manifest()


def write_manifest(directory: str, manifest: Manifest) -> None:
    stored = asdict(manifest)
    stored = {"checkpoints": stored.pop("entries"), **stored}
    replace_file(os.path.join(directory, MANIFEST_FILE), json.dumps(stored).encode())


def digest_of(prefix: str) -> str | None:
    """Of the index, which holds the checksum of every tensor. None if there is no index."""
    digest = hashlib.sha256()
    try:
        with closing(storage_for(prefix).open(index_file(prefix))) as source:
            for offset in range(0, source.size, _CHUNK_BYTES):
                digest.update(read_range(source, offset, min(_CHUNK_BYTES, source.size - offset)))
    except NotFoundError:
        return None
    return digest.hexdigest()
