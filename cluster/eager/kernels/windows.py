"""The windows of convolution and pooling, over arrays of shape (batch, *space, channels)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import channels_last_order
from cluster.eager.table import Namespace

Pads = tuple[tuple[int, int], ...]
_ALL = slice(None)
_CACHED_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Window:
    """Each field has one item for each spatial dimension. A tap is one cell of the window."""

    input: Shape
    output: Shape
    size: Shape
    strides: Shape
    dilations: Shape
    pads: Pads

    def pad(self, xp: Namespace, x: Array, fill: Any = 0) -> Any:
        if not any(map(any, self.pads)):
            return x
        if xp is not np:
            return xp.pad(x, ((0, 0), *self.pads, (0, 0)), constant_values=fill)
        padded = np.empty(self._padded_shape(x.shape), x.dtype)
        inside = self._inside()
        padded[inside] = x
        for axis, part in enumerate(inside[1:], start=1):
            padded[(_ALL,) * axis + (slice(part.start),)] = fill
            padded[(_ALL,) * axis + (slice(part.stop, None),)] = fill
        return padded

    def reach(self, dimension: int, offset: int) -> slice:
        """The padded cells along one dimension that a tap reads, one for each output."""
        start, stride = offset * self.dilations[dimension], self.strides[dimension]
        return slice(start, start + (self.output[dimension] - 1) * stride + 1, stride)

    def overlap(self, dimension: int, offset: int) -> tuple[slice, slice]:
        """Along one dimension, the outputs for which a tap misses the padding, and its cells."""
        stride = self.strides[dimension]
        start = offset * self.dilations[dimension] - self.pads[dimension][0]
        first = max(0, -(start // stride))
        end = max(first, min(self.output[dimension], -((start - self.input[dimension]) // stride)))
        return slice(first, end), slice(start + first * stride, start + end * stride, stride)

    def taps(self) -> Iterator[tuple[slice, ...]]:
        """For each tap in row-major order, its index into the padded input."""
        for offsets in product(*map(range, self.size)):
            yield (_ALL, *(self.reach(*each) for each in enumerate(offsets)))

    def patches(self, xp: Namespace, padded: Array) -> Any:
        """Shape (batch, *output, *size, channels). NumPy's is a view."""
        shape = (padded.shape[0], *self.output, *self.size, padded.shape[-1])
        if xp is not np:
            return xp.stack([padded[tap] for tap in self.taps()], axis=-2).reshape(shape)
        batch, *space, channel = padded.strides
        outer = (step * stride for step, stride in zip(space, self.strides, strict=True))
        inner = (step * dilation for step, dilation in zip(space, self.dilations, strict=True))
        strides = (batch, *outer, *inner, channel)
        if padded.dtype != np.float32 or not padded.flags.c_contiguous or 0 in shape:
            return as_strided(padded, shape, strides, writeable=False)
        return np.ndarray(shape, padded.dtype, padded.data.toreadonly(), 0, strides)  # is faster

    def scatter(self, xp: Namespace, pieces: Iterable[Any], shape: Shape, dtype: Any) -> Any:
        """An input of `shape` that sums each tap's piece into the cells that the tap reads."""
        total = xp.zeros(self._padded_shape(shape), dtype)
        for tap, piece in zip(self.taps(), pieces, strict=True):
            if xp is np:
                cells = total[tap]
                cells += piece
            else:
                total = total.at[tap].add(piece)
        return total[self._inside()]

    def fold(self, xp: Namespace, combine: Any, start: Any, x: Array) -> Any:
        """Combine `start` and each window's cells, in as many passes as the sum of its sides."""
        shape = (len(x), *self.output, x.shape[-1])
        if 0 in shape:
            return xp.zeros(shape, x.dtype)
        if xp is not np:
            x = self.pad(xp, x, start)
            for axis, size in enumerate(self.size, start=1):
                taps = (x[(_ALL,) * axis + (self.reach(axis - 1, at),)] for at in range(size))
                x = reduce(combine, taps, start)
            return x
        result = np.empty(shape, x.dtype)
        for run in few_images(x):
            cells = x[run]
            for axis, taps_along in enumerate(_overlaps(self), start=1):
                folded = (len(cells), *self.output[:axis], *x.shape[axis + 1 :])
                out = result[run] if axis == len(self.size) else np.empty_like(cells, shape=folded)
                out.fill(start)
                for outputs, inputs in taps_along:
                    reached = out[outputs]
                    combine(reached, cells[inputs], out=reached)
                cells = out
        return result

    def cell_counts(self, dtype: np.dtype[Any]) -> Any:
        """How many of each window's cells are not padding."""
        return self.fold(np, np.add, 0, np.ones((1, *self.input, 1), dtype))

    def _inside(self) -> tuple[slice, ...]:
        pairs = zip(self.input, self.pads, strict=True)
        return (_ALL, *(slice(before, before + length) for length, (before, _) in pairs))

    def _padded_shape(self, shape: Shape) -> Shape:
        space = (length + sum(pad) for length, pad in zip(self.input, self.pads, strict=True))
        return (shape[0], *space, shape[-1])


@lru_cache(maxsize=256)
def _overlaps(window: Window) -> list[list[list[tuple[slice, ...]]]]:
    """For each dimension and each tap along it, `overlap` as indices of whole arrays."""
    return [
        [
            [(*(_ALL,) * (dimension + 1), part) for part in window.overlap(dimension, offset)]
            for offset in range(size)
        ]
        for dimension, size in enumerate(window.size)
    ]


def few_images(x: Array) -> list[slice]:
    """The batch in runs so short that what is made from one stays in the cache."""
    step = max(1, _CACHED_BYTES * len(x) // max(1, x.nbytes))
    return [slice(start, start + step) for start in range(0, len(x), step)]


@lru_cache(maxsize=1024)
def window_over(
    space: Shape, size: Shape, strides: Shape, dilations: Shape, padding: str, explicit: Pads
) -> Window:
    outputs, pads = [], []
    for axis, (length, stride) in enumerate(zip(space, strides, strict=True)):
        span = (size[axis] - 1) * dilations[axis] + 1
        if padding == "SAME":
            output = -(-length // stride)
            needed = max(0, (output - 1) * stride + span - length)
            pad = (needed // 2, needed - needed // 2)
        else:
            pad = explicit[axis] if explicit else (0, 0)
            room = length + sum(pad) - span + stride
            if room <= -stride:  # TensorFlow rounds toward zero, so a near miss is only empty
                raise InvalidArgumentError(
                    f"a window that spans {span} does not fit a dimension of {length}: "
                    "use a smaller window or more padding"
                )
            output = max(room, 0) // stride
        outputs.append(output)
        pads.append(pad)
    return Window(space, tuple(outputs), size, strides, dilations, tuple(pads))


def per_dimension(name: str, values: Shape, data_format: str) -> Shape:
    """An attribute such as `strides`, checked and with its channels last."""
    if len(values) != len(data_format) or min(values) < 1:
        raise InvalidArgumentError(
            f"{name!r} must be {len(data_format)} positive numbers, not {list(values)}"
        )
    return channels_last_order(values, data_format)


def spatial_pads(padding: str, explicit_paddings: Shape, data_format: str) -> Pads:
    if padding != "EXPLICIT":
        if explicit_paddings:
            raise InvalidArgumentError(f"'explicit_paddings' must be empty with {padding} padding")
        return ()
    if len(explicit_paddings) != 2 * len(data_format) or min(explicit_paddings) < 0:
        raise InvalidArgumentError(
            f"'explicit_paddings' must be {2 * len(data_format)} numbers, none negative, "
            f"not {list(explicit_paddings)}"
        )
    pairs = tuple(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True))
    batch, *space, channels = channels_last_order(pairs, data_format)
    if any(batch + channels):
        raise InvalidArgumentError("'explicit_paddings' must be 0 for the batch and the channels")
    return tuple(space)
