"""What a node calls, and which nodes of a function run."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from cluster.core.dtypes import RESOURCE
from cluster.core.errors import InvalidArgumentError, NotFoundError
from cluster.core.protos.graph_pb2 import AttrValue
from cluster.eager.signature import is_op, signature_of
from cluster.graph.codec import Spelled
from cluster.graph.ir import ARG, Body, Module, Node, Port

# For each op that calls functions: what it does, and the attributes that name them.
CALLERS: dict[str, tuple[str, tuple[str, ...]]] = {
    "PartitionedCall": ("call", ("f",)),
    "StatefulPartitionedCall": ("call", ("f",)),
    "TPUPartitionedCall": ("call", ("f",)),
    "_TPUReplicate": ("replicate", ("computation",)),
    "If": ("if", ("then_branch", "else_branch")),
    "StatelessIf": ("if", ("then_branch", "else_branch")),
    "Case": ("case", ("branches",)),
    "StatelessCase": ("case", ("branches",)),
    "While": ("while", ("cond", "body")),
    "StatelessWhile": ("while", ("cond", "body")),
}


class Callee(NamedTuple):
    """A function as one node calls it."""

    name: str
    attrs: tuple[tuple[str, bytes], ...]  # the values of its `$T` placeholders, serialized
    runs_all_stateful: bool  # or else only what its results and control_ret need


def callees(module: Module, node: Node) -> tuple[Callee, ...]:
    if node.op in module.functions:
        return (_callee(module, node, node.op, node.proto.attr, True),)
    kind, attrs = CALLERS.get(node.op, ("", ()))
    found = []
    for attr in attrs:
        value = node.proto.attr.get(attr, AttrValue())
        functions = [value.func] if value.HasField("func") else value.list.func
        if not functions:
            raise InvalidArgumentError(f"attribute {attr!r} of {node} names no function")
        found += [_callee(module, node, f.name, f.attr, kind != "call") for f in functions]
    return tuple(found)


def _callee(
    module: Module, node: Node, name: str, given: Mapping[str, AttrValue], runs_all: bool
) -> Callee:
    if name not in module.functions or (function := module.functions[name].proto) is None:
        raise NotFoundError(f"{node} calls {name!r}, but the graph has no such function")
    attrs = tuple(
        (attr.name, given.get(attr.name, attr.default_value).SerializeToString(deterministic=True))
        for attr in function.signature.attr
    )
    return Callee(name, attrs, runs_all)


def instantiate(module: Module, callee: Callee) -> Body:
    """The function's body, with a value for each placeholder."""
    generic = module.functions[callee.name]
    if not callee.attrs:
        return generic
    values = {name: AttrValue.FromString(value) for name, value in callee.attrs}
    nodes = {name: node.copy() for name, node in generic.nodes.items()}
    waiting = [value for node in nodes.values() for value in node.proto.attr.values()]
    while waiting:
        value = waiting.pop()
        if value.placeholder in values:
            value.CopyFrom(values[value.placeholder])
        else:
            waiting += [each for f in (value.func, *value.list.func) for each in f.attr.values()]

    def resolve(port: Port) -> list[Port]:
        if not isinstance(port.output, Spelled):
            return [port]
        outputs, text = module.outputs(nodes[port.node]), port.output.text
        found = [i for i, o in enumerate(outputs) if text in (o.arg, f"{o.arg}:{o.position}")]
        if not found:
            raise InvalidArgumentError(f"{nodes[port.node]} in {generic} has no output {text!r}")
        return [Port(port.node, index) for index in found]

    for node in nodes.values():
        node.inputs = [each for port in node.inputs for each in resolve(port)]
    results = [resolve(port)[0] for port in generic.results]
    return Body(nodes, generic.proto, results, generic.effects)


def effects(module: Module, body: Body, callee: Callee) -> list[str]:
    """The nodes that run even if no result needs them."""
    names = list(body.effects.values())
    if callee.runs_all_stateful:
        names += [
            node.name
            for node in body.nodes.values()
            if node.op != ARG and module.knows(node.op) and module.signature(node).is_stateful
        ]
    return names


def is_write(op: str) -> bool:
    """Whether the op changes a variable or a table."""
    if not is_op(op) or op.startswith("Ref") or op == "IsVariableInitialized":
        return False
    signature = signature_of(op)
    if signature.outputs:
        return any(arg.is_ref and arg.type is None for arg in signature.inputs)
    return any(arg.is_ref or arg.type is RESOURCE for arg in signature.inputs)


def writing_functions(module: Module) -> set[str]:
    """The functions that write, themselves or through those they call."""
    callers, waiting = defaultdict(list), []
    for name, body in module.functions.items():
        if any(map(is_write, {node.op for node in body.nodes.values()})):
            waiting.append(name)
        for node in body.nodes.values():
            for callee in module.callees(node):
                callers[callee].append(name)
    found = set(waiting)
    while waiting:
        new = set(callers[waiting.pop()]) - found
        found |= new
        waiting += new
    return found
