"""Ops that trace in more cases than their kernels do, such as a slice at a computed index."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from cluster.core.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from cluster.eager.call import Call
from cluster.eager.kernels._indexing import read_ints, read_shape
from cluster.eager.kernels.slicing import as_subscript, resolve_strided_slice
from cluster.eager.kernels.xla import XLA_OPS
from cluster.graph.tracing.interface import TraceContext
from cluster.graph.tracing.values import is_traced, known, unchanged_by_jax


class TracedNode(NamedTuple):
    """One node, as it is being traced."""

    tracer: TraceContext
    call: Call
    where: str
    refuse: Callable[[str], UnimplementedError]

    def check(self, condition: Any, problem: str) -> None:
        """An error at run time if `condition` is false."""
        if is_traced(condition) or not condition:
            self.tracer.check(condition, f"{self.where}: {problem}")

    def check_range(self, indices: Any, start: int, stop: int, what: str = "an index") -> None:
        fits = indices >= max(start, np.iinfo(indices.dtype).min)
        if stop <= np.iinfo(indices.dtype).max:  # JAX would wrap a larger bound around
            fits &= indices < stop
        fits, problem = fits.all(), f"{what} is not in [{start}, {stop})"
        if not is_traced(fits) and not fits:  # NumPy may be about to use it
            raise InvalidArgumentError(problem)
        self.check(fits, problem)


def plain(traced: TracedNode, *inputs: Any) -> list[Any]:
    return traced.tracer.kernel(traced.call, list(inputs))


def is_always_traced(traced: TracedNode, inputs: list[Any]) -> bool:
    """Whether the op's rule applies even to known inputs."""
    if traced.call.name not in ("ReadVariableOp", "ResourceGather"):
        return traced.call.name in _THROUGH_JAX
    try:
        variable = traced.tracer.variables.lookup(inputs[0].container, inputs[0].name)
    except NotFoundError:
        return False
    return is_traced(variable.value)


def _pack(traced: TracedNode, *values: Any) -> list[Any]:
    """Remembers the scalars, so that the known bounds of `x[i, 1:3]` stay known."""
    [packed] = plain(traced, *values)
    if packed.ndim == 1:
        traced.tracer.packed[id(packed)] = packed, list(values)
    return [packed]


def _scalars(traced: TracedNode, vector: Any) -> list[Any]:
    if vector.ndim != 1:
        raise InvalidArgumentError(f"a slice's bounds are vectors, not of shape {vector.shape}")
    return traced.tracer.packed.get(id(vector), (None, None))[1] or list(vector)


def _slice(traced: TracedNode, value: Any, begin: Any, size: Any) -> list[Any]:
    if not is_traced(begin):
        return plain(traced, value, begin, size)
    starts, sizes = _scalars(traced, begin), []
    counts = read_ints(known(size, "size"), "size", value.ndim)
    for start, count, length in zip(starts, counts, value.shape, strict=True):
        sizes.append(length - int(known(start, "begin")) if count == -1 else count)
        if not 0 <= sizes[-1] <= length:
            raise InvalidArgumentError(f"the size {counts} does not fit the shape {value.shape}")
        traced.check_range(start, 0, length - sizes[-1] + 1)
    return [jax.lax.dynamic_slice(value, list(jnp.maximum(begin, 0)), sizes)]


def _strided_slice(traced: TracedNode, value: Any, begin: Any, end: Any, strides: Any) -> list[Any]:
    if not any(map(is_traced, (begin, end, strides))):
        return plain(traced, value, begin, end, strides)
    masks = {name: mask for name, mask in traced.call.attrs.items() if name.endswith("_mask")}
    special = masks["ellipsis_mask"] | masks["new_axis_mask"]
    shrunk = masks["shrink_axis_mask"] & ~special
    starts = _scalars(traced, begin)

    def bounds(vector: Any, name: str, unread: int) -> list[int]:
        scalars = enumerate(_scalars(traced, vector))
        return [0 if unread >> at & 1 else int(known(each, name)) for at, each in scalars]

    index = resolve_strided_slice(
        value.shape,
        bounds(begin, "begin", special | shrunk | masks["begin_mask"]),
        bounds(end, "end", special | shrunk | masks["end_mask"]),
        bounds(strides, "strides", special),
        **masks,
    )
    picks = iter(start for at, start in enumerate(starts) if shrunk >> at & 1)
    value = jnp.asarray(value)
    for axis, part in enumerate(part for part in index if part is not None):
        if isinstance(part, int):
            pick, length = next(picks), value.shape[axis]
            traced.check_range(pick, -length, length)
            value = jax.lax.dynamic_index_in_dim(value, pick, axis)
    return [value[as_subscript(index)]]


def _strided_slice_grad(traced: TracedNode, shape: Any, *rest: Any) -> list[Any]:
    *bounds, dy = rest
    if not any(map(is_traced, bounds)):
        return plain(traced, shape, *rest)
    zeros = jnp.zeros(read_shape(known(shape, "shape"), "shape"), dy.dtype)
    return list(jax.vjp(lambda x: _strided_slice(traced, x, *bounds)[0], zeros)[1](dy))


def _gather(traced: TracedNode, params: Any, indices: Any, *axis: Any) -> list[Any]:
    [taken] = plain(traced, params, indices, *axis)
    if taken.size:
        traced.check_range(indices, 0, params.shape[axis[0].item() if axis else 0])
    return [taken]


def _indexed(traced: TracedNode, *inputs: Any) -> list[Any]:
    """An op whose indices each name several axes."""
    [result] = plain(traced, *inputs)
    indices, indexed = (inputs[0], result) if traced.call.name == "ScatterNd" else inputs[1::-1]
    if traced.call.attrs["bad_indices_policy"] != "IGNORE":
        for axis in range(indices.shape[-1]):
            traced.check_range(indices[..., axis], 0, indexed.shape[axis])
    return [result]


def _read_variable(traced: TracedNode, handle: Any) -> list[Any]:
    return traced.call.run(jnp, [handle], traced.tracer.variables)


def _resource_gather(traced: TracedNode, handle: Any, indices: Any) -> list[Any]:
    dtype, batch_dims = traced.call.attrs["dtype"], traced.call.attrs["batch_dims"]
    [params] = _read_variable(
        traced._replace(call=Call("ReadVariableOp", {"dtype": dtype})), handle
    )
    axis = np.array(batch_dims, np.int32)
    types = {"Tparams": dtype, "Tindices": indices.dtype, "Taxis": axis.dtype}
    gather = Call("GatherV2", {**types, "batch_dims": batch_dims})
    return _gather(traced._replace(call=gather), params, indices, axis)


def _rearranged(places: slice, traced: TracedNode, *inputs: Any) -> list[Any]:
    """An op that only moves the elements of the inputs at `places`: NumPy says where to."""
    arguments, data, count = list(inputs), [jnp.zeros(1, traced.call.attrs["T"])], 1
    for at in range(len(inputs))[places]:
        arguments[at] = np.arange(count, count := count + inputs[at].size).reshape(inputs[at].shape)
        data.append(inputs[at].ravel())
    if any(map(is_traced, arguments)):
        return plain(traced, *inputs)
    moved = Call(traced.call.name, {**traced.call.attrs, "T": np.dtype(int)}).run(np, arguments)
    return [jnp.concatenate(data)[each] for each in moved]


def _dynamic_stitch(traced: TracedNode, *inputs: Any) -> list[Any]:
    return _rearranged(slice(len(inputs) // 2, None), traced, *inputs)


def _check_numerics(traced: TracedNode, tensor: Any) -> list[Any]:
    message = traced.call.attrs["message"]
    traced.check(jnp.isfinite(tensor).all(), f"{message} : Tensor had Inf or NaN values")
    return [tensor]


def _xla_op(traced: TracedNode, *inputs: Any) -> list[Any]:
    return traced.call.run(jnp, list(map(unchanged_by_jax, inputs)))


def _xla_call_module(traced: TracedNode, *inputs: Any) -> list[Any]:
    reason = (
        f"{traced.where} has no gradient: it holds compiled StableHLO. "
        "Stop the gradient of what leads to it, or differentiate the JAX function that it came from"
    )
    return without_gradient(reason, list(inputs), _xla_op(traced, *inputs))


def without_gradient(reason: str, inputs: list[Any], outputs: list[Any]) -> list[Any]:
    """`outputs`, whose derivative by any of `inputs` is an error."""

    @jax.custom_jvp
    def passed(sources: list[Any], values: list[Any]) -> list[Any]:
        return values

    @passed.defjvp
    def _(primals: Any, tangents: Any) -> NoReturn:
        raise UnimplementedError(reason)

    places = [at for at, each in enumerate(outputs) if _is_differentiable(each)]
    guarded = passed(list(filter(_is_differentiable, inputs)), [outputs[at] for at in places])
    found = dict(zip(places, guarded, strict=True))
    return [found.get(at, each) for at, each in enumerate(outputs)]


def _is_differentiable(value: Any) -> bool:
    return is_traced(value) and jnp.issubdtype(value.dtype, jnp.inexact)


_THROUGH_JAX = {**dict.fromkeys(XLA_OPS, _xla_op), "XlaCallModule": _xla_call_module}
RULES: dict[str, Callable[..., list[Any]]] = {
    **_THROUGH_JAX,
    "CheckNumerics": _check_numerics,
    "DynamicPartition": partial(_rearranged, slice(1)),
    "DynamicStitch": _dynamic_stitch,
    "Gather": _gather,
    "GatherNd": _indexed,
    "GatherV2": _gather,
    "MatrixDiag": partial(_rearranged, slice(1)),
    "Pack": _pack,
    "ReadVariableOp": _read_variable,
    "ResourceGather": _resource_gather,
    "Roll": partial(_rearranged, slice(1)),
    "ScatterNd": _indexed,
    "Slice": _slice,
    "StopGradient": lambda traced, value: [jax.lax.stop_gradient(value)],
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_grad,
    "TensorScatterAdd": _indexed,
    "TensorScatterUpdate": _indexed,
}
