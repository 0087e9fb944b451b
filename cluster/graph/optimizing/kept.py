"""What a graph's users may still name, and a MetaGraph that names nothing else."""

from collections.abc import Iterable, Iterator, MutableSequence
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from cluster.core.errors import InvalidArgumentError, NotFoundError
from cluster.core.protos.saved_model_pb2 import (
    AssetFileDef,
    MetaGraphDef,
    SavedObjectGraph,
    TensorInfo,
)
from cluster.graph.codec import parse_port
from cluster.graph.ir import Module
from cluster.graph.model import Graph
from cluster.graph.order import ancestors

_INPUTS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_VARIABLE_COLLECTIONS = (
    "variables",
    "trainable_variables",
    "local_variables",
    "model_variables",
    "moving_average_variables",
    "metric_variables",
    "global_step",
)
# The collections of messages that TensorFlow resolves as it loads, and their fields with names.
_NAME_FIELDS = {
    **dict.fromkeys(_VARIABLE_COLLECTIONS, (1, 2, 3, 6)),
    "queue_runners": (1, 2, 3, 4),
    "savers": (1, 2, 3),
}
_CONTEXTS = ("cond_context", "while_context")  # they list every tensor of a branch or loop


@dataclass(slots=True)
class Kept:
    nodes: set[str] = field(default_factory=set)  # of the main graph; they may be fetched or fed
    feedable: set[str] = field(default_factory=set)  # these too may be fed, if they are needed
    functions: set[str] = field(default_factory=set)
    captured: dict[str, set[str]] = field(default_factory=dict)  # nodes of functions
    signatures: set[str] = field(default_factory=set)
    is_trainable: bool = False  # TensorFlow may yet differentiate the functions


def what_to_keep(g: Graph, module: Module, keep: Iterable[str] | None) -> Kept:
    nodes, meta = module.main.nodes, g.meta_graph or MetaGraphDef()
    asked = {_checked(module, name) for name in ([keep] if isinstance(keep, str) else keep or ())}
    kept = Kept(asked | _nodes(_loading_names(meta)))
    for key, signature in meta.signature_def.items():
        inputs = _nodes(_tensor_names(signature.inputs.values()))
        outputs = _nodes(_tensor_names(signature.outputs.values()))
        kept.feedable |= inputs
        if not asked or outputs <= asked or key == _INIT_SIGNATURE:
            kept.signatures.add(key)
            kept.nodes |= inputs | outputs
    if not asked:
        inputs = {name for name, node in nodes.items() if node.op in _INPUTS}
        kept.feedable |= inputs
        if not kept.signatures - {_INIT_SIGNATURE}:
            consumed = {source for node in nodes.values() for source in node.sources()}
            kept.nodes |= inputs | (nodes.keys() - consumed)
            for collection in meta.collection_def.values():
                kept.nodes |= _nodes(collection.node_list.value)
    _keep_objects(meta.object_graph_def, kept)
    kept.nodes &= nodes.keys()
    _keep_whole_variables(meta, module, kept)
    return kept


def cleaned_meta_graph(g: Graph, module: Module, kept: Kept) -> MetaGraphDef | None:
    if g.meta_graph is None:
        return None
    meta, left = MetaGraphDef(), module.main.nodes.keys()
    meta.CopyFrom(g.meta_graph)
    for key in set(meta.signature_def) - kept.signatures:
        del meta.signature_def[key]
    for name in set(meta.meta_info_def.function_aliases) - module.functions.keys():
        del meta.meta_info_def.function_aliases[name]
    for key, collection in list(meta.collection_def.items()):
        items: MutableSequence[Any]
        if collection.HasField("node_list"):
            items = collection.node_list.value
            items[:] = [name for name in items if _nodes([name]) <= left]
        elif collection.HasField("bytes_list") and key in _NAME_FIELDS:
            items = collection.bytes_list.value
            items[:] = [item for item in items if _nodes(_names_in(item, key)) <= left]
        elif key in _CONTEXTS:
            items = []
        else:
            continue
        if not items:
            del meta.collection_def[key]
    return meta


def _checked(module: Module, name: object) -> str:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"'keep' takes names such as 'out' or 'out:0', not {name!r}")
    port = parse_port(name.removeprefix("^"))
    node = module.main.nodes.get(port.node)
    if node is None:
        raise NotFoundError(f"cannot keep {name!r}: the graph has no node named {port.node!r}")
    if port.output and module.knows(node.op) and port.output >= len(module.outputs(node)):
        raise InvalidArgumentError(f"cannot keep {name!r}: {node} has no output {port.output}")
    return port.node


def _nodes(names: Iterable[str]) -> set[str]:
    return {name.removeprefix("^").partition(":")[0] for name in names if name}


def _tensor_names(infos: Iterable[TensorInfo]) -> Iterator[str]:
    waiting = list(infos)
    while waiting:
        info = waiting.pop()
        sparse = info.coo_sparse
        yield from (info.name, sparse.values_tensor_name, sparse.indices_tensor_name)
        yield sparse.dense_shape_tensor_name
        waiting += info.composite_tensor.components


def _loading_names(meta: MetaGraphDef) -> Iterator[str]:
    saver, assets = meta.saver_def, list(meta.asset_file_def)
    yield from (saver.filename_tensor_name, saver.save_tensor_name, saver.restore_op_name)
    for key, collection in meta.collection_def.items():
        if key in _INIT_COLLECTIONS:
            yield from collection.node_list.value
        elif key == "saved_model_assets":
            assets += [AssetFileDef.FromString(item.value) for item in collection.any_list.value]
    yield from _tensor_names(asset.tensor_info for asset in assets)


def _names_in(message: bytes, collection: str) -> list[str]:
    try:
        fields: Any = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        return []
    return [
        each.data.decode(errors="replace")
        for each in fields
        if each.field_number in _NAME_FIELDS[collection] and isinstance(each.data, bytes)
    ]


def _keep_objects(objects: SavedObjectGraph, kept: Kept) -> None:
    """What `tf.saved_model.load` looks up."""
    kept.is_trainable = bool(objects.nodes)
    kept.functions.update(objects.concrete_functions)
    for saved in objects.nodes:
        kept.nodes.add(saved.constant.operation)
        kept.functions.update(saved.function.concrete_functions)
        kept.functions.add(saved.bare_concrete_function.concrete_function_name)
        if function := saved.captured_tensor.concrete_function:
            kept.functions.add(function)
            kept.captured.setdefault(function, set()).update(_nodes([saved.captured_tensor.name]))


def _keep_whole_variables(meta: MetaGraphDef, module: Module, kept: Kept) -> None:
    """TensorFlow can list a variable only with its initializer and its snapshot."""
    records = [
        _names_in(item, key)
        for key in _VARIABLE_COLLECTIONS
        if key in meta.collection_def
        for item in meta.collection_def[key].bytes_list.value
    ]
    needed = ancestors(module.main, kept.nodes) if records else set()
    for names in records:
        if _nodes(names[:1]) <= needed:
            kept.nodes |= _nodes(names) & module.main.nodes.keys()
