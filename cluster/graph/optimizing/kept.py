"""What a graph's users may still name."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from google.protobuf.message import DecodeError

from cluster.core.errors import InvalidArgumentError, NotFoundError
from cluster.core.protos.saved_model_pb2 import MetaGraphDef, TensorInfo, VariableDef
from cluster.graph.codec import copy_of, parse_port
from cluster.graph.ir import Module
from cluster.graph.meta import OP_SIGNATURES, assets, init_ops, node_of, tensor_names
from cluster.graph.model import Graph
from cluster.graph.order import ancestors

_INPUTS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
_VARIABLE_COLLECTIONS = ("variables", "local_variables")


@dataclass(slots=True)
class Kept:
    """The nodes and functions that must keep their names and values."""

    nodes: set[str] = field(default_factory=set)  # of the main graph; they may be fetched or fed
    feedable: set[str] = field(default_factory=set)  # these too may be fed, if they are needed
    functions: set[str] = field(default_factory=set)
    captured: dict[str, set[str]] = field(default_factory=dict)  # nodes of functions
    signatures: set[str] = field(default_factory=set)


def what_to_keep(g: Graph, module: Module, keep: Iterable[str] | None) -> Kept:
    nodes, meta = module.main.nodes, g.meta_graph or MetaGraphDef()
    names = [keep] if isinstance(keep, str) else [] if keep is None else keep
    asked = {_checked(module, name) for name in names}
    kept = Kept(asked | _loading_nodes(meta), functions=set(g.essential_functions()))
    for key, signature in meta.signature_def.items():
        inputs, outputs = _nodes(signature.inputs.values()), _nodes(signature.outputs.values())
        kept.feedable |= inputs
        if not asked or outputs <= asked.union(g.init_ops):
            kept.signatures.add(key)
            kept.nodes |= inputs | outputs
    if not asked:
        inputs = {name for name, node in nodes.items() if node.op in _INPUTS}
        kept.feedable |= inputs
        if kept.signatures.issubset(OP_SIGNATURES):
            consumed = {source for node in nodes.values() for source in node.sources()}
            kept.nodes |= inputs | (nodes.keys() - consumed)
            for collection in meta.collection_def.values():
                kept.nodes.update(map(node_of, collection.node_list.value))
    for saved in meta.object_graph_def.nodes:
        if function := saved.captured_tensor.concrete_function:
            kept.captured.setdefault(function, set()).add(node_of(saved.captured_tensor.name))
    kept.nodes &= nodes.keys()
    _keep_whole_variables(meta, module, kept)
    return kept


def with_kept_signatures(g: Graph, kept: Kept) -> Graph:
    if g.meta_graph is None or kept.signatures == set(g.meta_graph.signature_def):
        return g
    meta = copy_of(g.meta_graph)
    for key in set(meta.signature_def) - kept.signatures:
        del meta.signature_def[key]
    return replace(g, meta_graph=meta)


def _checked(module: Module, name: object) -> str:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"'keep' takes names such as 'out' or 'out:0', not {name!r}")
    port = parse_port(name.removeprefix("^"))
    node = module.main.nodes.get(port.node)
    if node is None:
        raise NotFoundError(f"cannot keep {name!r}: the graph has no node named {port.node!r}")
    if port.output and port.output >= len(module.outputs(node)):
        raise InvalidArgumentError(f"cannot keep {name!r}: {node} has no output {port.output}")
    return port.node


def _nodes(infos: Iterable[TensorInfo]) -> set[str]:
    return {node_of(name) for info in infos for name in tensor_names(info)}


def _loading_nodes(meta: MetaGraphDef) -> set[str]:
    saver = meta.saver_def
    names = [saver.filename_tensor_name, saver.save_tensor_name, saver.restore_op_name]
    names += [saved.constant.operation for saved in meta.object_graph_def.nodes]
    return {*map(node_of, names), *init_ops(meta), *_nodes(a.tensor_info for a in assets(meta))}


def _keep_whole_variables(meta: MetaGraphDef, module: Module, kept: Kept) -> None:
    """TensorFlow can list a variable only with its initializer and its snapshot."""
    variables = list(_variables(meta))
    needed = ancestors(module.main, kept.nodes) if variables else set()
    for each in variables:
        if node_of(each.variable_name) in needed:
            parts = (each.initializer_name, each.snapshot_name, each.initial_value_name)
            kept.nodes.update(name for name in map(node_of, parts) if name in module.main.nodes)


def _variables(meta: MetaGraphDef) -> Iterator[VariableDef]:
    for key in _VARIABLE_COLLECTIONS:
        if key in meta.collection_def:
            for record in meta.collection_def[key].bytes_list.value:
                with suppress(DecodeError):
                    yield VariableDef.FromString(record)
