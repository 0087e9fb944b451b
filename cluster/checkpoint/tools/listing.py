"""What a checkpoint holds, by its index alone, and how work on its bytes reports progress."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from cluster.checkpoint.formats.safetensors.reader import INDEX_SUFFIX, SUFFIX
from cluster.checkpoint.reader import Reader, TensorInfo, bytes_of
from cluster.core import errors
from cluster.storage.files import storage_for

# Faults of one tensor, after which the others are still worth a look. An outage is not one.
FAULTS = (errors.DataLossError, errors.NotFoundError, errors.UnimplementedError)
Progress: TypeAlias = Callable[[int, int], None]  # bytes done, and bytes in all

_V1_SHARD = re.compile(r"(?<!\.data)-\d{5}(-of-\d{5})$")
_SAFETENSORS_SHARD = re.compile(r"-\d+-of-\d+\.safetensors$")


@dataclass(frozen=True, slots=True)
class Listing:
    tensors: dict[str, TensorInfo]
    unreadable: dict[str, errors.Error]


def list_tensors(reader: Reader, names: Iterable[str] | None = None) -> Listing:
    listing = Listing({}, {})
    for name in reader.keys() if names is None else names:
        try:
            listing.tensors[name] = reader.info(name)
        except FAULTS as error:
            listing.unreadable[name] = error.with_traceback(None)
    return listing


class Meter:
    def __init__(self, tensors: Iterable[TensorInfo], progress: Progress | None) -> None:
        self._total, self._done = sum(bytes_of(info) or 0 for info in tensors), 0
        self._progress = progress

    def advance(self, size: int) -> None:
        self._done = min(self._done + size, self._total)
        if self._progress:
            self._progress(self._done, self._total)


def checkpoints_in(directory: str) -> list[str]:
    """The paths that a directory's file names suggest, with ckpt-9 before ckpt-10."""
    found = set()
    for name in storage_for(directory).names_in(directory):
        if name.endswith(".index"):
            found.add(name.removesuffix(".index"))
        elif name.endswith((SUFFIX, INDEX_SUFFIX)) and not _SAFETENSORS_SHARD.search(name):
            found.add(name)
        elif _V1_SHARD.search(name):
            found.add(_V1_SHARD.sub(r"-?????\1", name))
    return [os.path.join(directory, name) for name in sorted(found - {""}, key=_naturally)]


def _naturally(name: str) -> list[str | int]:
    parts = re.split("([0-9]+)", name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]
