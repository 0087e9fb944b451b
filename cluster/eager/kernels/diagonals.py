"""Making, reading and replacing the diagonals of matrices.

A band is packed with a row for each diagonal, the highest first. `align` says to which side the
short superdiagonals and subdiagonals keep. A band of one diagonal is packed as a vector.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import (
    assign,
    read_int,
    read_ints,
    require_rank,
    require_scalar,
    zeros,
)
from cluster.eager.table import Namespace, kernel

_MAIN = np.zeros((), np.int32)
_INFERRED = np.array(-1, np.int32)


@dataclass(frozen=True, slots=True)
class _Band:
    """The diagonals from `low` to `high` of a matrix. Those above the main one are positive."""

    low: int
    high: int
    rows: int
    columns: int

    def __post_init__(self) -> None:
        for k in (self.low, self.high):
            if k and not -self.rows < k < self.columns:
                raise InvalidArgumentError(
                    f"a {self.rows} by {self.columns} matrix has no diagonal {k}"
                )

    @property
    def length(self) -> int:
        return min(self.rows + min(self.high, 0), self.columns - max(self.low, 0))

    @property
    def packed_shape(self) -> Shape:
        return (self.length,) if self.low == self.high else (self.high - self.low + 1, self.length)

    def places(self, align: str) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The indices of the band's elements in the matrix, and in the packed form."""
        k = np.arange(self.high, self.low - 1, -1)
        lengths = np.minimum(self.rows + np.minimum(k, 0), self.columns - np.maximum(k, 0))
        keeps_left = np.where(k >= 0, align.startswith("LEFT"), align.endswith("LEFT"))
        # The main diagonal is never short, so either side suits it.
        starts = np.where(keeps_left, 0, self.length - lengths)
        which, step = np.nonzero(np.arange(self.length) < lengths[:, None])
        in_matrix = (..., step - np.minimum(k[which], 0), step + np.maximum(k[which], 0))
        slot = step + starts[which]
        return in_matrix, (..., slot) if self.low == self.high else (..., which, slot)


def _read_k(k: Array) -> tuple[int, int]:
    given = read_ints(k, "k", or_scalar=True)
    if len(given) not in (1, 2) or given[0] > given[-1]:
        raise InvalidArgumentError(f"'k' must be one diagonal, or a low and a high, not {given}")
    return given[0], given[-1]


def _filled(xp: Namespace, shape: Shape, padding: Array) -> Any:
    require_scalar(padding, "padding_value")
    return xp.broadcast_to(padding, shape).copy()


@kernel("MatrixDiagV3")
def matrix_diag_v3(
    xp: Namespace,
    packed: Array,
    k: Array,
    num_rows: Array,
    num_cols: Array,
    padding: Array,
    *,
    align: str,
) -> Any:
    low, high = _read_k(k)
    rank = 1 if low == high else 2
    require_rank(packed, "diagonal", rank)
    least = packed.shape[-1] - min(high, 0), packed.shape[-1] + max(low, 0)
    rows, columns = read_int(num_rows, "num_rows"), read_int(num_cols, "num_cols")
    if rows == columns == -1:
        rows = columns = max(least)
    rows, columns = least[0] if rows == -1 else rows, least[1] if columns == -1 else columns
    if min(rows - least[0], columns - least[1]) or (
        rank > 1 and packed.shape[-2] != high - low + 1
    ):
        raise InvalidArgumentError(
            f"diagonals {low} to {high} of a {rows} by {columns} matrix do not pack into shape "
            f"{packed.shape[-rank:]}"
        )
    result = _filled(xp, (*packed.shape[:-rank], rows, columns), padding)
    if not packed.size:
        return result
    # This op alone lets the band reach past the matrix.
    band = _Band(max(low, 1 - rows), min(high, columns - 1), rows, columns)
    if rank > 1:
        packed = packed[..., high - band.high : high - band.low + 1, :]
        packed = packed.reshape(*result.shape[:-2], *band.packed_shape)
    in_matrix, in_packed = band.places(align)
    return assign(xp, result, in_matrix, packed[in_packed])


@kernel("MatrixDiagV2")
def matrix_diag_v2(xp: Namespace, *inputs: Array) -> Any:
    return matrix_diag_v3(xp, *inputs, align="LEFT_LEFT")


@kernel("BatchMatrixDiag")
def matrix_diag(xp: Namespace, diagonal: Array) -> Any:
    return matrix_diag_v2(xp, diagonal, _MAIN, _INFERRED, _INFERRED, zeros(xp, (), diagonal.dtype))


@kernel("MatrixDiagPartV3")
def matrix_diag_part_v3(xp: Namespace, x: Array, k: Array, padding: Array, *, align: str) -> Any:
    require_rank(x, "input", 2)
    band = _Band(*_read_k(k), x.shape[-2], x.shape[-1])
    in_matrix, in_packed = band.places(align)
    padding = padding.reshape(()) if padding.size == 1 else padding
    result = _filled(xp, (*x.shape[:-2], *band.packed_shape), padding)
    return assign(xp, result, in_packed, x[in_matrix])


@kernel("MatrixDiagPartV2")
def matrix_diag_part_v2(xp: Namespace, x: Array, k: Array, padding: Array) -> Any:
    return matrix_diag_part_v3(xp, x, k, padding, align="LEFT_LEFT")


@kernel("MatrixDiagPart", "BatchMatrixDiagPart")
def matrix_diag_part(xp: Namespace, x: Array) -> Any:
    require_rank(x, "input", 2)
    return x.diagonal(0, -2, -1).copy()


@kernel("MatrixSetDiagV3")
def matrix_set_diag_v3(xp: Namespace, x: Array, packed: Array, k: Array, *, align: str) -> Any:
    require_rank(x, "input", 2)
    band = _Band(*_read_k(k), x.shape[-2], x.shape[-1])
    if packed.shape != (shape := (*x.shape[:-2], *band.packed_shape)):
        raise InvalidArgumentError(f"'diagonal' must have shape {shape}, not {packed.shape}")
    in_matrix, in_packed = band.places(align)
    return assign(xp, xp.array(x), in_matrix, packed[in_packed])


@kernel("MatrixSetDiag", "BatchMatrixSetDiag", "MatrixSetDiagV2")
def matrix_set_diag(xp: Namespace, x: Array, packed: Array, k: Array = _MAIN) -> Any:
    return matrix_set_diag_v3(xp, x, packed, k, align="LEFT_LEFT")


@kernel("Diag")
def diag(xp: Namespace, diagonal: Array) -> Any:
    require_rank(diagonal, "diagonal", 1)
    return xp.diag(diagonal.reshape(-1)).reshape(diagonal.shape * 2)


@kernel("DiagPart")
def diag_part(xp: Namespace, x: Array) -> Any:
    shape = x.shape[: x.ndim // 2]
    if x.shape != shape * 2:
        raise InvalidArgumentError(f"the two halves of the shape {x.shape} must be the same")
    size = math.prod(shape)
    return x.reshape(size, size).diagonal().copy().reshape(shape)
