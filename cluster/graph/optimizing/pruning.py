"""Nodes and functions that nothing needs. No other pass deletes anything."""

from collections.abc import Iterable, Iterator

from cluster.core.protos.graph_pb2 import AttrValue
from cluster.graph.ir import Body, Module, Node
from cluster.graph.optimizing.scope import RewriteScope, colocations
from cluster.graph.order import ancestors

_TWINS = ("forward_function_name", "backward_function_name")


def prune_nodes(scope: RewriteScope) -> int:
    """Gives how many nodes went."""
    body, nodes = scope.body, scope.body.nodes

    def sources_and_neighbours(node: Node) -> list[str]:
        return [*node.sources(), *(name for name in colocations(node) if name in nodes)]

    # Where there are devices, a node may owe its own to the one that its `_class` names.
    has_devices = any(node.proto.device for node in nodes.values())
    roots = [*scope.roots, *(port.node for port in body.results)]
    needed = ancestors(body, roots, sources_and_neighbours if has_devices else Node.sources)
    body.nodes = {name: node for name, node in nodes.items() if name in needed}
    for node in body.nodes.values():
        gone = {f"loc:@{n}".encode() for n in colocations(node) if n in nodes and n not in needed}
        if gone:
            entries = node.proto.attr["_class"].list.s
            entries[:] = [entry for entry in entries if entry not in gone]
            if not entries:
                del node.proto.attr["_class"]
    return len(nodes) - len(needed)


def prune_functions(module: Module, roots: Iterable[str]) -> None:
    library = module.proto.library
    gradients = {pair.function_name: pair.gradient_func for pair in library.gradient}
    waiting = [*roots, *_named_functions(module.main)]
    waiting += [each.gradient_func for each in library.registered_gradients]
    # TensorFlow may swap a function for another that implements the same interface.
    waiting += [
        name
        for name, body in module.functions.items()
        if body.proto is not None and "api_implements" in body.proto.attr
    ]
    needed = set()
    while waiting:
        name = waiting.pop()
        if name in module.functions and name not in needed:
            needed.add(name)
            waiting += [*_named_functions(module.functions[name]), gradients.get(name, "")]
    for index in reversed(range(len(library.gradient))):
        name = library.gradient[index].function_name
        if name in module.functions and name not in needed:
            del library.gradient[index]
    module.functions = {name: body for name, body in module.functions.items() if name in needed}


def _named_functions(body: Body) -> Iterator[str]:
    """Every name that could be a function's, those in a function attribute's own attributes too."""
    values: list[AttrValue] = []
    if body.proto is not None:
        attrs = body.proto.attr
        values += attrs.values()
        yield from (attrs[key].s.decode(errors="replace") for key in _TWINS if key in attrs)
    for node in body.nodes.values():
        yield node.op
        values += node.proto.attr.values()
        while values:
            value = values.pop()
            kind = value.WhichOneof("value")
            if kind in ("func", "list"):
                for function in [value.func] if kind == "func" else value.list.func:
                    yield function.name
                    values += function.attr.values()
