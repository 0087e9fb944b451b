"""The rows of ops that a user adds to one context."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from cluster.core.dtypes import as_dtype
from cluster.core.errors import InvalidArgumentError
from cluster.eager.attrs import REQUIRED, Attr
from cluster.eager.call import Call
from cluster.eager.signature import Arg, Signature, op_names, signature_of
from cluster.eager.table import OpRow

MAX_ARGUMENTS = 1024
_KINDS = {bool: "bool", int: "int", float: "float", str: "string"}


class UserRow(OpRow):
    """The op table's row for a user's op. The context's handlers hold its kernel."""

    def __init__(self, signature: Signature, gradient: Callable[..., Any] | None) -> None:
        super().__init__(signature.name, host_only=True)
        self._signature, self.user_gradient = signature, gradient
        self.calls: dict[tuple[Any, ...], Call] = {}

    @property
    def signature(self) -> Signature:
        return self._signature


def signature_for(
    name: str,
    inputs: int | Sequence[Any] | None,
    outputs: int | Sequence[Any] | None,
    attrs: Mapping[str, Any] | None,
    stateful: bool,
) -> Signature:
    if not isinstance(name, str) or not name.isidentifier():
        raise InvalidArgumentError(f"an op's name is one word, such as 'Cube', not {name!r}")
    if name in op_names():
        if inputs is not None or outputs is not None or attrs or stateful:
            raise InvalidArgumentError(
                f"{name} is one of TensorFlow's ops and keeps its signature: "
                "leave out inputs, outputs, attrs and stateful, or choose another name"
            )
        return signature_of(name)
    if inputs is None:
        raise InvalidArgumentError(f"{name} is a new op: say what it takes, as in inputs=1")
    taken, given = _args("input", inputs), _args("output", 1 if outputs is None else outputs)
    declared = {arg.type_attr: Attr(arg.type_attr, "type") for arg in taken if arg.type_attr}
    for arg in given:
        if arg.type_attr and arg.type_attr not in declared:
            raise InvalidArgumentError(
                f"no input of {name} has the dtype {arg.type_attr}: "
                "name the outputs' dtypes, as in outputs=['float32']"
            )
    for key, default in (attrs or {}).items():
        if not isinstance(key, str) or not key.isidentifier() or key in declared or key[0] == "_":
            raise InvalidArgumentError(f"{name} cannot have an attribute {key!r}: rename it")
        declared[key] = _attr(key, default)
    return Signature(name, taken, given, MappingProxyType(declared), bool(stateful))


def own_attrs(signature: Signature, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that the inputs do not already tell."""
    told = {name for arg in signature.inputs for name in (arg.type_attr, arg.length_attr)}
    return {name: value for name, value in attrs.items() if name not in told}


def _args(what: str, dtypes: int | Sequence[Any]) -> tuple[Arg, ...]:
    if type(dtypes) is int and 0 <= dtypes <= MAX_ARGUMENTS:
        dtypes = ["T"] * dtypes
    if not isinstance(dtypes, list | tuple) or len(dtypes) > MAX_ARGUMENTS:
        raise InvalidArgumentError(
            f"{what}s is a count up to {MAX_ARGUMENTS}, or a list of dtypes such as "
            f"['T', 'int32'], not {reprlib.repr(dtypes)}"
        )
    return tuple(
        Arg(f"{what}{place}", type_attr=dtype)
        if isinstance(dtype, str) and re.fullmatch("[A-Z]", dtype)
        else Arg(f"{what}{place}", as_dtype(dtype))
        for place, dtype in enumerate(dtypes)
    )


def _attr(name: str, default: Any) -> Attr:
    """From a default value, or from a type if the attribute is required."""
    is_list = isinstance(default, list | tuple)
    sample: Any = (default[0] if default else 0) if is_list else default
    is_required = isinstance(sample, type)
    kind = _KINDS.get(sample if is_required else type(sample))
    if kind is None:
        raise InvalidArgumentError(
            f"attribute {name!r} needs a bool, int, float or str, or a list of one of them, "
            f"not {reprlib.repr(default)}"
        )
    kind = f"list({kind})" if is_list else kind
    return Attr(name, kind, REQUIRED if is_required else Attr(name, kind).normalize(default))
