"""Device names, in the grammar of TensorFlow's C++ runtime."""

import re
from dataclasses import dataclass
from typing import Any, Self

from cluster.core.errors import InvalidArgumentError

_WORD = "[A-Za-z][A-Za-z0-9_]*"
_NUMBER = "[0-9]+"
_LARGEST_NUMBER = 2**31 - 1
_LOCAL_NAME = re.compile(f"(?P<type>{_WORD}):(?P<id>{_NUMBER})")
_PARTS = (
    re.compile(rf"job:(?P<job>\*|{_WORD})"),
    re.compile(rf"replica:(?P<replica>\*|{_NUMBER})"),
    re.compile(rf"task:(?P<task>\*|{_NUMBER})"),
    re.compile(rf"device:(?P<type>\*|{_WORD})(?::(?P<id>\*|{_NUMBER}))?"),
    re.compile(rf"(?P<legacy>cpu|CPU|gpu|GPU):(?P<id>\*|{_NUMBER})"),
)
_NUMBERED = ("replica", "task", "id")
_FIELDS = ("job", "replica", "task", "type", "id")


@dataclass(frozen=True, slots=True)
class DeviceName:
    """A whole or partial name, such as `/job:w/replica:0/task:1/device:CPU:0`. None is unset."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    id: int | None = None

    def __post_init__(self) -> None:
        for field in _FIELDS:
            value = getattr(self, field)
            if value is None:
                continue
            if field in _NUMBERED:
                valid = type(value) is int and 0 <= value <= _LARGEST_NUMBER
                rule = f"an int from 0 to {_LARGEST_NUMBER}"
            else:
                valid = isinstance(value, str) and re.fullmatch(_WORD, value) is not None
                rule = "an ASCII letter, then letters, digits or _"
            if not valid:
                raise InvalidArgumentError(f"a device's {field} cannot be {value!r}: use {rule}")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parts come in any order and the last one wins; `*` leaves a field unset."""
        if not isinstance(text, str):
            raise InvalidArgumentError(f"a device name is a string such as 'CPU:0', not {text!r}")
        if text in ("", "/"):
            return cls()
        if local := _LOCAL_NAME.fullmatch(text):
            return cls(**_fields(local, text))
        if not text.startswith("/"):
            raise _malformed(text)
        fields: dict[str, Any] = {}
        for part in text[1:].split("/"):
            match = next(filter(None, (pattern.fullmatch(part) for pattern in _PARTS)), None)
            if match is None:
                raise _malformed(text)
            fields |= _fields(match, text)
        return cls(**fields)

    @property
    def is_full(self) -> bool:
        """Whether all five fields are set."""
        return all(getattr(self, field) is not None for field in _FIELDS)

    def matches(self, other: "DeviceName") -> bool:
        """Whether `other` agrees with every field that is set here."""
        return all(getattr(self, field) in (None, getattr(other, field)) for field in _FIELDS)

    def __str__(self) -> str:
        host = (("job", self.job), ("replica", self.replica), ("task", self.task))
        text = "".join(f"/{field}:{value}" for field, value in host if value is not None)
        if self.type is not None:
            text += f"/device:{self.type}:{'*' if self.id is None else self.id}"
        return text


def _fields(match: re.Match[str], text: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field, value in match.groupdict().items():
        if field == "legacy":
            fields["type"] = value.upper()
        elif value in (None, "*"):
            fields[field] = None
        elif field in _NUMBERED:
            digits = value.lstrip("0") or "0"
            # The length comes first because int() refuses thousands of digits in its own way.
            if len(digits) > len(str(_LARGEST_NUMBER)) or int(digits) > _LARGEST_NUMBER:
                raise InvalidArgumentError(
                    f"the {field} in device name {text!r} is too large: "
                    f"the limit is {_LARGEST_NUMBER}"
                )
            fields[field] = int(digits)
        else:
            fields[field] = value
    return fields


def _malformed(text: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{text!r} is not a device name: write TYPE:id, as in 'CPU:0', or any parts of "
        "'/job:NAME/replica:0/task:0/device:TYPE:0'"
    )
