"""The kinds of value that a launch file holds. Each check raises ValueError with the cure."""

import math
import numbers
import os
import re
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from cluster.config.problems import brief
from cluster.config.references import Reference
from cluster.core.errors import InvalidArgumentError
from cluster.core.topology import parse_slice
from cluster.layout.mesh import RESERVED_AXES

RESOURCE_STEPS = 10_000
"""Ray counts resources in ten-thousandths."""

MAX_NAME_BYTES = 200
MAX_SECONDS = 10**9

_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_RESERVED_DEVICE_TYPES = ("CPU", "GPU", "TPU", "TPU_SYSTEM", "MESH")
_RAY_RESOURCES = {name.lower(): name for name in ("CPU", "GPU", "TPU", "memory")}


def wrong(expected: str, value: object) -> str:
    """The message for a value of the wrong kind."""
    if value is None:
        return f"expected {expected}, but it has no value"
    found = str(value).lower() if isinstance(value, bool) else brief(value)
    return f"expected {expected}, not {found}"


def _finite(value: object, expected: str) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if abs(float(value)) < 2**53:
                return float(value)
        raise ValueError(wrong(f"{expected} of ordinary size", value))
    hint = ""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value):
        hint = "; remove the quotes"
    elif isinstance(value, str) and re.match("[0-9]", value):
        hint = "; write it with no unit or separator, as in 1800 or 0.5"
    raise ValueError(wrong(expected, value) + hint)


def _whole(value: object) -> int:
    number = _finite(value, "a whole number")
    if not number.is_integer():
        raise ValueError(wrong("a whole number", value))
    return int(number)


def _seconds(value: object) -> float:
    seconds = _finite(value, "a number of seconds")
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(wrong(f"more than 0 and at most {MAX_SECONDS:,} seconds", value))
    return seconds


def _amount(value: object) -> float:
    amount = _finite(value, "a number")
    if amount < 0 or 0 < amount < 1 / RESOURCE_STEPS:
        raise ValueError(wrong(f"0 or at least {1 / RESOURCE_STEPS}, Ray's smallest unit", value))
    if amount > 1 and not amount.is_integer():
        raise ValueError(f"Ray takes no fractions above 1; write {math.ceil(amount)}, not {value}")
    return amount


def _switch(value: object) -> bool:
    if isinstance(value, bool | str) and str(value).lower() in _SWITCH_WORDS:
        return _SWITCH_WORDS[str(value).lower()]
    raise ValueError(wrong("true or false", value))


def _text(value: object) -> str:
    if isinstance(value, os.PathLike) or type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise ValueError(wrong("text", value))
    if "\0" in value:
        raise ValueError("text cannot hold a NUL character")
    return value


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("cannot be empty")
    return text


def folder_safe(name: str) -> str:
    """`name`, changed as little as will make it the name of one folder."""
    safe = re.sub(r"[/\\\x00-\x1f\x7f]", "-", name).encode(errors="replace")[:MAX_NAME_BYTES]
    text = safe.decode(errors="ignore").strip()
    return text if text.strip(".") else "job"


def _name(name: str) -> str:
    if name != folder_safe(name):
        raise ValueError(
            f"{brief(name)} cannot name a folder (no slashes, at most {MAX_NAME_BYTES} bytes); "
            f"did you mean {brief(folder_safe(name))}?"
        )
    return name


def _slice(text: str) -> str:
    try:
        parse_slice(text)
    except InvalidArgumentError as error:
        raise ValueError(str(error)) from None
    return text


def _reference(text: str) -> str:
    try:
        Reference.parse(text)
    except InvalidArgumentError as error:
        raise ValueError(str(error)) from None
    return text


def _axis_name(name: str) -> str:
    if name in RESERVED_AXES:
        raise ValueError(f"{name!r} has a meaning in layouts; give the axis another name")
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError("an axis name has only letters, digits, _ and -")
    return name


def _axis_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError(wrong("a size of 1 or more, or -1 for the rest", size))
    return size


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[^=\s]+", name):
        raise ValueError("a variable's name cannot be empty or hold = or spaces; write NAME: value")
    return name


def _resource_name(name: str) -> str:
    # Ray would wait for a custom resource called "cpu" that no node has.
    proper = _RAY_RESOURCES.get(name.lower().removeprefix("num_").removesuffix("s"), name)
    if proper != name:
        raise ValueError(f"Ray has no resource {name!r}; did you mean {proper!r}?")
    return name


def _device_type(name: str) -> str:
    if name.upper() in _RESERVED_DEVICE_TYPES:
        raise ValueError(f"{name.upper()} is a built-in device type; choose another name")
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError("a device type is an ASCII letter, then letters, digits or _, as in LOG")
    return name


def _argument_names(value: object) -> tuple[str, ...]:
    """From a list, or from one text with commas. A name need not be among `args`."""
    names = value.split(",") if isinstance(value, str) and value else value
    if names is None or names == "":
        return ()
    if not isinstance(names, list | tuple):
        raise ValueError(wrong("names of args, as in [steps, optimizer.rate]", value))
    return tuple(dict.fromkeys(map(_argument_name, names)))


def _argument_name(written: object) -> str:
    name = written.strip().removeprefix("args.") if isinstance(written, str) else ""
    if written == "args" or "*" in name:
        raise ValueError(f"{brief(written)} is no one argument; name each, as in [steps, rate]")
    if not all(name.split(".")) or re.search(r"[\0=]|\$\{", name):
        expected = "an argument's name, as in steps or optimizer.rate, or program"
        raise ValueError(wrong(expected, written))
    return name


Whole = Annotated[int, BeforeValidator(_whole)]
Positive = Annotated[Whole, Field(ge=1)]
Count = Annotated[Whole, Field(ge=0)]
Seconds = Annotated[float, BeforeValidator(_seconds)]
Amount = Annotated[float, BeforeValidator(_amount)]
Switch = Annotated[bool, BeforeValidator(_switch)]
Text = Annotated[str, BeforeValidator(_text)]
Filled = Annotated[Text, AfterValidator(_not_blank)]
Name = Annotated[Filled, AfterValidator(_name)]
Slice = Annotated[Text, AfterValidator(_slice)]
Code = Annotated[Text, AfterValidator(_reference)]
AxisName = Annotated[Text, AfterValidator(_axis_name)]
AxisSize = Annotated[Whole, AfterValidator(_axis_size)]
VariableName = Annotated[Text, AfterValidator(_variable_name)]
ResourceName = Annotated[Filled, AfterValidator(_resource_name)]
ArgumentNames = Annotated[tuple[str, ...], BeforeValidator(_argument_names)]
DeviceType = Annotated[Text, AfterValidator(_device_type)]
