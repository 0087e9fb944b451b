"""The order in which a body's nodes run, with each V1 loop as one unbroken stretch."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cluster.core.errors import InvalidArgumentError
from cluster.graph.ir import Body, Node
from cluster.graph.order import BACK_EDGES, consumers, in_order

ENTERS = ("Enter", "RefEnter")
EXITS = ("Exit", "RefExit")
MERGES = ("Merge", "RefMerge")
SWITCHES = ("Switch", "RefSwitch")


@dataclass(slots=True, eq=False)
class ScheduledFrame:
    """A V1 loop, or the body itself. An Enter runs outside its loop, and an Exit inside."""

    name: str = ""
    parent: "ScheduledFrame | None" = None
    members: "list[Node | ScheduledFrame]" = field(default_factory=list)
    borders: list[Node] = field(default_factory=list)  # its Enters, Exits and NextIterations

    def __str__(self) -> str:
        return f"the loop {self.name!r}" if self.parent else "no loop"


class Schedule:
    """A topological order of a body's nodes, in which writes come as late as they can.

    So a read sees the old value unless the graph puts it after the write, as a loss does
    that is fetched with its train op.
    """

    def __init__(self, body: Body, writes: Callable[[Node], bool]) -> None:
        self._body, self._nodes = body, in_order(body)
        self.root = ScheduledFrame()
        self._frames = [self.root]
        self._home: dict[str, ScheduledFrame] = {}
        self.frame_of_outputs: dict[str, ScheduledFrame] = {}
        self._assign_frames()
        self._sort(writes)

    def walk(self) -> Iterator[tuple[Node | ScheduledFrame, bool]]:
        """Every node; and each loop before its members, and again with True after them."""
        path = [(self.root, iter(self.root.members))]
        while path:
            for member in path[-1][1]:
                yield member, False
                if isinstance(member, ScheduledFrame):
                    path.append((member, iter(member.members)))
                    break
            else:
                frame = path.pop()[0]
                if path:
                    yield frame, True

    def never_dead(self) -> set[str]:
        """The nodes that no Switch can stop. A NextIteration among them repeats forever."""
        users = consumers(self._body)
        live = {n.name: len({p.node for p in n.inputs}) for n in self._nodes if n.op in MERGES}
        waiting = [
            node
            for node in self._nodes
            if node.op in SWITCHES + EXITS or (node.op in ENTERS and not node.get("is_constant"))
        ]
        mortal = {node.name for node in waiting}
        while waiting:
            name = waiting.pop().name
            for user in users[name]:
                if user.op in MERGES:
                    live[user.name] -= any(port.node == name for port in user.inputs)
                spared = live.get(user.name) or user.op in (*ENTERS, "ControlTrigger")
                if not spared and user.name not in mortal:
                    mortal.add(user.name)
                    waiting.append(user)
        return self._body.nodes.keys() - mortal

    def _assign_frames(self) -> None:
        loops: dict[tuple[ScheduledFrame, str], ScheduledFrame] = {}
        outputs = self.frame_of_outputs
        for node in self._nodes:
            home = next((outputs[name] for name in node.sources() if name in outputs), self.root)
            self._home[node.name] = outputs[node.name] = home
            home.members.append(node)
            if node.op in ENTERS:
                key = home, node.get("frame_name")
                if key not in loops:
                    loops[key] = ScheduledFrame(key[1], home)
                    home.members.append(loops[key])
                    self._frames.append(loops[key])
                outputs[node.name] = loops[key]
                loops[key].borders.append(node)
            elif node.op in EXITS + BACK_EDGES:
                if home.parent is None:
                    raise InvalidArgumentError(
                        f"{node} in {self._body} is in no loop: no Enter leads to it, "
                        "or a tensor inside its loop was fed"
                    )
                home.borders.append(node)
                if node.op in EXITS:
                    outputs[node.name] = home.parent
        for node in self._nodes:
            for name in node.sources():
                if outputs[name] is not self._home[node.name]:
                    raise InvalidArgumentError(
                        f"{node} in {self._body} can never run: its input {name!r} is in "
                        f"{outputs[name]}, and another in {self._home[node.name]}. Only an Enter "
                        "or an Exit crosses a loop's border, and a tensor inside cannot be fed"
                    )

    def _sort(self, writes: Callable[[Node], bool]) -> None:
        after: dict[Node | ScheduledFrame, list[Node | ScheduledFrame]] = defaultdict(list)
        needs: dict[Node | ScheduledFrame, int] = defaultdict(int)
        for node in self._nodes:
            for name in node.sources():
                source = self._body.nodes[name]
                if source.op not in BACK_EDGES:
                    later = self._home[node.name] if source.op in ENTERS else node
                    after[self._home[name] if source.op in EXITS else source].append(later)
                    needs[later] += 1
        writing: set[Node | ScheduledFrame] = {node for node in self._nodes if writes(node)}
        for frame in reversed(self._frames):  # inner loops first
            members, frame.members = frame.members, []
            if not writing.isdisjoint(members):
                writing.add(frame)
            ranks = {member: (member in writing, index) for index, member in enumerate(members)}
            ready = sorted(ranks[member] for member in members if not needs[member])
            while ready:
                frame.members.append(members[heapq.heappop(ready)[1]])
                for later in after[frame.members[-1]]:
                    needs[later] -= 1
                    if not needs[later]:
                        heapq.heappush(ready, ranks[later])
            if len(frame.members) < len(members):
                stuck = next(each for each in members if needs[each] and isinstance(each, Node))
                raise InvalidArgumentError(
                    f"{self._body} can never finish: {stuck} waits for a loop that needs its own "
                    "result to start. Give each loop a frame_name of its own"
                )
