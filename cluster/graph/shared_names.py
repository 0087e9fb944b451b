"""Names for the resources that would otherwise go by their node's."""

from cluster.graph.codec import decode, encode
from cluster.graph.ir import Module
from cluster.graph.model import Graph

_VARIABLES = ("Variable", "VariableV2")


def share_resource_names(g: Graph) -> Graph:
    """Gives each unnamed variable and table its node's name, or NODE@FUNCTION in a function."""
    module = decode(g.graph_def)
    share_names(module)
    return g.with_graph_def(encode(module))


def share_names(module: Module) -> None:
    for body in module.bodies():
        in_function = body is not module.main
        for node in body.nodes.values():
            if in_function and not module.knows(node.op):
                continue
            attrs = module.signature(node).attrs
            is_table = "shared_name" in attrs and "use_node_name_sharing" in attrs
            if not (is_table or node.op in _VARIABLES):
                continue
            given = node.proto.attr.get("shared_name")
            if given is None or not (given.s or given.placeholder):
                node.set("shared_name", f"{node.name}@{body.name}" if in_function else node.name)
