"""One body, with the limits on what may be done to its nodes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from cluster.eager.signature import is_op, signature_of
from cluster.eager.table import row_of
from cluster.graph.custom_gradients import overrides_gradient
from cluster.graph.ir import ARG, Body, Module, Node
from cluster.graph.optimizing.kept import Kept
from cluster.graph.tpu.clusters import sealed_nodes

_FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration")
FLOW = frozenset({*_FLOW, *(f"Ref{op}" for op in _FLOW), "LoopCond", "ControlTrigger", "_SwitchN"})
PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
_PURE_CALLS = frozenset({"PartitionedCall", "StatelessIf", "StatelessCase", "StatelessWhile"})
_REMARKS = frozenset({"_output_shapes", "_user_specified_name"})  # notes that steer nothing
MAX_FOLDED_TOTAL = 512 << 20  # a GraphDef cannot pass 2 GiB


@dataclass(slots=True)
class Budget:
    """The bytes of constants that folding may still make, in all bodies together."""

    left: int = MAX_FOLDED_TOTAL


@dataclass(frozen=True, slots=True)
class RewriteScope:
    """The body that a pass rewrites, with the nodes that it must leave alone."""

    module: Module
    body: Body
    roots: set[str]  # they stay, with all that they need
    opaque: set[str]  # they may be fed, so nothing is assumed of their outputs
    stateful_functions: set[str]
    budget: Budget

    def is_pure(self, node: Node) -> bool:
        """Whether it has no effect, and its outputs and gradient follow from its op and inputs."""
        if overrides_gradient(node):
            return False
        if _is_pure_op(node.op):
            return True
        is_call = node.op in _PURE_CALLS or node.op in self.module.functions
        return is_call and all(
            name in self.module.functions and name not in self.stateful_functions
            for name in self.module.callees(node)
        )


def scopes(module: Module, kept: Kept) -> Iterator[RewriteScope]:
    stateful, budget = _stateful_functions(module), Budget()
    # A TPU cluster stays as it is, and so does all that it reads: XLA optimizes it as a whole.
    roots = kept.nodes | sealed_nodes(module.main, kept.nodes)
    yield RewriteScope(module, module.main, roots, roots | kept.feedable, stateful, budget)
    for name, body in module.functions.items():
        if _is_template(body):
            continue
        named = {*body.effects.values(), *(kept.captured.get(name, set()) & body.nodes.keys())}
        # TensorFlow's gradients want each result to be a tensor of its own.
        named.update(port.node for port in body.results)
        # A call by name runs every stateful node, whether or not a result needs it.
        effects = {
            node.name
            for node in body.nodes.values()
            if _has_state(module, node) or not stateful.isdisjoint(module.callees(node))
        }
        named |= sealed_nodes(body, named | effects)
        roots = {*body.arguments, *named, *effects}
        yield RewriteScope(module, body, roots, named, stateful, budget)


def notes(node: Node) -> dict[str, bytes]:
    """The attributes that steer placement, compilers or gradients."""
    attrs = node.proto.attr
    return {
        key: attrs[key].SerializeToString(deterministic=True)
        for key in attrs
        if key.startswith("_") and key not in _REMARKS
    }


def colocations(node: Node) -> list[str]:
    if "_class" not in node.proto.attr:
        return []
    entries = node.proto.attr["_class"].list.s
    return [entry[5:].decode(errors="replace") for entry in entries if entry.startswith(b"loc:@")]


def is_placed_with(node: Node, other: Node) -> bool:
    """Whether `node` asks for no placement that `other` does not have."""
    if node.proto.device not in ("", other.proto.device):
        return False
    own = notes(node)
    if own and colocations(node) == [other.name]:
        del own["_class"]
    return not own or own.items() <= notes(other).items()


@cache
def gives_refs(op: str) -> bool:
    return any(arg.is_ref for arg in signature_of(op).outputs)


def _is_pure_op(op: str) -> bool:
    return is_op(op) and _is_pure_kernel(op)


@cache
def _is_pure_kernel(op: str) -> bool:
    """An op with no kernel here is left alone: its signature may not tell of all that it does."""
    signature = signature_of(op)
    return not (
        signature.is_stateful
        or op in FLOW
        or op in PLACEHOLDERS
        or any(arg.is_ref for arg in (*signature.inputs, *signature.outputs))
        or (row_of(op).kernel is None and op != "PlaceholderWithDefault")
    )


def _has_state(module: Module, node: Node) -> bool:
    if node.op == ARG or node.op in module.functions:
        return False
    if not is_op(node.op):
        return True
    signature = signature_of(node.op)
    return signature.is_stateful or any(arg.is_ref for arg in signature.inputs)


def _stateful_functions(module: Module) -> set[str]:
    found, callers = set(), defaultdict(list)
    for name, body in module.functions.items():
        assert body.proto is not None
        if body.proto.signature.is_stateful or body.effects:
            found.add(name)
        for node in body.nodes.values():
            if _has_state(module, node):
                found.add(name)
            for callee in module.callees(node):
                callers[callee].append(name)
    waiting = [*found, *(callers.keys() - module.functions.keys())]
    while waiting:
        for caller in callers[waiting.pop()]:
            if caller not in found:
                found.add(caller)
                waiting.append(caller)
    return found


def _is_template(body: Body) -> bool:
    """Whether its callers fill in attributes such as `$T`."""
    attrs = (value for node in body.nodes.values() for value in node.proto.attr.values())
    return any(value.placeholder for value in attrs)
