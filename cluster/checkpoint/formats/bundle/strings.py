"""String tensors in a bundle: a varint length per element, a checksum of the lengths, the bytes.

Both that checksum and the entry's cover the lengths as fixed-width integers, not as varints.
"""

import struct
from collections.abc import Sequence

import numpy as np

from cluster.checkpoint.pieces import varint
from cluster.checkpoint.pieces.checksum import crc32c, mask
from cluster.core.dtypes import Array


def decode(stored: bytes, count: int, masked_crc: int, byte_order: str) -> Array:
    """A flat array of `count` strings. Bad bytes raise ValueError."""
    lengths, position = [], 0
    for _ in range(count):
        length, position = varint.decode(stored, position)
        lengths.append(length)
    if position + 4 + sum(lengths) != len(stored):
        raise ValueError("the lengths of its strings do not add up")
    crc = crc32c(memoryview(stored)[position:], _crc_of_lengths(lengths, byte_order))
    if mask(crc) != masked_crc:
        raise ValueError("its strings fail their checksum")
    position += 4
    array = np.empty(count, object)
    for element, length in enumerate(lengths):
        array[element] = stored[position : position + length]
        position += length
    return array


def _crc_of_lengths(lengths: Sequence[int], byte_order: str) -> int:
    widths = "".join("Q" if length >> 32 else "I" for length in lengths)
    return crc32c(struct.Struct(byte_order + widths).pack(*lengths))
