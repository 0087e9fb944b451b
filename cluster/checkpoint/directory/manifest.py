"""`podslice.json`: the manifest of the checkpoints that podslice saved in a directory.

An entry holds a name and the digest of its index, so it stays true when the directory moves, and
stops being true when anyone else saves under that name. Entries are in the order of saving.
"""

import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field

from cluster.checkpoint.formats.bundle.names import index_file
from cluster.core.errors import NotFoundError
from cluster.storage.files import read_file_if_any, read_range, replace_file, storage_for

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
    metrics: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        types = tuple(map(type, (self.digest, self.shards, self.damaged, self.doomed)))
        if types != (str, int, bool, bool) or not 0 <= self.shards <= _MAX_SHARDS:
            raise ValueError("an entry is not valid")
        self.metrics = {name: float(value) for name, value in self.metrics.items()}


@dataclass(frozen=True, slots=True)
class Ranking:
    """What makes one checkpoint better than another."""

    metric: str
    mode: str = "min"

    def best_first(self, entries: Mapping[str, Entry]) -> list[str]:
        """Those that have a number for the metric. Of equals, the one saved later comes first."""
        values = {name: each.metrics.get(self.metric, math.nan) for name, each in entries.items()}
        ranked = [name for name in reversed(values) if not math.isnan(values[name])]
        return sorted(ranked, key=values.__getitem__, reverse=self.mode == "max")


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
    """The contents of `podslice.json`: the checkpoints that podslice wrote here."""

    entries: dict[str, Entry] = field(default_factory=dict)
    divergences: list[Divergence] | None = None  # None if no save has looked for NaNs
    ranking: Ranking | None = None  # that of the last save, for readers that name none

    @property
    def version(self) -> str:
        """It changes with every save, even one of the same step."""
        return next((f"{name} {each.digest}" for name, each in reversed(self.entries.items())), "")


def read_manifest(directory: str) -> Manifest:
    """Returns an empty manifest if the file is missing or corrupt."""
    path = os.path.join(directory, MANIFEST_FILE)
    if (content := read_file_if_any(path, _MAX_BYTES)) is None:
        return Manifest()
    try:
        stored = json.loads(content)
        entries, found = stored["checkpoints"].items(), stored.get("divergences")
        return Manifest(
            {name: Entry(**each) for name, each in entries if OWN_NAME.fullmatch(name)},
            None if found is None else [Divergence(**each) for each in found],
            Ranking(**ranking) if (ranking := stored.get("ranking")) else None,
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        log.warning("%s is damaged, so `keep` will leave the checkpoints saved so far", path)
        return Manifest()


def write_manifest(directory: str, manifest: Manifest) -> None:
    stored = asdict(manifest)
    stored = {"checkpoints": stored.pop("entries"), **stored}
    for entry in stored["checkpoints"].values():  # as text where JSON has no such number
        entry["metrics"] = {
            k: v if math.isfinite(v) else str(v) for k, v in entry["metrics"].items()
        }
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
