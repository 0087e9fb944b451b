"""Functions over axes."""

import builtins
import math

from cluster.core.errors import InvalidArgumentError
from cluster.eager.functions.arguments import (
    Axes,
    as_axes,
    as_axis,
    floats,
    ints,
    is_float,
    run,
    tensor,
)
from cluster.eager.functions.elementwise import (
    astype,
    exp,
    isfinite,
    isnan,
    log,
    sqrt,
    square,
    stop_gradient,
    where,
)
from cluster.eager.functions.shapes import expand_dims, reshape, squeeze
from cluster.eager.tensor import Tensor


def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("Sum", x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("Mean", floats("mean", x), axis, keepdims)


def prod(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("Prod", x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("Max", _not_empty("max", x, axis), axis, keepdims)


def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("Min", _not_empty("min", x, axis), axis, keepdims)


def all(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("All", astype(x, bool), axis, keepdims)


def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("Any", astype(x, bool), axis, keepdims)


def var(x: Tensor, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    if not is_float(floats("var", x).dtype):
        raise InvalidArgumentError(f"var needs real numbers, not {x.dtype}")
    variance = mean(square(x - mean(x, axis, keepdims=True)), axis, keepdims=keepdims)
    if not ddof:
        return variance
    count = math.prod(x.shape[each] for each in as_axes(axis, x.ndim))
    return variance * float(count / (count - ddof) if count > ddof else math.inf)


def std(x: Tensor, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    return sqrt(var(floats("std", x), axis, ddof=ddof, keepdims=keepdims))


def argmax(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int64 place of the first maximum, or of the first NaN."""
    return _locate("ArgMax", x, axis, keepdims)


def argmin(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int64 place of the first minimum, or of the first NaN."""
    return _locate("ArgMin", x, axis, keepdims)


def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = reshape(x, -1), 0
    return run("Cumsum", x, ints(tensor(x), as_axis(axis, x.ndim)))


def logsumexp(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    peak = _reduce("Max", stop_gradient(floats("logsumexp", x)), axis, True)
    peak = where(isfinite(peak), peak, 0)
    total = log(sum(exp(x - peak), axis, keepdims=True)) + peak
    return total if keepdims else squeeze(total, as_axes(axis, x.ndim))


def _reduce(name: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = sorted(as_axes(axis, tensor(x).ndim))
    return run(name, x, ints(x, axes), keep_dims=bool(keepdims))


def _not_empty(function: str, x: Tensor, axis: Axes) -> Tensor:
    if builtins.any(x.shape[each] == 0 for each in as_axes(axis, tensor(x).ndim)):
        raise InvalidArgumentError(f"{function} of no elements: axis {axis} of the shape {x.shape}")
    return x


def _locate(name: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    axes = as_axes(axis, _not_empty(name.lower(), x, axis).ndim)
    if axis is None:
        x, axis = reshape(x, -1), 0
    along = ints(x, as_axis(axis, x.ndim))
    place = run(name, x, along)
    if is_float(x.dtype):  # the op passes over NaN, which would hide it
        nans = isnan(x)
        place = where(any(nans, axis), run("ArgMax", nans, along), place)
    return expand_dims(place, axes) if keepdims else place
