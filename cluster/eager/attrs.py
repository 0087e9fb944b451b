"""An op's attributes, and the one normal form that each kind of value takes."""

import operator
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from typing import Any, Final

import numpy as np

from cluster.core.dtypes import Array, Shape, as_dtype, name_of
from cluster.core.errors import InvalidArgumentError
from cluster.eager.values import own_array

REQUIRED: Final = object()
_name_of = cache(name_of)


@dataclass(frozen=True, slots=True)
class Attr:
    """One attribute of an op's signature.

    `kind` is TensorFlow's, such as `int` or `list(type)`. `minimum` bounds a list's length.

    `allowed` has strings, or the names of dtypes, so that to allow bfloat16 is not to import it.
    """

    name: str
    kind: str
    default: Any = REQUIRED
    allowed: tuple[str, ...] = ()
    minimum: int | None = None

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Attr":
        attr = cls(row["name"], row["kind"], minimum=row.get("minimum"))
        default = row.get("default", REQUIRED)
        if default is not REQUIRED and attr._item_kind == "tensor":
            default = tuple(map(_stored, default)) if attr._is_list else _stored(default)
        elif default is not REQUIRED and default is not None:
            default = attr._convert(default)
        return replace(attr, default=default, allowed=tuple(row.get("allowed", ())))

    def normalize(self, value: Any) -> Any:
        """`value` in normal form, if the signature allows it."""
        if value is self.default:
            return value
        try:
            value = self._convert(value)
        except (TypeError, OverflowError):
            raise InvalidArgumentError(
                f"attribute {self.name!r} takes a value of kind {self.kind}, "
                f"not {reprlib.repr(value)}"
            ) from None
        if self.allowed:
            for item in value if self._is_list else (value,):
                self._check_allowed(item)
        if self.minimum is not None and (len(value) if self._is_list else value) < self.minimum:
            what = "have a length of" if self._is_list else "be"
            raise InvalidArgumentError(
                f"attribute {self.name!r} must {what} at least {self.minimum}, but is {value}"
            )
        return value

    def _check_allowed(self, item: Any) -> None:
        text, show = (item, repr) if isinstance(item, str) else (_name_of(item), str)
        if text not in self.allowed:
            raise InvalidArgumentError(
                f"attribute {self.name!r} cannot be {show(text)}: "
                f"use one of {', '.join(map(show, self.allowed))}"
            )

    @property
    def _is_list(self) -> bool:
        return self.kind.startswith("list(")

    @property
    def _item_kind(self) -> str:
        return self.kind[5:-1] if self._is_list else self.kind

    def _convert(self, value: Any) -> Any:
        convert = _CONVERTERS[self._item_kind]
        return tuple(map(convert, _sequence(value))) if self._is_list else convert(value)


def _stored(tensor: dict[str, Any]) -> Array:
    return own_array(tensor["value"], as_dtype(tensor["dtype"]))


def _sequence(value: Any) -> Any:
    if not isinstance(value, list | tuple | range | np.ndarray):
        raise TypeError
    return value


def _string(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise TypeError
    return str(value)


def _int(value: Any) -> int:
    if isinstance(value, bool) or not -(2**63) <= operator.index(value) < 2**63:
        raise TypeError
    return operator.index(value)


def _float(value: Any) -> float:
    """TensorFlow keeps a float attribute in 32 bits, even for an op on float64."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError
    return float(own_array(float(value), np.dtype(np.float32)))


def _bool(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError
    return bool(value)


def _shape(value: Any) -> Shape | None:
    """None is an unknown rank, and -1 an unknown size."""
    if value is None:
        return None
    shape = tuple(-1 if size is None else _int(size) for size in _sequence(value))
    if any(size < -1 for size in shape):
        raise TypeError
    return shape


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "string": _string,
    "int": _int,
    "float": _float,
    "bool": _bool,
    "type": as_dtype,
    "shape": _shape,
    "tensor": own_array,
    "func": lambda function: function,  # only the op's kernel or handler can judge it
}
