"""A run's names and fed values, checked against the graph."""

from difflib import get_close_matches
from typing import Any, NamedTuple

from cluster.core.dtypes import DType, Shape, name_of
from cluster.core.errors import InvalidArgumentError, NotFoundError
from cluster.eager.tensor import Tensor
from cluster.eager.values import own_array
from cluster.graph.codec import parse_port
from cluster.graph.ir import Module, Node, Port
from cluster.graph.running.pruning import PLACEHOLDERS

_LAST_PRODUCER_WITHOUT_SCALAR_SHAPES = 21
_MAX_NODES_TO_SUGGEST_FROM = 20_000


class Feed(NamedTuple):
    """A tensor that a run feeds, with the dtype and shape that the graph expects."""

    port: Port
    dtype: DType
    shape: Shape | None

    def take(self, value: Any) -> Any:
        """A copy of `value`; or a tensor on a custom device, which never changes."""
        try:
            if type(value) is not Tensor or value._owner is None:
                value = own_array(value.numpy() if type(value) is Tensor else value, self.dtype)
            elif value.dtype != self.dtype:
                raise InvalidArgumentError(f"it takes {name_of(self.dtype)}, not {value.dtype}")
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"cannot feed '{self.port}': {error}") from None
        self.check_shape(value.shape)
        return value

    def check_shape(self, shape: Shape) -> None:
        if self.shape is not None and (
            len(self.shape) != len(shape)
            or any(a not in (-1, b) for a, b in zip(self.shape, shape, strict=True))
        ):
            raise InvalidArgumentError(
                f"cannot feed '{self.port}': it takes the shape {self.shape}, not {shape}"
            )


def find_node(module: Module, name: str) -> Node:
    nodes = module.main.nodes
    if name not in nodes:
        close = len(nodes) <= _MAX_NODES_TO_SUGGEST_FROM and get_close_matches(name, nodes, n=1)
        hint = f": did you mean {close[0]!r}?" if close else ""
        raise NotFoundError(f"the graph has no node named {name!r}{hint}")
    return nodes[name]


def find_tensor(module: Module, name: str) -> Port:
    port = parse_port(name)
    node = find_node(module, port.node)
    if port.output >= (count := len(module.outputs(node))):
        raise InvalidArgumentError(f"there is no tensor {name!r}: {node} has {count} outputs")
    return port


def find_feed(module: Module, name: str) -> Feed:
    port = find_tensor(module, name)
    node = module.main.nodes[port.node]
    shape = node.get("shape") if node.op in (*PLACEHOLDERS, "PlaceholderWithDefault") else None
    is_old = module.proto.versions.producer <= _LAST_PRODUCER_WITHOUT_SCALAR_SHAPES
    if is_old and node.op == "Placeholder" and shape == ():
        shape = None
    return Feed(port, module.outputs(node)[port.output].dtype, shape)
