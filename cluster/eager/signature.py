"""What each of TensorFlow's ops takes and gives.

signatures.txt has a line for each op: its name, a space, and a JSON object with the fields of
`Signature`. Fields that are empty or false are left out. Only the lines in use are parsed.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from types import MappingProxyType
from typing import Any

from cluster.core.dtypes import DType, as_dtype
from cluster.core.errors import NotFoundError
from cluster.eager.attrs import Attr


@dataclass(frozen=True, slots=True)
class Arg:
    """An input or output. One of `type`, `type_attr` and `type_list_attr` gives its dtype."""

    name: str
    type: DType | None = None
    type_attr: str = ""
    number_attr: str = ""
    type_list_attr: str = ""
    is_ref: bool = False

    @property
    def length_attr(self) -> str:
        """The attribute that says how many tensors this is; empty unless it is a list."""
        return self.number_attr or self.type_list_attr

    def dtypes(self, attrs: Mapping[str, Any]) -> tuple[DType, ...]:
        """The dtype of each of its tensors, given normalized attributes."""
        if self.type_list_attr:
            return tuple(attrs[self.type_list_attr])
        dtype = attrs[self.type_attr] if self.type is None else self.type
        return (dtype,) * (attrs[self.number_attr] if self.number_attr else 1)


@dataclass(frozen=True, slots=True)
class Signature:
    """An op's inputs, outputs and attributes, as in TensorFlow's OpDef."""

    name: str
    inputs: tuple[Arg, ...]
    outputs: tuple[Arg, ...]
    attrs: Mapping[str, Attr]
    is_stateful: bool = False
    is_commutative: bool = False


def op_names() -> list[str]:
    return list(_lines())


def is_op(name: str) -> bool:
    return name in _lines()


@cache
def signature_of(name: str) -> Signature:
    if name not in _lines():
        close = get_close_matches(str(name), _lines(), n=1)
        cure = f"did you mean {close[0]!r}?" if close else "ops have their names in tf.raw_ops"
        raise NotFoundError(f"there is no op named {name!r}: {cure}")
    row = json.loads(_lines()[name])
    inputs = tuple(map(_arg, row.pop("inputs", ())))
    outputs = tuple(map(_arg, row.pop("outputs", ())))
    attrs = {attr["name"]: Attr.from_row(attr) for attr in row.pop("attrs", ())}
    return Signature(name, inputs, outputs, MappingProxyType(attrs), **row)


def _arg(row: dict[str, Any]) -> Arg:
    if "type" in row:
        row["type"] = as_dtype(row["type"])
    return Arg(**row)


@cache
def _lines() -> dict[str, str]:
    text = files("cluster.eager").joinpath("signatures.txt").read_text("ascii")
    return dict(line.split(" ", 1) for line in text.splitlines() if not line.startswith("#"))
