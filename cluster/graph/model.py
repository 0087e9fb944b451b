"""What `graph.load` returns."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from cluster.core.protos.graph_pb2 import GraphDef
from cluster.core.protos.saved_model_pb2 import MetaGraphDef, SavedModel, SignatureDef
from cluster.graph import meta


class Restore(NamedTuple):
    """How to load a model's variables: run `op`, with `prefix` fed to `filename_tensor`."""

    op: str
    filename_tensor: str
    prefix: str


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Graph:
    """A graph, and what its file kept beside it. Passes return a new one."""

    graph_def: GraphDef
    meta_graph: MetaGraphDef | None = None  # without its graph_def
    directory: str | None = None  # a SavedModel's, which holds its variables and assets
    checkpoint: str | None = None  # the prefix of the variables' values
    _container: SavedModel | None = None  # the rest of a SavedModel, with an empty MetaGraph ...
    _position: int = 0  # ... at this index, for this graph

    def with_graph_def(self, graph_def: GraphDef) -> Self:
        """Collections forget the nodes that are gone, since TensorFlow would refuse them."""
        kept = self.meta_graph and meta.following(self.meta_graph, self.graph_def, graph_def)
        return replace(self, graph_def=graph_def, meta_graph=kept)

    @property
    def tags(self) -> list[str]:
        return sorted(self._meta.meta_info_def.tags)

    @property
    def signatures(self) -> dict[str, SignatureDef]:
        found = self._meta.signature_def
        return {name: found[name] for name in sorted(found) if name not in meta.OP_SIGNATURES}

    @property
    def assets(self) -> dict[str, str]:
        """The absolute path to feed to each asset's tensor."""
        if self.directory is None:
            return {}
        return {
            asset.tensor_info.name: meta.asset_path(self.directory, asset)
            for asset in meta.assets(self._meta)
        }

    @property
    def init_ops(self) -> list[str]:
        """The nodes to run once the variables are restored."""
        return meta.init_ops(self._meta)

    @property
    def restore(self) -> Restore | None:
        saver = self._meta.saver_def
        if self.checkpoint is None or not saver.restore_op_name:
            return None
        op = meta.node_of(saver.restore_op_name)
        return Restore(op, saver.filename_tensor_name, self.checkpoint)

    def essential_names(self) -> list[str]:
        """The nodes and tensors of this graph that its MetaGraph points at."""
        nodes = {node.name for node in self.graph_def.node}
        return sorted({name for name in meta.names(self._meta) if meta.node_of(name) in nodes})

    def essential_functions(self) -> list[str]:
        """The functions that TF2's objects call, though perhaps no node does."""
        objects = self._meta.object_graph_def
        named = {*objects.concrete_functions, *self._meta.meta_info_def.function_aliases}
        for each in objects.nodes:
            named.update(each.function.concrete_functions)
            named.add(each.bare_concrete_function.concrete_function_name)
            named.add(each.captured_tensor.concrete_function)
        return sorted(named & {each.signature.name for each in self.graph_def.library.function})

    @property
    def _meta(self) -> MetaGraphDef:
        return MetaGraphDef() if self.meta_graph is None else self.meta_graph

    def __repr__(self) -> str:
        sizes = f"nodes={len(self.graph_def.node)} functions={len(self.graph_def.library.function)}"
        source = "" if self.directory is None else f" from {self.directory!r}"
        return f"<Graph {sizes} signatures={list(self.signatures)}{source}>"
