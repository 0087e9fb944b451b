import numpy as np
import pytest

from cluster.core.protos.graph_pb2 import FunctionDef, GraphDef, NameAttrList
from cluster.graph import Graph, Session
from cluster.graph.values import encode_attr, encode_shape, encode_tensor

FLOAT = np.dtype(np.float32)


class Sketch:
    """Writes a graph, or a function of float32 tensors, node by node."""

    def __init__(self, nodes=None):
        self.graph_def = GraphDef(versions={"producer": 1000})
        self._nodes = self.graph_def.node if nodes is None else nodes

    def add(self, name, op, *inputs, device="", **attrs):
        node = self._nodes.add(name=name, op=op, input=inputs, device=device)
        for key, value in {"T": FLOAT, **attrs}.items():
            node.attr[key].CopyFrom(encode_attr(value))
        return name

    def const(self, name, value, *controls, dtype=np.float32):
        array = np.array(value, dtype)
        self.add(name, "Const", *controls, dtype=array.dtype, value=array)
        return name

    def placeholder(self, name, shape=None, dtype=np.float32):
        return self.add(name, "Placeholder", dtype=np.dtype(dtype), shape=encode_shape(shape))

    def variable(self, name, value):
        shape = encode_tensor(np.asarray(value, FLOAT)).tensor_shape
        self.add(name, "VariableV2", dtype=FLOAT, shape=shape)
        self.add(f"{name}/init", "Assign", name, self.const(f"{name}/first", value))
        return self.add(f"{name}/read", "Identity", name)

    def loop(self, name, start, limit, body=None):
        """Counts from `start` up to `limit`. `body` gives the next count."""
        self.add(f"{name}/enter", "Enter", start, frame_name=name)
        self.add(f"{name}/limit", "Enter", limit, frame_name=name, is_constant=True)
        self.add(f"{name}/merge", "Merge", f"{name}/enter", f"{name}/next", N=2)
        self.add(f"{name}/less", "Less", f"{name}/merge", f"{name}/limit")
        self.add(f"{name}/cond", "LoopCond", f"{name}/less")
        self.add(f"{name}/switch", "Switch", f"{name}/merge", f"{name}/cond")
        count = self.add(f"{name}/count", "Identity", f"{name}/switch:1")
        self.add(f"{name}/add", "AddV2", count, self.const(f"{name}/one", 1, f"^{count}"))
        self.add(f"{name}/next", "NextIteration", body or f"{name}/add")
        return self.add(name, "Exit", f"{name}/switch")

    def function(self, name, arguments, result):
        function = self.graph_def.library.function.add()
        function.CopyFrom(FunctionDef(signature={"name": name}, ret={"out": result}))
        for argument in arguments:
            function.signature.input_arg.add(name=argument, type=1)
        function.signature.output_arg.add(name="out", type=1)
        body = Sketch(function.node_def)
        body.proto = function
        return body

    def call(self, name, function, *inputs):
        types = {"Tin": [FLOAT] * len(inputs), "Tout": [FLOAT]}
        f = NameAttrList(name=function)
        return self.add(name, "StatefulPartitionedCall", *inputs, f=f, **types)

    def session(self, *arguments, **keywords):
        return Session(Graph(self.graph_def), *arguments, **keywords)


@pytest.fixture
def g():
    return Sketch()
