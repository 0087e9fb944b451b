"""Tells a directory that nodes share from one that only has the same path on each.

A wrong "no", as from a network file system that has cached an absence, only costs speed.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Sequence
from contextlib import closing, suppress

from cluster.checkpoint.formats.bundle.names import prefix_of
from cluster.core.errors import Error
from cluster.storage.files import DISK, read_range, storage_for

_NAME = re.compile(r"\.podslice-probe-[0-9a-f]{32}")
_SAMPLE_BYTES = 64 << 10
_SAMPLES = 16


def place(directory: str) -> str | None:
    """A new, empty file whose name holds a random token. None where none can be written."""
    with suppress(Error):  # what a crash left; if another job still needs it, that job streams
        for name in filter(_NAME.fullmatch, storage_for(directory).names_in(directory)):
            remove(os.path.join(directory, name))
    probe = os.path.join(directory, f".podslice-probe-{secrets.token_hex(16)}")
    return probe if _touch(probe) else None


def remove(probe: str) -> None:
    storage_for(probe).discard(probe)


def is_seen(probe: str) -> bool:
    try:
        return storage_for(probe).is_file(probe)
    except Error:
        return False


def answer(probe: str, host: int) -> None:
    """Seeing is not enough to save: a mount may be read-only, or an overlay that keeps writes."""
    if is_seen(probe):
        _touch(f"{probe}-{host}")


def unanswered(probe: str | None, hosts: int) -> list[int]:
    """The hosts whose answers have not appeared. It removes the probe and the others' answers."""
    if probe is None:
        return list(range(hosts))
    missing = [host for host in range(hosts) if not is_seen(f"{probe}-{host}")]
    for file in (probe, *(f"{probe}-{host}" for host in range(hosts))):
        remove(file)
    return missing


def _touch(path: str) -> bool:
    try:
        DISK.create_empty(path)
    except Error:
        return False
    return True


def fingerprint(files: Sequence[str]) -> bytes:
    """Covers sizes, a bundle's index, and samples of the formats that have none."""
    digest = hashlib.blake2b(digest_size=16)
    for file in files:
        with closing(storage_for(file).open(file)) as source:
            digest.update(source.size.to_bytes(8))
            if file.endswith(".index"):
                step = _SAMPLE_BYTES
            elif prefix_of(file) is None:
                step = max(_SAMPLE_BYTES, source.size // _SAMPLES)
            else:
                continue
            for start in range(0, source.size, step):
                digest.update(read_range(source, start, min(_SAMPLE_BYTES, source.size - start)))
    return digest.digest()
