"""When each node runs, in a body whose only flow to upgrade is Switch and Merge.

A literal says that one predicate has one value: it is twice the predicate's number, plus 1 for
true. A condition is a set of literals that must all hold. Predicates are numbered in the order of
the graph, so a predicate can be computed under the smaller literals of any condition that has it.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.graph.ir import Body, Node, Port
from cluster.graph.order import in_order
from cluster.graph.tpu.clusters import TPU_TAG
from cluster.graph.upgrading.context import UpgradeContext, refusal, role

Condition = frozenset[int]
ALWAYS: Condition = frozenset()
MAX_NESTING = 2_000
MAX_TESTS_PER_INPUT = 64


class Way(NamedTuple):
    """One input of a Merge."""

    condition: Condition
    port: Port
    position: int


@dataclass(slots=True)
class Choice:
    """A decision tree. It tests `predicate`, or takes `way`; with neither, no input is live."""

    predicate: int | None = None
    branches: list["Choice"] = field(default_factory=list)  # for false, then for true
    way: Way | None = None


class Liveness:
    """The conditions under which each node runs.

    `thorough` also sees through an Identity, a LogicalNot or a test of a Merge's index.

    That proves more Merges complete, but the If then ignores a value fed to such a node.
    """

    def __init__(self, context: UpgradeContext, body: Body, thorough: bool) -> None:
        self._context, self._nodes, self._thorough = context, body.nodes, thorough
        self.order = in_order(body)
        self.conditions: dict[str, Condition] = {}
        self.predicates: list[Port] = []
        self.choices: dict[str, Choice] = {}
        self.bypassed: dict[str, list[str]] = {}  # Merge inputs that may run and not be chosen
        self.ordered_switches: set[str] = set()  # their predicate waits for a control input
        self.from_cond: set[int] = set()  # the predicates that tf.cond switches on
        self.partial: dict[str, list[Way]] = {}  # Merges for which no input need be live
        self._numbers: dict[Port, int] = {}
        self._origins: dict[Port, tuple[Port, bool, bool]] = {}
        self._fixed: dict[Port, bool] = {}  # the predicates that have one value whenever they run
        self._outputs: dict[Port, Condition] = {}
        self._impossible: set[Condition] = set()
        self._unions: dict[tuple[Condition, Condition], Condition] = {}
        self._gaps: dict[str, frozenset[str]] = {}  # the partial Merges that a node comes after
        for node in self.order:
            self._visit(node)

    def tests(self, condition: Condition, name: str) -> bool:
        """Whether whatever runs under `condition` comes after the node `name`, as a predicate."""
        number = self._numbers.get(Port(name))
        return number is not None and not condition.isdisjoint((2 * number, 2 * number + 1))

    def _of(self, port: Port) -> Condition:
        return self._outputs.get(port) or self.conditions.get(port.node, ALWAYS)

    def _union(self, first: Condition, second: Condition) -> Condition:
        if first is second or not second:
            return first
        if not first:
            return second
        if (first, second) not in self._unions:
            small, large = sorted((first, second), key=len)
            added = small - large
            union = self._unions[first, second] = large | added if added else large
            if large in self._impossible or any(literal ^ 1 in union for literal in added):
                self._impossible.add(union)
        return self._unions[first, second]

    def _visit(self, node: Node) -> None:
        kind = role(node)
        if kind == "Merge" and self._context.takes(node):
            self._merge(node)
            return
        condition = ALWAYS
        if node.op not in ("ControlTrigger", "Placeholder"):
            for port in node.inputs:
                condition = self._union(condition, self._of(port))
            for name in node.controls:
                condition = self._union(condition, self.conditions[name])
        self.conditions[node.name] = condition
        if self._gaps and (gaps := [self._gaps[s] for s in node.sources() if s in self._gaps]):
            self._gaps[node.name] = gaps[0].union(*gaps[1:])
            if node.op == "ControlTrigger":
                raise self._gap(self._gaps[node.name], node)
        if kind and not self._context.takes(node):
            if condition:
                raise refusal(node, f"it lacks {TPU_TAG}, but is in a conditional that has it")
        elif kind == "Switch":
            self._switch(node, condition)
        if node.inputs and (origin := self._forwards(node, condition)):
            for output in range(2 if kind else 1):
                self._origins[Port(node.name, output)] = origin

    def _origin(self, port: Port) -> tuple[Port, bool, bool]:
        """Where a value comes from, whether negated, and whether it waits for more on its way."""
        return self._origins.get(port, (port, False, False))

    def _forwards(self, node: Node, condition: Condition) -> tuple[Port, bool, bool] | None:
        if node.op == "Equal":
            return self._index_test(node) if self._thorough else None
        if node.op == "Identity":
            passes = self._thorough or bool(condition) or _is_pred_id(node.name)
        elif node.op == "LogicalNot":
            passes = self._thorough
        else:
            passes = role(node) == "Switch" and self._context.takes(node)
        if not passes:
            return None
        port, negated, waits = self._origin(node.inputs[0])
        waits = waits or bool(node.controls) or node.name in self.ordered_switches
        return port, negated != (node.op == "LogicalNot"), waits

    def _index_test(self, node: Node) -> tuple[Port, bool, bool] | None:
        """What `Equal(merge:1, constant)` repeats: the Merge's one predicate, or a fixed value.

        That is how tf.gradients goes back through the Merges that an earlier gradient made.
        """
        index, wanted = (self._origin(port)[0] for port in node.inputs)
        choice, constant = self.choices.get(index.node), self._nodes[wanted.node]
        if choice is None or index.output != 1 or constant.op != "Const":
            return None
        ways = [side.way for side in choice.branches or [choice]]
        if (value := constant.get("value")).ndim or None in ways:
            return None
        is_equal = [way is not None and way.position == value.item() for way in ways]
        if choice.predicate is None or is_equal[0] == is_equal[1]:
            self._fixed[Port(node.name)] = is_equal[0]
            return Port(node.name), False, True
        return self.predicates[choice.predicate], is_equal[0], True

    def _switch(self, node: Node, condition: Condition) -> None:
        if len(condition) >= MAX_NESTING:
            raise refusal(node, f"conditionals nest more than {MAX_NESTING} deep")
        port, negated, waits = self._origin(node.inputs[1])
        number = self._numbers.setdefault(port, len(self.predicates))
        if number == len(self.predicates):
            self.predicates.append(port)
        if waits:
            self.ordered_switches.add(node.name)
        if _is_pred_id(node.inputs[1].node) or node.inputs[0] == node.inputs[1]:
            self.from_cond.add(number)
        for output in (0, 1):
            literals = frozenset([2 * number + (output ^ negated)])
            if self._fixed.get(port) == output ^ negated:
                literals = ALWAYS
            elif port in self._fixed:
                literals = frozenset([2 * number, 2 * number + 1])
                self._impossible.add(literals)
            self._outputs[Port(node.name, output)] = self._union(condition, literals)

    def _merge(self, node: Node) -> None:
        ways, gaps = [], []
        for position, port in enumerate(node.inputs):
            source = self._nodes[port.node]
            if port.node in self.partial and port.output == 0 and not source.controls:
                ways += [way._replace(position=position) for way in self.partial[port.node]]
                gaps.append(self._gaps[port.node] - {port.node})
            else:
                ways.append(Way(self._of(port), port, position))
                gaps.append(self._gaps.get(port.node, frozenset()))
        shared = gaps[0].intersection(*gaps[1:])
        gaps += [self._gaps.get(name, frozenset()) for name in node.controls]
        if unshared := shared.union(*gaps) - shared:
            raise self._gap(unshared, node)
        possible = [way for way in ways if way.condition not in self._impossible] or ways[:1]
        common = possible[0].condition
        if len(possible) > 1:
            common = common.intersection(*(way.condition for way in possible[1:]))
            if any(len(way.condition) == len(common) for way in possible):
                raise refusal(node, "two of its inputs can be live at once, so either may win")
        self.conditions[node.name] = common
        self.bypassed[node.name] = [way.port.node for way in ways if way not in possible]
        self.choices[node.name] = self._decide(node, possible, common)
        if node.name in self.partial:
            shared |= {node.name}
        if shared:
            self._gaps[node.name] = shared

    def _decide(self, node: Node, ways: list[Way], common: Condition) -> Choice:
        root, tests = Choice(), 0
        waiting = [(root, ways, common)]
        while waiting:
            choice, left, known = waiting.pop()
            if not left:
                self.partial[node.name] = ways
                continue
            untested = [way.condition - known for way in left]
            if not all(untested):
                choice.way = left[untested.index(ALWAYS)]
                self.bypassed[node.name] += [w.port.node for w in left if w is not choice.way]
                continue
            if (tests := tests + 1) > MAX_TESTS_PER_INPUT * len(ways):
                raise refusal(node, "its inputs depend on too many unrelated predicates")
            counts = Counter(literal >> 1 for literals in untested for literal in literals)
            ready = (number for number in counts if self._of(self.predicates[number]) <= known)
            choice.predicate = min(ready, key=lambda number: (-counts[number], number))
            for literal in (2 * choice.predicate, 2 * choice.predicate + 1):
                choice.branches.append(Choice())
                fitting = [way for way in left if literal ^ 1 not in way.condition]
                waiting.append((choice.branches[-1], fitting, known | {literal}))
        return root

    def _gap(self, merges: frozenset[str], observer: Node) -> Exception:
        reason = f"all of its inputs can be dead, and {observer} would go on without it"
        return refusal(self._nodes[min(merges)], reason)


def _is_pred_id(name: str) -> bool:
    return name.rpartition("/")[2].startswith("pred_id")
