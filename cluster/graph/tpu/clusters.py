"""Turns each `_tpu_replicate` cluster into a function, and one `_TPUReplicate` node that calls it.

The call takes each replica's own inputs, replica by replica, and then those that all share. It
gives the function's results in the same order. A node that has moved leaves a NoOp of its name,
which runs the call.
"""

from collections.abc import Iterable

from cluster.core import dtypes
from cluster.core.dtypes import DType
from cluster.core.errors import InvalidArgumentError
from cluster.core.protos.graph_pb2 import FunctionDef, NameAttrList
from cluster.graph.ir import ARG, Body, Module, Node, Port
from cluster.graph.order import ancestors, in_order

TPU_TAG, REPLICATE = "_tpu_replicate", "_TPUReplicate"
_METADATA, _INPUT, _OUTPUT = "TPUReplicateMetadata", "TPUReplicatedInput", "TPUReplicatedOutput"
OUTLINED_OPS = (_METADATA, _INPUT, _OUTPUT)  # which so need no kernel
_COPIED_ATTRS = ("num_replicas", "num_cores_per_replica", "topology", "device_assignment")


def clusters_of(body: Body) -> list[tuple[Node, dict[str, Node]]]:
    """Each one's metadata and nodes. A tag with no metadata makes no cluster."""
    members: dict[bytes, dict[str, Node]] = {}
    for node in body.nodes.values():
        if TPU_TAG in node.proto.attr and node.op not in (_INPUT, _OUTPUT, "TPUCompilationResult"):
            members.setdefault(node.proto.attr[TPU_TAG].s, {})[node.name] = node
    found = []
    for nodes in members.values():
        metadata = [node for node in nodes.values() if node.op == _METADATA]
        if len(metadata) > 1:
            raise InvalidArgumentError(f"{metadata[0]} and {metadata[1]} describe one cluster")
        found += [(each, nodes) for each in metadata]
    return found


def sealed_nodes(body: Body, roots: Iterable[str]) -> set[str]:
    """The clusters that `roots` need, whole, and the nodes that feed them."""
    waiting, sealed = [nodes for _, nodes in clusters_of(body)], set[str]()
    needed = ancestors(body, roots) if waiting else set()
    while reached := [nodes for nodes in waiting if not needed.isdisjoint(nodes)]:
        waiting = [nodes for nodes in waiting if needed.isdisjoint(nodes)]
        for node in (node for nodes in reached for node in nodes.values()):
            sealed.update([node.name, *(port.node for port in node.inputs)])
        needed |= ancestors(body, sealed)
    return sealed


def outline_clusters(module: Module) -> None:
    """In place, in the graph and in every function."""
    for body in module.bodies():
        for node in body.nodes.values():
            if node.op == "TPUPartitionedCall":  # every core is as good as another
                node.op, node.inputs = "StatefulPartitionedCall", node.inputs[:-1]
        clusters = clusters_of(body)
        for metadata, nodes in clusters:
            _Outliner(module, body, metadata, nodes).run()
        if clusters:
            used = {name for node in body.nodes.values() for name in node.sources()}
            body.nodes = {k: n for k, n in body.nodes.items() if n.op != _INPUT or k in used}
            try:
                in_order(body)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(
                    f"a TPU cluster needs a host's node that needs the cluster: {error}"
                ) from None


class _Outliner:
    def __init__(self, module: Module, body: Body, metadata: Node, nodes: dict[str, Node]) -> None:
        self._module, self._body, self._metadata, self._nodes = module, body, metadata, nodes
        self._replicas: int = metadata.get("num_replicas")
        if not (type(self._replicas) is int and self._replicas >= 1):
            raise InvalidArgumentError(f"{metadata} must have a num_replicas of 1 or more")
        self._proto = FunctionDef()
        self._function = Body({}, self._proto)
        self._proto.signature.name = _unused("tpu_cluster", module.functions)
        self._proto.signature.is_stateful = True
        self._name = _unused(metadata.get(TPU_TAG), body.nodes)

    def run(self) -> None:
        nodes, body = self._nodes, self._body
        ports = (port for node in nodes.values() for port in node.inputs if port.node not in nodes)
        given = list(dict.fromkeys(ports))
        own = [port for port in given if body.nodes[port.node].op == _INPUT]
        shared = [port for port in given if body.nodes[port.node].op != _INPUT]
        arguments = {port: self._argument(self._dtype(port)) for port in (*own, *shared)}
        by_replica = zip(*(self._spread(body.nodes[port.node]) for port in own), strict=True)
        inputs = [*(port for ports in by_replica for port in ports), *shared]
        waits = [*nodes.values(), *(body.nodes[port.node] for port in own)]
        controls = dict.fromkeys(c for node in waits for c in node.controls if c not in nodes)
        call = Node.new(self._name, REPLICATE, inputs, controls, NumVariables=0)
        call.set("computation", NameAttrList(name=self._function.name))
        call.set("Tinputs", list(map(self._dtype, own)) * self._replicas)
        call.set("Tbroadcast_inputs", list(map(self._dtype, shared)))
        call.set("Tguaranteed_constants", [])
        call.set("output_types", self._redirect_readers() * self._replicas)
        for attr in set(_COPIED_ATTRS) & set(self._metadata.proto.attr):
            call.set(attr, self._metadata.proto.attr[attr])
        for name, node in nodes.items():
            # The status of the compilation waits for the metadata, and must not start a run.
            stub = Node.new(name, "NoOp", (), () if node is self._metadata else [call.name])
            body.nodes[name] = stub
            node.inputs = [arguments.get(port, port) for port in node.inputs]
            # Else each node would need the guard of a control edge that says nothing.
            node.controls = [c for c in node.controls if c in nodes and c != self._metadata.name]
            if node is not self._metadata:
                del node.proto.attr[TPU_TAG]
                self._function.add(node)
        body.add(call)
        self._module.functions[self._function.name] = self._function

    def _dtype(self, port: Port) -> DType:
        return self._module.outputs(self._body.nodes[port.node])[port.output].dtype

    def _argument(self, dtype: DType) -> Port:
        args = self._proto.signature.input_arg
        name = _unused(f"argument_{len(args)}", self._nodes)
        self._function.add(Node.new(name, ARG, T=dtype, index=len(args)))
        args.add(name=name, type=dtypes.to_code(dtype))
        return Port(name)

    def _spread(self, source: Node) -> list[Port]:
        if source.get("is_packed") and len(source.inputs) == 1:
            return source.inputs * self._replicas
        if len(source.inputs) != self._replicas:
            raise InvalidArgumentError(
                f"{source} has {len(source.inputs)} inputs for {self._replicas} replicas"
            )
        return source.inputs

    def _redirect_readers(self) -> list[DType]:
        """Gives the function its results, and returns their dtypes."""
        body, nodes, replicas = self._body, self._nodes, self._replicas
        readers = [node for node in body.nodes.values() if node.name not in nodes]
        read = [port for node in readers for port in node.inputs] + body.results
        results = self._function.results = [p for p in dict.fromkeys(read) if p.node in nodes]
        types, places = list(map(self._dtype, results)), {p: at for at, p in enumerate(results)}
        for at, dtype in enumerate(types):
            code = dtypes.to_code(dtype)
            self._proto.signature.output_arg.add(name=f"result_{at}", type=code)

        def redirected(port: Port, reader: object) -> Port:
            if port in places and replicas > 1:
                raise InvalidArgumentError(
                    f"{reader} reads '{port}', which has a value in each of {replicas} replicas: "
                    "return it from the replicated function"
                )
            return Port(self._name, places[port]) if port in places else port

        for node in readers:
            if node.op == _OUTPUT and node.inputs[0] in places:
                at = places[node.inputs[0]]
                if node.get("num_replicas") != replicas:
                    raise InvalidArgumentError(f"{node} is not for {replicas} replicas")
                node.op = "IdentityN"
                node.inputs = [Port(self._name, r * len(results) + at) for r in range(replicas)]
                del node.proto.attr["num_replicas"]
                node.set("T", [types[at]] * replicas)
            else:
                node.inputs = [redirected(port, node) for port in node.inputs]
        body.results = [redirected(port, body) for port in body.results]
        return types


def _unused(stem: str, taken: Iterable[str]) -> str:
    name, number = stem, 0
    while name in taken:
        name = f"{stem}_{(number := number + 1)}"
    return name
