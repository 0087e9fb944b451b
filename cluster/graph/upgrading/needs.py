"""Which Exits of a frame share a While.

A fetch of one Exit ran only the loop variables that it needed. So Exits that need different feeds
or effects go to different Whiles, which repeat the pure nodes that they share. Exits that share a
stateful node have to stay together.
"""

import heapq
import re

from cluster.graph.ir import Body, Node, Port
from cluster.graph.order import consumers
from cluster.graph.upgrading.context import refusal, role
from cluster.graph.upgrading.effects import Effect, Effects
from cluster.graph.upgrading.frames import closure, exit_switch

# tf.gradients counts a loop's iterations, forward and backward, for its own use alone.
_GRADIENT_COUNTER = re.compile(r"(.*/)?[fb]_count(_[0-9]+)?")


class ExitNeeds:
    """For each node, a bit for every placeholder, check and write among its ancestors."""

    def __init__(
        self, body: Body, order: list[Node], effects: Effects, outermost: set[str]
    ) -> None:
        self._outermost = outermost  # the Exits that can be fetched
        self._bits = dict.fromkeys(body.nodes, 0)
        self._causes: list[Node] = []
        self._writes = 0
        self._effects = effects
        self._whiles: dict[str, int] = {}  # all that each new While runs
        for node in order:
            effect = effects.of(node)
            if effect >= Effect.CHECKS or node.op == "Placeholder":
                self._bits[node.name] = 1 << len(self._causes)
                self._causes.append(node)
                if effect == Effect.WRITES:
                    self._writes |= self._bits[node.name]
        users, ranks = consumers(body), {node.name: rank for rank, node in enumerate(order)}
        self._users = users
        waiting, queued = list(range(len(order))), set(range(len(order)))
        while waiting:
            queued.remove(rank := heapq.heappop(waiting))
            bits = self._bits[order[rank].name]
            for user in users[order[rank].name]:
                before = self._bits[user.name]
                after = before | bits if before else bits
                if after != before:
                    self._bits[user.name] = after
                    if ranks[user.name] not in queued:
                        queued.add(ranks[user.name])
                        heapq.heappush(waiting, ranks[user.name])

    def groups(self, members: dict[str, Node], exits: list[Node]) -> list[list[Node]]:
        alike: dict[tuple[int, Port], list[Node]] = {}
        for node in exits:
            key = self._bits[node.name], exit_switch(members, node).inputs[1]
            alike.setdefault(key, []).append(node)
        groups = list(alike.values())
        if len(groups) < 2:
            return groups
        effects = {name: self._effects.of(node) for name, node in members.items()}
        repeatable = Effect.NONE if Effect.WRITES in effects.values() else Effect.READS
        leaders, owners = list(range(len(groups))), dict[str, int]()
        for index, group in enumerate(groups):
            for name in closure(members, (node.name for node in group), set()):
                if effects[name] > repeatable:
                    other = leaders[owners.setdefault(name, index)]
                    if other != index:
                        leaders = [index if leader == other else leader for leader in leaders]
        joined: dict[int, list[Node]] = {}
        for leader, group in zip(leaders, groups, strict=True):
            joined.setdefault(leader, []).extend(group)
        return list(joined.values())

    def record(self, loop: Node, nodes: dict[str, Node], exits: list[Node]) -> None:
        """Refuses a While, made of `nodes`, if a fetch of one of its Exits would gain a write."""
        bits = 0
        for name, node in nodes.items():
            if name in self._whiles or role(node) == "Exit":
                bits |= self._whiles.get(name) or self._bits.get(name, 0)
        self._whiles[loop.name] = bits
        waiting, seen = [n for n in exits if n.name in self._outermost], set()
        while waiting:
            node = waiting.pop()
            if node.name in seen or not (gained := bits & ~self._bits[node.name] & self._writes):
                continue
            seen.add(node.name)
            if node.name in self._outermost and not _GRADIENT_COUNTER.fullmatch(node.name):
                raise self._gain(node, gained)
            waiting += self._users[node.name]  # what a counter gains, its gradient loop may gain

    def _gain(self, node: Node, gained: int) -> Exception:
        return refusal(
            node,
            "its loop's results share a stateful node, so one While must compute them all, "
            f"and a fetch of this one would then also run {self._causes[gained.bit_length() - 1]}",
        )
