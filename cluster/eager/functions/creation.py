"""Tensors from nothing: constants and random numbers, on the host or on the mesh."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from cluster.core.dtypes import Array, Shape, as_dtype
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError
from cluster.eager.context import Context
from cluster.eager.functions.arguments import as_shape, floats, integer, integers
from cluster.eager.functions.elementwise import where
from cluster.eager.recorder import produce
from cluster.eager.tensor import Tensor, refuse_variable
from cluster.layout import Layout

Sizes: TypeAlias = int | Sequence[int]
Seed: TypeAlias = int | Sequence[int]
Placing: TypeAlias = Layout | Sequence[str | None] | None


def zeros(
    context: Context, shape: Sizes, dtype: Any = "float32", *, layout: Placing = None
) -> Tensor:
    return full(context, shape, 0, dtype, layout=layout)


def ones(
    context: Context, shape: Sizes, dtype: Any = "float32", *, layout: Placing = None
) -> Tensor:
    return full(context, shape, 1, dtype, layout=layout)


def full(
    context: Context, shape: Sizes, fill_value: Any, dtype: Any = None, *, layout: Placing = None
) -> Tensor:
    refuse_variable(fill_value)
    value = _checked(context).tensor(fill_value, dtype)
    sizes = as_shape(shape)
    if value.ndim:
        return _make(context, sizes, layout, "BroadcastTo", [value, _vector(sizes)])
    return _make(context, sizes, layout, "Fill", [_vector(sizes), value])


def arange(
    context: Context,
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    layout: Placing = None,
) -> Tensor:
    """int32 from integers, and float32 from floats."""
    _checked(context)
    bounds = [0, start, step] if stop is None else [start, stop, step]
    bounds = [each.item() if isinstance(each, np.generic) else each for each in bounds]
    if not all(type(each) in (int, float) and math.isfinite(each) for each in bounds) or not step:
        raise InvalidArgumentError(f"arange needs finite numbers and a step other than 0: {bounds}")
    values = np.arange(*bounds)
    if dtype is None:
        dtype = context.tensor(bounds).dtype
    # The dtype holds every value if it holds the first two and the last.
    ends = context.tensor(values[:2].tolist() + values[-1:].tolist(), dtype).numpy()
    whole = context.adopt(values.astype(ends.dtype))
    return _make(context, whole.shape, layout, "Identity", [whole])


def random_normal(
    context: Context, shape: Sizes, seed: Seed, dtype: Any = "float32", *, layout: Placing = None
) -> Tensor:
    """Mean 0 and deviation 1."""
    return _draw("StatelessRandomNormal", context, shape, seed, dtype, layout)


def random_uniform(
    context: Context, shape: Sizes, seed: Seed, dtype: Any = "float32", *, layout: Placing = None
) -> Tensor:
    """In [0, 1)."""
    return _draw("StatelessRandomUniform", context, shape, seed, dtype, layout)


def random_integers(
    context: Context,
    shape: Sizes,
    seed: Seed,
    low: int,
    high: int,
    dtype: Any = "int32",
    *,
    layout: Placing = None,
) -> Tensor:
    """In [low, high)."""
    bounds = integer("low", low), integer("high", high)
    return _draw("StatelessRandomUniformInt", context, shape, seed, dtype, layout, *bounds)


def dropout(x: Tensor, rate: float, seed: Seed) -> Tensor:
    """Zero each element with probability `rate`, and scale the rest to keep the mean."""
    inputs = [_vector(floats("dropout", x).shape), _seed(seed)]
    if not isinstance(rate, int | float | np.floating) or not 0 <= rate < 1:
        raise InvalidArgumentError(f"a dropout rate is at least 0 and below 1, not {rate!r}")
    if not rate:
        return x

    def draw() -> Tensor:
        device = None if x._owner is None else x.device
        return x.context.execute("StatelessRandomUniform", inputs, device=device)[0]

    noise = produce(x._owner, x.shape, x.layout, draw)
    return where(noise >= float(rate), x / (1 - float(rate)), 0)


def _draw(
    name: str, context: Context, shape: Sizes, seed: Seed, dtype: Any, layout: Placing, *rest: int
) -> Tensor:
    sizes = as_shape(shape)
    inputs = [_vector(sizes), _seed(seed), *rest]
    return _make(_checked(context), sizes, layout, name, inputs, dtype=as_dtype(dtype))


def _make(
    context: Context, shape: Shape, layout: Placing, name: str, inputs: list[Any], **attrs: Any
) -> Tensor:
    if layout is None:
        return context.execute(name, inputs, attrs)[0]
    device: Any = context.find_custom_device("MESH:0")
    if device is None:
        raise FailedPreconditionError(
            "a layout needs a context with a mesh: use worker.context, or leave the layout out"
        )
    if isinstance(layout, Layout):
        if layout.mesh != device.mesh:
            raise InvalidArgumentError(
                f"this layout is for {layout.mesh}, but the job's mesh is {device.mesh}"
            )
        layout = layout.sharding
    wanted = Layout.for_shape(device.mesh, layout, shape)
    return produce(
        device, shape, wanted, lambda: context.execute(name, inputs, attrs, device.name)[0]
    )


def _checked(context: Context) -> Context:
    if not isinstance(context, Context):
        raise InvalidArgumentError(
            f"the first argument is a context, such as worker.context, not {type(context).__name__}"
        )
    return context


def _seed(seed: Seed) -> Array:
    parts = integers("a seed", seed)
    if len(parts) not in (1, 2):
        raise InvalidArgumentError(f"a seed is an integer or a pair of them, not {seed!r}")
    return _vector((*parts, 0)[:2])


def _vector(values: Sequence[int]) -> Array:
    return np.array(values, np.int64)
