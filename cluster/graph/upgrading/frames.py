"""Which loop each node is in, and which feeds and effects each node needs."""

import heapq
from dataclasses import dataclass, field

from cluster.core.errors import InvalidArgumentError
from cluster.graph.ir import Body, Node
from cluster.graph.order import consumers
from cluster.graph.upgrading.effects import Effect, Effects
from cluster.graph.upgrading.workshop import role


@dataclass(slots=True, eq=False)
class Frame:
    """`nodes` has the loop's Enters and Exits, but not the nodes of the loops inside it."""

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


class Needs:
    """For each node, a bit for every placeholder, check and write among its ancestors."""

    def __init__(self, body: Body, order: list[Node], effects: Effects) -> None:
        self.bits = dict.fromkeys(body.nodes, 0)
        self._causes: list[Node] = []
        self._writes = 0
        for node in order:
            effect = effects.of(node)
            if effect >= Effect.CHECKS or node.op == "Placeholder":
                self.bits[node.name] = 1 << len(self._causes)
                self._causes.append(node)
                if effect == Effect.WRITES:
                    self._writes |= self.bits[node.name]
        users, ranks = consumers(body), {node.name: rank for rank, node in enumerate(order)}
        waiting, queued = list(range(len(order))), set(range(len(order)))
        while waiting:
            queued.remove(rank := heapq.heappop(waiting))
            bits = self.bits[order[rank].name]
            for user in users[order[rank].name]:
                before = self.bits[user.name]
                after = before | bits if before else bits
                if after != before:
                    self.bits[user.name] = after
                    if ranks[user.name] not in queued:
                        queued.add(ranks[user.name])
                        heapq.heappush(waiting, ranks[user.name])

    def write_among(self, bits: int) -> Node | None:
        writes = bits & self._writes
        return self._causes[writes.bit_length() - 1] if writes else None
