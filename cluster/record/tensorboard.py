"""Scalars as TensorBoard reads them: `Event` protos in a TFRecord file.

    record   length (8 bytes), its masked CRC32C, the proto, its masked CRC32C
    Event    1 wall_time, 2 step, and 3 file_version, 5 summary or 7 session_log
    Summary  1 value, repeated: 1 tag, 2 simple_value

A file needs five of those fields, which is why they are packed here with no schema.
"""

import struct
from functools import lru_cache

import numpy as np

from cluster.checkpoint.pieces import varint
from cluster.checkpoint.pieces.checksum import crc32c, mask
from cluster.record.events import Row

_START = b"\x08\x01"  # a SessionLog's status


def file_name(job: int) -> str:
    return f"events.out.tfevents.{job:06}.podslice"


def header(time: float) -> bytes:
    return _record(time, 0, 3, b"brain.Event:2")


def restart(time: float, step: int) -> bytes:
    """Has TensorBoard forget what it has read of `step` and later ones."""
    return _record(time, step, 7, _START)


def scalars(row: Row) -> bytes:
    with np.errstate(over="ignore"):
        floats = np.array(list(row.metrics.values()), "<f4").tobytes()
    values = [_tagged(name) + floats[4 * at : 4 * at + 4] for at, name in enumerate(row.metrics)]
    return _record(row.time, row.step, 5, b"".join(values))


@lru_cache(maxsize=4096)
def _tagged(name: str) -> bytes:
    """A value, up to its four bytes of float."""
    return _field(1, _field(1, name.encode()) + b"\x15" + bytes(4))[:-4]


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + varint.encode(len(content)) + content


def _record(time: float, step: int, field: int, content: bytes) -> bytes:
    event = struct.pack("<BdB", 9, time, 16) + varint.encode(step % 2**64) + _field(field, content)
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", mask(crc32c(data)))
