"""The part of a body that one run needs."""

from collections.abc import Iterable, Sequence

from cluster.graph.ir import ARG, Body, Node, Port

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")


def prune(body: Body, feeds: Sequence[Port], results: Sequence[Port], runs: Iterable[str]) -> Body:
    """Each fed tensor becomes an argument named `node:k`, which no real node can be named."""
    arguments = {port: Port(str(port)) for port in feeds}
    # A fed placeholder counts as done. Any other node still runs for those that wait for it.
    done = {port.node for port in feeds if body.nodes[port.node].op in (*PLACEHOLDERS, ARG)}
    pruned = Body({}, body.proto, [arguments.get(port, port) for port in results])
    fed = {port.node: Node.new(port.node, ARG) for port in arguments.values()}
    # The roots come first, so that a depth-first order finishes one before it starts the next.
    names = [*(port.node for port in pruned.results), *(n for n in runs if n not in done), *fed]
    for name in names:  # grows on the way
        if name in fed:
            pruned.nodes[name] = fed[name]
        elif name not in pruned.nodes:
            node = body.nodes[name]
            inputs = [arguments.get(port, port) for port in node.inputs]
            controls = [each for each in node.controls if each not in done]
            names += pruned.add(Node(name, node.op, inputs, controls, node.proto)).sources()
    return pruned
