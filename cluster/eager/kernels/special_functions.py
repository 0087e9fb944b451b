"""The gamma family, Bessel functions and other special functions, from SciPy or from JAX."""

import math
from importlib import import_module
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels.numerics import in_float32
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel

_IN_BOTH = {
    "BesselI0": "i0",
    "BesselI0e": "i0e",
    "BesselI1": "i1",
    "BesselI1e": "i1e",
    "Erfinv": "erfinv",
    "Ndtri": "ndtri",
}
_IN_SCIPY = {
    "BesselJ0": "j0",
    "BesselJ1": "j1",
    "BesselK0": "k0",
    "BesselK0e": "k0e",
    "BesselK1": "k1",
    "BesselK1e": "k1e",
    "BesselY0": "y0",
    "BesselY1": "y1",
    "Dawsn": "dawsn",
    "Spence": "spence",
}
_STEP = 1e-100  # of complex-step differentiation, which has no cancellation
_LARGEST_SHAPE = 1e8  # the number of terms grows with its square root


def special(xp: Namespace) -> Any:
    """Imported on first use, which keeps every other start fast."""
    return import_module("scipy.special" if xp is np else "jax.scipy.special")


def _named(function: str) -> Kernel:
    return in_float32(lambda xp, x: getattr(special(xp), function)(x))


add_kernels({op: _named(function) for op, function in _IN_BOTH.items()})
add_kernels({op: _named(function) for op, function in _IN_SCIPY.items()}, host_only=True)
add_kernels(
    {
        "Expint": in_float32(lambda xp, x: np.where(x < 0, np.nan, special(np).expi(x))),
        "FresnelCos": in_float32(lambda xp, x: special(np).fresnel(x)[1]),
        "FresnelSin": in_float32(lambda xp, x: special(np).fresnel(x)[0]),
    },
    host_only=True,
)


@kernel("Lgamma")
@in_float32
def lgamma(xp: Namespace, x: Array) -> Any:
    return xp.where(xp.isinf(x), np.inf, special(xp).gammaln(x))


@kernel("Digamma")
@in_float32
def digamma(xp: Namespace, x: Array) -> Any:
    return xp.where(x == 0, -np.inf, special(xp).digamma(x))


@kernel("Zeta", host_only=True)
def zeta(xp: Namespace, x: Array, q: Array) -> Any:
    # At a pole, an odd power goes to infinities of both signs.
    unsigned = (q <= 0) & (q == np.floor(q)) & (x != 1) & (x % 2 != 0)
    return np.where(unsigned, np.nan, special(np).zeta(x, q))


@kernel("Polygamma", host_only=True)
def polygamma(xp: Namespace, a: Array, x: Array) -> Any:
    n, wide = a.astype(np.float64), x.astype(np.float64)
    higher = (-1) ** (n + 1) * special(np).gamma(n + 1) * zeta(np, n + 1, wide)
    result = np.where(n == 0, np.where(x == 0, np.nan, digamma(np, wide)), higher)
    return np.where((n < 0) | (n != np.floor(n)), np.nan, result).astype(x.dtype)


@kernel("Igamma")
@in_float32
def igamma(xp: Namespace, a: Array, x: Array) -> Any:
    return xp.where(x == 0, 0, xp.where(a <= 0, np.nan, special(xp).gammainc(a, x)))


@kernel("Igammac")
@in_float32
def igammac(xp: Namespace, a: Array, x: Array) -> Any:
    return xp.where(a <= 0, np.nan, special(xp).gammaincc(a, x))


@kernel("Betainc")
def betainc(xp: Namespace, a: Array, b: Array, x: Array) -> Any:
    if len({each.shape for each in (a, b, x) if each.ndim}) > 1:
        raise InvalidArgumentError("the inputs that are not scalars must have the same shape")
    return special(xp).betainc(a, b, x)


def _quantile_slope(a: Array, x: Array) -> Any:
    """dx/da at a fixed Igamma(a, x), in float64: from its series, or its continued fraction."""
    largest = float(a.max(initial=0, where=np.isfinite(a)))
    if largest > _LARGEST_SHAPE:
        raise UnimplementedError(
            f'a shape of {largest} is above {_LARGEST_SHAPE:g}: use fallback="tf"'
        )
    stepped = a + _STEP * 1j
    series, fraction = np.ones_like(stepped + x), np.zeros_like(stepped + x)
    for n in range(120 + int(10 * math.sqrt(largest)), 0, -1):
        series = 1 + series * x / (stepped + n)
        fraction = n * (stepped - n) / (x + 2 * n + 1 - stepped + fraction)
    fraction = 1 / (x + 1 - stepped + fraction)
    psi, log = special(np).digamma, np.log(x)
    near = -x / a * (series.real * (log - psi(a + 1)) + series.imag / _STEP)
    far = x * (fraction.real * (log - psi(a)) + fraction.imag / _STEP)
    slope = np.where((x > 1) & (x > a), far, near)
    return np.where(x == 0, 0, np.where(a <= 0, np.nan, slope))


@kernel("RandomGammaGrad", host_only=True)
def random_gamma_grad(xp: Namespace, alpha: Array, sample: Array) -> Any:
    return _quantile_slope(alpha.astype(np.float64), sample.astype(np.float64)).astype(alpha.dtype)


@kernel("IgammaGradA", host_only=True)
def igamma_grad_a(xp: Namespace, a: Array, x: Array) -> Any:
    dtype, a, x = a.dtype, a.astype(np.float64), x.astype(np.float64)
    density = np.exp((a - 1) * np.log(x) - x - special(np).gammaln(a))
    return np.where(x == 0, 0, -density * _quantile_slope(a, x)).astype(dtype)
