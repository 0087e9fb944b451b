"""Walks over a body's nodes. None of them recurses, so a graph may be of any depth."""

from collections.abc import Callable, Iterable

from cluster.core.errors import InvalidArgumentError
from cluster.graph.ir import Body, Node

BACK_EDGES = ("NextIteration", "RefNextIteration")


def ancestors(
    body: Body, names: Iterable[str], sources: Callable[[Node], Iterable[str]] = Node.sources
) -> set[str]:
    """`names`, and every node that they need."""
    found = set(names)
    waiting = list(found)
    while waiting:
        for source in sources(body.nodes[waiting.pop()]):
            if source not in found:
                found.add(source)
                waiting.append(source)
    return found


def consumers(body: Body) -> dict[str, list[Node]]:
    """The nodes that use each node, by data or by control; each once."""
    found: dict[str, list[Node]] = {name: [] for name in body.nodes}
    for node in body.nodes.values():
        for source in dict.fromkeys(node.sources()):
            found[source].append(node)
    return found


def in_order(body: Body) -> list[Node]:
    """Each node after its sources, but for a loop's back edges; otherwise in the body's order."""
    ordered: list[Node] = []
    done: dict[str, bool] = {}  # False while a node's sources are being visited
    for root in body.nodes.values():
        if root.name in done:
            continue
        done[root.name], path = False, [(root, iter(root.sources()))]
        while path:
            node, sources = path[-1]
            for name in sources:
                source = body.nodes[name]
                if source.op in BACK_EDGES and node.op in ("Merge", "RefMerge"):
                    continue
                if name not in done:
                    done[name] = False
                    path.append((source, iter(source.sources())))
                    break
                if not done[name]:
                    raise InvalidArgumentError(
                        f"{source} in {body} depends on itself, through {node}: "
                        "only a NextIteration may close a cycle"
                    )
            else:
                done[node.name] = True
                ordered.append(path.pop()[0])
    return ordered
