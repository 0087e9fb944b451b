"""What a tensor is during a trace: a NumPy array if its value is known, else one of JAX's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import jax
import numpy as np

from cluster.core.dtypes import DType, Shape, name_of
from cluster.core.errors import UnimplementedError
from cluster.eager.kernels._elements import PartialShape
from cluster.graph.tracing.loading import is_numeric


class UntraceableError(Exception):
    """A reason, to which the tracer adds the node's name."""


@dataclass(frozen=True, slots=True, eq=False)
class Refused:
    """A value that could not be traced. That is an error only once a result depends on it."""

    error: UnimplementedError


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Pile:
    """A stack, or a list that grows by pushes. XLA's loops cannot change it.

    After a push in a branch, `count` is traced, and `items` has room for the most it can be.
    """

    items: tuple[Any, ...]
    count: Any

    @classmethod
    def of(cls, *items: Any) -> "Pile":
        return cls(items, np.array(len(items), np.int32))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Buffer:
    """The elements of a list or TensorArray, stacked. `data` is None before the first write."""

    data: Any
    length: int = field(metadata={"static": True})
    dtype: Any = field(metadata={"static": True})
    element_shape: PartialShape = field(metadata={"static": True})

    def holding(self, data: Any) -> "Buffer":
        return replace(self, data=data, length=data.shape[0], element_shape=data.shape[1:])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Maybe:
    """An optional. A conditional passes its inner values to its gradient in these."""

    components: tuple[Any, ...] | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Either:
    """An optional for each branch, where they differ in shape. `selector` is the predicate's id."""

    options: tuple[Any, ...]
    selector: int = field(metadata={"static": True})


@dataclass(frozen=True, slots=True)
class ResourceKey:
    """The handle of a stack or TensorArray; with `sources`, of one of its gradients."""

    identity: object
    blank: Any = field(compare=False)
    grows: bool = False
    sources: tuple[str, ...] = ()


ResourceContents: TypeAlias = dict[ResourceKey, Any]


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.Array)


def namespace(*values: Any) -> Any:
    return jax.numpy if any(map(is_traced, values)) else np


def required(value: Any) -> Any:
    if isinstance(value, Refused):
        raise value.error
    return value


def known(value: Any, name: str) -> Any:
    if is_traced(value):
        raise UntraceableError(f"its input {name!r} depends on the data, but must be a constant")
    return value


def narrowing(dtype: DType) -> str | None:
    """Why JAX cannot hold this dtype now."""
    if not is_numeric(dtype):
        return f"JAX has no arrays of {name_of(dtype)}"
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        return f"JAX would narrow its {name_of(dtype)}. Set JAX_ENABLE_X64=1, or use jax.enable_x64"
    return None


def require_holdable(dtype: DType) -> None:
    if reason := narrowing(dtype):
        raise UntraceableError(reason)


def unchanged_by_jax(value: Any) -> Any:
    """`value`, if JAX can hold it. Known int64 indices may narrow, if none changes."""
    if is_traced(value):
        return value
    if value.dtype != np.int64 or (value.astype(np.int32) != value).any():
        require_holdable(value.dtype)
    return value


def blank(shape: Shape, dtype: Any) -> Any:
    """Zeros that take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def is_array(value: Any) -> bool:
    return is_traced(value) or isinstance(value, np.ndarray)


def agree(leaves: Sequence[Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a is not b:
            content: Any = np.ndarray.tolist if a.dtype == object else np.ndarray.tobytes
            return (a.shape, a.dtype) == (b.shape, b.dtype) and content(a) == content(b)
        return a is b or (type(a) is type(b) is ResourceKey and a == b)

    return all(same(leaves[0], each) for each in leaves[1:])


def is_true(value: Any) -> Any:
    """TensorFlow's rule: a scalar that is not zero or empty, or any other tensor with elements."""
    if required(value).ndim:
        return bool(value.size)
    return value.astype(bool) if is_traced(value) else bool(value.item())
