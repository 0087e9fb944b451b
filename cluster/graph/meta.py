"""What a MetaGraphDef says about its graph: init ops, assets, and the nodes that it names."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PureWindowsPath

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from cluster.core.errors import DataLossError, InvalidArgumentError
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.core.protos.saved_model_pb2 import AssetFileDef, MetaGraphDef, TensorInfo
from cluster.graph.codec import copy_of
from cluster.storage.files import URL

_INIT_SIGNATURE = "__saved_model_init_op"
OP_SIGNATURES = (_INIT_SIGNATURE, "__saved_model_train_op")
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_ASSET_COLLECTION = "saved_model_assets"
# Python's notes on how it built V1 control flow. They hold only while all their nodes do.
_FLOW_COLLECTIONS = ("cond_context", "while_context")


def node_of(name: str) -> str:
    return name.removeprefix("^").partition(":")[0]


def init_ops(meta: MetaGraphDef) -> list[str]:
    if _INIT_SIGNATURE in meta.signature_def:
        outputs = meta.signature_def[_INIT_SIGNATURE].outputs
        if _INIT_SIGNATURE in outputs:
            return [node_of(outputs[_INIT_SIGNATURE].name)]
    for key in _INIT_COLLECTIONS:
        if key in meta.collection_def and (found := meta.collection_def[key].node_list.value):
            return [node_of(name) for name in found]
    return []


def assets(meta: MetaGraphDef) -> list[AssetFileDef]:
    if meta.asset_file_def or _ASSET_COLLECTION not in meta.collection_def:
        return list(meta.asset_file_def)
    packed = meta.collection_def[_ASSET_COLLECTION].any_list.value
    try:
        return [AssetFileDef.FromString(each.value) for each in packed]
    except DecodeError:
        raise DataLossError(f"the collection {_ASSET_COLLECTION!r} is damaged") from None


def asset_path(directory: str, asset: AssetFileDef) -> str:
    """Refuses a path that leaves the model's directory, by its spelling or through a link."""
    name = asset.filename
    path = os.path.join(directory, "assets", name)
    spelled = PureWindowsPath(name)  # which knows both separators
    leaves = bool(spelled.root) or ".." in spelled.parts or "\0" in name
    if not leaves and not URL.match(directory):
        root = os.path.realpath(directory)
        leaves = os.path.commonpath([root, os.path.realpath(path)]) != root
    if leaves:
        raise InvalidArgumentError(
            f"the asset {name!r} of node {node_of(asset.tensor_info.name)!r} leads out of "
            f"{directory}: an asset must be a file under assets/, and no link to one elsewhere"
        )
    return path


def tensor_names(info: TensorInfo) -> list[str]:
    """One name, or those of a sparse or composite tensor's parts."""
    if info.HasField("coo_sparse"):
        parts = info.coo_sparse
        return [parts.indices_tensor_name, parts.values_tensor_name, parts.dense_shape_tensor_name]
    if info.HasField("composite_tensor"):
        return [name for part in info.composite_tensor.components for name in tensor_names(part)]
    return [info.name]


def names(meta: MetaGraphDef) -> Iterator[str]:
    """Whatever may be the name of a node or tensor."""
    for signature in meta.signature_def.values():
        for info in (*signature.inputs.values(), *signature.outputs.values()):
            yield from tensor_names(info)
    yield from (asset.tensor_info.name for asset in assets(meta))
    saver = meta.saver_def
    yield from (saver.filename_tensor_name, saver.save_tensor_name, saver.restore_op_name)
    yield from (each.constant.operation for each in meta.object_graph_def.nodes)
    for key, collection in meta.collection_def.items():
        yield from collection.node_list.value
        if key not in _FLOW_COLLECTIONS:
            for record in collection.bytes_list.value:
                yield from _strings_in(record)


def following(meta: MetaGraphDef, old: GraphDef, new: GraphDef) -> MetaGraphDef:
    """`meta` without the entries of collections that name a node which `new` has lost."""
    if not meta.collection_def:
        return meta
    ops = {node.name: node.op for node in new.node}
    changed = [node.name for node in old.node if ops.get(node.name) != node.op]
    if not changed:
        return meta
    gone = {name for name in changed if name not in ops}
    kept = copy_of(meta)
    for key, collection in meta.collection_def.items():
        if key in _INIT_COLLECTIONS:
            continue  # a model that has lost its init op should fail, not run without it
        if key in _FLOW_COLLECTIONS:
            del kept.collection_def[key]
        elif collection.HasField("node_list"):
            kept.collection_def[key].node_list.value[:] = [
                name for name in collection.node_list.value if node_of(name) not in gone
            ]
        elif collection.HasField("bytes_list"):
            kept.collection_def[key].bytes_list.value[:] = [
                record
                for record in collection.bytes_list.value
                if gone.isdisjoint(map(node_of, _strings_in(record)))
            ]
    return kept


def _strings_in(record: bytes) -> list[str]:
    """Variables, savers and queue runners are all messages with names as their own fields."""
    with suppress(DecodeError):
        fields = UnknownFieldSet(Empty.FromString(record))
        values = [fields[index].data for index in range(len(fields))]
        return [value.decode(errors="replace") for value in values if isinstance(value, bytes)]
    return []
