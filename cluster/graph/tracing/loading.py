"""All that comes before tracing: the upgrade, the plan, the variables, and the first refusals."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cluster.core.dtypes import RESOURCE, STRING, DType, is_float, name_of
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from cluster.eager.kernels.variables import Variable
from cluster.eager.resources import ResourceManager
from cluster.eager.table import keywords_of
from cluster.graph.ir import Body, Node, Port
from cluster.graph.model import Graph
from cluster.graph.running.feeds import Feed, find_feed, find_node, find_tensor
from cluster.graph.running.functions import Callee, is_write
from cluster.graph.running.plan import Plan, Planner, Step
from cluster.graph.running.refs import VARIABLES
from cluster.graph.session import Session
from cluster.graph.upgrading import upgrade
from cluster.graph.upgrading.regions import FILLER

_V1_FLOW = {"Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond"}
_PURE = ("Assert", "CheckNumerics", "XlaCallModule")  # stateful only so that they always run
_SAMPLED = (  # from the call's key, in samplers.py
    "Multinomial",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "TruncatedNormal",
)
_DECLARATIONS = (*VARIABLES, "VarHandleOp")
_READERS = (
    *_DECLARATIONS,
    "DisableCopyOnRead",
    "IsVariableInitialized",
    "ReadVariableOp",
    "ResourceGather",
    "VarIsInitializedOp",
    "VariableShape",
)


class Filler(np.ndarray):
    """What an upgraded branch gives in place of a dead tensor. Nothing reads it."""


@dataclass(frozen=True, slots=True)
class Loaded:
    """A graph that is ready to trace: its plan, its functions and its variables' values."""

    feeds: list[Feed]
    fetches: list[Port | None]  # None for a bare node, which only runs
    plan: Plan
    functions: dict[Callee, Plan]
    variables: ResourceManager
    parameters: dict[str, tuple[str, str]]  # the container and name of those a call may replace


def load(
    g: Graph, fetches: Sequence[str], fed: Sequence[str], init: Sequence[str], initialize: bool
) -> Loaded:
    functions = g.graph_def.library.function
    nodes = [*g.graph_def.node, *(node for each in functions for node in each.node_def)]
    has_v1_flow = any(node.op.removeprefix("Ref") in _V1_FLOW for node in nodes)
    with Session(upgrade(g) if has_v1_flow else g) as session:
        planner, resources = session._planner, session._state.resources
        module = planner.module
        feeds = [find_feed(module, name) for name in fed]
        ports = [feed.port for feed in feeds]
        if len(set(ports)) < len(ports):
            raise InvalidArgumentError(f"'{max(ports, key=ports.count)}' is fed twice")
        wanted = [find_tensor(module, name) if ":" in name else None for name in fetches]
        tensors = [port for port in wanted if port is not None]
        runs = [find_node(module, name).name for name in fetches if ":" not in name]
        plan = planner.plan(ports, tensors, runs)
        reached = dict(planner.functions)
        _refuse_early(plan, reached)
        mark_fillers(planner)
        for port in (*ports, *tensors):
            node = module.main.nodes[port.node]
            if not is_numeric(dtype := module.outputs(node)[port.output].dtype):
                raise refusal(module.main, node, f"JAX has no arrays of {name_of(dtype)}")
        for name in init:
            session.run([name])
        if g.restore is None and (unset := _unset(session, plan.body.nodes.values())):
            if not initialize:
                raise FailedPreconditionError(
                    f"the model has no checkpoint, so variable {unset[0].name!r} has no value: "
                    "load a SavedModel with its variables/, or a .meta file with its checkpoint "
                    "beside it. To run it untrained, pass initialize=True to to_jax, or "
                    "--init NODE to the command"
                )
            _initialize(session, module.main, unset)
        variables = ResourceManager()
        for key, resource in resources._resources.items():
            if isinstance(resource, Variable):
                variables.create(*key, resource)
    return Loaded(feeds, wanted, plan, reached, variables, _parameters(plan, reached, variables))


def _parameters(
    main: Plan, functions: dict[Callee, Plan], variables: ResourceManager
) -> dict[str, tuple[str, str]]:
    """The floating-point variables that the plans name."""
    nodes = (node for plan in (main, *functions.values()) for node in plan.body.nodes.values())
    keys = {(n.get("container"), n.get("shared_name")) for n in nodes if n.op in _DECLARATIONS}
    dtypes = {key: variables.lookup(*key).dtype for key in keys & variables._resources.keys()}
    return {
        ":".join(filter(None, key)): key
        for key in sorted(dtypes)
        if is_numeric(dtypes[key]) and is_float(dtypes[key])
    }


def is_numeric(dtype: DType) -> bool:
    return isinstance(dtype, np.dtype) and dtype != STRING


def refusal(body: Body, node: Node, reason: str) -> UnimplementedError:
    return UnimplementedError(f"cannot trace {node} in {body}: {reason}")


def obstacle(step: Step) -> str | None:
    """Why this step cannot be traced, whatever its inputs are."""
    call = step.call
    if step.kind in ("switch", "merge", "begin", "repeat", "endless"):
        return "it is V1 control flow that has no If or While form"
    if call is None or call.name in _READERS or call.name.startswith(("TensorArray", "Stack")):
        return None
    if "Table" in call.name:
        return "tables live on the host. Feed the lookup's result, or use graph.Session"
    if step.kind == "ref" or is_write(call.name):
        return "it changes a variable, and a JAX function has no state. Use graph.Session"
    if call.name in _SAMPLED:
        return None
    if "seed2" in call.attrs:
        return "it has random state, and no form that takes a key. Feed its output"
    if call.row.kernel is None:
        return None  # perhaps only the text of an Assert needs it
    has_state = call.signature.is_stateful or "resource_manager" in keywords_of(call.row.kernel)
    if has_state and call.name not in _PURE and RESOURCE not in call.output_dtypes:
        return "it has an effect on the host. Use graph.Session"
    return None


def _refuse_early(main: Plan, functions: dict[Callee, Plan]) -> None:
    """Branches and loops wait for the trace, since a constant may turn them off."""
    plans, seen = [main], set()
    for plan in plans:  # grows on the way
        for step in plan.steps:
            if reason := obstacle(step):
                raise refusal(plan.body, step.node, reason)
            if step.kind == "call" and step.callees[0] not in seen:
                seen.add(step.callees[0])
                plans.append(functions[step.callees[0]])


def mark_fillers(planner: Planner) -> None:
    for callee, plan in planner.functions.items():
        nodes = (node for node in plan.body.nodes.values() if node.op == "Const")
        fillers = {id(planner.constant(callee, node)) for node in nodes if node.get(FILLER)}
        for slot, value in plan.constants.items():
            if id(value) in fillers:
                plan.constants[slot] = value.view(Filler)


def _unset(session: Session, nodes: Iterable[Node]) -> list[Node]:
    """The variables among `nodes` that have no value."""
    resources = session._state.resources._resources
    return [
        node
        for node in nodes
        if node.op in _DECLARATIONS
        and (node.get("container"), node.get("shared_name")) not in resources
    ]


def _initialize(session: Session, main: Body, needed: list[Node]) -> None:
    """Run the initializer, which TensorFlow names `VARIABLE/Assign`, of each unset variable."""

    def run(nodes: Iterable[Node]) -> None:
        for node in nodes:
            if _unset(session, [node]):
                names = [f"{name}/Assign" for name in (node.name, node.get("shared_name"))]
                # One that needs a feed, or another variable, leaves its own unset.
                with suppress(FailedPreconditionError, InvalidArgumentError):
                    session.run([name for name in names if name in main.nodes][:1])

    run(needed)
    if _unset(session, needed):
        run(main.nodes.values())
        run(needed)
