"""From a GraphDef to a Module and back."""

import re
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from cluster.core.errors import InvalidArgumentError
from cluster.core.protos.graph_pb2 import AttrValue, FunctionDef, GraphDef, NodeDef
from cluster.graph.ir import ARG, Body, Module, Node, Output, Port

M = TypeVar("M", bound=Message)
_TENSOR = re.compile(r"([^:]+)(?::([0-9]{1,9}))?")
_FUNCTION_TENSOR = re.compile(r"([^:]+):([^:]+)(?::([0-9]{1,9}))?")


class Spelled(int):
    """An output number for an op with no known signature, which keeps the file's spelling."""

    text: str


def parse_port(text: str) -> Port:
    """`node` or `node:k`."""
    match = _TENSOR.fullmatch(text)
    if match is None:
        raise InvalidArgumentError(f"{text!r} is not a tensor's name: write NODE or NODE:0")
    return Port(match[1], int(match[2] or 0))


def decode(graph_def: GraphDef) -> Module:
    """The module shares nothing with `graph_def`. Only what cannot be represented is refused."""
    shell = copy_of(graph_def)
    module = Module(Body(), {}, shell)
    protos, functions = list(shell.node), list(shell.library.function)
    # Removing them detaches them, so nothing is copied twice.
    shell.ClearField("node")
    if functions:
        shell.library.ClearField("function")
    members = []
    for function in functions:
        members.append(list(function.node_def))
        function.ClearField("node_def")
        if (
            module.functions.setdefault(function.signature.name, Body({}, function)).proto
            is not function
        ):
            raise InvalidArgumentError(f"two functions are named {function.signature.name!r}")
    for proto in protos:
        node = module.main.add(Node(proto.name, proto.op, [], [], proto))
        _connect(node, module.main, lambda text: [parse_port(text)])
    for body, nodes in zip(module.functions.values(), members, strict=True):
        _decode_function(module, body, nodes)
    return module


def encode(module: Module) -> GraphDef:
    graph_def = copy_of(module.proto)
    for node in module.main.nodes.values():
        _write(node, graph_def.node.add(), lambda port: str(port) if port.output else port.node)
    for body in module.functions.values():
        _encode_function(module, body, graph_def.library.function.add())
    return graph_def


def copy_of(message: M) -> M:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def _connect(node: Node, body: Body, resolve: Callable[[str], list[Port]]) -> None:
    for text in node.proto.input:
        try:
            if text.startswith("^"):
                node.controls.append(text[1:])
            elif node.controls:
                raise InvalidArgumentError(f"its input {text!r} follows a control input")
            else:
                node.inputs += resolve(text)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{node} in {body}: {error}") from None
    node.proto.ClearField("input")


def _write(node: Node, proto: NodeDef, spell: Callable[[Port], str]) -> None:
    proto.CopyFrom(node.proto)
    proto.name, proto.op = node.name, node.op
    proto.input[:] = [*map(spell, node.inputs), *(f"^{name}" for name in node.controls)]


def _decode_function(module: Module, body: Body, protos: list[NodeDef]) -> None:
    function = body.proto
    assert function is not None
    for index, arg in enumerate(function.signature.input_arg):
        kind = AttrValue(type=arg.type) if arg.type else AttrValue(placeholder=arg.type_attr)
        body.add(Node.new(arg.name, ARG, T=kind, index=index))
    nodes = [body.add(Node(proto.name, proto.op, [], [], proto)) for proto in protos]
    numbers: dict[str, dict[str, list[int]]] = {}
    spellings: dict[str, Spelled] = {}

    def resolve(text: str) -> list[Port]:
        match = _FUNCTION_TENSOR.fullmatch(text)
        source = body.nodes.get(match[1] if match else text)
        if source is None or (match is None and source.op != ARG):
            raise InvalidArgumentError(
                f"{text!r} is neither an argument nor NODE:OUTPUT:INDEX of a node"
            )
        if source.op == ARG:
            return [Port(source.name)]
        assert match is not None
        if not _is_described(module, source):
            number = spellings.setdefault(text, Spelled(len(spellings)))
            number.text = text.partition(":")[2]
            return [Port(source.name, number)]
        if source.name not in numbers:
            by_arg = numbers[source.name] = {}
            for index, output in enumerate(module.outputs(source)):
                by_arg.setdefault(output.arg, []).append(index)
        found = numbers[source.name].get(match[2], [])
        found = found if match[3] is None else found[int(match[3]) :][:1]
        if not found:
            raise InvalidArgumentError(f"{source} has no output {text!r}")
        return [Port(source.name, index) for index in found]

    for node in nodes:
        _connect(node, body, resolve)
    for arg in function.signature.output_arg:
        try:
            body.results.append(resolve(function.ret.get(arg.name, ""))[0])
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"the result {arg.name!r} of {body}: {error}") from None
    body.effects = dict(sorted(function.control_ret.items()))
    function.ClearField("ret")
    function.ClearField("control_ret")


def _is_described(module: Module, node: Node) -> bool:
    """Whether its outputs can be counted: not so for an unknown op, or a `$T` attribute."""
    return module.knows(node.op) and not any(v.placeholder for v in node.proto.attr.values())


def _encode_function(module: Module, body: Body, function: FunctionDef) -> None:
    assert body.proto is not None
    function.CopyFrom(body.proto)
    outputs: dict[str, list[Output]] = {}

    def spell(port: Port) -> str:
        source = body.nodes[port.node]
        if source.op == ARG:
            return port.node
        if isinstance(port.output, Spelled):
            return f"{port.node}:{port.output.text}"
        if port.node not in outputs:
            outputs[port.node] = module.outputs(source)
        output = outputs[port.node][port.output]
        return f"{port.node}:{output.arg}:{output.position}"

    for node in body.nodes.values():
        if node.op != ARG:
            _write(node, function.node_def.add(), spell)
    for arg, port in zip(function.signature.output_arg, body.results, strict=True):
        function.ret[arg.name] = spell(port)
    function.control_ret.update(body.effects)
    if set(function.signature.control_output) != body.effects.keys():
        function.signature.control_output[:] = body.effects
