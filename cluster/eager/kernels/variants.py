"""Variants, which are immutable scalars that hold tensors, and the simplest of them: optionals."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cluster.core.dtypes import VARIANT, DType, Shape, name_of
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._elements import dtype_of, merge_shapes, require_dtype, shape_of
from cluster.eager.kernels._indexing import zeros
from cluster.eager.kernels.numerics import require_same_shape
from cluster.eager.table import Namespace, kernel


class Variant:
    """By itself, a variant that holds nothing: the zero of every kind."""

    __slots__ = ()
    dtype: ClassVar[DType] = VARIANT
    shape: ClassVar[Shape] = ()
    ndim: ClassVar[int] = 0
    size: ClassVar[int] = 1

    def zeros_like(self) -> "Variant":
        return self

    def plus(self, other: Any) -> "Variant":
        """`other` is of the same class."""
        return self


def zeros_like(value: Any) -> Any:
    if isinstance(value, Variant):
        return value.zeros_like()
    if not hasattr(value, "dtype"):
        raise InvalidArgumentError("a resource has no zero: read its value first")
    return zeros(np, value.shape, value.dtype)


def add(first: Any, second: Any) -> Any:
    """The sum of two arrays or two variants."""
    if Variant in (type(first), type(second)):
        return second if type(first) is Variant else first
    if isinstance(first, Variant) and type(first) is type(second):
        return first.plus(second)
    if not all(isinstance(each, np.ndarray) for each in (first, second)):
        raise InvalidArgumentError(
            f"cannot add a {type(first).__name__} and a {type(second).__name__}"
        )
    if first.dtype != second.dtype:
        raise InvalidArgumentError(f"cannot add {name_of(first.dtype)} and {name_of(second.dtype)}")
    require_same_shape(first, second)
    return np.asarray(first + second, first.dtype)


@dataclass(frozen=True, slots=True, eq=False)
class Optional(Variant):
    components: tuple[Any, ...] | None = None

    def zeros_like(self) -> "Optional":
        return Optional(self.components and tuple(map(zeros_like, self.components)))

    def plus(self, other: "Optional") -> "Optional":
        ours, theirs = self.components or (), other.components or ()
        if len(ours) != len(theirs):
            raise InvalidArgumentError(
                f"cannot add optionals of {len(ours)} and {len(theirs)} components"
            )
        return Optional(tuple(map(add, ours, theirs)) or None)


def _components(optional: Any) -> tuple[Any, ...] | None:
    if not isinstance(optional, Optional):
        raise InvalidArgumentError(f"the input is a {type(optional).__name__}, not an optional")
    return optional.components


@kernel("OptionalNone", host_only=True)
def optional_none(xp: Namespace) -> Optional:
    return Optional()


@kernel("OptionalFromValue", host_only=True)
def optional_from_value(xp: Namespace, components: list[Any]) -> Optional:
    return Optional(tuple(components))


@kernel("OptionalHasValue", host_only=True)
def optional_has_value(xp: Namespace, optional: Any) -> bool:
    return _components(optional) is not None


@kernel("OptionalGetValue", host_only=True)
def optional_get_value(
    xp: Namespace,
    optional: Any,
    *,
    output_types: tuple[DType, ...],
    output_shapes: tuple[Shape | None, ...],
) -> list[Any]:
    components = _components(optional)
    if components is None:
        raise InvalidArgumentError("the optional has no value: ask OptionalHasValue first")
    if not len(components) == len(output_types) == len(output_shapes):
        raise InvalidArgumentError(
            f"the optional has {len(components)} components, but the op has "
            f"{len(output_types)} output types and {len(output_shapes)} shapes"
        )
    for value, dtype, shape in zip(components, output_types, output_shapes, strict=True):
        require_dtype(dtype_of(value), dtype)
        merge_shapes(shape, shape_of(value))
    return list(components)
