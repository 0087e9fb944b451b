"""What the kernels on stacks of matrices share: shape checks, SciPy, and substitution."""

from importlib import import_module
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import require_rank
from cluster.eager.table import Namespace


def scipy_linalg(xp: Namespace) -> Any:
    """Imported on first use, which keeps every other start fast."""
    return import_module("scipy.linalg" if xp is np else "jax.scipy.linalg")


def adjoint_of(value: Array) -> Array:
    return (value.conj() if value.dtype.kind == "c" else value).swapaxes(-1, -2)


def require_square(value: Array, name: str = "input") -> None:
    require_rank(value, name, 2)
    if value.shape[-1] != value.shape[-2]:
        raise InvalidArgumentError(f"{name!r} must hold square matrices, not {value.shape[-2:]}")


def require_same_batch(first: Array, second: Array) -> None:
    require_rank(first, "the first input", 2)
    require_rank(second, "the second input", 2)
    if first.shape[:-2] != second.shape[:-2]:
        raise InvalidArgumentError(
            f"the batch shapes {first.shape[:-2]} and {second.shape[:-2]} must be the same: "
            "this op does not broadcast"
        )


def require_rows(rhs: Array, rows: int) -> None:
    require_rank(rhs, "rhs", 2)
    if rhs.shape[-2] != rows:
        raise InvalidArgumentError(f"'rhs' must have the matrix's {rows} rows, not {rhs.shape[-2]}")


def substitute(lower: Array, x: Array, *, unit_diagonal: bool = False) -> None:
    """Overwrites `x` with the solution of a lower triangular system whose right side it holds.

    Halving leaves nearly all the work to matrix products, over the whole batch at once.
    """
    half = lower.shape[-1] // 2
    if half:
        substitute(lower[..., :half, :half], x[..., :half, :], unit_diagonal=unit_diagonal)
        x[..., half:, :] -= lower[..., half:, :half] @ x[..., :half, :]
        substitute(lower[..., half:, half:], x[..., half:, :], unit_diagonal=unit_diagonal)
    elif x.size and not unit_diagonal:
        x /= lower
