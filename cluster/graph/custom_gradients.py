"""Nodes whose gradient is not that of their op, as from `tf.custom_gradient`."""

from cluster.graph.ir import Module, Node

_OVERRIDE = "_gradient_op_type"  # names a Python function that TensorFlow had registered


def overrides_gradient(node: Node) -> bool:
    """Every call of a `tf.function` has the attribute too, but keeps the usual gradient."""
    attrs = node.proto.attr
    return _OVERRIDE in attrs and not attrs[_OVERRIDE].s.startswith(b"PartitionedCall")


def gradient_refusal(module: Module, node: Node) -> str | None:
    """Why differentiating the node's forward computation would give the wrong gradient."""
    if node.op == "PreventGradient":
        reason = node.get("message") or "the graph forbids it"
        return f"{node} has no gradient: {reason}. Stop the gradient of what leads to it"
    if overrides_gradient(node):
        cure = f"delete its attribute {_OVERRIDE!r} from graph_def"
    elif (pairs := module.proto.library.gradient) and not {
        pair.function_name for pair in pairs
    }.isdisjoint(module.callees(node)):
        cure = "delete its function from graph_def.library.gradient"
    else:
        return None
    return (
        f"{node} has a custom gradient, which only TensorFlow can run. "
        f"To differentiate the ops as they are, {cure}"
    )
