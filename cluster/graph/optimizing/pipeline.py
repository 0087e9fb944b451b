"""The order of the passes."""

from collections.abc import Iterable

from cluster.graph.codec import decode, encode
from cluster.graph.model import Graph
from cluster.graph.optimizing.arithmetic import simplify_arithmetic
from cluster.graph.optimizing.controls import remove_controls
from cluster.graph.optimizing.duplicates import join_duplicates
from cluster.graph.optimizing.folding import fold_constants, fold_shapes
from cluster.graph.optimizing.identities import remove_identities
from cluster.graph.optimizing.kept import what_to_keep, with_kept_signatures
from cluster.graph.optimizing.pruning import prune_functions, prune_nodes
from cluster.graph.optimizing.scope import scopes
from cluster.graph.optimizing.sweep import Pass, sweep
from cluster.graph.verify import verify

# Each is sound alone. Together in one sweep, each sees what the others made of a node's
# ancestors, so a chain of shapes and constants of any length needs no further round.
PASSES: tuple[Pass, ...] = (
    fold_shapes,
    fold_constants,
    simplify_arithmetic,
    remove_controls,
    remove_identities,
    join_duplicates,
)
SWEEPS = 2  # the second takes what only the first one's pruning brought to light


def optimize(g: Graph, keep: Iterable[str] | None = None) -> Graph:
    """A smaller copy of `g`. `keep` names every node or tensor that will be fetched or fed."""
    module = decode(g.graph_def)
    verify(module)
    kept = what_to_keep(g, module, keep)
    prune_functions(module, kept.functions)
    for scope in scopes(module, kept):
        prune_nodes(scope)
        for _ in range(SWEEPS):
            sweep(scope, PASSES)
            if not prune_nodes(scope):
                break
    prune_functions(module, kept.functions)
    return with_kept_signatures(g, kept).with_graph_def(encode(module))
