"""Which loop each node is in."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from cluster.core.errors import InvalidArgumentError
from cluster.graph.ir import Node
from cluster.graph.upgrading.context import refusal, role


@dataclass(slots=True, eq=False)
class Frame:
    """One V1 while loop.

    `nodes` has the loop's Enters and Exits, but not the nodes of the loops inside it.
    """

    name: str
    parent: "Frame | None"
    nodes: list[Node] = field(default_factory=list)


def malformed(node: Node, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"cannot upgrade {node}, whose loop is malformed: {reason}")


def find_frames(order: list[Node]) -> list[Frame]:
    """The loops, each before the one around it."""
    root = Frame("", None)
    frames: dict[tuple[Frame, str], Frame] = {}
    delivers_to: dict[str, Frame] = {}
    for node in order:
        found = {delivers_to[name] for name in node.sources() if name in delivers_to}
        if len(found) > 1:
            names = " and ".join(sorted(repr(frame.name) for frame in found))
            raise malformed(node, f"its inputs come from the frames {names}")
        frame, kind = found.pop() if found else root, role(node)
        if kind == "Enter":
            name = node.get("frame_name")
            frame = frames.setdefault((frame, name), Frame(name, frame))
        elif kind in ("Exit", "NextIteration", "LoopCond") and frame is root:
            raise malformed(node, "no Enter leads to it")
        frame.nodes.append(node)
        delivers_to[node.name] = frame.parent if kind == "Exit" and frame.parent else frame
    for node in order:
        if role(node) == "Merge" and len({delivers_to[port.node] for port in node.inputs}) > 1:
            raise malformed(node, "its NextIteration is in another frame")
    return list(reversed(frames.values()))


def closure(members: dict[str, Node], names: Iterable[str], stop: set[str]) -> dict[str, Node]:
    """`names` and their ancestors in the frame. Nodes in `stop` are taken but not followed."""
    found, waiting = {}, list(names)
    while waiting:
        name = waiting.pop()
        if name not in found:
            node = found[name] = members[name]
            if name not in stop and role(node) != "Enter":
                waiting += node.sources()
    return found


def exit_switch(members: dict[str, Node], exit_node: Node) -> Node:
    port = exit_node.inputs[0]
    while members[port.node].op in ("Identity", "RefIdentity"):
        port = members[port.node].inputs[0]
    if port.output != 0 or not is_loop_switch(members, members[port.node]):
        raise refusal(exit_node, "it does not take output 0 of a Switch on its loop's LoopCond")
    return members[port.node]


def is_loop_switch(members: dict[str, Node], node: Node) -> bool:
    return role(node) == "Switch" and members[node.inputs[1].node].op == "LoopCond"
