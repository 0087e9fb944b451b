"""A torch.save file, or the files that a Hugging Face index names."""

from functools import partial

from cluster.checkpoint.formats.safetensors.reader import _read_weight_map
from cluster.checkpoint.formats.torch import archives, trees
from cluster.checkpoint.formats.torch.contents import Contents, Entry, entry_of
from cluster.checkpoint.formats.torch.ranges import FAULTS, REQUESTS, detached
from cluster.checkpoint.pieces.data_in import damaged
from cluster.checkpoint.pieces.threads import run_all
from cluster.core.errors import Error, UnimplementedError

INDEX_SUFFIX = ".bin.index.json"
ROOT_NAME = "tensor"  # of a leaf that is in no container


def read_file(path: str) -> Contents | None:
    """None if torch.save did not write the file."""
    if (saved := archives.read_file(path)) is None:
        return None
    tree = saved.tree
    if isinstance(tree, UnimplementedError):
        raise UnimplementedError(
            f"cannot read the object that was saved: {tree}. For a module, save its state_dict()"
        )
    if isinstance(tree, Error):
        raise tree
    if isinstance(tree, trees.Branch):
        leaves = trees.named(tree, path)
    else:
        leaves = {} if tree is None else {ROOT_NAME: tree}
    entries = {name: entry_of(leaf) for name, leaf in leaves.items()}
    return Contents(entries, [path], saved.has_checksums)


def read_index(path: str) -> Contents:
    homes = _read_weight_map(path)
    files = list(dict.fromkeys(homes.values()))
    found = run_all([partial(_read_shard, file) for file in files], REQUESTS)
    shards = dict(zip(files, found, strict=True))
    entries: dict[str, Entry] = {}
    for name, file in homes.items():
        if isinstance(shard := shards[file], Error):
            entries[name] = shard
        elif name in shard.entries:
            entries[name] = shard.entries[name]
        else:
            entries[name] = damaged(file, "it lacks this tensor, which its index says it holds")
    has_checksums = all(shard.has_checksums for shard in found if isinstance(shard, Contents))
    return Contents(entries, [path, *files], has_checksums)


def _read_shard(path: str) -> Contents | Error:
    try:
        return read_file(path) or archives.not_saved(path)
    except FAULTS as error:
        return detached(error)
