"""Finds the PyTorch checkpoint that a file or a directory is."""

import os
import re

from cluster.checkpoint.formats.torch import archives, distributed, saved
from cluster.checkpoint.formats.torch.distributed import DATA_SUFFIX, METADATA
from cluster.checkpoint.formats.torch.reader import DistributedReader, TorchReader
from cluster.checkpoint.formats.torch.saved import INDEX_SUFFIX
from cluster.checkpoint.reader import Reader
from cluster.core.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from cluster.storage.files import storage_for

_SUFFIXES = (".pt", ".pth", ".pt.tar", ".pth.tar", ".bin")
_WEIGHTS = re.compile(r"\.pth?$|model.*\.bin$")  # unlike training_args.bin
_SHARD = re.compile(r"-\d+-of-0*(?:[2-9]|[1-9]\d+)\.bin$")
_RANK_METADATA = re.compile(r"__\d+\.metadata")


def find(path: str) -> Reader | None:
    """A torch.save file of any name, an index of such files, or a DCP's metadata."""
    if not storage_for(path).is_file(path):
        return None
    if os.path.basename(path) == METADATA:
        return DistributedReader(distributed.read_metadata(path))
    if path.endswith(DATA_SUFFIX):
        raise InvalidArgumentError(
            f"{path} is one part of a PyTorch distributed checkpoint: open its directory"
        )
    contents = saved.read_index(path) if path.endswith(INDEX_SUFFIX) else saved.read_file(path)
    return TorchReader(contents) if contents else None


def refuse_misnamed(path: str) -> None:
    """For a file that is in no known format: raises if its name says that it is PyTorch's."""
    if path.endswith(_SUFFIXES):
        raise archives.not_saved(path) from None


def find_in(directory: str, names: list[str]) -> Reader | None:
    if (name := _choose(directory, names)) is None:
        return None
    path = os.path.join(directory, name)
    if (reader := find(path)) is None and storage_for(path).is_file(path):
        refuse_misnamed(path)
    return reader


def _choose(directory: str, names: list[str]) -> str | None:
    for usual in (METADATA, "pytorch_model.bin", "pytorch_model" + INDEX_SUFFIX):
        if usual in names:
            return usual
    if any(map(_RANK_METADATA.fullmatch, names)):
        raise UnimplementedError(
            f"{directory} holds a separate checkpoint of each rank, which podslice cannot read: "
            "save it without use_collectives=False"
        )
    if any(name.endswith(DATA_SUFFIX) for name in names):
        raise NotFoundError(
            f"{directory} has a PyTorch distributed checkpoint's data but no {METADATA}, which is "
            "written last: the save did not finish, or the copy left out that hidden file"
        )
    if any(name.endswith(".index") for name in names):  # bundles, beside which a .pt may be data
        return None
    visible = [name for name in names if not name.startswith(".")]
    found = [name for name in visible if name.endswith(INDEX_SUFFIX)]
    found = found or list(filter(_WEIGHTS.search, visible))
    if any(map(_SHARD.search, found)):
        raise NotFoundError(
            f"{directory} has shards of a PyTorch model but no *{INDEX_SUFFIX}: fetch that file too"
        )
    if len(found) > 1:
        raise InvalidArgumentError(f"{directory} holds {', '.join(found[:5])}: open one by name")
    return found[0] if found else None
