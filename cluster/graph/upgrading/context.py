"""What the steps of an upgrade share: fresh names, new functions, and one way to refuse."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cluster.core import dtypes
from cluster.core.dtypes import DType
from cluster.core.errors import UnimplementedError
from cluster.core.protos.graph_pb2 import FunctionDef, NameAttrList
from cluster.graph.ir import ARG, Body, Module, Node, Port
from cluster.graph.tpu.clusters import TPU_TAG
from cluster.graph.upgrading.effects import Effect, Effects

_FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
_ROLES = {prefix + op: op for op in _FLOW for prefix in ("", "Ref")}


def role(node: Node) -> str:
    """The flow op that a node is, whether or not in its Ref form; empty for any other node."""
    return _ROLES.get(node.op, "")


def refusal(node: Node, reason: str) -> UnimplementedError:
    return UnimplementedError(
        f"cannot upgrade {node}: {reason}. The graph still runs as it is, in a graph.Session"
    )


def recast(node: Node, op: str, inputs: Iterable[Port], /, **attrs: Any) -> None:
    """Gives a node another op. Its name, device, control inputs and most notes stay."""
    for key in list(node.proto.attr):
        if not key.startswith("_") or key == "_output_shapes":
            del node.proto.attr[key]
    node.proto.ClearField("experimental_type")
    node.op, node.inputs = op, list(inputs)
    for key, value in attrs.items():
        node.set(key, value)


def place_like(node: Node, model: Node) -> Node:
    node.proto.device = model.proto.device
    if TPU_TAG in model.proto.attr:
        node.set(TPU_TAG, model.proto.attr[TPU_TAG])
    return node


class UpgradeContext:
    """The module being upgraded, with the means to add nodes and functions to it."""

    def __init__(self, module: Module, tpu_only: bool, essential: set[str]) -> None:
        self.module = module
        self.essential = essential  # the main graph's nodes that the model points at
        self.effects = Effects(module)
        self._tpu_only = tpu_only
        self._taken = {name for body in module.bodies() for name in body.nodes}
        self._taken |= module.functions.keys()
        self._counts: dict[str, int] = {}

    def takes(self, node: Node) -> bool:
        """Whether this is a flow node that has to go."""
        return node.op in _ROLES and (not self._tpu_only or TPU_TAG in node.proto.attr)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def add(
        self, body: Body, stem: str, op: str, inputs: Iterable[Port] = (), /, **attrs: Any
    ) -> Node:
        return body.add(Node.new(self.fresh(stem), op, inputs, **attrs))

    def constant(self, body: Body, stem: str, value: Any) -> Port:
        array = np.asarray(value)
        return Port(self.add(body, stem, "Const", dtype=array.dtype, value=array).name)

    def function(self, owner: str, part: str) -> Body:
        """An empty function, which joins the library when it is finished."""
        stem = re.sub(r"\W", "_", owner[-80:], flags=re.ASCII)
        proto = FunctionDef()
        proto.signature.name = self.fresh(f"{part}_{stem}")
        return Body({}, proto)

    def argument(self, function: Body, dtype: DType) -> Port:
        assert function.proto is not None
        args = function.proto.signature.input_arg
        node = self.add(function, "arg", ARG, T=dtype, index=len(args))
        args.add(name=node.name, type=_code(dtype))
        return Port(node.name)

    def result(self, function: Body, port: Port, dtype: DType) -> None:
        assert function.proto is not None
        function.proto.signature.output_arg.add(name=self.fresh("result"), type=_code(dtype))
        function.results.append(port)

    def finish(self, functions: Sequence[Body]) -> tuple[str, list[NameAttrList]]:
        """Files the functions. Returns the prefix of the op that calls them, and their names."""
        prefix = "Stateless"
        for function in functions:
            assert function.proto is not None
            for node in function.nodes.values():
                if self.effects.of(node) > Effect.NONE:
                    function.effects[node.name] = node.name
            self.module.functions[function.name] = function
            if self.effects.learn(function) > Effect.NONE:
                function.proto.signature.is_stateful, prefix = True, ""
        return prefix, [NameAttrList(name=function.name) for function in functions]


def _code(dtype: DType) -> Any:
    return dtypes.to_code(dtype)
