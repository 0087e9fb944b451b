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
from dataclasses import asdict, dataclass

from cluster.checkpoint.paths import index_file
from cluster.checkpoint.storage import read_file, read_range, replace_file, storage_for
from cluster.core.errors import NotFoundError

log = logging.getLogger("podslice")
LEDGER_FILE = "podslice.json"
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


def read_ledger(directory: str) -> dict[str, Entry]:
    """One that is missing or damaged proves nothing."""
    path = os.path.join(directory, LEDGER_FILE)
    if not storage_for(path).is_file(path):
        return {}
    try:
        stored = json.loads(read_file(path, _MAX_BYTES))["checkpoints"]
        return {name: Entry(**each) for name, each in stored.items() if OWN_NAME.fullmatch(name)}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        log.warning("%s is damaged, so `keep` will leave the checkpoints saved so far", path)
        return {}


def write_ledger(directory: str, entries: dict[str, Entry]) -> None:
    stored = {"checkpoints": {name: asdict(entry) for name, entry in entries.items()}}
    replace_file(os.path.join(directory, LEDGER_FILE), json.dumps(stored).encode())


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
