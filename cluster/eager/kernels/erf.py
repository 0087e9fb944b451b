"""The error function and its complement, which NumPy lacks.

Both are polynomials, fitted on first use to the standard library's scalar functions.
Below 1, erf(x) / x is a polynomial in x². For x >= 0, erfc(x) * exp(x²) / t is one in
t = 3 / (3 + x), which keeps the relative error small far into the tail.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from cluster.core.dtypes import Array
from cluster.eager.kernels.numerics import in_float32
from cluster.eager.table import Kernel, Namespace, add_kernels

_KNEE = 3.0
_UNDERFLOW = 28.0  # from here erfc is zero even in float64
_CHUNK = 1 << 15  # keeps a polynomial's many passes in the cache
_NEAR_DEGREE = {4: 6, 8: 12}  # by the dtype's size in bytes
_TAIL_DEGREE = {4: 9, 8: 23}


def _near(u: float) -> float:
    x = math.sqrt((u + 1) / 2)
    return math.erf(x) / x


def _tail(u: float) -> float:
    t = (u + 1) / 2
    x = _KNEE / t - _KNEE
    if x < 2:
        return math.erfc(x) * math.exp(x * x) / t
    fraction = x  # Laplace's continued fraction, which cannot overflow
    for depth in range(200, 0, -1):
        fraction = x + depth / 2 / fraction
    return 1 / (math.sqrt(math.pi) * fraction * t)


@cache
def _fit(function: Callable[[float], float], degree: int) -> list[float]:
    """The coefficients on [-1, 1], highest first."""
    nodes = chebyshev.chebpts1(8 * degree)
    series = chebyshev.chebfit(nodes, [function(node) for node in nodes], degree)
    return [float(each) for each in chebyshev.cheb2poly(series)[::-1]]


def _polynomial(coefficients: list[float], u: Array) -> Any:
    total = u * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= u
    total += coefficients[-1]
    return total


def _erfc_of_magnitude(xp: Namespace, x: Array) -> Any:
    x = xp.minimum(xp.abs(x), _UNDERFLOW)
    t = _KNEE / (_KNEE + x)
    return _polynomial(_fit(_tail, _TAIL_DEGREE[x.dtype.itemsize]), 2 * t - 1) * t * xp.exp(-x * x)


def _erf(xp: Namespace, x: Array) -> Any:
    square = x * x
    near = x * _polynomial(_fit(_near, _NEAR_DEGREE[x.dtype.itemsize]), 2 * square - 1)
    return xp.where(square < 1, near, xp.copysign(1 - _erfc_of_magnitude(xp, x), x))


def _erfc(xp: Namespace, x: Array) -> Any:
    tail = _erfc_of_magnitude(xp, x)
    return xp.where(x == 0, 1, xp.where(x < 0, 2 - tail, tail))


def _in_chunks(function: Kernel) -> Kernel:
    def chunked(xp: Namespace, x: Array) -> Any:
        if xp is not np or x.size <= _CHUNK:
            return function(xp, x)
        flat, result = x.reshape(-1), np.empty(x.size, x.dtype)
        for start in range(0, x.size, _CHUNK):
            result[start : start + _CHUNK] = function(np, flat[start : start + _CHUNK])
        result.setflags(write=False)
        return result.reshape(x.shape)

    return chunked


add_kernels({"Erf": _in_chunks(in_float32(_erf)), "Erfc": _in_chunks(in_float32(_erfc))})
