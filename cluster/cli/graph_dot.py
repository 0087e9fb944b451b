"""A graph in Graphviz's DOT language."""

from collections.abc import Container

from cluster.cli.reporting import printable
from cluster.graph.ir import Module


def picture(module: Module, missing_ops: Container[str]) -> str:
    """Each function is a box, control edges are dashed, and ops with no kernel are red."""
    lines = ["digraph {", "  node [shape=box, style=rounded];"]
    for number, body in enumerate(module.bodies()):
        ids = {name: f"n{number}_{index}" for index, name in enumerate(body.nodes)}
        statements = []
        for node in body.nodes.values():
            here = ids[node.name]
            calls = [f"calls {name}" for name in module.callees(node) if name != node.op]
            color = ", color=red" if node.op in missing_ops else ""
            statements.append(f"{here} [label={_label(node.name, node.op, *calls)}{color}];")
            for port in node.inputs:
                label = f' [label="{port.output}"]' if port.output else ""
                statements.append(f"{ids[port.node]} -> {here}{label};")
            statements += [f"{ids[name]} -> {here} [style=dashed];" for name in node.controls]
        if body is not module.main:
            inside = [f"  {line}" for line in (f"label={_label(body.name)};", *statements)]
            statements = [f"subgraph cluster_{number} {{", *inside, "}"]
        lines += [f"  {line}" for line in statements]
    return "\n".join([*lines, "}"])


def _label(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
