"""PyTorch's distributed checkpoints (DCP): a directory of `.metadata` and `__RANK_N.distcp` files.

A data file is a run of what torch.save writes: one zip for each chunk of a tensor, and one for each
item that is no tensor. `.metadata` is a pickle, with no checksum, whose fields are

state_dict_metadata   by dotted name: a tensor's size, dtype and chunks, or a mark for an item
storage_data          by dotted name and a chunk's offsets: the file, offset and length of its zip
planner_data          by dotted name: its path in the nest that was saved
"""

import math
import os
import reprlib
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cluster.checkpoint.formats.bundle.tensor_slices import check_shape
from cluster.checkpoint.formats.safetensors.reader import _is_file_name
from cluster.checkpoint.formats.torch import archives, pickles, trees
from cluster.checkpoint.formats.torch.contents import Contents, Entry, Piece, Pieces, entry_of
from cluster.checkpoint.formats.torch.pickles import Object
from cluster.checkpoint.formats.torch.ranges import (
    FAULTS,
    REQUESTS,
    Buffered,
    Range,
    detached,
    parse_all,
)
from cluster.checkpoint.formats.torch.records import Located, Tensor
from cluster.checkpoint.pieces.data_in import Extent, check_apart, damaged, open_file
from cluster.checkpoint.pieces.threads import run_all
from cluster.checkpoint.pieces.tiling import Tiling, describe, fits
from cluster.checkpoint.reader import TensorInfo
from cluster.core import boxes, nests
from cluster.core.boxes import Box
from cluster.core.dtypes import Shape
from cluster.core.errors import Error, FailedPreconditionError, NotFoundError
from cluster.storage.files import read_file

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
MAX_METADATA_BYTES = 512 << 20
MAX_METADATA_OPCODES = 100_000_000  # a tensor of one chunk takes about 110
_END_BYTES = 2 << 10  # at each end of a chunk's zip, which hold all but its values
_ITEM_BYTES = 64 << 10
_MAX_FIELDS = 100
_MODULE = "torch.distributed.checkpoint.metadata"


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a tensor. Its zip is parsed by the rank that reads it."""

    extent: Extent
    shape: Shape
    dtype: np.dtype[Any]

    def ranges(self) -> list[Range]:
        return archives.ends(self.extent, _END_BYTES)

    def locate(self, file: Buffered) -> Located:
        match archives.read(self.extent, file).tree:
            case Tensor(view=view) as tensor if (view.shape, view.dtype) == (
                self.shape,
                self.dtype,
            ):
                return tensor.locate(file)
            case Error() as error:
                raise error
        reason = f"the chunk at {self.extent.offset:,} is not the one that {METADATA} lists"
        raise damaged(self.extent.file, reason)


@dataclass(frozen=True, slots=True)
class _Item:
    """A value that is no tensor. It may be a nest, so its zip is parsed to learn the names."""

    extent: Extent

    def ranges(self) -> list[Range]:
        return archives.ends(self.extent, _ITEM_BYTES)

    def read(self, file: Buffered) -> archives.Saved:
        return archives.read(self.extent, file)


def read_metadata(path: str) -> Contents:
    version = _version(path)
    with archives.parsing(path, MAX_METADATA_OPCODES):
        metadata = _Metadata(path, read_file(path, MAX_METADATA_BYTES))
        leaves = metadata.leaves()
    if _version(path) != version:
        raise FailedPreconditionError(f"{path} changed while it was being opened: reopen it")
    items = [leaf for _, leaf in leaves if isinstance(leaf, _Item)]
    check_apart(path, (item.extent for item in items))
    saved: dict[_Item, archives.Saved] = {}
    for item, found in parse_all(items, _Item.read, None).items():
        if isinstance(found, Error):  # without it, the checkpoint's names are not known
            raise found
        saved[item] = found
    children = ((name, saved[x].tree if isinstance(x, _Item) else x) for name, x in leaves)
    if isinstance(tree := trees.branch(children, path), Error):
        raise tree
    entries = {name: entry_of(leaf) for name, leaf in trees.named(tree, path).items()}
    has_checksums = all(each.has_checksums for each in saved.values())
    return Contents(entries, [path, *sorted(metadata.versions)], has_checksums)


class _Metadata:
    """Raises ValueError for what PyTorch would not have written."""

    def __init__(self, path: str, data: bytes) -> None:
        root, self._chunks_left = pickles.parse(data, MAX_METADATA_OPCODES).root, len(data)
        self._path, self._tilings = path, dict[tuple[Box, ...], Tiling]()
        fields = _fields(root, "state_dict_metadata", "storage_data", "planner_data")
        self._listed, stored = _by_name(fields[0]), _pairs(fields[1])
        self._paths = _by_name(fields[2]) if pickles.kind_of(fields[2]) == pickles.DICT else {}
        self._stored: dict[tuple[str, Shape | None], Any] = {}
        self._files: dict[str, str] = {}
        for index, info in stored:
            name, offsets = _fields(index, "fqn", "offset")
            (file,) = _fields(info, "relative_path")
            if not (isinstance(name, str) and isinstance(file, str)):
                raise ValueError("it has a name that is no text")
            if file not in self._files:
                if not _is_file_name(file):
                    raise ValueError(f"{reprlib.repr(file)} is not a file in its directory")
                self._files[file] = os.path.join(os.path.dirname(path), file)
            self._stored[name, None if offsets is None else trees.sizes(offsets)] = info
        # PyTorch overwrites files in place, and a later save's chunks pass their own checksums.
        paths = list(self._files.values())
        versions = run_all([partial(_version, file) for file in paths], REQUESTS)
        self.versions = dict(zip(paths, versions, strict=True))

    def leaves(self) -> list[tuple[str, Entry | _Item]]:
        """By podslice's names."""
        if unlisted := next((name for name, _ in self._stored if name not in self._listed), None):
            raise ValueError(f"it stores {reprlib.repr(unlisted)}, but does not list it")
        return [(self._name(name), self._leaf(name, node)) for name, node in self._listed.items()]

    def _name(self, dotted: str) -> str:
        if not isinstance(path := self._paths.get(dotted), tuple):
            return dotted
        is_path = len(path) <= nests.MAX_DEPTH and all(
            len(key) <= len(dotted) if type(key) is str else type(key) is int for key in path
        )
        if not is_path or ".".join(map(str, path)) != dotted:
            raise ValueError(f"the path that it gives {reprlib.repr(dotted)} has another name")
        return nests.name_of(path)

    def _leaf(self, name: str, node: Any) -> Entry | _Item:
        try:
            match node:
                case Object(kind) if kind == f"{_MODULE}.BytesStorageMetadata":
                    return _Item(self._extent(name, None))
                case Object(kind) if kind == f"{_MODULE}.TensorStorageMetadata":
                    return self._tensor(name, node)
            raise ValueError(f"it lists {reprlib.repr(name)} as a {pickles.kind_of(node)}")
        except FAULTS as error:
            return detached(error)

    def _tensor(self, name: str, node: Object) -> Entry:
        properties, size, chunks = _fields(node, "properties", "size", "chunks")
        match properties:
            case Object(state=tuple([kind, *_])) if len(properties.state) < _MAX_FIELDS:
                pass
            case _:
                (kind,) = _fields(properties, "dtype")
        shape, dtype = check_shape(trees.sizes(size)), trees.dtype_of(kind, self._path)
        if not math.prod(shape):
            return trees.empty(shape, dtype)
        if not isinstance(chunks, list):
            raise ValueError(f"it has no list of chunks for {reprlib.repr(name)}")
        self._chunks_left -= len(chunks)
        if self._chunks_left < 0:
            raise ValueError("it lists the same chunks again and again")
        cuts, pieces = list[Box](), list[Piece]()
        for chunk in chunks:
            offsets, sizes = map(trees.sizes, _fields(chunk, "offsets", "sizes"))
            if not math.prod(sizes):
                continue
            box = tuple((at, at + size) for at, size in zip(offsets, sizes, strict=False))
            if len(offsets) != len(sizes) or not fits(box, shape):
                raise damaged(self._path, f"its chunk {describe(box)} is outside the shape {shape}")
            extent, nbytes = self._extent(name, offsets), boxes.size_of(box) * dtype.itemsize
            if extent.size == nbytes:
                cure = "save it with the default serialization_format"
                raise trees.unread(extent.file, "safetensors inside a .distcp file", cure)
            if extent.size < nbytes:
                raise damaged(self._path, f"{extent.size:,} bytes cannot hold {describe(box)}")
            cuts.append(box)
            pieces.append(Chunk(extent, sizes, dtype))
        check_apart(self._path, (piece.extent for piece in pieces))
        tiling = self._tilings.setdefault(tuple(cuts), Tiling(cuts))
        return Pieces(TensorInfo(shape, dtype), tiling, pieces)

    def _extent(self, name: str, offsets: Shape | None) -> Extent:
        if (info := self._stored.get((name, offsets))) is None:
            raise ValueError(f"it does not say where all of {reprlib.repr(name)} is stored")
        fields = _fields(info, "relative_path", "offset", "length", "transform_descriptors")
        file, (offset, length) = self._files[fields[0]], trees.sizes(tuple(fields[1:3]))
        if fields[3]:
            raise trees.unread(file, "a compressed or encoded stream", "save it with no extensions")
        return Extent(file, offset, length, None, version=self.versions[file])


def _version(path: str) -> Hashable:
    """A missing file is an error only for the tensors that it holds."""
    try:
        with open_file(path) as source:
            return source.version
    except NotFoundError:
        return "missing"


def _pairs(node: Any) -> list[tuple[Any, Any]]:
    match node:
        case Object(pickles.DICT | "collections.OrderedDict", items=items) if not len(items) % 2:
            return list(zip(items[::2], items[1::2], strict=True))
    raise ValueError(f"it has a {pickles.kind_of(node)} where a dict should be")


def _by_name(node: Any) -> dict[str, Any]:
    pairs = _pairs(node)
    if not all(isinstance(key, str) for key, _ in pairs):
        raise ValueError("it has a name that is no text")
    return dict(pairs)


def _fields(node: Any, *names: str) -> list[Any]:
    """Those attributes of a pickled dataclass, with None for one that it lacks."""
    match node:
        case Object(state=Object(items=items) as state) if len(items) < _MAX_FIELDS:
            return list(map(_by_name(state).get, names))
    raise ValueError(f"it has a {pickles.kind_of(node)} where a record with {names[0]} should be")
