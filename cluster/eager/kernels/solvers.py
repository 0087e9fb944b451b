"""Linear systems: general, least-squares, triangular, banded and tridiagonal."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels._indexing import require_rank
from cluster.eager.kernels._matrices import (
    adjoint_of,
    require_rows,
    require_same_batch,
    require_square,
    scipy_linalg,
    substitute,
)
from cluster.eager.kernels.numerics import finfo, in_float32, require_scalars, widen
from cluster.eager.kernels.shapes import broadcast_shapes
from cluster.eager.table import Namespace, kernel


def _solve(xp: Namespace, matrix: Array, rhs: Array) -> Any:
    if not rhs.size:
        return rhs
    try:
        return xp.linalg.solve(matrix, rhs)
    except np.linalg.LinAlgError:
        raise InvalidArgumentError(
            "a matrix is not invertible: MatrixSolveLs with fast=False takes singular ones"
        ) from None


@kernel("MatrixInverse", "BatchMatrixInverse")
@in_float32
def inverse(xp: Namespace, x: Array, *, adjoint: bool) -> Any:
    require_square(x)
    identity = xp.broadcast_to(xp.eye(x.shape[-1], dtype=x.dtype), x.shape)
    return _solve(xp, adjoint_of(x) if adjoint else x, identity)


@kernel("MatrixSolve", "BatchMatrixSolve")
@in_float32
def solve(xp: Namespace, matrix: Array, rhs: Array, *, adjoint: bool) -> Any:
    require_square(matrix, "matrix")
    require_same_batch(matrix, rhs)
    require_rows(rhs, matrix.shape[-2])
    return _solve(xp, adjoint_of(matrix) if adjoint else matrix, rhs)


def _solve_normal_equations(xp: Namespace, a: Array, b: Array, regularizer: Array) -> Any:
    is_tall = a.shape[-2] >= a.shape[-1]
    gram = adjoint_of(a) @ a if is_tall else a @ adjoint_of(a)
    gram = gram + regularizer.astype(a.dtype) * xp.eye(gram.shape[-1], dtype=a.dtype)
    try:
        factor = xp.linalg.cholesky(gram)
    except np.linalg.LinAlgError:
        raise InvalidArgumentError(
            "a matrix is rank deficient or ill-conditioned: set fast=False, or raise l2_regularizer"
        ) from None
    x = adjoint_of(a) @ b if is_tall else b
    for adjoint in (False, True):
        x = triangular_solve(xp, factor, x, lower=True, adjoint=adjoint)
    return x if is_tall else adjoint_of(a) @ x


@kernel("MatrixSolveLs", "BatchMatrixSolveLs")
def least_squares(
    xp: Namespace, matrix: Array, rhs: Array, l2_regularizer: Array, *, fast: bool
) -> Any:
    """Without `fast`, the solution of least norm, and the regularizer is ignored."""
    require_same_batch(matrix, rhs)
    require_rows(rhs, matrix.shape[-2])
    require_scalars(l2_regularizer=l2_regularizer)
    if xp is np and not l2_regularizer >= 0:
        raise InvalidArgumentError(f"l2_regularizer must be 0 or more, not {l2_regularizer}")
    if not matrix.size or not rhs.size:
        return xp.zeros((*rhs.shape[:-2], matrix.shape[-1], rhs.shape[-1]), rhs.dtype)
    a, b = widen(matrix), widen(rhs)
    if fast:
        return _solve_normal_equations(xp, a, b, l2_regularizer).astype(rhs.dtype)
    finite = xp.isfinite(a).all((-2, -1), keepdims=True)
    cutoff = float(finfo(a.dtype).eps) * min(a.shape[-2:])
    x = xp.linalg.pinv(xp.where(finite, a, 0), rtol=cutoff) @ b
    return xp.where(finite, x, np.nan).astype(rhs.dtype)


def _broadcast_rhs(xp: Namespace, matrix: Array, rhs: Array) -> Any:
    require_rows(rhs, matrix.shape[-1])
    batch = broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
    return xp.broadcast_to(rhs, (*batch, *rhs.shape[-2:]))


@kernel("MatrixTriangularSolve", "BatchMatrixTriangularSolve")
@in_float32
def triangular_solve(
    xp: Namespace, matrix: Array, rhs: Array, *, lower: bool, adjoint: bool
) -> Any:
    require_square(matrix, "matrix")
    rhs = _broadcast_rhs(xp, matrix, rhs)
    if adjoint:
        matrix, lower = adjoint_of(matrix), not lower
    if xp is not np:
        matrix = xp.broadcast_to(matrix, (*rhs.shape[:-1], matrix.shape[-1]))
        return scipy_linalg(xp).solve_triangular(matrix, rhs, lower=lower)
    # Reversing the equations and the unknowns makes an upper triangle a lower one.
    order = slice(None, None, 1 if lower else -1)
    x = rhs[..., order, :].copy()
    substitute(np.ascontiguousarray(matrix[..., order, order]), x)
    return np.ascontiguousarray(x[..., order, :])


@kernel("BandedTriangularSolve", host_only=True)
@in_float32
def banded_solve(xp: Namespace, bands: Array, rhs: Array, *, lower: bool, adjoint: bool) -> Any:
    """In a lower triangle, `bands[k, i]` is the element in row i, k places left of the diagonal."""
    require_rank(bands, "matrix", 2)
    count, size = bands.shape[-2:]
    if not bands.size or not rhs.size:
        raise InvalidArgumentError("the inputs cannot be empty")
    order = slice(None, None, 1 if lower else -1)
    x = _broadcast_rhs(np, bands, rhs)[..., order, :].copy()
    bands = (bands.conj() if adjoint else bands)[..., order, order]
    for row in reversed(range(size)) if adjoint else range(size):
        reach = min(count - 1, row)
        weights, diagonal = bands[..., reach:0:-1, row, None], bands[..., 0, row, None]
        if adjoint:
            x[..., row, :] /= diagonal
            x[..., row - reach : row, :] -= weights * x[..., row, None, :]
        else:
            x[..., row, :] -= (weights * x[..., row - reach : row, :]).sum(-2)
            x[..., row, :] /= diagonal
    return np.ascontiguousarray(x[..., order, :])


@kernel("TridiagonalSolve", host_only=True)
def tridiagonal_solve(
    xp: Namespace, diagonals: Array, rhs: Array, *, perturb_singular: bool
) -> Array:
    """Always pivots. A singular matrix gives NaN."""
    if perturb_singular:
        raise UnimplementedError('perturb_singular is not supported: use fallback="tf"')
    require_same_batch(diagonals, rhs)
    require_rows(rhs, diagonals.shape[-1])
    if diagonals.shape[-2] != 3:
        raise InvalidArgumentError(f"there must be 3 diagonals, not {diagonals.shape[-2]}")
    if diagonals.shape[-1] == 1 or not rhs.size:
        main = diagonals[..., 1, :, None]
        return np.where(main == 0, np.nan, rhs / main)
    gtsv = scipy_linalg(np).get_lapack_funcs("gtsv", dtype=rhs.dtype)
    results = np.empty_like(rhs)
    for at in np.ndindex(rhs.shape[:-2]):
        above, main, below = diagonals[at]
        *_, solution, zero_pivot = gtsv(below[1:], main, above[:-1], rhs[at])
        results[at] = np.nan if zero_pivot else solution
    return results


@kernel("TridiagonalMatMul")
def tridiagonal_matmul(xp: Namespace, above: Array, main: Array, below: Array, rhs: Array) -> Any:
    require_rank(rhs, "rhs", 2)
    shape = (*rhs.shape[:-2], 1, rhs.shape[-2])
    if any(each.shape != shape for each in (above, main, below)):
        raise InvalidArgumentError(f"each diagonal must have shape {shape}")
    above, main, below = (each.swapaxes(-1, -2) for each in (above, main, below))
    edge = xp.zeros_like(rhs[..., :1, :])
    from_next = xp.concatenate([above[..., :-1, :] * rhs[..., 1:, :], edge], axis=-2)
    from_previous = xp.concatenate([edge, below[..., 1:, :] * rhs[..., :-1, :]], axis=-2)
    return main * rhs + from_next + from_previous
