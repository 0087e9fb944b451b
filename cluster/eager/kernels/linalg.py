"""Matrix products and bands. Every product of floats goes through BLAS."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count, islice
from string import ascii_letters
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError
from cluster.eager.kernels._indexing import assign, read_int, require_rank, zeros
from cluster.eager.kernels._matrices import adjoint_of
from cluster.eager.kernels.numerics import require_same_shape, widen
from cluster.eager.kernels.shapes import broadcast_shapes
from cluster.eager.table import Namespace, kernel


def _widened(xp: Namespace, value: Array) -> Array:
    """BLAS has no 16-bit floats."""
    return widen(value) if xp is np else value


def _product(xp: Namespace, a: Array, b: Array) -> Any:
    inner = a.shape[-1]
    if inner != b.shape[-2]:
        raise InvalidArgumentError(f"the inner sizes {inner} and {b.shape[-2]} must be equal")
    dtype, a, b = a.dtype, _widened(xp, a), _widened(xp, b)
    if inner == 1:  # NumPy's matmul is slow at outer products
        product = a * b
        product += 0  # a sum starts from 0.0, so it is never -0.0
    elif a.ndim > 2 and a.ndim >= b.ndim and math.prod(b.shape[:-2]) == 1:
        rows = a.reshape(math.prod(a.shape[:-1]), inner)  # one GEMM for the whole stack
        product = xp.matmul(rows, b.reshape(b.shape[-2:])).reshape(*a.shape[:-1], b.shape[-1])
    else:
        product = xp.matmul(a, b)
    return product if product.dtype == dtype else product.astype(dtype)


@kernel("MatMul")
def matmul(xp: Namespace, a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Any:
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidArgumentError("both inputs must be matrices")
    return _product(xp, a.T if transpose_a else a, b.T if transpose_b else b)


@kernel("SparseMatMul")
def sparse_matmul(
    xp: Namespace, a: Array, b: Array, *, transpose_a: bool, transpose_b: bool
) -> Any:
    """Both inputs are dense. That they hold many zeros is only a hint."""
    return matmul(xp, widen(a), widen(b), transpose_a=transpose_a, transpose_b=transpose_b)


@kernel("Cross")
def cross(xp: Namespace, a: Array, b: Array) -> Any:
    require_same_shape(a, b)
    require_rank(a, "a", 1)
    if a.shape[-1] != 3:
        raise FailedPreconditionError(f"the innermost size must be 3, not {a.shape[-1]}")
    after, before = np.array([1, 2, 0]), np.array([2, 0, 1])
    return a[..., after] * b[..., before] - a[..., before] * b[..., after]


@kernel("BatchMatMulV2")
def batch_matmul(xp: Namespace, x: Array, y: Array, *, adj_x: bool, adj_y: bool) -> Any:
    require_rank(x, "x", 2)
    require_rank(y, "y", 2)
    if y.ndim > 2 and x.shape[:-2] != y.shape[:-2]:
        broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return _product(xp, adjoint_of(x) if adj_x else x, adjoint_of(y) if adj_y else y)


@kernel("BatchMatMul")
def batch_matmul_alike(xp: Namespace, x: Array, y: Array, *, adj_x: bool, adj_y: bool) -> Any:
    if x.shape[:-2] != y.shape[:-2]:
        raise InvalidArgumentError("the batch sizes must be equal; BatchMatMulV2 broadcasts them")
    return batch_matmul(xp, x, y, adj_x=adj_x, adj_y=adj_y)


@kernel("BatchMatMulV3")
def batch_matmul_as(
    xp: Namespace, x: Array, y: Array, *, adj_x: bool, adj_y: bool, Tout: np.dtype[Any]
) -> Any:
    x, y = x.astype(Tout, copy=False), y.astype(Tout, copy=False)
    return batch_matmul(xp, x, y, adj_x=adj_x, adj_y=adj_y)


@kernel("MatrixBandPart", "BatchMatrixBandPart")
def matrix_band_part(xp: Namespace, value: Array, num_lower: Array, num_upper: Array) -> Any:
    require_rank(value, "input", 2)
    rows, columns = value.shape[-2:]
    lower, upper = read_int(num_lower, "num_lower"), read_int(num_upper, "num_upper")
    if lower > rows or upper > columns:
        raise InvalidArgumentError(
            f"num_lower {lower} and num_upper {upper} can be at most {rows} and {columns}; "
            "a negative number keeps the whole triangle"
        )
    row, column = xp.arange(rows)[:, None], xp.arange(columns)
    first, last = row - (rows if lower < 0 else lower), row + (columns if upper < 0 else upper)
    return xp.where((first <= column) & (column <= last), value, zeros(xp, (), value.dtype))


@lru_cache(maxsize=1024)
def parse_einsum(equation: str, ranks: tuple[int, ...]) -> tuple[tuple[str, ...], str]:
    """Each input's labels and the output's, one for each dimension.

    An ellipsis becomes labels that the equation does not use, aligned at the right. Only those
    labels broadcast.
    """
    left, arrow, output = equation.partition("->")
    terms = left.split(",")
    if not arrow or "->" in output or len(terms) > 2:
        raise InvalidArgumentError(f"{equation!r} must have one or two inputs, and one '->'")
    if len(terms) != len(ranks):
        raise InvalidArgumentError(f"{equation!r} takes {len(terms)} inputs, not {len(ranks)}")
    if any("." in term.replace("...", "", 1) for term in (*terms, output)):
        raise InvalidArgumentError(f"{equation!r} has a '.' outside a term's one ellipsis")
    hidden = []
    for term, rank in zip(terms, ranks, strict=True):
        unnamed = rank - len(term.replace("...", ""))
        if unnamed < 0 or (unnamed and "..." not in term):
            raise InvalidArgumentError(f"{term!r} in {equation!r} does not fit rank {rank}")
        hidden.append(unnamed)
    spare = "".join(islice(_unused_labels(equation), max(hidden)))
    if spare and "..." not in output:
        raise InvalidArgumentError(f"the output of {equation!r} needs an ellipsis too")
    inputs = tuple(
        term.replace("...", spare[len(spare) - unnamed :])
        for term, unnamed in zip(terms, hidden, strict=True)
    )
    output = output.replace("...", spare)
    if unknown := set(output).difference(*inputs):
        raise InvalidArgumentError(f"no input of {equation!r} has the label {min(unknown)!r}")
    return inputs, output


def _unused_labels(equation: str) -> Iterator[str]:
    labels = chain(ascii_letters, map(chr, count(0x100)))
    return (label for label in labels if label not in equation)


@dataclass(frozen=True, slots=True)
class _Operand:
    """The steps that turn an input of Einsum into a stack of matrices."""

    diagonals: tuple[tuple[int, int], ...]
    summed: tuple[int, ...]
    order: tuple[int, ...]
    shape: Shape

    @classmethod
    def plan(cls, labels: str, wanted: str, shape: Shape) -> "_Operand":
        diagonals = []
        while label := next((each for each in labels if labels.count(each) > 1), None):
            first = labels.index(label)
            diagonals.append((first, labels.index(label, first + 1)))
            labels = labels.replace(label, "", 2) + label
        summed = tuple(axis for axis, each in enumerate(labels) if each not in wanted)
        kept = [each for each in labels if each in wanted]
        return cls(tuple(diagonals), summed, tuple(map(kept.index, wanted)), shape)

    def arrange(self, xp: Namespace, value: Array) -> Array:
        value = _widened(xp, value)
        for first, second in self.diagonals:
            value = value.diagonal(0, first, second)
        if self.summed:
            value = value.sum(self.summed, value.dtype)
        return value.transpose(self.order).reshape(self.shape)


@dataclass(frozen=True, slots=True)
class _Plan:
    """The operands' product, reshaped to `shape` and put in `order`, has each label once."""

    operands: tuple[_Operand, ...]
    shape: Shape
    order: tuple[int, ...]
    output: str


def _label_sizes(
    equation: str, inputs: tuple[str, ...], shapes: tuple[Shape, ...]
) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for label, size in zip(chain(*inputs), chain(*shapes), strict=True):
        known = sizes.setdefault(label, size)
        if known != size and (label in equation or 1 not in (known, size)):
            name = repr(label) if label in equation else "the ellipsis"
            raise InvalidArgumentError(f"{name} in {equation!r} has both size {known} and {size}")
        sizes[label] = size if known == 1 else known
    return sizes


@lru_cache(maxsize=1024)
def _plan_einsum(equation: str, shapes: tuple[Shape, ...]) -> _Plan:
    inputs, output = parse_einsum(equation, tuple(map(len, shapes)))
    sizes = _label_sizes(equation, inputs, shapes)
    distinct = result = "".join(dict.fromkeys(output))

    def shape_of(labels: str) -> Shape:
        return tuple(sizes[label] for label in labels)

    def operand(labels: str, batch: str, rows: str, columns: str) -> _Operand:
        shape = (*shape_of(batch), math.prod(shape_of(rows)), math.prod(shape_of(columns)))
        return _Operand.plan(labels, batch + rows + columns, shape)

    if len(inputs) == 1:
        operands: tuple[_Operand, ...] = (_Operand.plan(inputs[0], result, shape_of(result)),)
    else:
        # An axis that broadcasts is summed away, which leaves its label to the other input. Labels
        # keep the inputs' order, so that merging their axes seldom needs a copy.
        left, right = (
            dict.fromkeys(each for each, size in zip(*pair, strict=True) if size == sizes[each])
            for pair in zip(inputs, shapes, strict=True)
        )
        batch = "".join(each for each in distinct if each in left and each in right)
        inner = "".join(each for each in left if each in right and each not in output)
        rows = "".join(each for each in left if each not in right and each in output)
        columns = "".join(each for each in right if each not in left and each in output)
        operands = operand(inputs[0], batch, rows, inner), operand(inputs[1], batch, inner, columns)
        result = batch + rows + columns
    return _Plan(operands, shape_of(result), tuple(map(result.index, distinct)), output)


@kernel("Einsum")
def einsum(xp: Namespace, inputs: list[Array], *, equation: str) -> Any:
    plan = _plan_einsum(equation, tuple([value.shape for value in inputs]))
    result = plan.operands[0].arrange(xp, inputs[0])
    if len(inputs) == 2:
        result = _product(xp, result, plan.operands[1].arrange(xp, inputs[1]))
    result = result.reshape(plan.shape).transpose(plan.order).astype(inputs[0].dtype, copy=False)
    return result if result.ndim == len(plan.output) else _on_diagonals(xp, result, plan.output)


def _on_diagonals(xp: Namespace, value: Array, output: str) -> Any:
    """A label that the output repeats puts its values on a diagonal, among zeros."""
    axes = [list(dict.fromkeys(output)).index(label) for label in output]
    grid = np.indices(value.shape, sparse=True)
    scratch = zeros(xp, tuple(value.shape[axis] for axis in axes), value.dtype)
    return assign(xp, scratch, tuple(grid[axis] for axis in axes), value)
