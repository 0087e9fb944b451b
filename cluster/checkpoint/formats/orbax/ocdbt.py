"""OCDBT, TensorStore's database: a manifest, and a B-tree from keys to byte ranges in data files.

TensorStore decodes the manifest and the nodes, and tests their checksums, but it is only handed
bytes. So every request is podslice's own, with its credentials, deadlines and retries, and only
the process that opens a checkpoint needs the package.
"""

import os
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from cluster.checkpoint.formats.orbax.documents import read_document, within
from cluster.checkpoint.formats.orbax.runs import REQUESTS
from cluster.checkpoint.pieces.data_in import Extent, check_within, damaged, open_file
from cluster.checkpoint.pieces.threads import run_all
from cluster.core.errors import FailedPreconditionError
from cluster.storage.files import read_range

MANIFEST = "manifest.ocdbt"
MAX_NODE_BYTES = 256 << 20  # Orbax sets 100 MB


class _Node(NamedTuple):
    """What is left out of a node, since its parent has it: the start of its keys and its paths."""

    location: str
    height: int
    key_prefix: bytes = b""
    base_path: str = ""


def read_index(folder: str) -> dict[str, bytes | Extent]:
    """Every key of the latest version, with its value if that is small, or else with its place."""
    path = os.path.join(folder, MANIFEST)
    versions = _decode(path, read_document(path), MANIFEST, None).get("versions")
    if not versions:
        raise damaged(path, "it lists no version")
    root = versions[-1]["root"].get("location")
    level = [] if root is None else [_Node(root, versions[-1]["root_height"])]
    index: dict[str, bytes | Extent] = {}
    seen: set[Extent] = set()
    while level:
        places = [_place(folder, node.base_path, node.location) for node in level]
        extents = [extent for _, extent in places]
        if len(seen) + len(extents) != len(seen := seen.union(extents)):
            raise damaged(path, "its tree has a node twice")
        contents = run_all([partial(_read_node, extent) for extent in extents], REQUESTS)
        parents, level = level, []
        for node, (base, extent), content in zip(parents, places, contents, strict=True):
            if content["height"] != node.height:
                raise damaged(extent.file, f"the node at {extent.offset:,} is not the tree's")
            for entry in content["entries"]:
                if node.height:
                    prefix = node.key_prefix + entry["subtree_common_prefix"]
                    level.append(_Node(entry["location"], node.height - 1, prefix, base))
                    continue
                key = (node.key_prefix + entry["key"]).decode(errors="surrogateescape")
                if (value := entry.get("inline_value")) is None:
                    value = _place(folder, base, entry["indirect_value"])[1]
                index[key] = value
    return index


def _place(folder: str, base: str, location: str) -> tuple[str, Extent]:
    """`location` is KIND:BASE:PATH:OFFSET:SIZE. Gives the base of its paths, and its bytes."""
    _, more, relative, offset, size = location.split(":")
    base += unquote(more)
    return base, Extent(within(folder, base + unquote(relative)), int(offset), int(size), None)


def _read_node(extent: Extent) -> Any:
    if extent.size > MAX_NODE_BYTES:
        raise damaged(extent.file, f"a node claims {extent.size:,} bytes, over {MAX_NODE_BYTES:,}")
    with open_file(extent.file) as source:
        check_within(extent, source.size)
        stored = read_range(source, extent.offset, extent.size)
    return _decode(extent.file, stored, "node", f"btreenode::node:0:{len(stored)}")


def _decode(path: str, stored: bytes, key: str, location: str | None) -> Any:
    try:
        import tensorstore
    except ImportError:
        raise FailedPreconditionError(
            f"{path} is the index of an Orbax checkpoint, and reading it needs TensorStore, which "
            "is not installed. On every host: pip install 'podslice[orbax]'"
        ) from None
    memory = tensorstore.KvStore.open("memory://").result()
    memory[key] = stored
    try:
        return tensorstore.ocdbt.dump(memory, location).result()
    except ValueError as error:
        raise damaged(path, str(error).partition(" [")[0][:300]) from None
