"""Leaves that live in a host's memory, as the arrays that a checkpoint stores, and back.

    bool, float, complex, int of up to 64 bits   a scalar: bool, float64, complex128, (u)int64
    a larger int                                 a string scalar, b"int:" and the number in hex
    str, bytes                                   a string scalar; text is UTF-8
    bytearray, deque of scalars                  a vector
    NumPy array or scalar                        itself

A subclass is stored as its base. No class is stored: the leaf in `like` gives it.
"""

import re
import reprlib
from collections import deque
from enum import Enum
from typing import Any

import numpy as np

from cluster.core import dtypes
from cluster.core.dtypes import STRING, Array, DType, Shape
from cluster.core.errors import InvalidArgumentError

_NUMBERS = (bool, int, float, complex)
_SCALARS = (*_NUMBERS, str, bytes)
_PLAIN = (np.ndarray, np.generic, *_SCALARS, bytearray, deque)
_PYTHON_DTYPES = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))
_BIG_INT = re.compile(rb"int:(-?0x[0-9a-f]{16,})")
_SURROGATES = "surrogatepass"  # a file's name may hold them


def is_plain(leaf: Any) -> bool:
    return isinstance(leaf, _PLAIN)


def is_scalar(leaf: Any) -> bool:
    return isinstance(leaf, (np.generic, *_SCALARS))


def is_untyped(leaf: Any) -> bool:
    """Whether a leaf of `like` leaves the dtype, or the length, to the checkpoint."""
    return leaf is None or (is_plain(leaf) and not isinstance(leaf, np.ndarray | np.generic))


def form_of(leaf: Any) -> object:
    """Equal for two plain leaves if either can stand for the other in `like`."""
    if isinstance(leaf, np.ndarray | np.generic):
        return type(leaf), leaf.shape, leaf.dtype.kind if _is_text(leaf) else leaf.dtype
    return float if type(leaf) in _NUMBERS else type(leaf)


def to_array(leaf: Any) -> Array:
    """`leaf` as it is stored, maybe in its own memory. Refuses what would not come back whole."""
    if isinstance(leaf, np.ndarray | np.generic):
        _check_numpy(leaf)
        return dtypes.as_array(leaf)
    if not is_plain(leaf):
        raise InvalidArgumentError(
            f"a {type(leaf).__name__} could not be restored: convert it to NumPy arrays, numbers "
            "or strings, in dicts and lists"
        )
    array = _encode(leaf)
    if type(leaf) not in _SCALARS and not _comes_back(leaf, array):
        raise InvalidArgumentError(
            f"the {type(leaf).__name__} {reprlib.repr(leaf)} could not be restored as it is: "
            "convert it to a list, or to a plain number or string"
        )
    return array


def fits(like: Any, shape: Shape, dtype: DType) -> bool:
    """Whether a stored tensor can become what the untyped leaf `like` is."""
    if not isinstance(dtype, np.dtype):
        return False
    if like is None:
        return True
    if isinstance(like, bytearray | deque):
        return len(shape) == 1 and (isinstance(like, deque) or dtype == np.uint8)
    # A number may have been stored as a string, if it was a large int.
    return shape == () and (dtype == STRING or isinstance(like, _NUMBERS))


def from_array(array: Array, like: Any) -> Any:
    """A stored array as a value of the kind that `like` is. None stands for any kind."""
    if isinstance(like, np.ndarray | np.generic):
        return _as_numpy(array, like)
    if like is None:
        return _inferred(array)
    if isinstance(like, bytearray):
        return type(like)(array.tobytes())
    if isinstance(like, deque):
        return _as_deque(array, like)
    value = array.item()
    if isinstance(like, str):
        value = _text(value)
    elif isinstance(value, bytes) and not isinstance(like, bytes):
        value = _big_int(value)
        if value is None:
            raise InvalidArgumentError("it was saved as a string: put '' or b'' in `like`")
    return value if type(like) in _SCALARS else _as_subclass(value, type(like))


def may_be_python_number(shape: Shape, dtype: DType) -> bool:
    """Whether a stored tensor may have been a Python number, whose width nobody chose."""
    return shape == () and dtype in _PYTHON_DTYPES


def cast_exactly(scalar: Array, dtype: np.dtype[Any]) -> Array | None:
    """None if `dtype` would change the number, or is of a lower kind, as an int is to a float."""
    if STRING in (scalar.dtype, dtype):
        return None
    value = scalar.item()
    kinds = [_NUMBERS.index(type(each)) for each in (value, np.zeros((), dtype).item())]
    if kinds[1] < kinds[0]:
        return None
    with np.errstate(all="ignore"):
        cast = scalar.astype(dtype)
    return cast if _equal(cast.item(), value) else None


def _check_numpy(leaf: Any) -> None:
    if type(leaf) is not np.ndarray and isinstance(leaf, np.ndarray):
        if isinstance(leaf, np.ma.MaskedArray):
            raise InvalidArgumentError(
                "a checkpoint has no place for an array's mask: use its .data and "
                "np.ma.getmaskarray(array) as two leaves"
            )
        if not isinstance(leaf, np.matrix | np.memmap) and getattr(leaf, "__dict__", None):
            raise InvalidArgumentError(
                f"a checkpoint has no place for the attributes of a {type(leaf).__name__}: "
                "use np.asarray of it, and a leaf for each attribute"
            )
    if leaf.dtype == STRING and len({isinstance(item, str) for item in leaf.flat}) > 1:
        raise InvalidArgumentError(
            "an array that mixes str with other objects could not be restored: use one type"
        )


def _encode(leaf: Any) -> Array:
    if isinstance(leaf, bytearray | deque):
        return np.array(dtypes.as_array(leaf))
    if isinstance(leaf, str):
        return np.array(str.encode(leaf, errors=_SURROGATES), object)
    if isinstance(leaf, bytes):
        return np.array(b"".join([leaf]), object)
    base: Any = next(kind for kind in _NUMBERS if isinstance(leaf, kind))
    number = base(leaf)
    if base is int and not -(2**63) <= number < 2**64:
        return np.array(f"int:{number:#x}".encode(), object)
    return np.array(number)


def _comes_back(leaf: Any, array: Array) -> bool:
    if not fits(leaf, array.shape, array.dtype):
        return False
    if not isinstance(leaf, Enum) and getattr(leaf, "__dict__", None):
        return False
    try:
        back = from_array(array, leaf)
    except (InvalidArgumentError, TypeError):
        return False
    if isinstance(leaf, deque):
        return all(is_scalar(a) and _equal(a, b) for a, b in zip(leaf, back, strict=True))
    return _equal(back, leaf)


def _equal(a: Any, b: Any) -> bool:
    return bool(a == b or (a != a and b != b))


def _is_text(leaf: Any) -> bool:
    if leaf.dtype == STRING:
        return isinstance(next(iter(leaf.flat), None), str)
    return leaf.dtype.kind in "UT"


def _text(stored: bytes) -> str:
    try:
        return stored.decode(errors=_SURROGATES)
    except UnicodeDecodeError:
        raise InvalidArgumentError("it holds bytes that are no text: use bytes in `like`") from None


def _big_int(stored: bytes) -> int | None:
    return int(found[1], 16) if (found := _BIG_INT.fullmatch(stored)) else None


def _as_numpy(array: Array, like: Any) -> Any:
    _check_numpy(like)
    if array.dtype == STRING:
        if _is_text(like):
            array = np.array([_text(item) for item in array.flat], object).reshape(array.shape)
        if isinstance(like, np.generic):
            return type(like)(array.item())
        if like.dtype.kind in "SU":  # as wide as in `like`, or as the longest string needs
            array = array.astype(like.dtype.kind)
            array = array.astype(np.promote_types(array.dtype, like.dtype))
        else:
            array = array.astype(like.dtype, copy=False)
    if isinstance(like, np.generic):
        return array[()]
    return array if type(like) in (np.ndarray, np.memmap) else array.view(type(like))


def _as_deque(array: Array, like: deque[Any]) -> deque[Any]:
    if like.maxlen is not None and len(array) > like.maxlen:
        raise InvalidArgumentError(
            f"it was saved with {len(array)} items, but the deque in `like` holds at most "
            f"{like.maxlen}: raise its maxlen"
        )
    made = type(like).__new__(type(like))
    items = map(_text, array) if array.dtype == STRING else (_inferred(np.array(x)) for x in array)
    deque.__init__(made, items, like.maxlen)
    return made


def _as_subclass(value: Any, kind: type) -> Any:
    base: Any = next(each for each in _SCALARS if issubclass(kind, each))
    try:
        made = kind(value) if issubclass(kind, Enum) else base.__new__(kind, value)
        if _equal(made, value):
            return made
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArgumentError(
        f"it was saved as {reprlib.repr(value)}, which is no {kind.__name__}: "
        f"put a plain {type(value).__name__} in `like`"
    )


def _inferred(array: Array) -> Any:
    if array.dtype != STRING:
        if array.ndim:
            return array
        return array.item() if array.dtype in _PYTHON_DTYPES or array.dtype == bool else array[()]
    if not array.ndim and (number := _big_int(array.item())) is not None:
        return number
    raise InvalidArgumentError(
        "it was saved as a string, and `like` does not say whether as str or as bytes: "
        "put one of that type there, such as ''"
    )
