"""Where a storage is in its file. Its bytes follow a header, which is read when they are needed.

zip      30 bytes that end with the lengths of the name and of the padding, then those two
legacy   the number of elements, as an int64
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from cluster.checkpoint.formats.torch.ranges import Buffered, Range
from cluster.checkpoint.formats.torch.views import Strided
from cluster.checkpoint.pieces.data_in import Extent, damaged

ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
COUNT = struct.Struct("<q")


@dataclass(frozen=True, slots=True)
class ZipRecord:
    extent: Extent  # whose offset is the header's
    name: bytes
    end: int  # where the next record starts

    @property
    def header_bytes(self) -> int:
        return _LOCAL_HEADER.size + len(self.name)

    def locate(self, file: Buffered) -> Extent:
        header = file.read(self.extent.offset, self.header_bytes)
        magic, name_bytes, padding = _LOCAL_HEADER.unpack_from(header)
        start = self.extent.offset + self.header_bytes + padding
        found = magic, name_bytes, header[_LOCAL_HEADER.size :]
        if found != (ZIP_MAGIC, len(self.name), self.name) or start + self.extent.size > self.end:
            reason = f"the record at {self.extent.offset:,} is not the one that its zip lists"
            raise damaged(self.extent.file, reason)
        return self.extent._replace(offset=start)


@dataclass(frozen=True, slots=True)
class LegacyRecord:
    extent: Extent  # whose offset is the header's
    count: int
    header_bytes = COUNT.size

    def locate(self, file: Buffered) -> Extent:
        start = self.extent.offset + COUNT.size
        file.check_within(start + self.extent.size)
        if COUNT.unpack(file.read(self.extent.offset, COUNT.size)) != (self.count,):
            reason = f"the storage at {self.extent.offset:,} is not of the size that it lists"
            raise damaged(self.extent.file, reason)
        return self.extent._replace(offset=start)


Record: TypeAlias = ZipRecord | LegacyRecord


class Located(NamedTuple):
    """A tensor whose headers have been read."""

    storage: Extent
    view: Strided

    def as_extent(self) -> Extent | None:
        """Its bytes, if they need no reordering and no other bytes to check them."""
        storage, view = self
        is_checked_alone = storage.masked_crc is None or view.nbytes == storage.size
        if not (is_checked_alone and view.is_row_major):
            return None
        offset = storage.offset + view.offset * view.dtype.itemsize
        return storage._replace(offset=offset, size=view.nbytes)


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor in a file that torch.save wrote."""

    record: Record
    view: Strided

    @property
    def extent(self) -> Extent:
        return self.record.extent

    def ranges(self) -> list[Range]:
        return [(self.extent.offset, self.extent.offset + self.record.header_bytes)]

    def locate(self, file: Buffered) -> Located:
        return Located(self.record.locate(file), self.view)
