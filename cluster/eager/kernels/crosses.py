"""Feature crosses: for each example, every way to take one value from each column."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from cluster.core.dtypes import STRING, Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._fingerprint import fingerprint
from cluster.eager.kernels._hashes import MASK, join_fingerprints, siphash
from cluster.eager.kernels._indexing import (
    read_int,
    read_ints,
    read_shape,
    require_below,
    require_scalar,
)
from cluster.eager.kernels._sparse import ragged_rows, row_splits
from cluster.eager.kernels.examples import sparse_rows
from cluster.eager.kernels.nn_inputs import require_rank, require_shape
from cluster.eager.table import Namespace, kernel

Column: TypeAlias = list[list[Any]]  # the values of one feature, for each example
_SEPARATOR = b"_X_"


def _sparse_column(indices: Array, values: Array, sizes: Array) -> Column:
    require_shape((values.size, 2), indices=indices)
    batch, rows = read_shape(sizes, "shape", 2)[0], indices[:, 0]
    require_below(np, rows, "indices", batch)
    if (rows[1:] < rows[:-1]).any():
        raise InvalidArgumentError("the rows must be in order: sort them with SparseReorder")
    return ragged_rows(values, np.searchsorted(rows, np.arange(batch + 1)))


def _dense_column(values: Array) -> Column:
    require_rank(2, dense_inputs=values)
    column: Column = values.tolist()
    return column


def _columns(
    indices: list[Array], values: list[Array], sizes: list[Array], dense: list[Array]
) -> list[Column]:
    sparse = [_sparse_column(*parts) for parts in zip(indices, values, sizes, strict=True)]
    return [*sparse, *map(_dense_column, dense)]


def _encoded(columns: Sequence[Column], encode: Callable[[Any], Any]) -> list[Column]:
    return [[list(map(encode, row)) for row in column] for column in columns]


def _crossed(columns: Sequence[Column], join: Callable[[Any], Any]) -> Column:
    if len(batches := {len(column) for column in columns}) > 1:
        raise InvalidArgumentError(f"the columns must have one batch size, not {sorted(batches)}")
    return [list(map(join, product(*rows))) for rows in zip(*columns, strict=True)]


def _joined(columns: Sequence[Column], separator: bytes) -> Column:
    texts = _encoded(columns, lambda value: value if type(value) is bytes else b"%d" % value)
    return _crossed(texts, separator.join)


def _bucketed(hashes: Sequence[Column], buckets: int, *key: int) -> Column:
    modulus = buckets if buckets > 0 else np.iinfo(np.int64).max
    return _crossed(hashes, lambda parts: reduce(join_fingerprints, (*key, *parts)) % modulus)


def _fingerprint_or_bits(value: bytes | int) -> int:
    return fingerprint(value) if isinstance(value, bytes) else value & MASK


def _cross(columns: Sequence[Column], dtype: Any, buckets: int, key: int) -> Column:
    if dtype == STRING:
        return _joined(columns, _SEPARATOR)
    return _bucketed(_encoded(columns, _fingerprint_or_bits), buckets, key & MASK)


@kernel("SparseCross", host_only=True)
def sparse_cross(
    xp: Namespace, *inputs: list[Array], num_buckets: int, hash_key: int, out_type: Any
) -> Any:
    return sparse_rows(_cross(_columns(*inputs), out_type, num_buckets, hash_key), out_type)


@kernel("SparseCrossV2", host_only=True)
def sparse_cross_v2(xp: Namespace, *inputs: Any) -> Any:
    *parts, separator = inputs
    require_scalar(separator, "sep")
    return sparse_rows(_joined(_columns(*parts), separator.item()), STRING)


@kernel("SparseCrossHashed", host_only=True)
def sparse_cross_hashed(xp: Namespace, *inputs: Any, N: int) -> Any:
    *parts, num_buckets, strong_hash, salt = inputs
    columns, is_strong = _columns(*parts), read_int(strong_hash, "strong_hash")
    hash_bytes = partial(siphash, read_ints(salt, "salt", 2)) if is_strong else fingerprint

    def digest(value: bytes | int) -> int:
        """TensorFlow hashes only the low four bytes of an integer."""
        if isinstance(value, int):
            value = (value & 0xFFFFFFFF).to_bytes(4, "little")
        return hash_bytes(value)

    hashes = _encoded(columns[:N], digest)
    hashes += _encoded(columns[N:], digest if is_strong else _fingerprint_or_bits)
    return sparse_rows(_bucketed(hashes, read_int(num_buckets, "num_buckets")), np.dtype(np.int64))


@kernel("RaggedCross", host_only=True)
def ragged_cross(
    xp: Namespace,
    values: list[Array],
    splits: list[Array],
    *others: list[Array],
    Nsparse: int,
    input_order: str,
    num_buckets: int,
    hash_key: int,
    out_values_type: Any,
    out_row_splits_type: Any,
) -> tuple[Array, Array]:
    rest, ragged = _columns(*others), [ragged_rows(*p) for p in zip(values, splits, strict=True)]
    by_kind = {"D": rest[Nsparse:], "R": ragged, "S": rest[:Nsparse]}
    letters = "".join(kind * len(columns) for kind, columns in by_kind.items())
    if sorted(input_order) != list(letters):
        raise InvalidArgumentError(f"input_order {input_order!r} must rearrange {letters!r}")
    columns = [by_kind[kind].pop(0) for kind in input_order]
    rows = _cross(columns, out_values_type, num_buckets, hash_key)
    flat = np.array([value for row in rows for value in row], out_values_type)
    return flat, row_splits(list(map(len, rows)), out_row_splits_type)
