"""What a PyTorch checkpoint holds, by name. It is what a reader sends to other ranks."""

from typing import Any, NamedTuple, Protocol, TypeAlias

from cluster.checkpoint.formats.torch.ranges import Buffered, Part
from cluster.checkpoint.formats.torch.records import Located, Tensor
from cluster.checkpoint.pieces.tiling import Tiling, uncut
from cluster.checkpoint.reader import TensorInfo
from cluster.core.dtypes import Array
from cluster.core.errors import Error


class Piece(Part, Protocol):
    def locate(self, file: Buffered) -> Located: ...


class Pieces(NamedTuple):
    """A tensor that is not empty, with a piece for each box of its tiling."""

    info: TensorInfo
    tiling: Tiling
    pieces: list[Piece]


Entry: TypeAlias = Pieces | Array | Error  # an array is a value that was in a pickle


class Contents(NamedTuple):
    entries: dict[str, Entry]
    files: list[str]  # the one that was opened comes first
    has_checksums: bool


def entry_of(leaf: Any) -> Entry:
    if isinstance(leaf, Tensor):
        return Pieces(TensorInfo(leaf.view.shape, leaf.view.dtype), uncut(leaf.view.shape), [leaf])
    entry: Entry = leaf
    return entry
