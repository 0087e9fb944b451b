"""A plan: the steps of one run, as data. It needs no context, and holds no state.

Values lie in numbered slots. A slot that is empty stands for a dead tensor, so a step with a
dead input only has to be skipped, and a slot that was freed is dead in the next iteration.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cluster.core.dtypes import Array
from cluster.core.errors import Error, InvalidArgumentError, ResourceExhaustedError
from cluster.eager.call import Call
from cluster.graph.custom_gradients import gradient_refusal
from cluster.graph.ir import ARG, Body, Module, Node, Port
from cluster.graph.order import BACK_EDGES
from cluster.graph.running import functions
from cluster.graph.running.computations import kernel_attrs
from cluster.graph.running.functions import CALLERS, Callee
from cluster.graph.running.pruning import PLACEHOLDERS, prune
from cluster.graph.running.refs import VARIABLES, is_ref_op
from cluster.graph.running.schedule import ENTERS, EXITS, MERGES, SWITCHES, Schedule, ScheduledFrame

MAX_INSTANCES = 1_000_000  # of functions; only attributes that grow with each call reach it
_DONE = -1  # the output that a control edge waits for: dead if its node is
_FORWARDS = (*ENTERS, *EXITS, *BACK_EDGES, "LoopCond", "RefIdentity", "PlaceholderWithDefault")
# What a step does, for the ops that need no kernel. The others are of kind "ref" or "op".
KINDS = {
    **dict.fromkeys(_FORWARDS, "forward"),
    **dict.fromkeys(SWITCHES, "switch"),
    **dict.fromkeys(MERGES, "merge"),
    **dict.fromkeys(PLACEHOLDERS, "unfed"),
    **dict.fromkeys(("NoOp", "ControlTrigger", ARG), "nothing"),
    **{op: kind for op, (kind, _) in CALLERS.items()},
    "Const": "constant",
}


@dataclass(slots=True, eq=False)
class Step:
    """One instruction of a plan.

    A V1 loop lies between a "begin" and a "repeat", which frees only when the loop ends.
    """

    kind: str
    node: Node
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    guards: tuple[int, ...] = ()  # the control inputs that may be dead
    done: int | None = None
    reads: tuple[int, ...] = ()  # the places among `inputs` of ref variables to read first
    frees: list[int] = field(default_factory=list)
    call: Call | None = None
    callees: tuple[Callee, ...] = ()
    constant: Array | None = None
    gradient_refusal: str | None = None  # why the step must not be differentiated
    jump: int = 0  # taken by a "begin" with no live input, and by a "repeat" with any


@dataclass(slots=True, eq=False)
class Plan:
    """A body's steps in order, which read and write numbered slots."""

    module: Module
    body: Body
    has_v1_flow: bool
    size: int = 0
    arguments: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    constants: dict[int, Array] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)


def kind_of(module: Module, node: Node) -> str:
    if node.op in module.functions:
        return "call"
    return KINDS.get(node.op) or ("ref" if is_ref_op(node.op) else "op")


class Planner:
    """Makes a module's plans. They share its functions' plans, its calls and its constants."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.functions: dict[Callee, Plan] = {}
        self._writers = functions.writing_functions(module)
        self._is_write: dict[str, bool] = {}
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._constants: dict[tuple[Callee | None, str], Array] = {}

    def plan(self, feeds: Sequence[Port], fetches: Sequence[Port], runs: Sequence[str]) -> Plan:
        """Afterwards `functions` has the plan of every function that this one may reach."""
        main = _Builder(self, None, prune(self.module.main, feeds, fetches, runs)).build(feeds)
        new: dict[Callee, Plan] = {}
        waiting = [main]
        while waiting:
            for callee in (each for step in waiting.pop().steps for each in step.callees):
                if callee not in self.functions and callee not in new:
                    new[callee] = self._plan_function(callee)
                    waiting.append(new[callee])
            if len(new) > MAX_INSTANCES:
                raise ResourceExhaustedError(f"the run calls over {MAX_INSTANCES:,} functions")
        self.functions.update(new)
        return main

    def _plan_function(self, callee: Callee) -> Plan:
        body = functions.instantiate(self.module, callee)
        arguments = [Port(name) for name in body.arguments]
        pruned = prune(body, arguments, body.results, functions.effects(self.module, body, callee))
        return _Builder(self, callee, pruned).build(arguments)

    def writes(self, node: Node) -> bool:
        if node.op in CALLERS or node.op in self.module.functions:
            return not self._writers.isdisjoint(self.module.callees(node))
        if node.op not in self._is_write:
            self._is_write[node.op] = functions.is_write(node.op)
        return self._is_write[node.op]

    def call(self, node: Node) -> Call:
        attrs = node.proto.attr
        key = node.op, *((k, attrs[k].SerializeToString()) for k in sorted(attrs) if k[:1] != "_")
        if key not in self._calls:
            self._calls[key] = Call(node.op, kernel_attrs(self.module, node))
        return self._calls[key]

    def constant(self, callee: Callee | None, node: Node) -> Array:
        if (callee, node.name) not in self._constants:
            value = node.get("value")
            if getattr(value, "dtype", "") != node.get("dtype"):
                raise InvalidArgumentError("its value is not a tensor of its dtype")
            self._constants[callee, node.name] = value
        return self._constants[callee, node.name]


class _Builder:
    def __init__(self, planner: Planner, callee: Callee | None, body: Body) -> None:
        self._planner, self._callee, self._body = planner, callee, body
        nodes = body.nodes.values()
        has_v1_flow = any(node.op in SWITCHES + ENTERS + MERGES for node in nodes)
        self._plan = Plan(planner.module, body, has_v1_flow)
        self._awaited = {name for node in nodes for name in node.controls}
        self._used = {port.node for node in nodes for port in node.inputs}
        self._used.update(port.node for port in body.results)
        self._slots: dict[tuple[str, int, bool], int] = {}
        self._ports: dict[str, list[int]] = {}  # the outputs of each of a loop's borders
        self._last_use: dict[int, Step] = {}
        self._refs = {node.name for node in nodes if node.op.startswith("Ref")}
        self._snapshots: set[str] = set()

    def build(self, arguments: Sequence[Port]) -> Plan:
        plan, schedule = self._plan, Schedule(self._body, self._planner.writes)
        endless = schedule.never_dead() if plan.has_v1_flow else set()
        starts: list[int] = []
        for member, is_over in schedule.walk():
            if isinstance(member, Node):
                try:
                    self._add(member, member.op in BACK_EDGES and member.name in endless)
                except Error as error:
                    raise type(error)(f"{member} in {self._body}: {error}") from None
            elif is_over:
                self._add_repeat(member, starts.pop())
            else:
                enters = [self._slot(each.name, 0) for each in member.borders if each.op in ENTERS]
                self._append(Step("begin", member.borders[0], tuple(enters)))
                starts.append(len(plan.steps))
        for port in self._body.results:
            if (frame := schedule.frame_of_outputs[port.node]) is not schedule.root:
                raise InvalidArgumentError(
                    f"{self._body.nodes[port.node]} in {self._body} is inside {frame}, and has a "
                    "value for each iteration: fetch one of the loop's Exit nodes"
                )
        plan.arguments = tuple(self._slot(str(port), 0) for port in arguments)
        plan.results = tuple(self._slot(*port) for port in self._body.results)
        kept = {*plan.results, *plan.constants}
        for slot, step in self._last_use.items():
            if slot not in kept:
                step.frees.append(slot)
        plan.size = len(self._slots)
        return plan

    def _slot(self, node: str, output: int, for_next_iteration: bool = False) -> int:
        return self._slots.setdefault((node, output, for_next_iteration), len(self._slots))

    def _add(self, node: Node, is_endless: bool) -> None:
        planner, plan = self._planner, self._plan
        step = Step("endless" if is_endless else kind_of(planner.module, node), node)
        if plan.has_v1_flow and step.kind != "merge" and node.op != "ControlTrigger":
            step.guards = tuple(self._slot(name, _DONE) for name in node.controls)
        has_done = plan.has_v1_flow and node.name in self._awaited
        if step.kind == "nothing" and not has_done:
            return
        if step.kind == "unfed" and not step.guards and self._callee is None:
            raise InvalidArgumentError(f"the run needs it: feed '{node.name}:0'")
        if step.kind == "constant":
            step.constant = planner.constant(self._callee, node)
            if not step.guards and not has_done:
                plan.constants[self._slot(node.name, 0)] = step.constant
                return
        if step.kind in ("op", "ref"):
            step.call = planner.call(node)
            count = len(step.call.output_dtypes)
        else:
            step.callees = functions.callees(planner.module, node)
            count = len(planner.module.outputs(node))
        step.gradient_refusal = gradient_refusal(planner.module, node)
        is_back = node.op in BACK_EDGES
        step.inputs = tuple(self._slot(*port) for port in node.inputs)
        step.outputs = tuple(self._slot(node.name, index, is_back) for index in range(count))
        step.done = self._slot(node.name, _DONE, is_back) if has_done else None
        if node.op in ENTERS + EXITS + BACK_EDGES:
            self._ports[node.name] = [0, _DONE] if has_done else [0]
        self._settle_refs(step)
        self._append(step)

    def _settle_refs(self, step: Step) -> None:
        node, module = step.node, self._planner.module
        if step.kind == "ref":
            self._refs.add(node.name)
        places = [place for place, port in enumerate(node.inputs) if port.node in self._refs]
        if places and self._is_snapshot(node):
            step.kind = "forward"
            self._refs.add(node.name)
            self._snapshots.add(node.name)
        elif places:
            takes = [] if step.kind == "op" else module.parameters(node)
            step.reads = tuple(p for p in places if p >= len(takes) or not takes[p].is_ref)

    def _is_snapshot(self, node: Node) -> bool:
        """Whether this is a variable's `v/read`, with no order of its own.

        In TensorFlow it shares the variable's memory, so each consumer sees the writes before it.
        """
        if node.op != "Identity" or node.controls or node.name in self._awaited:
            return False
        source = self._body.nodes[node.inputs[0].node]
        return node.name in self._used and (
            source.op in VARIABLES or source.name in self._snapshots
        )

    def _add_repeat(self, loop: ScheduledFrame, start: int) -> None:
        inputs, outputs, lasting = [], [], []
        for node in loop.borders:
            slots = [self._slot(node.name, port) for port in self._ports[node.name]]
            if node.op in BACK_EDGES:
                inputs += [self._slot(node.name, port, True) for port in self._ports[node.name]]
                outputs += slots
            elif node.op in EXITS or node.get("is_constant"):
                lasting += slots
        step = Step("repeat", loop.borders[0], tuple(inputs), tuple(outputs), jump=start)
        self._plan.steps.append(step)
        self._plan.steps[start - 1].jump = len(self._plan.steps)
        self._last_use.update(dict.fromkeys([*inputs, *lasting], step))
        for slot in outputs:
            self._last_use.setdefault(slot, step)

    def _append(self, step: Step) -> None:
        self._plan.steps.append(step)
        for slot in (*step.inputs, *step.guards, *step.outputs, step.done):
            if slot is not None:
                self._last_use[slot] = step
