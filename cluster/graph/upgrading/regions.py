"""A tree of Ifs under construction, and the passing of values into and out of their branches."""

from dataclasses import dataclass, field

import numpy as np

from cluster.core.dtypes import RESOURCE, STRING, VARIANT, DType
from cluster.graph.ir import Body, Node, Port
from cluster.graph.upgrading.context import UpgradeContext
from cluster.graph.upgrading.liveness import Condition
from cluster.graph.values import encode_shape


@dataclass(slots=True, eq=False)
class Region:
    """The body being upgraded, or a branch of an If somewhere inside it."""

    body: Body
    condition: Condition
    owner: "Fork | None" = None
    depth: int = 0

    @property
    def parent(self) -> "Region":
        assert self.owner is not None
        return self.owner.region

    def common_ancestor(self, other: "Region") -> "Region":
        region = self
        while region is not other:
            if region.depth < other.depth:
                region, other = other, region
            region = region.parent
        return region


@dataclass(slots=True, eq=False)
class Fork:
    """An If. `node` stands in `region`, and takes its op and attributes in `finish`."""

    context: UpgradeContext
    node: Node
    region: Region
    predicate: int
    branches: list[Region] = field(default_factory=list)  # for false, then for true
    _captured: dict[Port, list[Port]] = field(default_factory=dict)
    _input_types: list[DType] = field(default_factory=list)
    _output_types: list[DType] = field(default_factory=list)

    def __post_init__(self) -> None:
        for value, part in enumerate(("else", "then")):
            condition = self.region.condition | {2 * self.predicate + value}
            function = self.context.function(self.node.name, part)
            self.branches.append(Region(function, condition, self, self.region.depth + 1))

    def capture(self, port: Port, dtype: DType, branch: Region) -> Port:
        """The argument by which a branch sees a tensor of the If's region."""
        if port not in self._captured:
            self._captured[port] = [self.context.argument(b.body, dtype) for b in self.branches]
            self._input_types.append(dtype)
        return self._captured[port][self.branches.index(branch)]

    def output(self, ports: list[Port], dtype: DType) -> Port:
        """A new output, given its tensor in each branch."""
        for branch, port in zip(self.branches, ports, strict=True):
            self.context.result(branch.body, port, dtype)
        self._output_types.append(dtype)
        return Port(self.node.name, len(self._output_types) - 1)

    def finish(self, predicate: Port) -> None:
        prefix, (otherwise, then) = self.context.finish([branch.body for branch in self.branches])
        node = self.node
        node.op, node.inputs = f"{prefix}If", [predicate, *self._captured]
        node.controls = list(dict.fromkeys(node.controls))
        node.set("Tcond", np.dtype(bool))
        node.set("Tin", self._input_types)
        node.set("Tout", self._output_types)
        node.set("then_branch", then)
        node.set("else_branch", otherwise)


FILLER = "_filler"  # the note by which to_jax knows that any shape will do


def filler(context: UpgradeContext, body: Body, dtype: DType) -> Port:
    """A stand-in for a dead tensor, which nothing will read."""
    if dtype is VARIANT:
        return Port(context.add(body, "unused", "OptionalNone").name)
    if dtype is RESOURCE:
        node = context.add(
            body, "unused", "VarHandleOp", dtype=np.dtype(bool), shape=encode_shape(())
        )
        node.set("shared_name", f"{node.name}@{body.name}")
        return Port(node.name)
    assert isinstance(dtype, np.dtype)
    port = context.constant(body, "unused", np.full((), b"" if dtype == STRING else 0, dtype))
    body.nodes[port.node].set(FILLER, True)
    return port


def fail(context: UpgradeContext, body: Body, name: str) -> None:
    """Makes a branch raise InvalidArgument, as a fetch of the dead tensor `name` did."""
    text = np.array(f"{name} has no value: it is in a branch that was not taken".encode(), object)
    inputs = [context.constant(body, "is_live", False), context.constant(body, "message", text)]
    context.add(body, "dead", "Assert", inputs, T=[STRING])
