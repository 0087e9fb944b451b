"""The functions that Xla ops name, such as reducers and comparators, for their kernels to call."""

from functools import partial
from typing import Any

import numpy as np

from cluster.core.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from cluster.core.protos.graph_pb2 import NameAttrList
from cluster.eager.call import Call
from cluster.eager.kernels.xla import REPLACE, XLA_OPS, Computation
from cluster.eager.static import static_inputs
from cluster.graph.ir import ARG, Body, Module, Node, Port
from cluster.graph.order import ancestors, in_order
from cluster.graph.running.functions import CALLERS, callees


def kernel_attrs(module: Module, node: Node) -> dict[str, Any]:
    """The node's attributes, with a `Computation` for each function of an Xla op."""
    attrs = node.attrs()
    for attr, value in attrs.items() if node.op in XLA_OPS else ():
        if isinstance(value, NameAttrList):
            if (body := module.functions.get(value.name)) is None:
                raise NotFoundError(f"it calls {value.name!r}, but the graph has no such function")
            attrs[attr] = Computation(value.name, partial(_run, module, body), _only_op(body))
    return attrs


def _only_op(body: Body) -> str | None:
    def source(port: Port) -> Node:
        node = body.nodes[port.node]
        return source(node.inputs[0]) if node.op == "Identity" else node

    if len(body.arguments) != 2 or len(body.results) != 1:
        return None
    result = source(body.results[0])
    if result.name == body.arguments[1]:
        return REPLACE
    return result.op if [source(each).name for each in result.inputs] == body.arguments else None


def _run(module: Module, body: Body, *arguments: Any) -> list[Any]:
    """On JAX's traced arrays. What follows from constants alone stays NumPy's."""
    import jax.numpy as jnp

    if len(arguments) != len(body.arguments):
        raise InvalidArgumentError(f"{body} must take {len(arguments)} scalars")
    values = {name: [each] for name, each in zip(body.arguments, arguments, strict=True)}
    roots = (port.node for port in body.results)
    needed = ancestors(body, roots, lambda node: (port.node for port in node.inputs))
    for node in in_order(body):
        if node.name in needed and node.op != ARG:
            inputs = [values[port.node][port.output] for port in node.inputs]
            values[node.name] = _outputs(module, body, node, inputs)
    return [jnp.asarray(values[port.node][port.output]) for port in body.results]


def _outputs(module: Module, body: Body, node: Node, inputs: list[Any]) -> list[Any]:
    import jax.numpy as jnp

    if node.op == "Const":
        return [node.get("value")]
    if node.op in module.functions or CALLERS.get(node.op, ("",))[0] == "call":
        return _run(module, module.functions[callees(module, node)[0].name], *inputs)
    call = Call(node.op, node.attrs())
    is_known = all(isinstance(each, np.ndarray) for each in inputs)
    if call.signature.is_stateful or (call.row.host_only and not is_known):
        raise UnimplementedError(f"XLA cannot run {node} in {body}")
    if is_known:
        return call.run(np, inputs)
    static = zip(inputs, static_inputs(call), strict=True)
    return call.run(jnp, [each if is_static else jnp.asarray(each) for each, is_static in static])
