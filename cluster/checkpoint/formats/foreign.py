"""Finds another tool's checkpoint near a path, by file names and first bytes. Unpickles nothing.

It is for the cure in a refusal, where the path itself is nothing to open or to resume from.

Orbax        a step or an item, by its marker files
distributed  PyTorch's: .metadata, which is written last, and __RANK_N.distcp
torch.save   a zip whose first record is FOLDER/data.pkl, or pickles that start with a magic number
"""

import os
import re
from contextlib import closing
from typing import NamedTuple

from cluster.checkpoint.formats.orbax.runs import ITEM_MARKERS, STEP_MARKERS
from cluster.core import errors
from cluster.storage.files import read_range, storage_for

MAX_LISTINGS = 32  # below the directory itself
MAX_FILE_READS = 32

_STEP = re.compile(r".*?([0-9]{1,18})", re.DOTALL)
_CHECKPOINT_WORD = re.compile("checkpoint|ckpt|step|epoch|last|latest|best|final", re.IGNORECASE)
_NATIVE = re.compile(r"\.index$|\.data-[0-9]+-of-[0-9]+$|\.podslice-|\.safetensors$")

_TORCH_SUFFIXES = (".pt", ".pth", ".pt.tar", ".pth.tar")
_SHARED_SUFFIXES = (".bin", ".ckpt", ".pkl", ".tar")  # other tools use these too
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_TORCH_ZIP = re.compile(rb"PK\x03\x04.{26}[^\0]*?/(?:data\.pkl|\.format_version)", re.DOTALL)
_HEAD_BYTES = 512

# An entry that is gone, is of another kind, or is private, as lost+found is. Not an outage.
_UNREADABLE = (
    errors.NotFoundError,
    errors.InvalidArgumentError,
    errors.FailedPreconditionError,
    errors.DataLossError,
)


class Foreign(NamedTuple):
    kind: str  # as in "an Orbax checkpoint (in best)"
    path: str  # by which to open it


def find_foreign(path: str) -> Foreign | None:
    """The checkpoint that `path` is, holds, or is a file of. It has been through `as_path`."""
    storage, search = storage_for(path), _Search()
    if storage.is_directory(path):
        names = storage.names_in(path)
        if kind := _by_markers(names):
            return Foreign(kind, path)
        return search.below(path, names) or search.torch_files_in(path, names, "")
    if not storage.is_file(path):
        return None
    if whole := _by_markers([os.path.basename(path)]):
        return Foreign(f"part of {whole}", os.path.dirname(path))
    return Foreign("a PyTorch file (torch.save)", path) if search.is_torch_file(path) else None


def is_torch_file(path: str) -> bool:
    """Whether `path` has a name that PyTorch's users give, and holds what torch.save writes."""
    return path.endswith(_TORCH_SUFFIXES + _SHARED_SUFFIXES) and _Search().is_torch_file(path)


def _by_markers(names: list[str]) -> str | None:
    """For the formats in which a directory is one checkpoint."""
    if STEP_MARKERS.intersection(names):
        return "an Orbax checkpoint"
    if ITEM_MARKERS.intersection(names):
        return "an item of an Orbax checkpoint"
    if ".metadata" in names or any(name.endswith(".distcp") for name in names):
        return "a PyTorch distributed checkpoint"
    return None


class _Search:
    """One look at a directory, within MAX_LISTINGS and MAX_FILE_READS."""

    def __init__(self) -> None:
        self._listings, self._reads = MAX_LISTINGS, MAX_FILE_READS

    def below(self, directory: str, names: list[str]) -> Foreign | None:
        for name in sorted((n for n in names if not _NATIVE.search(n)), key=_likeliest_first):
            folder = os.path.join(directory, name)
            inner = self._list(folder)
            if kind := _by_markers(inner):
                return Foreign(f"{kind} (in {name})", folder)
            # A folder such as data/ may hold .pt files that are no checkpoints.
            is_checkpoint = _STEP.fullmatch(name) or _CHECKPOINT_WORD.search(name)
            if is_checkpoint and (found := self.torch_files_in(folder, inner, name)):
                return found
        return None

    def torch_files_in(self, directory: str, names: list[str], shown: str) -> Foreign | None:
        for name in sorted(names, key=_latest_first):
            is_candidate = name.endswith(_TORCH_SUFFIXES + _SHARED_SUFFIXES)
            if is_candidate and self.is_torch_file(file := os.path.join(directory, name)):
                kind = f"a PyTorch checkpoint ({os.path.join(shown, name)}, from torch.save)"
                return Foreign(kind, file)
        return None

    def is_torch_file(self, path: str) -> bool:
        if not self._reads:
            return False
        self._reads -= 1
        storage = storage_for(path)
        try:
            if not storage.is_file(path):
                return False
            if path.endswith(_TORCH_SUFFIXES):
                return True
            with closing(storage.open(path)) as source:
                head = read_range(source, 0, min(source.size, _HEAD_BYTES))
        except _UNREADABLE:
            return False
        is_legacy = head.startswith(b"\x80") and _TORCH_MAGIC in head[:32]
        return is_legacy or _TORCH_ZIP.match(head) is not None

    def _list(self, folder: str) -> list[str]:
        if not self._listings:
            return []
        self._listings -= 1
        try:
            return storage_for(folder).names_in(folder)
        except _UNREADABLE:
            return []


def _likeliest_first(name: str) -> tuple[bool, bool, bool, int]:
    """Names with an extension come last: most are files, and each costs a listing."""
    step = _STEP.fullmatch(name)
    is_named = name.isdecimal() or _CHECKPOINT_WORD.search(name)
    return "." in name, not is_named, not step, -int(step[1]) if step else 0


def _latest_first(file: str) -> tuple[bool, bool, int]:
    """Weights come before the optimizer's and the generator's states that lie beside them."""
    step = _STEP.fullmatch(file.partition(".")[0])
    return "model" not in file, not file.endswith(_TORCH_SUFFIXES), -int(step[1]) if step else 0
