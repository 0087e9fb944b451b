"""Each frame becomes a While, innermost first.

A fetch of one Exit ran only the loop variables that it needed. So Exits that need different feeds
or effects go to different Whiles, which repeat the pure nodes that they share.
"""

from collections.abc import Iterable

import numpy as np

from cluster.graph.ir import Body, Node, Port
from cluster.graph.order import in_order
from cluster.graph.upgrading.conds import upgrade_conds
from cluster.graph.upgrading.effects import Effect
from cluster.graph.upgrading.frames import Frame, Needs, find_frames, malformed
from cluster.graph.upgrading.variables import Variables
from cluster.graph.upgrading.workshop import TPU_TAG, Workshop, place_like, recast, refusal, role
from cluster.graph.values import encode_shape


def upgrade_loops(shop: Workshop, variables: Variables, body: Body) -> None:
    if not any(role(node) not in ("", "Switch", "Merge") for node in body.nodes.values()):
        return
    order = in_order(body)
    frames, needs = find_frames(order), Needs(body, order, shop.effects)
    used = {name for node in order for name in node.sources()}
    named = shop.essential if body is shop.module.main else set(body.effects.values())
    kept_inside: dict[Frame, Node] = {}
    for frame in frames:
        assert frame.parent is not None
        flow = [node for node in frame.nodes if role(node)]
        left = kept_inside.get(frame) or next((n for n in flow if not shop.takes(n)), None)
        if not any(role(node) == "Enter" and shop.takes(node) for node in flow):
            kept_inside[frame.parent] = flow[0]
            if taken := [n for n in flow if shop.takes(n) and role(n) not in ("Switch", "Merge")]:
                raise refusal(taken[0], f"it has {TPU_TAG}, but its loop's Enters do not")
            continue
        if left is not None:
            raise refusal(left, f"it lacks {TPU_TAG}, but is in a loop that has it")
        exits = [node for node in flow if role(node) == "Exit"]
        if frame.parent.parent is not None:
            exits = [node for node in exits if node.name in used]
        for node in frame.nodes:
            if node.name in named and role(node) != "Exit":
                raise refusal(node, "the model points at it, but it is inside a loop")
        members = {node.name: node for node in frame.nodes}
        loops = [_Loop(shop, members, group) for group in _groups(shop, members, exits, needs)]
        made = [loop.build(variables) for loop in loops]
        for name in members:
            del body.nodes[name]
        for nodes in made:
            frame.parent.nodes += map(body.add, nodes)


def _closure(members: dict[str, Node], names: Iterable[str], stop: set[str]) -> dict[str, Node]:
    """`names` and their ancestors in the frame. Nodes in `stop` are taken but not followed."""
    found, waiting = {}, list(names)
    while waiting:
        name = waiting.pop()
        if name not in found:
            node = found[name] = members[name]
            if name not in stop and role(node) != "Enter":
                waiting += node.sources()
    return found


def _groups(
    shop: Workshop, members: dict[str, Node], exits: list[Node], needs: Needs
) -> list[list[Node]]:
    """The Exits of each While."""
    alike: dict[tuple[int, Port], list[Node]] = {}
    for node in exits:
        key = needs.bits[node.name], _exit_switch(members, node).inputs[1]
        alike.setdefault(key, []).append(node)
    groups = list(alike.values())
    if len(groups) < 2:
        return groups
    effects = {name: shop.effects.of(node) for name, node in members.items()}
    repeatable = Effect.NONE if Effect.WRITES in effects.values() else Effect.READS
    leaders, owners = list(range(len(groups))), dict[str, int]()
    for index, group in enumerate(groups):
        for name in _closure(members, (node.name for node in group), set()):
            if effects[name] > repeatable:
                other = leaders[owners.setdefault(name, index)]
                if other != index:
                    leaders = [index if leader == other else leader for leader in leaders]
    joined: dict[int, list[Node]] = {}
    for leader, group in zip(leaders, groups, strict=True):
        joined.setdefault(leader, []).extend(group)
    for first, *others in joined.values():
        for other in others:
            write = needs.write_among(needs.bits[first.name] ^ needs.bits[other.name])
            if write is not None:
                raise refusal(
                    other,
                    f"it shares a stateful node with {first}, so one While must compute both, "
                    f"yet only one of them runs {write}",
                )
    return list(joined.values())


def _exit_switch(members: dict[str, Node], exit_node: Node) -> Node:
    port = exit_node.inputs[0]
    while members[port.node].op in ("Identity", "RefIdentity"):
        port = members[port.node].inputs[0]
    if port.output != 0 or not _is_loop_switch(members, members[port.node]):
        raise refusal(exit_node, "it does not take output 0 of a Switch on its loop's LoopCond")
    return members[port.node]


def _is_loop_switch(members: dict[str, Node], node: Node) -> bool:
    return role(node) == "Switch" and members[node.inputs[1].node].op == "LoopCond"


class _Loop:
    """The part of a frame that some of its Exits need."""

    def __init__(self, shop: Workshop, members: dict[str, Node], exits: list[Node]) -> None:
        self.shop, self.exits = shop, exits
        self.nodes = nodes = _closure(members, (node.name for node in exits), set())
        self.test, *others = (node for node in nodes.values() if node.op == "LoopCond")
        if others:
            raise malformed(others[0], f"{self.test} already decides when the loop ends")
        self.slots: dict[str, int] = {}  # the While's input, for each Merge and constant Enter
        self.enters: list[Node] = []  # one for each slot
        self.updates: list[str] = []  # the NextIterations, for the first slots
        self.controls: list[str] = []
        for node in reversed(nodes.values()):
            if role(node) == "Merge":
                self._add_variable(node)
        invariants: dict[Port, int] = {}
        for node in nodes.values():
            if role(node) == "Enter":
                self.controls += node.controls
                if node.get("is_constant"):
                    self.slots[node.name] = invariants.setdefault(node.inputs[0], len(self.enters))
                    if self.slots[node.name] == len(self.enters):
                        self.enters.append(node)
        self.types = [node.get("T") for node in self.enters]

    def _add_variable(self, merge: Node) -> None:
        sources = {role(self.nodes[port.node]): self.nodes[port.node] for port in merge.inputs}
        if "NextIteration" not in sources:
            return
        if len(merge.inputs) != 2 or "Enter" not in sources or sources["Enter"].get("is_constant"):
            raise refusal(merge, "a loop variable must merge one Enter and one NextIteration")
        self.slots[merge.name] = len(self.enters)
        self.enters.append(sources["Enter"])
        self.updates.append(sources["NextIteration"].name)

    def build(self, variables: Variables) -> list[Node]:
        """The While, and an Identity for each Exit."""
        shop, name = self.shop, self.test.name.rpartition("/")[0] or self.test.name
        switches = {n.name for n in self.nodes.values() if _is_loop_switch(self.nodes, n)}
        header = _closure(self.nodes, [self.test.name], set(self.slots))
        steps = self._steps(switches)
        self._check(header, steps, switches)
        cond, _ = self._function(name, "cond", header, switches)
        shop.result(cond, Port(self.test.name), np.dtype(bool))
        body, args = self._function(name, "body", steps, switches)
        results = [*map(Port, self.updates), *args[len(self.updates) :]]
        for port, dtype in zip(results, self.types, strict=True):
            shop.result(body, port, dtype)
        for function in (cond, body):
            upgrade_conds(shop, variables, function)
        prefix, (cond_name, body_name) = shop.finish([cond, body])
        loop = Node.new(
            shop.fresh(f"{name}/While"),
            f"{prefix}While",
            [node.inputs[0] for node in self.enters],
            dict.fromkeys(self.controls),
            T=self.types,
            cond=cond_name,
            body=body_name,
            output_shapes=[encode_shape(None)] * len(self.types),
            parallel_iterations=self.enters[0].get("parallel_iterations"),
        )
        return [place_like(loop, self.test), *(self._exit(node, loop) for node in self.exits)]

    def _steps(self, switches: set[str]) -> dict[str, Node]:
        """The body's nodes: all that the next iteration needs, but for the predicate."""
        steps: dict[str, Node] = {}
        stop, waiting = switches | self.slots.keys() | {self.test.name}, self.updates
        while waiting:
            found = _closure(self.nodes, waiting, stop)
            reached = [node for name, node in found.items() if name in switches]
            reached = [node for node in reached if node.name not in steps]
            steps |= found
            waiting = [name for n in reached for name in (n.inputs[0].node, *n.controls)]
        return steps

    def _check(self, header: dict[str, Node], steps: dict[str, Node], switches: set[str]) -> None:
        effects = {name: self.shop.effects.of(node) for name, node in self.nodes.items()}
        repeatable = Effect.NONE if Effect.WRITES in effects.values() else Effect.READS
        for name, node in self.nodes.items():
            if node.op == "Placeholder":
                raise refusal(node, "a placeholder cannot move into a loop's function")
            if name in header and name in steps and effects[name] > repeatable:
                raise refusal(node, "it is stateful, and both the loop's test and its body use it")
            if name not in header and name not in steps and effects[name]:
                raise refusal(node, "it is stateful, and in neither the loop's test nor its body")
            if role(node) == "Enter":
                if name not in self.slots and (name in header or name in steps):
                    raise refusal(node, "it lasts one iteration, but is not a loop variable")
            elif name not in self.slots and (name in header or name in steps):
                for port in node.inputs:
                    if port.node in switches and port.output == 0:
                        raise refusal(node, "it takes a loop's final value into the next iteration")
                    if port.node in self.slots and port.output == 1:
                        raise refusal(node, "it uses the index of a loop variable's Merge")
        # The part before the Switches runs once more than the body does.
        gated, waiting, users = set(switches), list(switches), dict[str, list[str]]()
        for name, node in steps.items():
            for source in () if name in self.slots else node.sources():
                users.setdefault(source, []).append(name)
        while waiting:
            fresh = set(users.get(waiting.pop(), ())) - gated
            gated |= fresh
            waiting += fresh
        for name, node in steps.items():
            if name not in gated and effects[name] > Effect.PRIVATE:
                raise refusal(node, "it also runs when the loop ends, but the test does not use it")

    def _function(
        self, owner: str, part: str, nodes: dict[str, Node], switches: set[str]
    ) -> tuple[Body, list[Port]]:
        function = self.shop.function(owner, part)
        args = [self.shop.argument(function, dtype) for dtype in self.types]

        def renamed(port: Port) -> Port:
            if port.node in self.slots:
                return args[self.slots[port.node]]
            return Port(port.node) if port.node in switches else port

        for name, original in reversed(nodes.items()):
            if name in self.slots:
                continue
            node = function.add(original.copy())
            node.inputs = list(map(renamed, node.inputs))
            node.controls = [name for name in node.controls if name not in self.slots]
            if original is self.test and part == "body":
                node.controls = []
                recast(node, "Const", [], dtype=np.dtype(bool), value=np.array(True))
            elif original is self.test:
                recast(node, "Identity", node.inputs, T=np.dtype(bool))
            elif name in switches or role(node) == "NextIteration":
                recast(node, "Identity", node.inputs[:1], T=node.get("T"))
        return function, args

    def _exit(self, exit_node: Node, loop: Node) -> Node:
        source = _exit_switch(self.nodes, exit_node).inputs[0]
        while self.nodes[source.node].op == "Identity":
            source = self.nodes[source.node].inputs[0]
        if source.node not in self.slots or source.output != 0:
            raise refusal(exit_node, "what it returns is not a loop variable")
        node = exit_node.copy()
        node.controls = []
        recast(node, "Identity", [Port(loop.name, self.slots[source.node])], T=node.get("T"))
        return node
