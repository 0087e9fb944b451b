"""How much it matters whether, and how often, a node runs."""

import re
from enum import IntEnum
from functools import cache

from cluster.eager.signature import is_op, signature_of
from cluster.graph.ir import ARG, Body, Module, Node


class Effect(IntEnum):
    """A node's side effect, from none to a write, in rising order."""

    NONE = 0
    READS = 1  # may run twice, if nothing writes in between
    PRIVATE = 2  # must not run twice, but a needless run leaves no trace in a model's state
    CHECKS = 3  # may fail or print
    WRITES = 4


_STATEFUL_OPS = {
    Effect.READS: r"ReadVariableOp|ResourceGather(Nd)?|Var(HandleOp|IsInitializedOp)|Variable(V2)?"
    r"|VariableShape|IsVariableInitialized|LookupTable(Find|Size|Export)(V2)?|.*HashTable.*",
    Effect.PRIVATE: r"Stack.*|TensorArray.*|Random(?!ShuffleQueue).*|.*TruncatedNormal|Multinomial"
    r"|.*CandidateSampler|.*TemporaryVariable|Timestamp",
    Effect.CHECKS: r"Assert|CheckNumerics(V2)?|Print(V2)?",
}
_CALLS = ("If", "Case", "While", "StatefulPartitionedCall")


class Effects:
    """Finds each node's effect. A call has the strongest of the nodes that it may run."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._functions = dict.fromkeys(module.functions, Effect.NONE)
        callers: dict[str, set[str]] = {}
        for name, body in module.functions.items():
            for node in body.nodes.values():
                for callee in module.callees(node):
                    callers.setdefault(callee, set()).add(name)
        waiting = dict.fromkeys(module.functions)
        while waiting:
            name, _ = waiting.popitem()
            if self._functions[name] != self.learn(module.functions[name]):
                waiting.update(dict.fromkeys(callers.get(name, ())))

    def learn(self, function: Body) -> Effect:
        effect = max(map(self.of, function.nodes.values()), default=Effect.NONE)
        self._functions[function.name] = effect
        return effect

    def of(self, node: Node) -> Effect:
        effect = Effect.NONE if node.op in self._functions else _of_op(node.op)
        for callee in self._module.callees(node):
            effect = max(effect, self._functions.get(callee, Effect.WRITES))
        return effect


@cache
def _of_op(op: str) -> Effect:
    if op == ARG or op in _CALLS:
        return Effect.NONE
    if not is_op(op):
        return Effect.WRITES
    signature = signature_of(op)
    takes_ref = any(arg.is_ref for arg in signature.inputs) and not op.startswith("Ref")
    if not (signature.is_stateful or takes_ref):
        return Effect.NONE
    matches = (effect for effect, names in _STATEFUL_OPS.items() if re.fullmatch(names, op))
    return next(matches, Effect.WRITES)
