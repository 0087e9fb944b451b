"""CRC32C, the masked form that TensorFlow's files store, and the CRC32 of zip files."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from fastcrc.crc32 import iscsi, iso_hdlc

from cluster.core import dtypes
from cluster.core.dtypes import Array

_POLYNOMIAL = 0x82F63B78  # bit-reversed, as are the values below: the top bit is x^0
_ONE = 1 << 31
_CHUNK_BYTES = 1 << 20


def crc32c(data: bytes | memoryview, so_far: int = 0) -> int:
    return iscsi(data, so_far)


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def crc32(data: bytes | memoryview, so_far: int = 0) -> int:
    return iso_hdlc(data, so_far)


class Crc(NamedTuple):
    """A kind of 32-bit checksum."""

    update: Callable[[bytes | memoryview, int], int]
    polynomial: int
    mask: Callable[[int], int]  # gives the form that is stored


MASKED_CRC32C = Crc(crc32c, _POLYNOMIAL, mask)
ZIP_CRC32 = Crc(crc32, 0xEDB88320, int)


def combine(parts: Iterable[tuple[int, int]], polynomial: int = _POLYNOMIAL) -> int:
    """The CRC of a whole from the (CRC, length) of its parts, so that threads can share a piece."""
    total = 0
    for crc, length in parts:
        total = _multiply(total, _shift(length, polynomial), polynomial) ^ crc if total else crc
    return total


def _multiply(first: int, second: int, polynomial: int) -> int:
    product = 0
    for bit in range(32):
        if first & (_ONE >> bit):
            product ^= second
        second = (second >> 1) ^ (polynomial if second & 1 else 0)
    return product


@functools.lru_cache(maxsize=1024)
def _shift(length: int, polynomial: int) -> int:
    """x^(8 * length), modulo the polynomial."""
    if not length:
        return _ONE
    root = _shift(length // 2, polynomial)
    square = _multiply(root, root, polynomial)
    return _multiply(square, _ONE >> 8, polynomial) if length % 2 else square


def fingerprint(array: Array) -> int:
    """A checksum by which hosts find out whether they hold the same values."""
    if array.dtype == dtypes.STRING:
        return crc32c(repr(array.tolist()).encode())
    if array.nbytes <= _CHUNK_BYTES:
        return crc32c(array.tobytes())
    if array.flags.c_contiguous:
        return crc32c(array.reshape(-1).view(np.uint8).data)
    # In chunks, since a broadcast or a view of a mapped file may be larger than memory.
    crc, size = 0, _CHUNK_BYTES // array.itemsize
    items = array.view(f"V{array.itemsize}")
    for chunk in np.nditer(items, ["external_loop", "buffered"], order="C", buffersize=size):
        crc = crc32c(np.asarray(chunk).tobytes(), crc)
    return crc
