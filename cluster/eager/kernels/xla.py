"""The ops that stand for XLA's own operations, as older versions of jax2tf wrote them.

`jax.lax` has nearly the same operations. Products ignore `precision_config`, and use the highest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cluster.core.dtypes import is_float
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels._dimension_numbers import CONVOLUTION, DOT, INDEXING, DimensionNumbers
from cluster.eager.kernels._indexing import read_int, read_ints, require_rank, resolve_axis
from cluster.eager.kernels._through_jax import through_jax
from cluster.eager.table import add_kernels

REPLACE = "replace"  # the `op` of a computation that gives its second argument
# For a computation that is one op: the function of `lax`, and its scatter.
_COMBINERS = {
    "Add": ("add", "scatter_add"),
    "AddV2": ("add", "scatter_add"),
    "LogicalAnd": ("bitwise_and", "scatter_min"),
    "LogicalOr": ("bitwise_or", "scatter_max"),
    "Maximum": ("max", "scatter_max"),
    "Minimum": ("min", "scatter_min"),
    "Mul": ("mul", "scatter_mul"),
}


@dataclass(frozen=True, slots=True)
class Computation:
    """A graph's function of scalars, such as a reducer. `run` maps JAX's arrays to a list.

    If it only applies one op to its two arguments, in their order, `op` names that op.
    """

    name: str
    run: Callable[..., list[Any]]
    op: str | None


def _computation(value: Any) -> Computation:
    if not isinstance(value, Computation):
        raise UnimplementedError("it calls a function of its graph: run it in a graph.Session")
    return value


def _combiner(jax: Any, value: Any) -> Any:
    """JAX differentiates a reduction by one of its own functions, and compiles it better."""
    computation = _computation(value)
    if computation.op in _COMBINERS:
        return getattr(jax.lax, _COMBINERS[computation.op][0])
    return lambda a, b: computation.run(a, b)[0]


def _pairs(padding: Any) -> list[tuple[int, int]]:
    if padding.size and padding.shape[1:] != (2,):
        raise InvalidArgumentError(f"'padding' must have shape (n, 2), not {padding.shape}")
    return [(low, high) for low, high in np.asarray(padding).tolist()]


def _operands(jax: Any, lhs: Any, rhs: Any, result: Any) -> tuple[Any, Any]:
    """The operands of a product in one dtype, which holds the result's too."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jax.numpy.result_type(lhs.dtype, rhs.dtype, result)
    return lhs.astype(dtype), rhs.astype(dtype)


def _dot_v2(
    jax: Any, lhs: Any, rhs: Any, *, dimension_numbers: str, preferred_element_type: Any
) -> Any:
    numbers = DimensionNumbers(DOT, dimension_numbers)
    axes = [(numbers.many(f"lhs_{k}"), numbers.many(f"rhs_{k}")) for k in ("contracting", "batch")]
    lhs, rhs = _operands(jax, lhs, rhs, preferred_element_type)
    return jax.lax.dot_general(lhs, rhs, tuple(axes), "highest").astype(preferred_element_type)


def _dot(jax: Any, lhs: Any, rhs: Any, *, dimension_numbers: str, T: Any) -> Any:
    return _dot_v2(jax, lhs, rhs, dimension_numbers=dimension_numbers, preferred_element_type=T)


def _conv_v2(
    jax: Any,
    lhs: Any,
    rhs: Any,
    strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    feature_group_count: Any,
    *,
    dimension_numbers: str,
    preferred_element_type: Any,
    batch_group_count: int,
) -> Any:
    numbers = DimensionNumbers(CONVOLUTION, dimension_numbers)

    def axes(whose: str, *leading: str) -> tuple[int, ...]:
        return *(numbers.one(f"{whose}_{k}") for k in leading), *numbers.many(f"{whose}_spatial")

    layouts = jax.lax.ConvDimensionNumbers(
        axes("input", "batch", "feature"),
        axes("kernel", "output", "input"),
        axes("output", "batch", "feature"),
    )
    lhs, rhs = _operands(jax, lhs, rhs, preferred_element_type)
    return jax.lax.conv_general_dilated(
        lhs,
        rhs,
        read_ints(strides, "window_strides"),
        _pairs(padding),
        read_ints(lhs_dilation, "lhs_dilation") or None,
        read_ints(rhs_dilation, "rhs_dilation") or None,
        layouts,
        read_int(feature_group_count, "feature_group_count"),
        batch_group_count,
        "highest",
    ).astype(preferred_element_type)


def _conv(jax: Any, *inputs: Any, dimension_numbers: str, T: Any) -> Any:
    attrs = {"preferred_element_type": T, "batch_group_count": 1}
    return _conv_v2(jax, *inputs, dimension_numbers=dimension_numbers, **attrs)


def _einsum(jax: Any, a: Any, b: Any, *, equation: str) -> Any:
    return jax.numpy.einsum(equation, a, b, precision="highest")


def _pad(jax: Any, operand: Any, value: Any, low: Any, high: Any, interior: Any) -> Any:
    amounts = (read_ints(each, "padding", operand.ndim) for each in (low, high, interior))
    return jax.lax.pad(operand, value, list(zip(*amounts, strict=True)))


def _starts(jax: Any, indices: Any, rank: int) -> list[Any]:
    if indices.shape != (rank,):
        raise InvalidArgumentError(f"the start must have shape {(rank,)}, not {indices.shape}")
    return list(jax.numpy.maximum(indices, 0))  # XLA clamps where JAX would count from the end


def _dynamic_slice(jax: Any, operand: Any, start: Any, size: Any) -> Any:
    starts, sizes = _starts(jax, start, operand.ndim), read_ints(size, "size_indices", operand.ndim)
    return jax.lax.dynamic_slice(operand, starts, sizes)


def _dynamic_update_slice(jax: Any, operand: Any, update: Any, start: Any) -> Any:
    starts = _starts(jax, start, operand.ndim)
    return jax.lax.dynamic_update_slice(operand, update, starts)


def _indexing(jax: Any, indices: Any, serialized: str) -> tuple[Any, list[tuple[int, ...]]]:
    """The indices with their vectors along the last axis, as JAX has them, and its numbers."""
    numbers = DimensionNumbers(INDEXING, serialized)
    axis = numbers.one("index_vector")
    indices = indices[..., None] if axis == indices.ndim else jax.numpy.moveaxis(indices, axis, -1)
    batching = tuple(each - (each > axis) for each in numbers.many("indices_batching"))
    names = "window", "collapsed", "index_map", "operand_batching"
    return indices, [*map(numbers.many, names), batching]


def _gather(jax: Any, operand: Any, indices: Any, sizes: Any, *, dimension_numbers: str) -> Any:
    indices, fields = _indexing(jax, indices, dimension_numbers)
    numbers = jax.lax.GatherDimensionNumbers(*fields)
    return jax.lax.gather(operand, indices, numbers, read_ints(sizes, "slice_sizes"), mode="clip")


def _scatter(
    jax: Any,
    operand: Any,
    indices: Any,
    updates: Any,
    *,
    update_computation: Any,
    dimension_numbers: str,
) -> Any:
    update = _computation(update_computation)
    scatters = {op: name for op, (_, name) in _COMBINERS.items()} | {REPLACE: "scatter"}
    if update.op not in scatters:
        raise UnimplementedError(
            f"JAX scatters only by replacing, or by one of {', '.join(_COMBINERS)}, "
            f"and function {update.name!r} does something else"
        )
    indices, fields = _indexing(jax, indices, dimension_numbers)
    numbers = jax.lax.ScatterDimensionNumbers(*fields)
    return getattr(jax.lax, scatters[update.op])(operand, indices, updates, numbers, mode="drop")


def _reduce(
    jax: Any, operand: Any, start: Any, *, dimensions_to_reduce: tuple[int, ...], reducer: Any
) -> Any:
    return jax.lax.reduce(operand, start, _combiner(jax, reducer), dimensions_to_reduce)


def _variadic_reduce(
    jax: Any, operands: Any, starts: Any, *, dimensions_to_reduce: tuple[int, ...], reducer: Any
) -> Any:
    run = _computation(reducer).run
    return jax.lax.reduce(operands, starts, lambda a, b: run(*a, *b), dimensions_to_reduce)


def _reduce_window(jax: Any, operand: Any, start: Any, *window: Any, computation: Any) -> Any:
    *vectors, padding = window
    sizes, strides, base, dilations = (read_ints(v, "window", operand.ndim) for v in vectors)
    combine = _combiner(jax, computation)
    return jax.lax.reduce_window(
        operand, start, combine, sizes, strides, _pairs(padding), base, dilations
    )


def _select_and_scatter(
    jax: Any,
    operand: Any,
    sizes: Any,
    strides: Any,
    padding: Any,
    source: Any,
    start: Any,
    *,
    select: Any,
    scatter: Any,
) -> Any:
    """As the gradient of pooling, which is all that JAX has of this operation."""
    poolings = {"GreaterEqual": (-np.inf, jax.lax.max), "LessEqual": (np.inf, jax.lax.min)}
    chooser, adder = _computation(select).op, _computation(scatter).op
    if chooser not in poolings or adder not in ("Add", "AddV2") or not is_float(operand.dtype):
        raise UnimplementedError(
            "JAX selects only floats, by GreaterEqual or LessEqual, and scatters only by adding"
        )
    window = [read_ints(each, "window", operand.ndim) for each in (sizes, strides)]

    def pool(x: Any) -> Any:
        return jax.lax.reduce_window(x, *poolings[chooser], *window, _pairs(padding))

    return jax.vjp(pool, operand)[1](source)[0] + start


def _key_value_sort(jax: Any, keys: Any, values: Any) -> list[Any]:
    """By XLA's total order of floats: -NaN first, -0 before 0, and NaN last."""
    require_rank(keys, "keys", 1)
    ranks = keys
    if is_float(keys.dtype):
        signed = np.dtype(f"i{keys.dtype.itemsize}")
        bits = jax.lax.bitcast_convert_type(keys, signed)
        ranks = jax.numpy.where(bits < 0, bits ^ np.iinfo(signed).max, bits)
    return list(jax.lax.sort((ranks, keys, values))[1:])


def _variadic_sort(jax: Any, operands: Any, dimension: Any, *, comparator: Any) -> list[Any]:
    """A bitonic network, since JAX's sort takes no comparator. Ties keep their order."""
    jnp, compare = jax.numpy, jax.vmap(_computation(comparator).run)
    if len(shapes := {each.shape for each in operands}) > 1:
        raise InvalidArgumentError(f"the operands must have one shape, not {sorted(shapes)}")
    axis = resolve_axis(read_int(dimension, "dimension"), operands[0].ndim)
    rows = [jnp.moveaxis(each, axis, -1) for each in operands]
    count = rows[0].shape[-1]
    if count < 2 or not rows[0].size:
        return list(map(jnp.asarray, operands))
    places = jnp.arange(count, dtype=np.int32)

    def precedes(a: Any, b: Any) -> Any:
        scalars = [jnp.take_along_axis(row, at, -1).ravel() for row in rows for at in (a, b)]
        return compare(*scalars)[0].reshape(a.shape)

    def exchange(order: Any, mask: Any) -> tuple[Any, None]:
        # A place past the end would hold the greatest element, so it never exchanges.
        partners = jnp.where(places ^ mask < count, places ^ mask, places)
        low, high = (order[..., pick(places, partners)] for pick in (jnp.minimum, jnp.maximum))
        # Comparing both ways makes a tie of equal elements, under `<=` as under `<`.
        forward, backward = precedes(low, high), precedes(high, low)
        is_swapped = jnp.where(forward == backward, high < low, backward)
        return jnp.where(is_swapped, order[..., partners], order), None

    levels = range(1, math.ceil(math.log2(count)) + 1)
    masks = [m for n in levels for m in (2**n - 1, *(2**k for k in reversed(range(n - 1))))]
    order, _ = jax.lax.scan(
        exchange, jnp.broadcast_to(places, rows[0].shape), np.array(masks, np.int32)
    )
    return [jnp.moveaxis(jnp.take_along_axis(row, order, -1), -1, axis) for row in rows]


def _broadcast_helper(jax: Any, lhs: Any, rhs: Any, broadcast_dims: Any) -> list[Any]:
    """Gives the operand of lower rank the other's rank, with its axes at `broadcast_dims`."""
    lesser, greater = sorted((lhs, rhs), key=lambda each: each.ndim)
    axes = read_ints(broadcast_dims, "broadcast_dims")
    if not axes and lesser.ndim in (0, greater.ndim):
        return [jax.numpy.asarray(lhs), jax.numpy.asarray(rhs)]
    if len(axes) != lesser.ndim or list(axes) != sorted(set(axes) & set(range(greater.ndim))):
        raise InvalidArgumentError(f"'broadcast_dims' cannot be {list(axes)}")
    sizes = dict(zip(axes, lesser.shape, strict=True))
    shape = [sizes.get(axis, 1) for axis in range(greater.ndim)]
    return [jax.numpy.reshape(each, shape if each is lesser else each.shape) for each in (lhs, rhs)]


def _reduce_precision(jax: Any, operand: Any, *, exponent_bits: int, mantissa_bits: int) -> Any:
    return jax.lax.reduce_precision(operand, exponent_bits, mantissa_bits)


XLA_OPS: dict[str, Callable[..., Any]] = {
    "XlaBroadcastHelper": _broadcast_helper,
    "XlaConv": _conv,
    "XlaConvV2": _conv_v2,
    "XlaDot": _dot,
    "XlaDotV2": _dot_v2,
    "XlaDynamicSlice": _dynamic_slice,
    "XlaDynamicUpdateSlice": _dynamic_update_slice,
    "XlaEinsum": _einsum,
    "XlaGather": _gather,
    "XlaKeyValueSort": _key_value_sort,
    "XlaOptimizationBarrier": lambda jax, values: jax.lax.optimization_barrier(values),
    "XlaPad": _pad,
    "XlaReduce": _reduce,
    "XlaReducePrecision": _reduce_precision,
    "XlaReduceWindow": _reduce_window,
    "XlaScatter": _scatter,
    "XlaSelectAndScatter": _select_and_scatter,
    "XlaSort": lambda jax, keys: _key_value_sort(jax, keys, keys)[0],
    "XlaVariadicReduce": _variadic_reduce,
    "XlaVariadicReduceV2": _variadic_reduce,
    "XlaVariadicSort": _variadic_sort,
}
# They read some inputs as numbers, so only `to_jax`, which keeps constants known, traces them.
add_kernels({name: through_jax(compute) for name, compute in XLA_OPS.items()}, host_only=True)
