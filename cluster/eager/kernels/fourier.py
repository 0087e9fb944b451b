"""Discrete Fourier transforms over the innermost axes."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import read_ints, read_shape, require_rank
from cluster.eager.kernels.complex_numbers import require_same_precision
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel


def _transform(xp: Namespace, function: str, x: Array, lengths: Shape, dtype: np.dtype[Any]) -> Any:
    """Crops the innermost axes of `x` to `lengths`. Like TensorFlow's kernels, it never pads."""
    require_rank(x, "input", len(lengths))
    require_same_precision(x.dtype, dtype)
    batch, sizes = x.shape[: -len(lengths)], x.shape[-len(lengths) :]
    half = (*lengths[:-1], lengths[-1] // 2 + 1)  # the other terms are conjugates of these
    needed = half if function == "irfftn" else lengths
    if any(0 < size < least for size, least in zip(sizes, needed, strict=True)):
        raise InvalidArgumentError(
            f"fft_length {list(lengths)} needs inner sizes of at least {needed}: pad the input"
        )
    if not x.size or 0 in lengths:
        shape = half if function == "rfftn" and lengths[-1] else lengths
        return xp.zeros((*batch, *shape), dtype)
    axes = tuple(range(len(batch), x.ndim))
    if xp is np or len(axes) <= 3:
        return getattr(xp.fft, function)(x, lengths, axes).astype(dtype, copy=False)
    # XLA transforms at most three axes at once. The real axis comes first, or in an inverse last.
    if function == "irfftn":
        return _transform(xp, function, _outer(xp.fft.ifft, x, lengths), lengths[-1:], dtype)
    x = _transform(xp, function, x, lengths[-1:], dtype)
    return _outer(xp.fft.ifft if function == "ifftn" else xp.fft.fft, x, lengths)


def _outer(function: Kernel, x: Array, lengths: Shape) -> Array:
    for axis in range(-len(lengths), -1):
        x = function(x, lengths[axis], axis)
    return x


def _complex(function: str, rank: int) -> Kernel:
    def transform(xp: Namespace, x: Array) -> Any:
        require_rank(x, "input", rank)
        return _transform(xp, function, x, x.shape[-rank:], x.dtype)

    return transform


def _real(function: str, rank: int) -> Kernel:
    def transform(xp: Namespace, x: Array, fft_length: Array, *, Treal: Any, Tcomplex: Any) -> Any:
        dtype = Tcomplex if function == "rfftn" else Treal
        return _transform(xp, function, x, read_shape(fft_length, "fft_length", rank), dtype)

    return transform


for _suffix, _rank in (("", 1), ("2D", 2), ("3D", 3)):
    add_kernels(
        {
            f"FFT{_suffix}": _complex("fftn", _rank),
            f"IFFT{_suffix}": _complex("ifftn", _rank),
            f"BatchFFT{_suffix}": _complex("fftn", _rank),
            f"BatchIFFT{_suffix}": _complex("ifftn", _rank),
            f"RFFT{_suffix}": _real("rfftn", _rank),
            f"IRFFT{_suffix}": _real("irfftn", _rank),
        }
    )


def _lengths(x: Array, fft_length: Array, axes: Array) -> Shape:
    given = read_ints(axes, "axes")
    innermost = list(range(-len(given), 0))
    if not given or [axis - x.ndim if axis >= 0 else axis for axis in given] != innermost:
        raise InvalidArgumentError(
            f"axes {list(given)} must be the innermost axes, in order: transpose the input"
        )
    return read_shape(fft_length, "fft_length", len(given))


@kernel("FFTND")
def fft_nd(xp: Namespace, x: Array, fft_length: Array, axes: Array) -> Any:
    return _transform(xp, "fftn", x, _lengths(x, fft_length, axes), x.dtype)


@kernel("IFFTND")
def ifft_nd(xp: Namespace, x: Array, fft_length: Array, axes: Array) -> Any:
    return _transform(xp, "ifftn", x, _lengths(x, fft_length, axes), x.dtype)


@kernel("RFFTND")
def rfft_nd(xp: Namespace, x: Array, fft_length: Array, axes: Array, *, Tcomplex: Any) -> Any:
    return _transform(xp, "rfftn", x, _lengths(x, fft_length, axes), Tcomplex)


@kernel("IRFFTND")
def irfft_nd(xp: Namespace, x: Array, fft_length: Array, axes: Array, *, Treal: Any) -> Any:
    return _transform(xp, "irfftn", x, _lengths(x, fft_length, axes), Treal)
