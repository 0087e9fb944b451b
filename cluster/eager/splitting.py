"""Large ops, cut into pieces for the intra-op pool. No bit of the result changes."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import Error
from cluster.eager.call import Call, Runner
from cluster.eager.pool import Pool

MIN_ELEMENTS = 1 << 20
# A piece stays in the cache, and is a multiple of any vector's width, so that an element meets the
# same machine instructions as in the whole array.
_PIECE = 1 << 17

# Each element of the one output depends only on the elements at its place, after broadcasting.
ELEMENTWISE = frozenset(
    """
    Abs Acos Acosh Add AddV2 Asin Asinh Atan Atan2 Atanh Cast Ceil Cos Cosh Div DivNoNan Elu Equal
    Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Inv IsFinite IsInf IsNan
    LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan
    Neg NotEqual Pow RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Square SquaredDifference Sub Tan Tanh
    """.split()  # noqa: SIM905
)
# The same, for inputs of one shape only: these refuse to broadcast.
SAME_SHAPE = frozenset(
    """
    EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad
    SoftplusGrad SqrtGrad TanhGrad
    """.split()  # noqa: SIM905
)
# Each image of the output depends only on that image of the first input.
BY_IMAGE = frozenset({"AvgPool", "DepthwiseConv2dNative", "MaxPool", "MaxPoolV2"})

# One pass over memory is all that these take, so copying the pieces pays only far beyond the cache.
_CHEAP = frozenset(
    """
    Abs Add AddV2 Cast Ceil Div Equal Floor Greater GreaterEqual IsFinite IsInf IsNan Less LessEqual
    LogicalAnd LogicalNot LogicalOr Mul Neg NotEqual RealDiv Relu Square Sub
    """.split()  # noqa: SIM905
)


def min_elements(call: Call) -> int:
    return MIN_ELEMENTS * 8 if call.name in _CHEAP else MIN_ELEMENTS


def can_split(call: Call) -> bool:
    """Complex products are left whole: their rounding depends on the loop that NumPy picks."""
    dtypes = (*call.input_dtypes, *call.output_dtypes)
    return any(call.name in names for names in (ELEMENTWISE, SAME_SHAPE, BY_IMAGE)) and all(
        isinstance(dtype, np.dtype) and dtype.kind not in "Oc" for dtype in dtypes
    )


def run_split(call: Call, run: Runner, pool: Pool, inputs: Sequence[Any]) -> list[Any]:
    """The same outputs as `run(inputs)`, computed in pieces on the intra-op pool."""
    try:
        if call.name in BY_IMAGE:
            output = _by_image(call, run, pool, inputs)
        else:
            output = _in_pieces(call, run, pool, inputs)
    except (Error, ValueError, MemoryError):
        output = None  # the whole op words the error, with the shapes that the user knows
    return run(inputs) if output is None else [output]


def _by_image(call: Call, run: Runner, pool: Pool, inputs: Sequence[Any]) -> Array | None:
    images, *rest = inputs
    # With channels first, the pieces would be joined in another order of memory than the whole has.
    if call.attrs["data_format"] != "NHWC" or images.ndim != 4 or len(images) < 2:
        return None
    if call.name == "DepthwiseConv2dNative" and images.shape[-1] == 1:
        return None  # a plain convolution, and BLAS's rounding depends on the number of rows
    parts = np.array_split(images, min(len(images), pool.size))
    output = np.concatenate(pool.map(lambda part: run([part, *rest])[0], parts))
    output.setflags(write=False)
    return output


def _in_pieces(call: Call, run: Runner, pool: Pool, inputs: Sequence[Any]) -> Array | None:
    # NumPy lays out a result like its inputs, and the order of a later sum follows that.
    if not all(each.flags.c_contiguous for each in inputs):
        return None
    shape = np.broadcast_shapes(*(each.shape for each in inputs))
    size = math.prod(shape)
    if not size or (call.name in SAME_SHAPE and any(each.shape != shape for each in inputs)):
        return None
    dtype: Any = call.output_dtypes[0]
    output = np.empty(shape, dtype)
    rows: Array
    if all(each.size in (1, size) for each in inputs):
        rows, step = output.reshape(-1), _PIECE
        parts = [each.reshape(-1 if each.size > 1 else ()) for each in inputs]
    elif call.name == "Pow":  # NumPy takes a short cut for an exponent that a loop holds still
        return None
    else:
        rank = len(shape) - next(axis for axis, length in enumerate(shape) if length > 1)
        rows, parts = output.reshape(shape[-rank:]), [x.reshape(x.shape[-rank:]) for x in inputs]
        step = max(1, _PIECE // rows[0].size)
    is_cut = [part.ndim == rows.ndim and len(part) > 1 for part in parts]

    def fill(bounds: tuple[int, int]) -> None:
        at = slice(*bounds)
        [rows[at]] = run([x[at] if cut else x for x, cut in zip(parts, is_cut, strict=True)])

    starts = range(0, max(len(rows) - step, 0) + 1, step)
    pool.map(fill, list(pairwise([*starts, len(rows)])))
    output.setflags(write=False)
    return output
