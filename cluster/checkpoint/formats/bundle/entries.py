"""A bundle's entries, in parts. Encoded messages merge when they are joined, and a model's
tensors are cut in only a few ways, so what many entries share is encoded and checked once.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from cluster.checkpoint.formats.bundle import tensor_slices
from cluster.checkpoint.pieces.checksum import mask
from cluster.checkpoint.pieces.tiling import describe, find_overlap, shape_within
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Shape
from cluster.core.protos.tensor_bundle_pb2 import BundleEntryProto


class Form(NamedTuple):
    """How some pieces of a tensor are stored."""

    listing: bytes  # the entry that lists them; empty for a whole tensor, which needs none
    stored: list[tuple[int, bytes, bytes]]  # of each with elements: position, key suffix, head


@functools.lru_cache(maxsize=1 << 12)
def head(code: Any, shape: Shape) -> bytes:
    return BundleEntryProto(dtype=code, shape=tensor_slices.encode_shape(shape)).SerializeToString()


def place(offset: int, size: int, crc: int) -> bytes:
    entry = BundleEntryProto()  # keywords would take twice as long
    entry.offset, entry.size, entry.crc32c = offset, size, mask(crc)
    return entry.SerializeToString()


@functools.lru_cache(maxsize=1 << 12)
def form_of(code: int, shape: Shape, cuts: tuple[Box, ...], held: tuple[Shape, ...]) -> Form:
    """`held` has the shapes of the arrays that are given for `cuts`. Bad ones raise ValueError."""
    for box, found in zip(cuts, held, strict=True):
        if found != shape_within(box, shape):
            raise ValueError(
                f"an array of shape {found} is not {describe(box)} of the shape {shape}"
            )
    if pair := find_overlap(cuts):
        first, second = map(describe, pair)
        raise ValueError(f"its pieces {first} and {second} overlap: save each element once")
    if shape in held or 0 in shape:  # any piece of an empty tensor has all of its bytes
        return Form(b"", [(held.index(shape) if shape in held else 0, b"", head(code, shape))])
    extents = {
        position: tensor_slices.extents_of(
            tuple((int(start), int(stop)) for start, stop in box), shape
        )
        for position, box in enumerate(cuts)
        if boxes.size_of(box)
    }
    listed = BundleEntryProto(
        slices=map(tensor_slices.encode_slice, extents.values())
    ).SerializeToString()
    stored = [
        (at, tensor_slices.key_suffix(each), head(code, held[at])) for at, each in extents.items()
    ]
    return Form(listed and head(code, shape) + listed, stored)


class Listing:
    """A tensor's own entry. A bad one raises ValueError or DecodeError."""

    def __init__(self, encoded: bytes) -> None:
        entry = BundleEntryProto.FromString(encoded)
        self.code, self.shape = entry.dtype, tensor_slices.decode_shape(entry.shape)
        pieces = [tensor_slices.decode_slice(piece, self.shape) for piece in entry.slices]
        self.boxes = [box for _, box in pieces]
        self.suffixes = [tensor_slices.key_suffix(extents) for extents, _ in pieces]
        self._entry = entry

    @functools.cached_property
    def listed(self) -> bytes:
        """The pieces alone, to follow a `head`."""
        return BundleEntryProto(slices=self._entry.slices).SerializeToString()

    def only(self, positions: Iterable[int]) -> bytes:
        """The entry, if it listed only these of its pieces."""
        chosen = BundleEntryProto(slices=[self._entry.slices[at] for at in positions])
        return head(self.code, self.shape) + chosen.SerializeToString()
