"""Readers of an Identity, or of another op that only hands on its input, read that input."""

from cluster.graph.ir import Node, Port
from cluster.graph.optimizing.scope import FLOW, is_placed_with
from cluster.graph.optimizing.shape_rules import ops
from cluster.graph.optimizing.sweep import Sweep

# StopGradient and PreventGradient hand on the value, but not the gradient.
_IDENTITIES = ops("Identity PlaceholderWithDefault Snapshot")


def remove_identities(sweep: Sweep, node: Node) -> None:
    # A Merge ignores a dead control input, so flow cannot take over an Identity's controls.
    if node.op not in FLOW and sweep.scope.module.knows(node.op):
        _absorb_waiting_identities(sweep, node)
    if not node.controls and _is_idle(sweep, node):
        sweep.forwarded[Port(node.name)] = node.inputs[0]


def _absorb_waiting_identities(sweep: Sweep, node: Node) -> None:
    if len(node.inputs) > 8:  # each step copies the controls
        return
    for place, port in enumerate(node.inputs):
        source = sweep.nodes[port.node]
        if source.controls and sweep.uses[source.name] == 1 and _is_idle(sweep, source):
            controls = sweep.inherited(node, [source.name])
            if controls is not None:
                node.inputs[place], node.controls = source.inputs[0], controls


def _is_idle(sweep: Sweep, node: Node) -> bool:
    # An IdentityN of several tensors also makes each wait for the others.
    if not (node.op in _IDENTITIES or (node.op == "IdentityN" and len(node.inputs) == 1)):
        return False
    source = sweep.nodes[node.inputs[0].node]
    if node.op == "Snapshot" and sweep.reads_variable(node):
        return False
    if source.op in FLOW and node.name in sweep.awaited:  # a branch's or a loop's pivot
        return False
    return not sweep.is_opaque(node.name) and sweep.is_plain(node) and is_placed_with(node, source)
