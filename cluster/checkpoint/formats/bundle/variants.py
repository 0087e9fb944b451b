"""Variant tensors in a bundle: for each element a varint length, that many bytes, and a checksum.

The entry's checksum covers all of that, with each length as a uint64. Only TensorFlow knows what
the bytes mean, but they can be checked and compared.
"""

import hashlib
import struct

import numpy as np

from cluster.checkpoint.pieces import varint
from cluster.checkpoint.pieces.checksum import crc32c, mask
from cluster.checkpoint.pieces.data_in import Extent, bad_checksum, damaged, opened
from cluster.checkpoint.pieces.threads import SPAN_BYTES
from cluster.core.dtypes import Array
from cluster.core.limits import check_fits
from cluster.storage.files import read_range

_MAX_VARINT_BYTES = 10
_CHECKSUM_BYTES = 4
_DIGEST_BYTES = 32


def digests(extent: Extent, count: int, byte_order: str) -> Array:
    """Checks the piece, and gives the SHA-256 of each element."""
    check_fits(count * _DIGEST_BYTES)
    found, crc = np.empty(count, object), 0
    position, end = extent.offset, extent.offset + extent.size
    with opened(extent) as source:
        for element in range(count):
            head = read_range(source, position, min(_MAX_VARINT_BYTES, end - position))
            try:
                length, used = varint.decode(head, 0)
            except ValueError as error:
                raise damaged(extent.file, error) from None
            start, position = position + used, position + used + length + _CHECKSUM_BYTES
            if position > end:
                raise damaged(extent.file, "the lengths of its variants do not add up")
            crc, digest = crc32c(struct.pack(byte_order + "Q", length), crc), hashlib.sha256()
            for offset in range(start, position, SPAN_BYTES):
                stored = read_range(source, offset, min(SPAN_BYTES, position - offset))
                crc = crc32c(stored, crc)
                digest.update(stored)
            found[element] = digest.digest()
    if position != end or mask(crc) != extent.masked_crc:
        raise bad_checksum(extent)
    return found
