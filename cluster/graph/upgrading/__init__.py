"""V1 control flow becomes If and While. docs/graphs/upgrade.md says what is kept and refused."""

from dataclasses import replace

from google.protobuf.message import DecodeError

from cluster.core.protos.saved_model_pb2 import MetaGraphDef, VariableDef
from cluster.graph.codec import copy_of, decode, encode
from cluster.graph.ir import Body
from cluster.graph.meta import node_of
from cluster.graph.model import Graph
from cluster.graph.shared_names import share_names
from cluster.graph.upgrading.conds import upgrade_conds
from cluster.graph.upgrading.context import UpgradeContext, role
from cluster.graph.upgrading.loops import upgrade_loops
from cluster.graph.upgrading.variables import Variables
from cluster.graph.verify import verify

_RUN_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "train_op")


def upgrade(g: Graph, tpu_only: bool = False) -> Graph:
    """`g` with If and While for its V1 flow, in the graph and in every function.

    With `tpu_only`, only the flow nodes that have the attribute `_tpu_replicate` are taken.
    """
    module = decode(g.graph_def)
    share_names(module)
    verify(module)
    context = UpgradeContext(module, tpu_only, _pointed_at(g))
    bodies = [body for body in module.bodies() if any(map(context.takes, body.nodes.values()))]
    if not bodies:
        return g.with_graph_def(encode(module))
    untouched = set(module.bodies()) - set(bodies)
    variables = Variables(context)
    for body in bodies:
        carriers = [n for n in body.nodes.values() if context.takes(n) and n.op.startswith("Ref")]
        variables.convert(body, carriers)
    for body in bodies:
        upgrade_loops(context, variables, body)
        upgrade_conds(context, variables, body)
    for body in module.bodies():
        if body not in untouched:
            _tidy(body)
    upgraded = g.with_graph_def(encode(module))
    if upgraded.meta_graph is None or not variables.handles:
        return upgraded
    return replace(upgraded, meta_graph=_with_resources(upgraded.meta_graph, variables.handles))


def _pointed_at(g: Graph) -> set[str]:
    """The nodes that must keep their names. Collections also list nodes inside flow, for show."""
    if g.meta_graph is None:
        return set()
    meta = copy_of(g.meta_graph)
    for key in set(meta.collection_def) - set(_RUN_COLLECTIONS):
        del meta.collection_def[key]
    return {node_of(name) for name in replace(g, meta_graph=meta).essential_names()}


def _tidy(body: Body) -> None:
    has_flow = any(map(role, body.nodes.values()))
    for node in body.nodes.values():
        if node.op == "ControlTrigger" and not has_flow:
            node.op = "NoOp"
        if "_class" in node.proto.attr:
            entries = node.get("_class")
            kept = [entry for entry in entries if entry.removeprefix("loc:@") in body.nodes]
            if not kept:
                del node.proto.attr["_class"]
            elif len(kept) < len(entries):
                node.set("_class", kept)


def _with_resources(original: MetaGraphDef, handles: dict[str, str]) -> MetaGraphDef:
    """Collections describe the converted variables as resources."""
    meta = copy_of(original)
    for collection in meta.collection_def.values():
        if collection.HasField("bytes_list"):
            items = collection.bytes_list.value
            items[:] = [_as_resource(item, handles) for item in items]
    return meta


def _as_resource(item: bytes, handles: dict[str, str]) -> bytes:
    try:
        variable = VariableDef.FromString(item)
    except DecodeError:
        return item
    handle = handles.get(node_of(variable.variable_name))
    if handle is None or not variable.snapshot_name:
        return item
    variable.variable_name, variable.is_resource = f"{handle}:0", True
    return variable.SerializeToString()
