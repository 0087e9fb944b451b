"""Recognizes Orbax's and PyTorch's checkpoints, by file names and first bytes. Unpickles nothing.

Orbax        a run holds steps, [PREFIX_]NUMBER; a step holds _CHECKPOINT_METADATA and items;
             an item holds _METADATA. An unfinished step has .orbax-checkpoint-tmp in its name
distributed  PyTorch's: .metadata, which is written last, and __RANK_N.distcp
torch.save   a zip whose first record is FOLDER/data.pkl, or pickles that start with a magic number
"""

import os
import re
from contextlib import closing

from cluster.core import errors
from cluster.storage.files import read_range, storage_for

MAX_LISTINGS = 32  # below the directory itself
MAX_FILE_READS = 32

_ORBAX_STEP = {"_CHECKPOINT_METADATA", "orbax.checkpoint"}
_ORBAX_ITEM = {"_METADATA", "_sharding", "manifest.ocdbt", "ocdbt.process_0"}
_ORBAX_UNFINISHED = ".orbax-checkpoint-tmp"
_STEP = re.compile(r"(.*?)([0-9]{1,18})(?:\.orbax-checkpoint-tmp.*)?", re.DOTALL)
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


def describe_foreign(path: str) -> str | None:
    """What another tool's checkpoint at `path` is, as in "an Orbax run (steps 100, 500)".

    None if there is none. `path` is a file or a directory, and has been through `paths.as_path`.
    """
    storage, search = storage_for(path), _Search()
    if storage.is_directory(path):
        names = storage.names_in(path)
        name = os.path.basename(path.rstrip("/"))
        return (
            _by_markers(name, names)
            or search.below(path, names)
            or search.torch_files_in(path, names, "")
        )
    if not storage.is_file(path):
        return None
    if whole := _by_markers("", [os.path.basename(path)]):
        return f"part of {whole}"
    return "a PyTorch file (torch.save)" if search.is_torch_file(path) else None


def is_torch_file(path: str) -> bool:
    """Whether `path` has a name that PyTorch's users give, and holds what torch.save writes."""
    return path.endswith(_TORCH_SUFFIXES + _SHARED_SUFFIXES) and _Search().is_torch_file(path)


def _by_markers(folder: str, names: list[str]) -> str | None:
    """For the formats in which a directory is one checkpoint."""
    if _ORBAX_UNFINISHED in folder:
        return "an unfinished Orbax checkpoint"
    if _ORBAX_STEP.intersection(names):
        return "an Orbax checkpoint"
    if _ORBAX_ITEM.intersection(names):
        return "an item of an Orbax checkpoint"
    if ".metadata" in names or any(name.endswith(".distcp") for name in names):
        return "a PyTorch distributed checkpoint"
    return None


class _Search:
    """One look at a directory, within MAX_LISTINGS and MAX_FILE_READS."""

    def __init__(self) -> None:
        self._listings, self._reads = MAX_LISTINGS, MAX_FILE_READS

    def below(self, directory: str, names: list[str]) -> str | None:
        for name in sorted((n for n in names if not _NATIVE.search(n)), key=_likeliest_first):
            folder = os.path.join(directory, name)
            inner = self._list(folder)
            found = _by_markers(name, inner)
            if found and "Orbax" in found and _STEP.fullmatch(name):
                return _orbax_run(name, names)
            if found:
                return f"{found} (in {name})"
            # A folder such as data/ may hold .pt files that are no checkpoints.
            is_checkpoint = _STEP.fullmatch(name) or _CHECKPOINT_WORD.search(name)
            if is_checkpoint and (found := self.torch_files_in(folder, inner, name)):
                return found
            if _STEP.fullmatch(name) and self._has_orbax_item(folder, inner):
                return _orbax_run(name, names)
        return None

    def torch_files_in(self, directory: str, names: list[str], shown: str) -> str | None:
        for name in sorted(names, key=lambda name: not name.endswith(_TORCH_SUFFIXES)):
            is_candidate = name.endswith(_TORCH_SUFFIXES + _SHARED_SUFFIXES)
            if is_candidate and self.is_torch_file(os.path.join(directory, name)):
                return f"a PyTorch checkpoint ({os.path.join(shown, name)}, from torch.save)"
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

    def _has_orbax_item(self, step: str, names: list[str]) -> bool:
        """Early versions of Orbax wrote no marker in the step itself."""
        items = [name for name in names if "." not in name][:3]
        return any(_ORBAX_ITEM.intersection(self._list(os.path.join(step, n))) for n in items)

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
    has_extension = "." in name and _ORBAX_UNFINISHED not in name
    is_named = name.isdecimal() or _CHECKPOINT_WORD.search(name)
    return has_extension, not is_named, not step, -int(step[2]) if step else 0


def _orbax_run(known: str, names: list[str]) -> str:
    """Takes every name with the prefix of the step `known` for a step too."""
    matches = {name: match for name in names if (match := _STEP.fullmatch(name))}
    alike = {name: int(m[2]) for name, m in matches.items() if m[1] == matches[known][1]}
    steps = sorted({step for name, step in alike.items() if _ORBAX_UNFINISHED not in name})
    if not steps:
        return f"an Orbax run (step {alike[known]}, unfinished)"
    shown = [*steps[:2], "...", *steps[-2:]] if len(steps) > 5 else steps
    return f"an Orbax run (step{'s' if len(steps) > 1 else ''} {', '.join(map(str, shown))})"
