"""Names the nodes that share a resource, for the error of an op that failed on it."""

from collections.abc import Iterable
from typing import Any

from cluster.eager.resources import Handle
from cluster.graph.ir import Module, Node
from cluster.graph.running.refs import Ref

_MAX_NAMED = 8


def sharing_note(module: Module, node: Node, inputs: Iterable[Any]) -> str:
    """Empty unless several nodes name a resource that `node` makes or takes.

    Only a run can tell that they clash: a graph may hold both, as long as it uses one.
    """
    taken = (each.handle if type(each) is Ref else each for each in inputs)
    handles = [each for each in (_declared(node), *taken) if type(each) is Handle]
    for handle in dict.fromkeys(handles):
        sharers = [
            f"{other} in {body}"
            for body in module.bodies()
            for other in body.nodes.values()
            if _declared(other) == handle
        ]
        if len(sharers) > 1:
            more = " and others" if len(sharers) > _MAX_NAMED else ""
            return (
                f". The shared name {handle.name!r} is that of {' and '.join(sharers[:_MAX_NAMED])}"
                f"{more}: unless they are meant to be one resource, give each a name of its own"
            )
    return ""


def _declared(node: Node) -> Handle | None:
    attrs = node.proto.attr
    container, name = (
        attrs[key].s.decode(errors="surrogateescape") if key in attrs else ""
        for key in ("container", "shared_name")
    )
    return Handle(container, name) if name else None
