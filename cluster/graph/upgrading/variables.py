"""Refs cannot cross into a function, so those that meet flow become resource handles.

A node that gave a ref, `v` or `v/Assign`, keeps its name and now reads the variable. The handle
travels beside it as `v/handle`, behind the same writes. Old tables and queues become their V2 ops.
"""

from collections.abc import Iterable

from cluster.core.dtypes import RESOURCE, DType
from cluster.eager.signature import is_op, signature_of
from cluster.graph.codec import Spelled
from cluster.graph.ir import Body, Node, Port
from cluster.graph.order import consumers
from cluster.graph.upgrading.context import UpgradeContext, place_like, recast, refusal, role
from cluster.graph.values import encode_shape

_VARIABLES = ("Variable", "VariableV2")
_TWINS = {
    "Assign": "AssignVariableOp",
    "AssignAdd": "AssignAddVariableOp",
    "AssignSub": "AssignSubVariableOp",
    "IsVariableInitialized": "VarIsInitializedOp",
}


class Variables:
    """Converts a body's ref variables to resource variables, as its flow requires."""

    def __init__(self, context: UpgradeContext) -> None:
        self._context = context
        self.handles: dict[str, str] = {}  # for each converted variable of the main graph
        self._sharing: dict[tuple[str, str], list[tuple[Body, Node]]] = {}
        for body in context.module.bodies():
            for node in body.nodes.values():
                if node.op in _VARIABLES:
                    self._sharing.setdefault(_key(node), []).append((body, node))

    def convert(self, body: Body, nodes: Iterable[Node]) -> bool:
        """Rewrites all that touches the refs that `nodes` take or give. False if there are none."""
        seeds = [node.name for node in nodes if _gives_ref(node) or _ref_inputs(body, node)]
        waiting = {body: seeds} if seeds else {}
        while waiting:
            body, names = waiting.popitem()
            users = consumers(body)
            family = _family(body, users, [name for name in names if name in body.nodes])
            keys = [_key(node) for node in family.values() if node.op in _VARIABLES]
            handles = _Conversion(self._context, body, family).run(users)
            if body is self._context.module.main:
                self.handles |= handles
            for key in keys:
                for other, node in self._sharing.pop(key, ()):
                    if node.op in _VARIABLES:
                        waiting.setdefault(other, []).append(node.name)
        return bool(seeds)


def _key(variable: Node) -> tuple[str, str]:
    return variable.get("container"), variable.get("shared_name")


def _gives_ref(node: Node) -> bool:
    return is_op(node.op) and any(arg.is_ref for arg in signature_of(node.op).outputs)


def _takes_ref(node: Node) -> bool:
    return is_op(node.op) and any(arg.is_ref for arg in signature_of(node.op).inputs)


def _is_ref(body: Body, port: Port) -> bool:
    source = body.nodes[port.node]
    if not _gives_ref(source):
        return False
    if isinstance(port.output, Spelled):
        raise refusal(source, "it gives a ref whose type only its function's caller knows")
    return signature_of(source.op).outputs[port.output].is_ref


def _ref_inputs(body: Body, node: Node) -> list[str]:
    return [port.node for port in node.inputs if _is_ref(body, port)]


def _family(body: Body, users: dict[str, list[Node]], seeds: list[str]) -> dict[str, Node]:
    """The nodes that take or give the same refs as the seeds, however indirectly."""
    family: dict[str, Node] = {}
    waiting = [name for seed in seeds for name in (seed, *_ref_inputs(body, body.nodes[seed]))]
    while waiting:
        node = body.nodes[waiting.pop()]
        if node.name in family or not (_gives_ref(node) or _takes_ref(node)):
            continue
        family[node.name] = node
        waiting += _ref_inputs(body, node)
        waiting += [
            user.name
            for user in users[node.name]
            if _takes_ref(user) and node.name in _ref_inputs(body, user)
        ]
    return family


class _Conversion:
    def __init__(self, context: UpgradeContext, body: Body, family: dict[str, Node]) -> None:
        self.context, self.body, self.family = context, body, family
        self.carriers: dict[str, str] = {}  # the node that gives a handle in each node's stead
        self.handles: dict[Port, tuple[Port, DType]] = {}
        self.reshaped = any(
            n.op == "Assign" and not n.get("validate_shape") for n in family.values()
        )
        for name, node in family.items():
            for index, output in enumerate(context.module.outputs(node)):
                if output.is_ref:
                    if name not in self.carriers:
                        stays = role(node) not in ("", "Exit", "Merge") or _has_v2(node)
                        self.carriers[name] = name if stays else context.fresh(f"{name}/handle")
                    self.handles[Port(name, index)] = Port(self.carriers[name], index), output.dtype

    def run(self, users: dict[str, list[Node]]) -> dict[str, str]:
        """Returns the handle of each variable."""
        variables = {
            n: self.carriers[n] for n, node in self.family.items() if node.op in _VARIABLES
        }
        touched = self.family | {u.name: u for name in self.family for u in users[name]}
        merges = {name for name, node in self.family.items() if role(node) == "Merge"}
        for node in touched.values():
            node.controls = [self.carriers.get(name, name) for name in node.controls]
            node.inputs = [
                Port(self.carriers[port.node], 1) if port.node in merges and port.output else port
                for port in node.inputs
            ]
            self._rewire(node)
        for node in self.family.values():
            self._replace(node)
        return variables

    def _rewire(self, node: Node) -> None:
        """A node that took a ref for its value reads it just before it runs."""
        by_ref = [False] * len(node.inputs)
        if node.name in self.family:
            by_ref = [parameter.is_ref for parameter in self.context.module.parameters(node)]
        earlier = [*node.controls, *(self.carriers.get(p.node, p.node) for p in node.inputs)]
        for position, port in enumerate(node.inputs):
            if port not in self.handles:
                continue
            handle, dtype = self.handles[port]
            if by_ref[position]:
                node.inputs[position] = handle
            elif node.op == "Identity":
                recast(node, "ReadVariableOp", [handle], dtype=dtype)
            else:
                read = self._beside(node, "read", "ReadVariableOp", [handle])
                read.set("dtype", dtype)
                if role(node) != "Merge":
                    read.controls = [n for n in dict.fromkeys(earlier) if n != handle.node]
                node.inputs[position] = Port(read.name)

    def _beside(self, node: Node, suffix: str, op: str, inputs: list[Port]) -> Node:
        return place_like(self.context.add(self.body, f"{node.name}/{suffix}", op, inputs), node)

    def _replace(self, node: Node) -> None:
        name = node.name
        if _has_v2(node):
            _become(node, f"{node.op}V2")
            return
        if name not in self.carriers:
            _become(node, _twin(node))
            return
        handle, dtype = self.handles[Port(name)]
        carrier = node
        if handle.node != name:
            carrier = node.copy()
            carrier.name = handle.node
            self.body.add(carrier)
        if node.op in _VARIABLES:
            # `Variable` wrote an unknown shape as a scalar's.
            is_open = self.reshaped or (node.op == "Variable" and not node.get("shape"))
            _become(carrier, "VarHandleOp")
            if is_open:
                carrier.set("shape", encode_shape(None))
        elif role(node) or node.op == "RefIdentity":
            _become(carrier, node.op.removeprefix("Ref"))
            carrier.set("T", RESOURCE)
        else:
            write = node.copy()
            write.name = self.context.fresh(f"{name}/write")
            _become(self.body.add(write), _twin(node))
            recast(carrier, "Identity", node.inputs[:1], T=RESOURCE)
            carrier.controls = [write.name]
        if carrier is not node:
            recast(node, "ReadVariableOp", [handle], dtype=dtype)
            node.controls = []


def _has_v2(node: Node) -> bool:
    """Whether the op has a V2 that differs only in taking and giving resources for refs."""
    if not is_op(f"{node.op}V2"):
        return False
    old, new = signature_of(node.op), signature_of(f"{node.op}V2")
    return all(
        [arg.is_ref for arg in before] == [arg.type is RESOURCE for arg in after]
        for before, after in ((old.inputs, new.inputs), (old.outputs, new.outputs))
    )


def _twin(node: Node) -> str:
    op = _TWINS.get(node.op, f"Resource{node.op}")
    if not is_op(op):
        raise refusal(
            node, "its ref is used inside control flow, and no op does the same to a handle"
        )
    return op


def _become(node: Node, op: str) -> None:
    """Changes the op, and keeps the attributes that the new one has too."""
    old = node.copy().proto.attr
    known = signature_of(op).attrs
    attrs = {key: old[key] for key in old if key in known}
    if "dtype" in known and "T" in old:
        attrs["dtype"] = old["T"]
    if node.op == "Assign":
        attrs["validate_shape"] = node.get("validate_shape")
    recast(node, op, node.inputs, **attrs)
