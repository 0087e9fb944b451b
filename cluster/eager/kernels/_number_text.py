"""Numbers from text, in the forms that TensorFlow accepts, which are fewer than Python's."""

import math
import re
from fractions import Fraction
from typing import Any

import numpy as np

from cluster.core.errors import InvalidArgumentError

_INTEGER = re.compile(rb"\s*([-+]?)0*(\d{1,20})\s*")
_DECIMAL = re.compile(rb"\s*[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)\s*", re.I)
_HEXADECIMAL = re.compile(rb"\s*[-+]?0x[\da-f]{1,13}\s*", re.I)


def parse_number(text: bytes, dtype: np.dtype[Any]) -> int | float:
    if dtype.kind in "iu" and (match := _INTEGER.fullmatch(text)):
        limits, value = np.iinfo(dtype), int(match[1] + match[2])
        if limits.min <= value <= limits.max:
            return value
    elif dtype.kind == "f" and _DECIMAL.fullmatch(text):
        return float(text) if dtype == np.float64 else _nearest_float32(text)
    elif dtype.kind == "f" and _HEXADECIMAL.fullmatch(text):
        return float(dtype.type(float.fromhex(text.decode())))
    raise InvalidArgumentError(f"{text[:80]!r} is not a valid {dtype}")


def _nearest_float32(text: bytes) -> float:
    """Rounding to float64 first goes wrong only if that lands halfway between two float32s."""
    wide = float(text)
    if not math.isfinite(wide):
        return wide
    below, above = (float(np.float32(math.nextafter(wide, end))) for end in (-math.inf, math.inf))
    if below != above and wide == (below + above) / 2:
        exact = Fraction(text.decode().strip())
        if exact != wide:
            return above if exact > wide else below
    return float(np.float32(wide))
