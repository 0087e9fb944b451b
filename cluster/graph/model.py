"""What `graph.load` returns."""

from dataclasses import dataclass, replace
from typing import Self

from cluster.core.protos.graph_pb2 import GraphDef
from cluster.core.protos.saved_model_pb2 import MetaGraphDef


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Graph:
    """A graph, and what its file kept beside it. Passes return a new one."""

    graph_def: GraphDef
    meta_graph: MetaGraphDef | None = None  # without its graph_def
    directory: str | None = None  # a SavedModel's, which holds its variables and assets

    def with_graph_def(self, graph_def: GraphDef) -> Self:
        return replace(self, graph_def=graph_def)
