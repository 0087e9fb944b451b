"""Loading and saving. A path's name says what it holds."""

import os
import warnings
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, EncodeError, Message

from cluster.checkpoint.formats.bundle.names import index_file
from cluster.core import errors
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.core.protos.saved_model_pb2 import MetaGraphDef, SavedModel
from cluster.graph import folders, meta, text
from cluster.graph.codec import copy_of, decode
from cluster.graph.model import Graph
from cluster.graph.verify import verify
from cluster.storage.files import read_file, replace_file, storage_for
from cluster.storage.paths import PathLike, as_path

M = TypeVar("M", bound=Message)
MAX_BYTES = (1 << 31) - 1  # protobuf's own limit
_LFS_POINTER = b"version https://git-lfs"


class _Format(NamedTuple):
    suffix: str
    has_meta: bool
    is_text: bool


_FORMATS = (  # the first match wins
    _Format(".meta", True, False),
    _Format(".meta.txt", True, True),
    _Format(".meta.pbtxt", True, True),
    _Format(".metatxt", True, True),
    _Format(".pb", False, False),
    _Format(".pbtxt", False, True),
    _Format(".pb.txt", False, True),
)


def load(
    path: PathLike, tags: str | Iterable[str] | None = None, *, allow_custom_ops: bool = False
) -> Graph:
    """Reads and checks a GraphDef, a MetaGraphDef or a SavedModel's folder. Nothing runs.

    `tags` chooses among a SavedModel's MetaGraphs: by default its only one, or else `serve`.
    With `allow_custom_ops`, a graph with ops that TensorFlow lacks loads too, to be inspected.
    """
    path = as_path(path)
    wanted = None if tags is None else {tags} if isinstance(tags, str) else set(tags)
    if storage_for(path).is_directory(path):
        g = _load_saved_model(_model_file(path), wanted)
    elif os.path.basename(path) in folders.MODEL_FILES:
        g = _load_saved_model(path, wanted)
    else:
        g = _load_file(path)
        if wanted is not None and wanted != set(g.tags):
            raise errors.NotFoundError(f"{path} has the tags {g.tags}, not {sorted(wanted)}")
    try:
        verify(decode(g.graph_def), allow_custom_ops=allow_custom_ops)
        _ = meta.assets(g._meta), g.assets
    except errors.Error as error:
        raise type(error)(f"{path}: {error}") from None
    return g


def save(g: Graph, path: PathLike) -> None:
    """Writes the format that `path` ends in, or else a SavedModel's folder.

    A failure leaves the source and the target as they were.
    """
    path = as_path(path)
    verify(decode(g.graph_def))
    directory, name = os.path.split(path)
    form = _format_of(path)
    if name in folders.MODEL_FILES:
        folders.write_model(g, directory, name, _serialize(_as_saved_model(g), path))
    elif form is None or storage_for(path).is_directory(path):
        folders.write_model(g, path, folders.MODEL_FILES[0], _serialize(_as_saved_model(g), ""))
    elif form.has_meta:
        content = _serialize(_as_meta_graph(g), path)
        _warn_of_loss(path, assets=g.assets)
        with folders.checkpoint_beside(g, path[: -len(form.suffix)]):
            replace_file(path, content)
    else:
        content = _serialize(g.graph_def, path)
        _warn_of_loss(path, signatures=g.signatures, variables=g.restore, assets=g.assets)
        replace_file(path, content)


def _format_of(path: str) -> _Format | None:
    return next((form for form in _FORMATS if path.lower().endswith(form.suffix)), None)


def _model_file(directory: str) -> str:
    for name in folders.MODEL_FILES:
        if storage_for(directory).is_file(path := os.path.join(directory, name)):
            return path
    raise errors.NotFoundError(
        f"{directory} has no saved_model.pb: give a SavedModel's folder, "
        "or a .pb, .pbtxt or .meta file"
    )


def _load_file(path: str) -> Graph:
    form = _format_of(path)
    if form is None or not form.has_meta:
        graph_def = _read(path, GraphDef)
        if not (graph_def.node or graph_def.library.function or graph_def.HasField("versions")):
            raise errors.DataLossError(f"{path} holds no graph: check that it is the right file")
        return Graph(graph_def)
    meta_graph, prefix = _read(path, MetaGraphDef), path[: -len(form.suffix)]
    saver = meta_graph.saver_def
    checkpoint = folders.find_checkpoint(prefix, saver) if saver.restore_op_name else None
    return Graph(_take_graph(meta_graph, path), meta_graph, None, checkpoint)


def _load_saved_model(path: str, tags: set[str] | None) -> Graph:
    model, directory = _read(path, SavedModel), os.path.dirname(path)
    offered = [set(each.meta_info_def.tags) for each in model.meta_graphs]
    if not offered:
        raise errors.DataLossError(
            f"{path} holds no MetaGraph: if it is a plain GraphDef, give it another name"
        )
    if tags is None:
        tags = offered[0] if len(offered) == 1 else {"serve"}
    if tags not in offered:
        raise errors.NotFoundError(
            f"{path} has no MetaGraph with just the tags {sorted(tags)}: "
            f"choose among {', '.join(str(sorted(each)) for each in offered)}"
        )
    position = offered.index(tags)
    graph_def = _take_graph(model.meta_graphs[position], path)
    # The copies do not keep the memory of the whole file alive.
    meta_graph = copy_of(model.meta_graphs[position])
    model.meta_graphs[position].Clear()
    prefix = os.path.join(directory, folders.VARIABLES)
    checkpoint = prefix if storage_for(path).is_file(index_file(prefix)) else None
    return Graph(graph_def, meta_graph, directory, checkpoint, copy_of(model), position)


def _take_graph(meta_graph: MetaGraphDef, path: str) -> GraphDef:
    if not meta_graph.HasField("graph_def"):
        raise errors.DataLossError(f"{path} holds no graph: check that it is the right file")
    graph_def = meta_graph.graph_def
    meta_graph.ClearField("graph_def")
    return graph_def


def _read(path: str, kind: type[M]) -> M:
    content = read_file(path, MAX_BYTES)
    if content.startswith(_LFS_POINTER):
        raise errors.DataLossError(f"{path} is only a Git LFS pointer: run `git lfs pull`")
    form = _format_of(path)
    is_text = form is not None and form.is_text
    try:
        return kind.FromString(text.to_binary(content, kind, path) if is_text else content)
    except DecodeError:
        if is_text:
            message = f"{path} nests more than {text.MAX_NESTING} deep"
            raise errors.ResourceExhaustedError(message) from None
        raise errors.DataLossError(
            f"{path} is not a binary {kind.__name__}: it is damaged, cut short or of another "
            "kind. Text must be named .pbtxt or .meta.txt, and a MetaGraphDef .meta"
        ) from None


def _as_meta_graph(g: Graph) -> MetaGraphDef:
    meta_graph = copy_of(g._meta)
    meta_graph.graph_def.CopyFrom(g.graph_def)
    return meta_graph


def _as_saved_model(g: Graph) -> SavedModel:
    if g._container is None:
        model = SavedModel(saved_model_schema_version=1, meta_graphs=[_as_meta_graph(g)])
        model.meta_graphs[0].meta_info_def.tags[:] = g.tags or ["serve"]
    else:
        model = copy_of(g._container)
        model.meta_graphs[g._position].CopyFrom(_as_meta_graph(g))
    return model


def _serialize(message: Message, path: str) -> bytes:
    form = _format_of(path)
    try:
        if form is not None and form.is_text:
            content = text.to_text(message, path)
        else:
            content = message.SerializeToString(deterministic=True)
    except EncodeError:
        content = None
    if content is None or len(content) > MAX_BYTES:
        raise errors.ResourceExhaustedError(
            "a graph's file cannot reach 2 GiB: keep large tensors in variables, not constants"
        )
    return content


def _warn_of_loss(path: str, **parts: object) -> None:
    if lost := [name for name, part in parts.items() if part]:
        warnings.warn(
            f"{path} has no place for the model's {' and '.join(lost)}: a folder keeps them",
            stacklevel=3,
        )
