"""One walk over a body, ancestors first, and what is known of the nodes that it has passed.

A pass looks at one node. It may change that node, or send the node's later readers elsewhere.
A name never comes to mean another value, and nodes that lose their readers are left to pruning.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import Error
from cluster.eager.signature import is_op
from cluster.graph.ir import ARG, Node, Port
from cluster.graph.optimizing.scope import FLOW, PLACEHOLDERS, RewriteScope, gives_refs
from cluster.graph.optimizing.shape_rules import SAME_VALUE, Known, infer_shape
from cluster.graph.order import in_order
from cluster.graph.values import decode_shape

Pass: TypeAlias = Callable[["Sweep", Node], None]
MAX_CONTROLS = 16  # that one node may inherit; without a limit a chain's would grow quadratically
_LAST_LAX_PRODUCER = 21  # up to here, a placeholder's scalar shape means any shape
# In TensorFlow these may hand on their input's buffer, which a ref variable changes in place.
_VIEWS = frozenset(
    {*FLOW, *SAME_VALUE, "IdentityN", "Reshape", "Squeeze", "ExpandDims", "Bitcast", "Cast"}
    | {"Slice", "StridedSlice", "Split", "SplitV", "Unpack", "Pack", "Transpose", "Tile", "AddN"}
    | {"BroadcastTo", "Pad", "PadV2", "Sum", "Mean", "Max", "Min", "Prod", "Print"}
) - {"Snapshot"}


class Sweep:
    """A pass's walk over a body in dependency order, with what it has inferred so far."""

    def __init__(self, scope: RewriteScope, passes: Sequence[Pass]) -> None:
        self.scope, self.nodes, self._passes = scope, scope.body.nodes, passes
        self.uses = Counter(name for node in self.nodes.values() for name in node.sources())
        self.awaited = {name for node in self.nodes.values() for name in node.controls}
        self.forwarded: dict[Port, Port] = {}
        self.joined: dict[str, str] = {}
        self.originals: dict[Hashable, str] = {}  # the first node to compute each thing
        self.waits: dict[str, list[str]] = {}  # what a control edge from a node comes down to
        self._shapes: dict[str, Shape | None] = {}
        self._values: dict[str, Array | None] = {}
        self._views: set[str] = set()

    def visit(self, node: Node) -> None:
        node.inputs = [self.resolve(port) for port in node.inputs]
        node.controls = [self.joined.get(name, name) for name in node.controls]
        for rewrite in self._passes:
            rewrite(self, node)
        self._shapes[node.name] = self._shape_of(node)
        if self._gives_refs(node) or (node.op in _VIEWS and self.reads_variable(node)):
            self._views.add(node.name)

    def resolve(self, port: Port) -> Port:
        port = self.forwarded.get(port, port)
        return Port(self.joined[port.node], port.output) if port.node in self.joined else port

    def is_opaque(self, name: str) -> bool:
        return name in self.scope.opaque

    def known(self, port: Port) -> Known:
        return Known(self.shape(port), self.value(port))

    def shape(self, port: Port) -> Shape | None:
        """The shape that a tensor has whenever it is computed at all."""
        if port.output and self.nodes[port.node].op not in ("Switch", "Split", "Unpack"):
            return None
        return self._shapes.get(port.node)

    def value(self, port: Port) -> Array | None:
        node = self.nodes[port.node]
        return None if node.op != "Const" or self.is_opaque(node.name) else self.constant(node)

    def constant(self, node: Node) -> Array | None:
        if node.name not in self._values:
            try:
                value = node.get("value")
                is_sound = value.dtype == node.get("dtype")
            except (Error, AttributeError):
                is_sound = False
            self._values[node.name] = value if is_sound else None
        return self._values[node.name]

    def is_plain(self, node: Node) -> bool:
        """Whether it is pure and reads no ref, so that it does not matter when it runs."""
        return self.scope.is_pure(node) and not any(
            self._gives_refs(self.nodes[port.node]) for port in node.inputs
        )

    def reads_variable(self, node: Node) -> bool:
        """Whether an input may share its memory with a ref variable."""
        return any(port.node in self._views for port in node.inputs)

    def can_wait_for(self, name: str) -> bool:
        """Whether a control edge from this node means all that a data edge does.

        One from a Switch is never dead. One from a fed node would have the node run after all.
        """
        op = self.nodes[name].op
        if op in FLOW or not self.scope.module.knows(op):
            return False
        return op in PLACEHOLDERS or not self.is_opaque(name)

    def inherited(self, node: Node, dropped: Iterable[str]) -> list[str] | None:
        """The node's controls with those of inputs that it stops reading; None if too many."""
        controls = dict.fromkeys(node.controls)
        limit = len(controls) + MAX_CONTROLS
        for name in dropped:
            if len(self.nodes[name].controls) > MAX_CONTROLS:
                return None
            controls.update(dict.fromkeys(self.nodes[name].controls))
        return list(controls) if len(controls) <= limit else None

    def become(self, node: Node, op: str, inputs: list[Port], /, **attrs: Any) -> None:
        """Change a node's op. It keeps its name, device and notes."""
        node.op, node.inputs = op, inputs
        for key in [key for key in node.proto.attr if not key.startswith("_") or key == "_kernel"]:
            del node.proto.attr[key]
        for key, value in attrs.items():
            node.set(key, value)

    def _gives_refs(self, node: Node) -> bool:
        if is_op(node.op):
            return gives_refs(node.op)
        return node.op != ARG and node.op not in self.scope.module.functions

    def _shape_of(self, node: Node) -> Shape | None:
        if node.op in PLACEHOLDERS:  # a session refuses a feed of any other shape
            if "shape" not in node.proto.attr or not node.proto.attr["shape"].HasField("shape"):
                return None
            shape = decode_shape(node.proto.attr["shape"].shape)
            is_lax = self.scope.module.proto.versions.producer <= _LAST_LAX_PRODUCER
            return None if shape == () and is_lax else shape
        if self.is_opaque(node.name):
            return None
        if node.op == "Const":
            value = self.constant(node)
            return None if value is None else value.shape
        return infer_shape(node, map(self.known, node.inputs))


def sweep(scope: RewriteScope, passes: Sequence[Pass]) -> None:
    walk = Sweep(scope, passes)
    for node in in_order(scope.body):
        walk.visit(node)
    scope.body.results = [walk.resolve(port) for port in scope.body.results]
