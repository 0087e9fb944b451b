"""The arithmetic of convolutions, on checked inputs that are not empty and have channels last.

A filter has shape (*window, channels / groups, outputs), and each group of input channels feeds its
own run of outputs. A depthwise convolution is the case of one channel to a group.
"""

from collections.abc import Iterator
from dataclasses import astuple, replace
from math import prod
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.eager.kernels.windows import Window, few_images
from cluster.eager.table import Namespace

# Patches are copied out a block at a time, so that BLAS reads them from the cache. It repacks the
# filter for each block, which only pays off over enough rows.
_BLOCK_BYTES = 1 << 20
_MIN_BLOCK_ROWS = 512
# Once woken, OpenBLAS's threads spin for longer than a small convolution takes. In multiplications:
_SMALL, _MOST_UNTHREADED = 1 << 29, (1 << 19) - 1
_TILED_WEIGHTS = 1 << 14  # from here on, a tile has too few rows to be quick
_SHORT_RUN_BYTES = 256
_MAX_ROW_COPIES = 4  # that `_correlate_by_rows` may make


def correlate(xp: Namespace, x: Array, filters: Array, window: Window) -> Any:
    groups, outputs = x.shape[-1] // filters.shape[-2], filters.shape[-1]
    shape = (x.shape[0], *window.output, outputs)
    if _is_depthwise(filters.shape, groups):
        return _correlate_depthwise(xp, x, filters[:, :, 0], window)
    if xp is not np and x.dtype == np.float32:
        return _correlate_on_xla(x, filters, window, groups)
    patches = window.patches(xp, window.pad(xp, x))
    weights = _by_group(filters, groups)
    if xp is not np:
        return (_rows(xp, patches, window, groups) @ weights).swapaxes(0, 1).reshape(shape)
    result = np.empty(shape, x.dtype)
    is_small = weights.size < _TILED_WEIGHTS and prod(shape[:-1]) * weights.size <= _SMALL
    multiply: Any = _in_tiles if is_small and groups == 1 else np.matmul
    for block in _blocks(xp, patches, window):
        rows = _rows(np, patches[block], window, groups)
        multiply(rows, weights, out=_by_group(result[block], groups))
    return result


def _in_tiles(rows: Array, weights: Array, out: Array) -> None:
    """The product of one group, as several that are each too small for BLAS's threads."""
    (count, width), height = rows.shape[1:], _MOST_UNTHREADED // weights.size
    whole = count - count % height
    tiles = out[0, :whole].reshape(-1, height, out.shape[-1])  # a view, since `out` is contiguous
    np.matmul(rows[0, :whole].reshape(-1, height, width), weights[0], out=tiles)
    np.matmul(rows[0, whole:], weights[0], out=out[0, whole:])


def _correlate_on_xla(x: Any, filters: Any, window: Window, groups: int) -> Any:
    """XLA's own convolution: patches would give it a slice to compile for each tap."""
    import jax

    if groups == 1 and len(window.size) == 2 and jax.default_backend() == "cpu":
        # There XLA's 2-D convolution often leaves cores idle. Its other forms do not.
        if window.size == (1, 1):
            return window.pad(jax.numpy, x)[next(window.taps())] @ filters[0, 0]
        if window.size[0] <= _MAX_ROW_COPIES * window.strides[0]:
            return _with_plain_derivative(window)(x, filters)
    return _xla_convolution(x, filters, window, groups)


def _xla_convolution(x: Any, filters: Any, window: Window, groups: int = 1) -> Any:
    import jax

    space = "DHW"[-len(window.size) :]
    return jax.lax.conv_general_dilated(
        x,
        filters,
        window.strides,
        window.pads,
        rhs_dilation=window.dilations,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=groups,
    )[(slice(None), *map(slice, window.output))]


def _with_plain_derivative(window: Window) -> Any:
    """`_correlate_by_rows`, whose own derivative would take the rows that it drops times zero."""
    import jax

    def derivative(inputs: Any, changes: Any) -> Any:
        pairs = (changes[0], inputs[1]), (inputs[0], changes[1])
        first, *rest = (
            _xla_convolution(*pair, window)
            for pair, change in zip(pairs, changes, strict=True)
            if not isinstance(change, jax.custom_derivatives.SymbolicZero)
        )
        return by_rows(*inputs), sum(rest, first)

    by_rows = jax.custom_jvp(lambda x, filters: _correlate_by_rows(jax.numpy, x, filters, window))
    by_rows.defjvp(derivative, symbolic_zeros=True)
    return by_rows


def _correlate_by_rows(xp: Namespace, x: Any, filters: Any, window: Window) -> Any:
    """By 1-D convolutions along the rows. Each row of taps costs a copy of the input or output."""
    across = Window(*(field[1:] for field in astuple(window)))

    def along_rows(images: Any, weights: Any) -> Any:
        rows = _xla_convolution(images.reshape(-1, *images.shape[2:]), weights, across)
        return rows.reshape(*images.shape[:2], *rows.shape[1:])

    def read_by(tap: int, images: Any) -> Any:
        return xp.pad(images, ((0, 0), window.pads[0], (0, 0), (0, 0)))[:, window.reach(0, tap)]

    height, width, depth, outputs = filters.shape
    if window.strides[0] > 1 or depth < outputs:
        stacked = xp.concatenate([read_by(tap, x) for tap in range(height)], -1)
        return along_rows(stacked, filters.swapaxes(0, 1).reshape(width, -1, outputs))
    # Rows of padding are not multiplied, but would give NaN with a weight that is not finite.
    inside = np.ones((1, window.input[0], 1, 1), bool)
    is_input = xp.concatenate([read_by(tap, inside) for tap in range(height)])
    padding = xp.where(is_input, 0, (0 * filters).sum(axis=(1, 2), keepdims=True)).sum(axis=0)
    return sum((read_by(tap, along_rows(x, filters[tap])) for tap in range(height)), padding)


def input_gradient(xp: Namespace, shape: Shape, filters: Array, grad: Array, window: Window) -> Any:
    groups = shape[-1] // filters.shape[-2]
    taps = filters.reshape(-1, filters.shape[-2], groups, filters.shape[-1] // groups)
    if (mirror := _mirrored(window)) is not None:
        flipped = taps[::-1].transpose(0, 3, 2, 1).reshape(*window.size, -1, shape[-1])
        return correlate(xp, grad, flipped, mirror)
    if filters.shape[-2:] == (1, groups):
        return window.scatter(xp, (grad * tap.ravel() for tap in taps), shape, grad.dtype)
    rows, piece_shape = _by_group(grad, groups), (*grad.shape[:-1], shape[-1])
    pieces = ((rows @ tap.transpose(1, 2, 0)).swapaxes(0, 1).reshape(piece_shape) for tap in taps)
    return window.scatter(xp, pieces, shape, grad.dtype)


def filter_gradient(xp: Namespace, x: Array, shape: Shape, grad: Array, window: Window) -> Any:
    groups = x.shape[-1] // shape[-2]
    if _is_depthwise(shape, groups):
        patches = window.patches(xp, window.pad(xp, _repeat_channels(xp, x, shape[-1])))
        return xp.einsum("nhwijc,nhwc->ijc", patches, grad).reshape(shape)
    patches = window.patches(xp, window.pad(xp, x))
    products = (
        _rows(xp, patches[block], window, groups).swapaxes(1, 2) @ _by_group(grad[block], groups)
        for block in _blocks(xp, patches, window)
    )
    total = next(products)
    for each in products:
        total += each
    return total.swapaxes(0, 1).reshape(shape)


def _is_depthwise(filter_shape: Shape, groups: int) -> bool:
    return groups > 1 and len(filter_shape) == 4 and filter_shape[-2] == 1


def _repeat_channels(xp: Namespace, x: Array, channels: int) -> Any:
    return x if x.shape[-1] == channels else xp.repeat(x, channels // x.shape[-1], axis=-1)


def _correlate_depthwise(xp: Namespace, x: Array, weights: Array, window: Window) -> Any:
    channels = weights.shape[-1]
    if xp is not np:
        patches = window.patches(xp, window.pad(xp, _repeat_channels(xp, x, channels)))
        return (patches * weights).sum(axis=(3, 4), dtype=x.dtype)
    result = np.empty((len(x), *window.output, channels), x.dtype)
    runs, stride = few_images(x), window.strides[1]
    spare, starts = np.empty_like(result[runs[0]]), range(min(stride, window.size[1]))
    first, *rest = (_Phase(window, start, weights, len(spare)) for start in starts)
    for run in runs:
        images, out = _repeat_channels(np, x[run], channels), result[run]
        if rest:  # main memory is slow to give every n-th column, and the cache is not
            images = images.copy()
        first.correlate(images, out)
        for phase in rest:
            out += phase.correlate(images, spare[: len(out)])
    return result


class _Phase:
    """The columns of a depthwise filter that lie a stride apart, from `start` on.

    They read the same columns of the image. Copied side by side, those give each tap one long run
    of memory for a row of the output, which is what einsum is fast on.
    """

    def __init__(self, window: Window, start: int, weights: Array, batch: int) -> None:
        weights = weights[:, start :: window.strides[1]]
        height, width = window.output
        reached = width + (weights.shape[1] - 1) * window.dilations[1]
        columns, self._sources = replace(window, output=(height, reached)).overlap(1, start)
        (top, bottom), rows = window.pads[0], window.input[0]
        padded = np.zeros((batch, top + rows + bottom, reached, weights.shape[-1]), weights.dtype)
        self._inside = padded[:, top : top + rows, columns]
        dense = replace(window, size=weights.shape[:2], strides=(window.strides[0], 1))
        self._weights = np.tile(weights, width)
        patches = np.moveaxis(dense.patches(np, padded), 2, 4)
        self._patches = patches.reshape(batch, height, *self._weights.shape)  # still a view

    def correlate(self, images: Array, out: Array) -> Array:
        self._inside[: len(images)] = images[:, :, self._sources]
        rows = out.reshape(*out.shape[:2], -1)
        np.einsum("nhijr,ijr->nhr", self._patches[: len(images)], self._weights, out=rows)
        return out


def _by_group(x: Array, groups: int) -> Array:
    """Shape (groups, everything else, last dimension / groups)."""
    return x.reshape(-1, groups, x.shape[-1] // groups).swapaxes(0, 1)


def _rows(xp: Namespace, patches: Array, window: Window, groups: int) -> Any:
    """A matrix for each group, with a row for each patch."""
    width = patches.shape[-1] // groups
    if xp is np and groups == 1:
        return _contiguous(patches).reshape(1, -1, prod(window.size) * width)
    split = xp.moveaxis(patches.reshape(*patches.shape[:-1], groups, width), -2, 0)
    rows = split.reshape(groups, -1, prod(window.size) * width)
    return np.ascontiguousarray(rows) if xp is np else rows  # BLAS refuses rows that overlap


def _contiguous(patches: Array) -> Array:
    """NumPy starts a loop for each run of memory. A short run moves faster as one opaque item."""
    *outer, height, width, channels = patches.shape
    run_bytes = width * channels * patches.itemsize
    is_run = patches.strides[-2:] == (channels * patches.itemsize, patches.itemsize)
    if not is_run or run_bytes > _SHORT_RUN_BYTES or patches.flags.c_contiguous:
        return np.ascontiguousarray(patches)
    runs = patches.reshape(*outer, height, -1).view(f"V{run_bytes}")
    copied = np.empty(runs.shape, runs.dtype)
    for row in range(height):
        copied[..., row, :] = runs[..., row, :]
    return copied.view(patches.dtype)


def _blocks(xp: Namespace, patches: Array, window: Window) -> Iterator[tuple[Any, ...]]:
    """Indices that cut the output into contiguous runs of about one block each."""
    if xp is not np or patches.flags.c_contiguous:  # as for a 1x1 filter: nothing is copied
        yield ()
        return
    row_bytes = prod(window.size) * patches.shape[-1] * patches.itemsize
    rows = max(_MIN_BLOCK_ROWS, _BLOCK_BYTES // row_bytes)
    shape = (len(patches), *window.output)
    if prod(shape) <= rows:
        yield ()
        return
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= rows)
    count = -(-prod(shape[axis:]) // rows)
    step = -(-shape[axis] // count)
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def _mirrored(window: Window) -> Window | None:
    """The window that carries outputs back to inputs, where a plain convolution can do that."""
    pads = tuple(
        ((size - 1) * dilation - before, (size - 1) * dilation - after)
        for size, dilation, (before, after) in zip(
            window.size, window.dilations, window.pads, strict=True
        )
    )
    if max(window.strides) > 1 or min(map(min, pads)) < 0:
        return None
    return Window(window.output, window.input, window.size, window.strides, window.dilations, pads)
