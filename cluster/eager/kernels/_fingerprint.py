"""FarmHash's Fingerprint64, which TensorFlow uses to put strings in buckets."""

import struct

_MASK = (1 << 64) - 1
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def _rotate(value: int, bits: int) -> int:
    value &= _MASK
    return (value >> bits | value << (64 - bits)) & _MASK


def _mix(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _pair(first: int, second: int, factor: int) -> int:
    return _mix((second ^ _mix((first ^ second) * factor)) * factor) * factor & _MASK


def _half_block(words: tuple[int, ...], a: int, b: int) -> tuple[int, int]:
    a += words[0]
    total = a + words[1] + words[2]
    return total + words[3] & _MASK, _rotate(b + a + words[3], 21) + _rotate(total, 44) + a & _MASK


def fingerprint(text: bytes) -> int:
    size = len(text)
    factor = _K2 + 2 * size
    if size > 64:
        return _long(text)
    if size > 16:
        a, b, d, c = struct.unpack("<4Q", text[:16] + text[-16:])
        a, c, d = a * (_K2 if size > 32 else _K1), c * factor, d * _K2
        y = _rotate(a + b, 43) + _rotate(c, 30) + d
        z = _pair(y, a + _rotate(b + _K2, 18) + c, factor)
        if size <= 32:
            return z
        e, f, g, h = struct.unpack("<4Q", text[16:32] + text[-32:-16])
        e, g, h = e * factor, (y + g) * factor, (z + h) * factor
        return _pair(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)
    if size >= 8:
        a, b = struct.unpack("<2Q", text[:8] + text[-8:])
        a += _K2
        return _pair(_rotate(b, 37) * factor + a, (_rotate(a, 25) + b) * factor, factor)
    if size >= 4:
        a, b = struct.unpack("<2I", text[:4] + text[-4:])
        return _pair(size + (a << 3), b, factor)
    if not size:
        return _K2
    y, z = text[0] + (text[size >> 1] << 8), size + (text[-1] << 2)
    return _mix(y * _K2 ^ z * _K0) * _K2 & _MASK


def _long(text: bytes) -> int:
    size, y = len(text), 81 * _K1 + 113
    x, z = 81 * _K2 + int.from_bytes(text[:8], "little"), _mix(y * _K2 + 113) * _K2
    v = w = (0, 0)
    starts = [*range(0, size - 64, 64), size - 64]
    factor, weight = _K1, 1
    for start in starts:
        if start == starts[-1]:
            factor, weight = _K1 + ((z & 0xFF) << 1), 9
            w = (w[0] + (size - 1) % 64, w[1])
            v = (v[0] + w[0], v[1])
            w = (w[0] + v[0], w[1])
        words = struct.unpack_from("<8Q", text, start)
        x = _rotate(x + y + v[0] + words[1], 37) * factor ^ w[1] * weight
        y = _rotate(y + v[1] + words[6], 42) * factor + v[0] * weight + words[5]
        z = _rotate(z + w[0], 33) * factor
        v = _half_block(words[:4], v[1] * factor, x + w[0])
        w = _half_block(words[4:], z + w[1], y + words[2])
        x, z = z, x
    return _pair(
        _pair(v[0], w[0], factor) + _mix(y) * _K0 + z, _pair(v[1], w[1], factor) + x, factor
    )
