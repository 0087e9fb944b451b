"""TensorFlow's 64-bit hashes other than FarmHash: MurmurHash64A, SipHash-2-4, and their joining."""

import struct

MASK = (1 << 64) - 1
_MURMUR = 0xC6A4A7935BD1E995
_MURMUR_SEED = 0xDECAFCAFFE
_SIP_START = struct.unpack(">4Q", b"somepseudorandomlygeneratedbytes")


def _mix(value: int) -> int:
    value &= MASK
    return value ^ value >> 47


def _absorb(state: int, word: int) -> int:
    return (state ^ _mix(word * _MURMUR) * _MURMUR) * _MURMUR & MASK


def _words(text: bytes) -> tuple[tuple[int, ...], int]:
    """The whole little-endian words, and the bytes left over as one more."""
    count = len(text) // 8
    return struct.unpack_from(f"<{count}Q", text), int.from_bytes(text[8 * count :], "little")


def join_fingerprints(first: int, second: int) -> int:
    return _mix(_mix(_absorb(first ^ _MURMUR, second)) * _MURMUR)


def murmur(text: bytes) -> int:
    (words, tail), state = _words(text), _MURMUR_SEED ^ len(text) * _MURMUR
    for word in words:
        state = _absorb(state, word)
    if len(text) % 8:
        state = (state ^ tail) * _MURMUR
    return _mix(_mix(state) * _MURMUR)


def _rotate(value: int, bits: int) -> int:
    return (value << bits | value >> (64 - bits)) & MASK


def _sip_rounds(count: int, a: int, b: int, c: int, d: int) -> tuple[int, int, int, int]:
    for left, right in [(13, 16), (17, 21)] * count:
        a, c = a + b & MASK, c + d & MASK
        a, b, c, d = c, _rotate(b, left) ^ a, _rotate(a, 32), _rotate(d, right) ^ c
    return a, b, c, d


def siphash(key: tuple[int, ...], text: bytes) -> int:
    a, b, c, d = (start ^ half & MASK for start, half in zip(_SIP_START, key * 2, strict=True))
    words, tail = _words(text)
    for word in (*words, tail | len(text) % 256 << 56):
        a, b, c, d = _sip_rounds(2, a, b, c, d ^ word)
        a ^= word
    a, b, c, d = _sip_rounds(4, a, b, c ^ 0xFF, d)
    return a ^ b ^ c ^ d
