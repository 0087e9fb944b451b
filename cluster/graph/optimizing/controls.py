"""A control edge from a node that has no effect and cannot fail moves to that node's sources.

So edges that lead back only to constants and NoOps go altogether. A branch or a loop begins at a
node of V1 flow, which no edge is moved to, so its constants stay inside it.
"""

from cluster.graph.ir import ARG, Node
from cluster.graph.optimizing.scope import FLOW, is_placed_with
from cluster.graph.optimizing.shape_rules import UNARY, infer_shape, is_static, ops
from cluster.graph.optimizing.sweep import MAX_CONTROLS, Sweep

_NEVER_FAIL = UNARY | ops("Const Identity NoOp Rank Shape Size Snapshot StopGradient")
_FAIL_BY_SHAPE = ops("Add AddV2 Maximum Minimum Mul Sub")


def remove_controls(sweep: Sweep, node: Node) -> None:
    if node.controls and node.op not in FLOW:
        read = {port.node for port in node.inputs if sweep.can_wait_for(port.node)}
        read.update(_moved(sweep, list(read)))  # data edges already wait for all of these
        node.controls = [name for name in _moved(sweep, node.controls) if name not in read]
    if node.op == ARG:
        sweep.waits[node.name] = []
    elif _is_harmless(sweep, node):
        _note_waits(sweep, node)


def _moved(sweep: Sweep, names: list[str]) -> list[str]:
    return list(dict.fromkeys(each for name in names for each in sweep.waits.get(name, [name])))


def _is_harmless(sweep: Sweep, node: Node) -> bool:
    if node.op in _FAIL_BY_SHAPE:
        is_safe = all(is_static(sweep.shape(port)) for port in node.inputs) and is_static(
            infer_shape(node, map(sweep.known, node.inputs))
        )
    else:
        is_safe = node.op in _NEVER_FAIL
    return is_safe and not sweep.reads_variable(node)


def _note_waits(sweep: Sweep, node: Node) -> None:
    if not all(sweep.can_wait_for(port.node) for port in node.inputs):
        return
    waits = _moved(sweep, node.sources())
    if waits and sweep.is_opaque(node.name):
        return
    limit = MAX_CONTROLS if sweep.uses[node.name] == 1 else 1  # so that edges do not multiply
    if len(waits) <= limit and all(is_placed_with(node, sweep.nodes[name]) for name in waits):
        sweep.waits[node.name] = waits
