"""Matrix decompositions, determinants and matrix functions, through LAPACK."""

import math
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import require_rank
from cluster.eager.kernels._matrices import (
    adjoint_of,
    require_same_batch,
    require_square,
    scipy_linalg,
    substitute,
)
from cluster.eager.kernels.complex_numbers import require_same_precision
from cluster.eager.kernels.numerics import in_float32, require_same_shape, widen
from cluster.eager.kernels.solvers import triangular_solve
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel


def _as(dtype: np.dtype[Any], *values: Array) -> tuple[Array, ...]:
    return tuple(value.astype(dtype, copy=False) for value in values)


def _absent(xp: Namespace, dtype: np.dtype[Any]) -> Any:
    """What stands for an output that was not asked for."""
    return xp.zeros((), dtype)


def _require_finite(xp: Namespace, x: Array) -> None:
    if xp is np and not np.isfinite(x).all():
        raise InvalidArgumentError("cannot find the eigenvalues of a matrix with a NaN or infinity")


@kernel("Cholesky", "BatchCholesky")
@in_float32
def cholesky(xp: Namespace, x: Array) -> Any:
    """Reads the lower triangle. A matrix that is not positive definite gives a triangle of NaN."""
    require_square(x)
    if xp is not np:
        return xp.linalg.cholesky(x, symmetrize_input=False)
    with suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(x)
    factors = np.tril(np.full_like(x, np.nan))
    for at in np.ndindex(x.shape[:-2]):
        with suppress(np.linalg.LinAlgError):
            factors[at] = np.linalg.cholesky(x[at])
    return factors


@kernel("CholeskyGrad", "BatchCholeskyGrad")
@in_float32
def cholesky_grad(xp: Namespace, factor: Array, grad: Array) -> Any:
    """By equation 10 of Murray, "Differentiation of the Cholesky decomposition" (2016)."""
    require_square(factor, "l")
    require_same_batch(factor, grad)
    require_same_shape(factor, grad)
    middle = adjoint_of(xp.tril(factor)) @ xp.tril(grad)
    result = xp.tril(middle) + adjoint_of(xp.tril(middle, -1))
    for _ in range(2):
        result = adjoint_of(triangular_solve(xp, factor, result, lower=True, adjoint=True))
    return result / 2


@kernel("Qr")
def qr(xp: Namespace, x: Array, *, full_matrices: bool) -> Any:
    require_rank(x, "input", 2)
    return _as(x.dtype, *xp.linalg.qr(widen(x), "complete" if full_matrices else "reduced"))


@kernel("Svd", "BatchSvd")
def svd(xp: Namespace, x: Array, *, compute_uv: bool, full_matrices: bool) -> Any:
    require_rank(x, "input", 2)
    # LAPACK may never return from a matrix that is not finite. Its factors are all NaN.
    finite = xp.isfinite(x).all((-2, -1), keepdims=True)
    found = xp.linalg.svd(xp.where(finite, widen(x), 0), full_matrices, compute_uv)
    values = xp.where(finite[..., 0], found[1] if compute_uv else found, np.nan)
    if not compute_uv:
        return _as(x.dtype, values, _absent(xp, x.dtype), _absent(xp, x.dtype))
    u, v = (xp.where(finite, each, np.nan) for each in (found[0], adjoint_of(found[2])))
    return _as(x.dtype, values, u, v)


@kernel("SelfAdjointEigV2", "BatchSelfAdjointEigV2")
def self_adjoint_eig(xp: Namespace, x: Array, *, compute_v: bool) -> Any:
    require_square(x)
    lower = xp.tril(widen(x))
    _require_finite(xp, lower)
    whole = lower + adjoint_of(xp.tril(lower, -1))
    if compute_v:
        return _as(x.dtype, *xp.linalg.eigh(whole))
    return _as(x.dtype, xp.linalg.eigvalsh(whole), _absent(xp, x.dtype))


@kernel("SelfAdjointEig", "BatchSelfAdjointEig")
def packed_self_adjoint_eig(xp: Namespace, x: Array) -> Any:
    """The eigenvalues in the first row, and the matrix of eigenvectors below."""
    values, vectors = self_adjoint_eig(xp, x, compute_v=True)
    return xp.concatenate([values[..., None, :], vectors], axis=-2)


@kernel("Eig", host_only=True)
def eig(xp: Namespace, x: Array, *, compute_v: bool, Tout: np.dtype[Any]) -> Any:
    """As in TensorFlow, only a complex matrix has its eigenvalues sorted, by magnitude."""
    require_square(x)
    require_same_precision(x.dtype, Tout)
    _require_finite(np, x)
    values, vectors = np.linalg.eig(x) if compute_v else (np.linalg.eigvals(x), _absent(np, Tout))
    if x.dtype.kind != "c":
        return _as(Tout, values, vectors)
    order = np.argsort(np.abs(values), kind="stable")
    if compute_v:
        vectors = np.take_along_axis(vectors, order[..., None, :], -1)
    return _as(Tout, np.take_along_axis(values, order, -1), vectors)


def _eliminate(stack: Array, order: Array, start: int, stop: int) -> None:
    """Factors these columns in place. LAPACK would rank complex pivots by another norm."""
    if stop - start > 1:
        middle = (start + stop) // 2
        left, right = slice(start, middle), slice(middle, stop)
        _eliminate(stack, order, start, middle)
        substitute(stack[:, left, left], stack[:, left, right], unit_diagonal=True)
        stack[:, middle:, right] -= stack[:, middle:, left] @ stack[:, left, right]
        _eliminate(stack, order, middle, stop)
        return
    each, pivot = np.arange(len(stack)), start + np.abs(stack[:, start:, start]).argmax(-1)
    for rows in (stack, order):
        rows[each, start], rows[each, pivot] = rows[each, pivot], rows[each, start]
    if not stack[:, start, start].all():
        raise InvalidArgumentError(f"a matrix is not invertible: column {start} has no pivot")
    stack[:, stop:, start] /= stack[:, start, start, None]


@kernel("Lu", host_only=True)
def lu(xp: Namespace, x: Array, *, output_idx_type: np.dtype[Any]) -> Any:
    require_square(x)
    count, size = math.prod(x.shape[:-2]), x.shape[-1]
    stack = widen(x).reshape(count, size, size).copy()
    order = np.tile(np.arange(size, dtype=output_idx_type), (count, 1))
    if x.size:
        _eliminate(stack, order, 0, size)
    return stack.reshape(x.shape).astype(x.dtype, copy=False), order.reshape(x.shape[:-1])


@kernel("MatrixDeterminant", "BatchMatrixDeterminant")
@in_float32
def determinant(xp: Namespace, x: Array) -> Any:
    require_square(x)
    return xp.linalg.det(x)


@kernel("LogMatrixDeterminant")
def log_determinant(xp: Namespace, x: Array) -> Any:
    require_square(x)
    sign, log = xp.linalg.slogdet(widen(x))
    return _as(x.dtype, xp.where(xp.isnan(log), np.nan, sign), log)


def _matrix_function(name: str) -> Kernel:
    """NaN for a matrix that is not finite, and for a real one whose result is not real."""

    @in_float32
    def apply(xp: Namespace, x: Array) -> Array:
        require_square(x)
        function, results = getattr(scipy_linalg(np), name), np.full_like(x, np.nan)
        with warnings.catch_warnings(action="ignore"):  # SciPy warns of singular matrices
            for at in np.ndindex(x.shape[:-2]):
                if x.size and np.isfinite(x[at]).all():
                    result = function(x[at].astype(np.result_type(x, np.float64)))
                    if x.dtype.kind == "c" or not result.imag.any():
                        results[at] = result if x.dtype.kind == "c" else result.real
        return results

    return apply


add_kernels(
    {
        "MatrixExponential": _matrix_function("expm"),
        "MatrixLogarithm": _matrix_function("logm"),
        "MatrixSquareRoot": _matrix_function("sqrtm"),
    },
    host_only=True,
)
