"""A graph in the one form that passes and sessions work on: main graph and functions alike.

An input is a `Port`, whichever way its file spells it. A function's arguments are `_Arg` nodes.
Each node keeps its own copy of its NodeDef, so fields that podslice does not know survive.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from cluster.core.dtypes import DType, Opaque
from cluster.core.errors import Error, InvalidArgumentError, NotFoundError
from cluster.core.protos.graph_pb2 import FunctionDef, GraphDef, NodeDef, OpDef
from cluster.eager.attrs import REQUIRED
from cluster.eager.call import MAX_LIST_LENGTH
from cluster.eager.signature import Arg, Signature, is_op, signature_of
from cluster.graph.values import decode_attr, decode_dtype, encode_attr

ARG = "_Arg"
_DTYPES = (np.dtype, Opaque)


class Port(NamedTuple):
    """A node's name and the number of one of its outputs."""

    node: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


@dataclass(slots=True, eq=False)
class Node:
    """One op of a body.

    `proto` holds the attributes and the device; its name, op and inputs are not kept current.
    """

    name: str
    op: str
    inputs: list[Port]
    controls: list[str]
    proto: NodeDef

    @classmethod
    def new(
        cls,
        name: str,
        op: str,
        inputs: Iterable[Port] = (),
        controls: Iterable[str] = (),
        /,
        **attrs: Any,
    ) -> Self:
        node = cls(name, op, list(inputs), list(controls), NodeDef())
        for key, value in attrs.items():
            node.set(key, value)
        return node

    def copy(self) -> Self:
        proto = NodeDef()
        proto.CopyFrom(self.proto)
        return type(self)(self.name, self.op, list(self.inputs), list(self.controls), proto)

    def get(self, attr: str) -> Any:
        """An attribute's value, or else the op's default, or else None."""
        if attr in self.proto.attr:
            try:
                return decode_attr(self.proto.attr[attr])
            except Error as error:
                raise type(error)(f"attribute {attr!r} of {self}: {error}") from None
        known = signature_of(self.op).attrs.get(attr) if is_op(self.op) else None
        return None if known is None or known.default is REQUIRED else known.default

    def set(self, attr: str, value: Any) -> None:
        self.proto.attr[attr].CopyFrom(encode_attr(value))

    def attrs(self) -> dict[str, Any]:
        """What `Call` takes: those attributes of the op's signature that the node gives."""
        known = signature_of(self.op).attrs
        return {attr: self.get(attr) for attr in self.proto.attr if attr in known}

    def sources(self) -> list[str]:
        """The nodes that come before this one, by data or by control."""
        return [*(port.node for port in self.inputs), *self.controls]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op})"


@dataclass(slots=True, eq=False)
class Body:
    """The main graph, or a function: then `proto` has all of it but the nodes."""

    nodes: dict[str, Node] = field(default_factory=dict)
    proto: FunctionDef | None = None
    results: list[Port] = field(default_factory=list)  # one for each output of the signature
    effects: dict[str, str] = field(default_factory=dict)  # control_ret: the nodes that must run

    @property
    def name(self) -> str:
        return "" if self.proto is None else self.proto.signature.name

    @property
    def arguments(self) -> list[str]:
        return [] if self.proto is None else [arg.name for arg in self.proto.signature.input_arg]

    def add(self, node: Node) -> Node:
        if self.nodes.setdefault(node.name, node) is not node:
            raise InvalidArgumentError(f"{self} has two nodes named {node.name!r}")
        return node

    def __str__(self) -> str:
        return "the graph" if self.proto is None else f"function {self.name!r}"


class Output(NamedTuple):
    """One tensor of a node. In a function it is spelled `node:arg:position`."""

    arg: str
    position: int
    dtype: DType
    is_ref: bool


@dataclass(slots=True, eq=False)
class Module:
    """A main graph and its function library.

    `proto` holds the rest of the GraphDef, such as its versions and the library's gradients.
    """

    main: Body
    functions: dict[str, Body]
    proto: GraphDef

    def bodies(self) -> list[Body]:
        return [self.main, *self.functions.values()]

    def knows(self, op: str) -> bool:
        return op in self.functions or is_op(op)

    def signature(self, node: Node) -> Signature:
        """The op's, or for a call by name the function's."""
        if (function := self.functions.get(node.op)) is not None:
            assert function.proto is not None
            return _function_signature(function.proto.signature)
        try:
            return signature_of(node.op)
        except NotFoundError as error:
            raise NotFoundError(f"{node}: {error}") from None

    def outputs(self, node: Node) -> list[Output]:
        return _expand(node, self.signature(node).outputs)

    def parameters(self, node: Node) -> list[Output]:
        """What the node's data inputs must be."""
        return _expand(node, self.signature(node).inputs)

    def callees(self, node: Node) -> Iterator[str]:
        """The functions that a node calls by name, or names in an attribute."""
        if node.op in self.functions:
            yield node.op
        for value in node.proto.attr.values():
            if value.HasField("func"):
                yield value.func.name
            elif value.HasField("list"):
                yield from (function.name for function in value.list.func)


def _function_signature(proto: OpDef) -> Signature:
    def args(protos: Iterable[OpDef.ArgDef]) -> tuple[Arg, ...]:
        return tuple(
            Arg(
                arg.name,
                decode_dtype(arg.type) if arg.type else None,
                arg.type_attr,
                arg.number_attr,
                arg.type_list_attr,
                arg.is_ref,
            )
            for arg in protos
        )

    return Signature(
        proto.name, args(proto.input_arg), args(proto.output_arg), {}, proto.is_stateful
    )


def _expand(node: Node, args: Iterable[Arg]) -> list[Output]:
    expanded = []
    for arg in args:
        needed = filter(None, (arg.type_attr, arg.number_attr, arg.type_list_attr))
        attrs: Mapping[str, Any] = {name: _shaping_attr(node, arg, name) for name in needed}
        expanded += [
            Output(arg.name, i, dtype, arg.is_ref) for i, dtype in enumerate(arg.dtypes(attrs))
        ]
    return expanded


def _shaping_attr(node: Node, arg: Arg, name: str) -> Any:
    value = node.get(name)
    if name == arg.number_attr:
        fits = type(value) is int and 0 <= value <= MAX_LIST_LENGTH
    else:
        items = value if name == arg.type_list_attr else (value,)
        fits = isinstance(items, tuple) and all(isinstance(item, _DTYPES) for item in items)
    if not fits:
        state = "is missing" if value is None else f"cannot be {value!r}"
        raise InvalidArgumentError(f"attribute {name!r} of {node} {state}")
    return value
