"""Switch and Merge become If.

Each Merge becomes an If of its own, under its own name, and a node moves into a branch only if all
its users are there. So a fetch needs just the nodes that it needed before. A conditional node with
users in several Ifs gets a guard: an If that runs it once, or gives fillers that nobody reads.
"""

from collections.abc import Callable

import numpy as np

from cluster.core.dtypes import DType
from cluster.core.errors import UnimplementedError
from cluster.graph.codec import Spelled
from cluster.graph.ir import ARG, Body, Node, Port
from cluster.graph.upgrading.context import UpgradeContext, place_like, recast, refusal, role
from cluster.graph.upgrading.liveness import ALWAYS, Choice, Liveness
from cluster.graph.upgrading.regions import Fork, Region, fail, filler
from cluster.graph.upgrading.variables import Variables

_INDEX = np.dtype(np.int32)


def upgrade_conds(
    context: UpgradeContext, variables: Variables, body: Body, in_loop: bool = False
) -> None:
    """A result that may be dead is refused, but `in_loop` it raises when it is dead.

    The gradient of a loop in a branch has such results, as it tests that predicate again.
    """
    if not any(map(context.takes, body.nodes.values())):
        return
    liveness = _analyze(context, body)
    conditional = [node for node in liveness.order if liveness.conditions[node.name]]
    if variables.convert(body, [node for node in conditional if not role(node)]):
        liveness = _analyze(context, body)
    _Rewrite(context, body, liveness).run(in_loop)


def _analyze(context: UpgradeContext, body: Body) -> Liveness:
    try:
        liveness = Liveness(context, body, thorough=False)
        if not liveness.partial:
            return liveness
    except UnimplementedError:
        pass
    return Liveness(context, body, thorough=True)


class _Rewrite:
    def __init__(self, context: UpgradeContext, body: Body, liveness: Liveness) -> None:
        self.context, self.body, self.live = context, body, liveness
        self.nodes = body.nodes
        self.root = Region(body, ALWAYS)
        self.is_main = body is context.module.main
        self.aliases: dict[str, Port] = {}  # the nodes that only pass a tensor on
        self.constants: set[str] = set()  # copied into each region that uses them
        self.copies: dict[tuple[str, Region], Port] = {}
        self.types: dict[Port, DType] = {}
        self.indexed: set[str] = set()  # the nodes whose output 1 is used
        self.wanted: dict[str, Region] = {}  # the innermost region around all of a node's users
        self.homes: dict[str, Region] = {}  # where a node stands, or else its outermost guard
        self.guards: dict[str, list[Region]] = {}  # the branches around a node, outermost first
        self.exports: dict[Port, Port] = {}
        self.forks: list[Fork] = []
        self.wiring: list[Callable[[], None]] = []  # waits until every node has its place

    def run(self, in_loop: bool) -> None:
        body, ends = self.body, self._ends(in_loop)
        order = [self._simplify(node, ends) for node in self.live.order]
        body.nodes = {}
        for name in ends:
            self._want(name, self.root)
            for literal in self.live.conditions[name]:
                self._want(self._resolve(self.live.predicates[literal >> 1]).node, self.root)
        for node in reversed(order):
            is_real = node.name not in self.aliases and node.name not in self.constants
            if is_real and (node.name in self.wanted or not self.live.conditions[node.name]):
                self._place(node)
        for wire in self.wiring:
            wire()
        for name in ends:
            self._keep(self.nodes[name])
        body.results = [
            port if port.node in ends else self._value(self._resolve(port), self.root)
            for port in body.results
        ]
        predicates = [self._value(self._predicate(fork), fork.region) for fork in self.forks]
        for fork, predicate in zip(reversed(self.forks), reversed(predicates), strict=True):
            fork.finish(predicate)
        rank = {name: index for index, name in enumerate(self.nodes)}
        for function in [body, *(b.body for fork in self.forks for b in fork.branches)]:
            function.nodes = dict(sorted(function.nodes.items(), key=lambda n: rank.get(n[0], -1)))

    def _ends(self, in_loop: bool) -> dict[str, None]:
        """The conditional nodes that are asked for from outside, so that their names must stay."""
        conditions, body = self.live.conditions, self.body
        for port in () if in_loop else body.results:
            source = self.nodes[port.node]
            if conditions[port.node] or (role(source) == "Switch" and self.context.takes(source)):
                raise refusal(source, f"it is a result of {body}, but is dead in one branch")
        used = {name for node in self.nodes.values() for name in node.sources()}
        named = self.context.essential if self.is_main else set(body.effects.values())
        ends = {port.node: None for port in body.results if conditions[port.node]}
        for name, node in self.nodes.items():
            if role(node) == "Switch" and self.context.takes(node):
                if name in named:
                    raise refusal(node, "the model points at it, and an If has no dead outputs")
            elif conditions[name] and (name in named or (name not in used and self._is_end(node))):
                ends[name] = None
        return ends

    def _is_end(self, unused: Node) -> bool:
        if not self.is_main:
            return bool(self.context.effects.of(unused))
        # What tf.cond and its gradient leave unused in a branch was never meant to be fetched.
        literals = self.live.conditions[unused.name]
        return not any(literal >> 1 in self.live.from_cond for literal in literals)

    def _resolve(self, port: Port) -> Port:
        return self.aliases.get(port.node, port)

    def _predicate(self, fork: Fork) -> Port:
        return self._resolve(self.live.predicates[fork.predicate])

    def _simplify(self, node: Node, ends: dict[str, None]) -> Node:
        """The node, or its stand-in, without Switches and edges that only mark its branch."""
        condition = self.live.conditions[node.name]
        is_switch = role(node) == "Switch" and self.context.takes(node)
        if node.name in self.live.ordered_switches:
            node.controls.append(node.inputs[1].node)
        controls = []
        for name in node.controls:
            source = self.nodes[name]
            if role(source) == "Switch" and name in self.aliases:
                controls.append(source.inputs[1].node)  # a Switch waited for its predicate too
            controls.append(self._resolve(Port(name)).node)
        node.controls = [
            name
            for name in dict.fromkeys(controls)
            if name not in self.constants
            and self.nodes[name].op != ARG
            and not self.live.tests(condition, name)
            and not (node.op == "Placeholder" and self.live.conditions[name])
        ]
        node.inputs = [self._resolve(port) for port in node.inputs]
        self.indexed.update(port.node for port in node.inputs if port.output == 1)
        is_plain = not node.controls and node.name not in ends
        if is_switch or (node.op == "Identity" and condition and is_plain):
            dtype = self.types[node.inputs[0]] = node.get("T")
            if is_plain:
                self.aliases[node.name] = node.inputs[0]
            else:
                gate = Node.new(self.context.fresh(f"{node.name}/after"), "Identity", T=dtype)
                gate.inputs, gate.controls = node.inputs[:1], node.controls
                self.nodes[gate.name] = place_like(gate, node)
                self.live.conditions[gate.name] = condition
                self.aliases[node.name] = Port(gate.name)
                return gate
        elif node.op == "Const" and condition and is_plain:
            self.constants.add(node.name)
        return node

    def _want(self, name: str, region: Region) -> None:
        self.wanted[name] = self.wanted.get(name, region).common_ancestor(region)

    def _fork(self, node: Node, region: Region, predicate: int) -> Fork:
        self.forks.append(Fork(self.context, node, region, predicate))
        self._want(self._predicate(self.forks[-1]).node, region)
        return self.forks[-1]

    def _new_if(self, model: Node, region: Region) -> Node:
        return place_like(self.context.add(region.body, f"{model.name}/If", "If"), model)

    def _place(self, node: Node) -> None:
        condition = self.live.conditions[node.name]
        region = self.wanted[node.name] if condition else self.root
        while not region.condition <= condition:
            region = region.parent
        self.homes[node.name] = region
        if len(region.condition) < len(condition):
            for literal in sorted(condition - region.condition):
                fork = self._fork(self._new_if(node, region), region, literal >> 1)
                region = fork.branches[literal & 1]
                self.guards.setdefault(node.name, []).append(region)
        region.body.add(node)
        if node.name in self.live.choices:
            self._place_merge(node, region)
        inputs, controls = list(node.inputs), node.controls  # a Merge wires its own
        node.controls = []
        for name in [*(port.node for port in inputs), *controls]:
            self._want(name, region)

        def wire() -> None:
            node.inputs = [self._value(port, region) for port in inputs] or node.inputs
            for name in controls:
                self._wait(node, region, name)

        self.wiring.append(wire)

    def _place_merge(self, node: Node, region: Region) -> None:
        choice, dtype = self.live.choices[node.name], node.get("T")
        types = [dtype]
        if (
            node.name in self.indexed
            or Port(node.name, 1) in self.body.results
            or (self.is_main and self.homes[node.name] is self.root)
        ):
            types.append(_INDEX)
        self.types |= {Port(node.name): dtype, Port(node.name, 1): _INDEX}
        bypassed = (self._resolve(Port(name)).node for name in self.live.bypassed[node.name])
        node.controls += [
            name
            for name in dict.fromkeys(bypassed)
            if name not in self.constants and self.nodes[name].op != ARG
        ]
        recast(node, "IdentityN", [], T=types)
        if choice.predicate is None:
            ports = self._leaf(node, choice, region, types)
            self.wiring.append(lambda: node.inputs.extend(ports()))
            return
        recast(node, "If", [])
        waiting = [(self._fork(node, region, choice.predicate), choice)]
        while waiting:
            fork, choice = waiting.pop()
            sides: list[Callable[[], list[Port]]] = []
            for branch, side in zip(fork.branches, choice.branches, strict=True):
                if side.predicate is None:
                    sides.append(self._leaf(node, side, branch, types))
                else:
                    inner = self._new_if(node, branch)
                    waiting.append((self._fork(inner, branch, side.predicate), side))
                    sides.append([Port(inner.name, k) for k in range(len(types))].copy)
            self._join(fork, sides, types)

    def _join(self, fork: Fork, sides: list[Callable[[], list[Port]]], types: list[DType]) -> None:
        def wire() -> None:
            for dtype, *ports in zip(types, sides[0](), sides[1](), strict=True):
                fork.output(ports, dtype)

        self.wiring.append(wire)

    def _leaf(
        self, merge: Node, choice: Choice, region: Region, types: list[DType]
    ) -> Callable[[], list[Port]]:
        """What a Merge gives in a region where its live input is known."""
        way, body = choice.way, region.body
        if way is None:
            fail(self.context, body, merge.name)
            return [filler(self.context, body, dtype) for dtype in types].copy
        port = self._resolve(way.port)
        self.types[port] = types[0]
        self._want(port.node, region)

        def ports() -> list[Port]:
            found = [self._value(port, region)]
            if len(types) == 2:
                found.append(self.context.constant(body, "index", _INDEX.type(way.position)))
                if region is self.root:  # which may be inside a loop that is left as it is
                    body.nodes[found[1].node].controls.append(found[0].node)
            return found

        return ports

    def _type(self, port: Port) -> DType:
        if port not in self.types:
            node = self.nodes[port.node]
            if node.op == ARG:
                self.types[port] = node.get("T")
            elif isinstance(port.output, Spelled):
                raise refusal(node, "its output passes into a branch, but is of an unknown type")
            else:
                for index, output in enumerate(self.context.module.outputs(node)):
                    self.types[Port(port.node, index)] = output.dtype
        return self.types[port]

    def _value(self, port: Port, region: Region) -> Port:
        """The tensor as `region` sees it."""
        if port.node in self.constants:
            if (port.node, region) not in self.copies:
                copy = self.nodes[port.node].copy()
                self.copies[port.node, region] = Port(region.body.add(copy).name)
            return self.copies[port.node, region]
        path, home = [], self.homes[port.node]
        while region is not home:
            path.append(region)
            region = region.parent
        seen = self._export(port) if port.node in self.guards else port
        for branch in reversed(path):
            assert branch.owner is not None
            seen = branch.owner.capture(seen, self._type(port), branch)
        return seen

    def _export(self, port: Port) -> Port:
        if port not in self.exports:
            seen, dtype = port, self._type(port)
            for branch in reversed(self.guards[port.node]):
                assert branch.owner is not None
                sides = branch.owner.branches
                ports = [
                    seen if b is branch else filler(self.context, b.body, dtype) for b in sides
                ]
                seen = branch.owner.output(ports, dtype)
            self.exports[port] = seen
        return self.exports[port]

    def _outer_name(self, name: str) -> str:
        """The node that stands for `name` in its home, and does not end before it does."""
        for branch in reversed(self.guards.get(name, ())):
            assert branch.owner is not None
            branch.body.effects[name] = name
            name = branch.owner.node.name
        return name

    def _wait(self, node: Node, region: Region, name: str) -> None:
        """A control edge cannot enter a function, so the If around `node` waits instead."""
        while region is not self.homes[name]:
            assert region.owner is not None
            node, region = region.owner.node, region.parent
        node.controls.append(self._outer_name(name))

    def _keep(self, node: Node) -> None:
        """Leaves a node of the same name outside, to be run or fetched."""
        guard = self._outer_name(node.name)
        kept = self.body.add(place_like(Node.new(node.name, "NoOp", [], [guard]), node))
        is_merge = node.name in self.live.choices
        is_fetched = self.is_main and (is_merge or not self.context.effects.of(node))
        if not is_fetched and Port(node.name) not in self.body.results:
            return
        count = 2 if is_merge else len(self.context.module.outputs(node))
        ports = [Port(node.name, index) for index in range(count)]
        if ports:
            # Only a fetch of this name may fail, so the check stands apart from the guard.
            region, checks = self.root, []
            for literal in sorted(self.live.conditions[node.name]):
                checks.append(self._new_if(node, region))
                self.forks.append(fork := Fork(self.context, checks[-1], region, literal >> 1))
                fail(self.context, fork.branches[1 - (literal & 1)].body, node.name)
                region = fork.branches[literal & 1]
            kept.controls.append(checks[0].name)
            recast(kept, "IdentityN", map(self._export, ports), T=list(map(self._type, ports)))
