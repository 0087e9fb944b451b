"""Each frame becomes a While, or several, innermost first."""

import numpy as np

from cluster.graph.ir import Body, Node, Port
from cluster.graph.order import in_order
from cluster.graph.tpu.clusters import TPU_TAG
from cluster.graph.upgrading.conds import upgrade_conds
from cluster.graph.upgrading.context import UpgradeContext, place_like, recast, refusal, role
from cluster.graph.upgrading.effects import Effect
from cluster.graph.upgrading.frames import (
    Frame,
    closure,
    exit_switch,
    find_frames,
    is_loop_switch,
    malformed,
)
from cluster.graph.upgrading.needs import ExitNeeds
from cluster.graph.upgrading.variables import Variables
from cluster.graph.values import encode_shape


def upgrade_loops(context: UpgradeContext, variables: Variables, body: Body) -> None:
    if not any(role(node) not in ("", "Switch", "Merge") for node in body.nodes.values()):
        return
    order = in_order(body)
    frames = find_frames(order)
    top = [frame for frame in frames if frame.parent and frame.parent.parent is None]
    outermost = {node.name for frame in top for node in frame.nodes if role(node) == "Exit"}
    needs = ExitNeeds(body, order, context.effects, outermost)
    used = outermost.union(*(node.sources() for node in order))
    named = context.essential if body is context.module.main else set(body.effects.values())
    kept_inside: dict[Frame, Node] = {}
    for frame in frames:
        assert frame.parent is not None
        flow = [node for node in frame.nodes if role(node)]
        left = kept_inside.get(frame) or next((n for n in flow if not context.takes(n)), None)
        if not any(role(node) == "Enter" and context.takes(node) for node in flow):
            kept_inside[frame.parent] = flow[0]
            if taken := [
                n for n in flow if context.takes(n) and role(n) not in ("Switch", "Merge")
            ]:
                raise refusal(taken[0], f"it has {TPU_TAG}, but its loop's Enters do not")
            continue
        if left is not None:
            raise refusal(left, f"it lacks {TPU_TAG}, but is in a loop that has it")
        exits = [node for node in flow if role(node) == "Exit" and node.name in used]
        for node in frame.nodes:
            if node.name in named and role(node) != "Exit":
                raise refusal(node, "the model points at it, but it is inside a loop")
        members = {node.name: node for node in frame.nodes}
        made = []
        for group in needs.groups(members, exits):
            loop = _Loop(context, members, group)
            made.append(loop.build(variables))
            needs.record(made[-1][0], loop.nodes, group)
        for name in members:
            del body.nodes[name]
        for nodes in made:
            frame.parent.nodes += map(body.add, nodes)


class _Loop:
    """The part of a frame that some of its Exits need."""

    def __init__(
        self, context: UpgradeContext, members: dict[str, Node], exits: list[Node]
    ) -> None:
        self.context, self.exits = context, exits
        self.nodes = nodes = closure(members, (node.name for node in exits), set())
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
        context, name = self.context, self.test.name.rpartition("/")[0] or self.test.name
        switches = {n.name for n in self.nodes.values() if is_loop_switch(self.nodes, n)}
        header = closure(self.nodes, [self.test.name], set(self.slots))
        steps = self._steps(switches)
        self._check(header, steps, switches)
        cond, _ = self._function(name, "cond", header, switches)
        context.result(cond, Port(self.test.name), np.dtype(bool))
        body, args = self._function(name, "body", steps, switches)
        results = [*map(Port, self.updates), *args[len(self.updates) :]]
        for port, dtype in zip(results, self.types, strict=True):
            context.result(body, port, dtype)
        for function in (cond, body):
            upgrade_conds(context, variables, function, in_loop=True)
        prefix, (cond_name, body_name) = context.finish([cond, body])
        loop = Node.new(
            context.fresh(f"{name}/While"),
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
            found = closure(self.nodes, waiting, stop)
            reached = [node for name, node in found.items() if name in switches]
            reached = [node for node in reached if node.name not in steps]
            steps |= found
            waiting = [name for n in reached for name in (n.inputs[0].node, *n.controls)]
        return steps

    def _check(self, header: dict[str, Node], steps: dict[str, Node], switches: set[str]) -> None:
        effects = {name: self.context.effects.of(node) for name, node in self.nodes.items()}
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
        function = self.context.function(owner, part)
        args = [self.context.argument(function, dtype) for dtype in self.types]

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
        source = exit_switch(self.nodes, exit_node).inputs[0]
        while self.nodes[source.node].op == "Identity":
            source = self.nodes[source.node].inputs[0]
        if source.node not in self.slots or source.output != 0:
            raise refusal(exit_node, "what it returns is not a loop variable")
        node = exit_node.copy()
        node.controls = []
        recast(node, "Identity", [Port(loop.name, self.slots[source.node])], T=node.get("T"))
        return node
