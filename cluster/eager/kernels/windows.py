"""The windows of convolution and pooling, over arrays of shape (batch, *space, channels)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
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
        return as_strided(padded, shape, (batch, *outer, *inner, channel), writeable=False)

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

    def _inside(self) -> tuple[slice, ...]:
        pairs = zip(self.input, self.pads, strict=True)
        return (_ALL, *(slice(before, before + length) for length, (before, _) in pairs))

    def _padded_shape(self, shape: Shape) -> Shape:
        space = (length + sum(pad) for length, pad in zip(self.input, self.pads, strict=True))
        return (shape[0], *space, shape[-1])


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
