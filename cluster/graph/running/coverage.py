"""Which ops of a graph have no kernel."""

from collections.abc import Iterable, Mapping, Sequence

from cluster.core.errors import NotFoundError, UnimplementedError
from cluster.eager.fallback import obstacle
from cluster.eager.signature import is_op
from cluster.eager.table import row_of
from cluster.graph.codec import parse_port
from cluster.graph.ir import Body, Module, Node
from cluster.graph.running.functions import Callee, callees, effects
from cluster.graph.running.plan import kind_of
from cluster.graph.running.pruning import prune
from cluster.graph.tpu.clusters import OUTLINED_OPS


def missing_kernels(module: Module, fetches: Iterable[str] | None = None) -> dict[str, list[str]]:
    """The nodes that would not run natively, by op: of those that `fetches` need, or of all."""
    main = module.main
    names = list(main.nodes) if fetches is None else [parse_port(each).node for each in fetches]
    for name in names:
        if name not in main.nodes:
            raise NotFoundError(f"the graph has no node named {name!r}")
    missing: dict[str, dict[str, None]] = {}
    seen: set[Callee] = set()
    bodies = [prune(main, (), (), names)]
    for body in bodies:  # grows on the way
        for node in body.nodes.values():
            is_op_of_its_own = kind_of(module, node) == "op" and node.op not in OUTLINED_OPS
            if is_op_of_its_own and not (is_op(node.op) and row_of(node.op).kernel):
                missing.setdefault(node.op, {})[label(body, node)] = None
            for callee in callees(module, node):
                if (callee := callee._replace(attrs=())) not in seen:
                    seen.add(callee)
                    function = module.functions[callee.name]
                    runs = effects(module, function, callee)
                    bodies.append(prune(function, (), function.results, runs))
    return {op: list(missing[op]) for op in sorted(missing)}


def label(body: Body, node: Node) -> str:
    return f"{node.name}@{body.name}" if body.name else node.name


def obstacles(ops: Iterable[str]) -> dict[str, str]:
    """Why the fallback cannot run each of these ops. Those that it can run are left out."""
    return {op: reason for op in ops if (reason := obstacle(op))}


def refusal(missing: Mapping[str, Sequence[str]], has_fallback: bool) -> UnimplementedError:
    blocked = obstacles(missing)
    lines = [
        f"  {op}: {', '.join(map(repr, nodes[:3]))}"
        + (f" and {len(nodes) - 3:,} more" if len(nodes) > 3 else "")
        + (f" ({blocked[op]})" if op in blocked else "")
        for op, nodes in sorted(missing.items())
    ]
    others = sorted(missing.keys() - blocked.keys())
    if has_fallback:
        cure = 'The fallback "tf" passes only arrays, so give each a kernel with Context.add_op'
    elif not others:
        cure = "Use other ops, or give each a kernel with Context.add_op"
    elif blocked:
        cure = (
            f'Give each a kernel with Context.add_op. A Context(fallback="tf") would run only '
            f"{', '.join(others)}"
        )
    else:
        cure = (
            'To run them through TensorFlow, give the session a Context(fallback="tf"); '
            "or give each a kernel with Context.add_op"
        )
    return UnimplementedError(
        "\n".join(["nothing ran, because podslice has no kernel for these ops:", *lines, cure])
    )
