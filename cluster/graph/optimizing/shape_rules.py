"""The shape that an op's first output has if the op succeeds. A size of -1 is unknown.

Shapes recorded in `_output_shapes` or in signatures may be wrong, so no rule reads them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeGuard

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import Error
from cluster.eager.call import Call
from cluster.graph.ir import Node


def ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


SAME_VALUE = ops(
    "Identity StopGradient PreventGradient Snapshot PlaceholderWithDefault EnsureShape "
    "CheckNumerics"
)
UNARY = ops(
    "Abs Acos Asin Atan Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor IsFinite IsInf IsNan LeakyRelu "
    "Log Log1p LogicalNot Neg OnesLike Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh "
    "Softplus Softsign Sqrt Square Tan Tanh ZerosLike"
)
_LIKE_FIRST = ops(
    "BiasAdd Cast Cumprod Cumsum Enter FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 "
    "LogSoftmax LRN MatrixBandPart Reciprocal ReverseV2 Softmax Switch"
)
_BROADCASTING = ops(
    "Add AddV2 Atan2 Div DivNoNan FloorDiv FloorMod Greater GreaterEqual Less LessEqual "
    "LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan Pow RealDiv SelectV2 "
    "SquaredDifference Sub TruncateDiv TruncateMod"
)
_MAX_RANK = 64


class _UnknownError(Exception):
    """Too little is known, or the op is going to fail."""


class Known(NamedTuple):
    """A tensor's shape and value, as far as they are known before a run."""

    shape: Shape | None
    value: Array | None

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise _UnknownError
        return self.shape

    @property
    def ints(self) -> list[int]:
        if self.value is None or self.value.size > 2 * _MAX_RANK:
            raise _UnknownError
        return [int(item) for item in self.value.flat]


ShapeRule: TypeAlias = Callable[..., Sequence[int] | None]


def infer_shape(node: Node, inputs: Iterable[Known]) -> Shape | None:
    rule = RULES.get(node.op)
    if rule is None:
        return None
    try:
        shape = rule(node, *inputs)
    except (_UnknownError, Error, ValueError, IndexError, TypeError, ArithmeticError):
        return None  # a malformed node is reported when it runs
    if shape is None or len(shape) > _MAX_RANK or min(shape, default=0) < -1:
        return None
    return tuple(shape)


def is_static(shape: Shape | None) -> TypeGuard[Shape]:
    return shape is not None and -1 not in shape


def _require(condition: bool) -> None:
    if not condition:
        raise _UnknownError


def _axis(axis: int, rank: int) -> int:
    return range(rank)[axis]


def _broadcast(*shapes: Shape) -> list[int]:
    rank, result = max(map(len, shapes)), []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        fixed = set(sizes) - {1, -1}
        _require(len(fixed) <= 1)
        result.append(fixed.pop() if fixed else min(sizes))
    return result


def _compare(node: Node, x: Known, y: Known) -> list[int]:
    _require(node.get("incompatible_shape_error"))  # otherwise a mismatch gives a scalar
    return _broadcast(x.dims, y.dims)


def _merge(node: Node, *inputs: Known) -> list[int]:
    columns = zip(*(each.dims for each in inputs), strict=True)
    return [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in columns]


def _given(shape: Known) -> list[int]:
    """The shape that a tensor spells out."""
    if shape.value is not None:
        return shape.ints
    (rank,) = shape.dims
    _require(0 <= rank <= _MAX_RANK)
    return [-1] * rank


def _reshape(node: Node, x: Known, shape: Known) -> list[int]:
    sizes = _given(shape)
    if shape.value is not None and sizes.count(-1) == 1 and is_static(x.shape) and 0 not in sizes:
        sizes[sizes.index(-1)] = math.prod(x.shape) // -math.prod(sizes)
    return sizes


def _transpose(node: Node, x: Known, perm: Known) -> list[int]:
    return [-1 if x.shape is None else x.shape[axis] for axis in perm.ints]


def _expand_dims(node: Node, x: Known, dim: Known) -> Shape:
    axis = _axis(dim.ints[0], len(x.dims) + 1)
    return (*x.dims[:axis], 1, *x.dims[axis:])


def _squeeze(node: Node, x: Known) -> list[int]:
    axes = {_axis(axis, len(x.dims)) for axis in node.get("squeeze_dims")}
    if axes:
        return [size for axis, size in enumerate(x.dims) if axis not in axes]
    _require(is_static(x.shape))
    return [size for size in x.dims if size != 1]


def _reduce(node: Node, x: Known, axes: Known) -> list[int]:
    gone = {_axis(axis, len(x.dims)) for axis in axes.ints}
    if node.get("keep_dims"):
        return [1 if axis in gone else size for axis, size in enumerate(x.dims)]
    return [size for axis, size in enumerate(x.dims) if axis not in gone]


def _without(shape: Shape, axis: int, *instead: int) -> Shape:
    axis = _axis(axis, len(shape))
    return (*shape[:axis], *instead, *shape[axis + 1 :])


def _matmul(node: Node, a: Known, b: Known) -> Shape:
    left, right = a.shape or (-1, -1), b.shape or (-1, -1)
    return left[1 if node.get("transpose_a") else 0], right[0 if node.get("transpose_b") else 1]


def _batch_matmul(node: Node, a: Known, b: Known) -> Shape:
    rows, columns = a.dims[-1 if node.get("adj_x") else -2], b.dims[-2 if node.get("adj_y") else -1]
    return (*_broadcast(a.dims[:-2], b.dims[:-2]), rows, columns)


def _pack(node: Node, *inputs: Known) -> Shape:
    shape = inputs[0].dims
    axis = _axis(node.get("axis"), len(shape) + 1)
    return (*shape[:axis], len(inputs), *shape[axis:])


def _concat(node: Node, *inputs: Known) -> Shape:
    *parts, axis = inputs
    _require(len({len(part.dims) for part in parts}) == 1)
    sizes = [part.dims[axis.ints[0]] for part in parts]
    return _without(parts[0].dims, axis.ints[0], -1 if -1 in sizes else sum(sizes))


def _split(node: Node, axis: Known, x: Known) -> Shape:
    return _without(x.dims, axis.ints[0], x.dims[axis.ints[0]] // node.get("num_split"))


def _tile(node: Node, x: Known, multiples: Known) -> list[int]:
    pairs = zip(x.dims, multiples.ints, strict=True)
    return [-1 if size < 0 else size * times for size, times in pairs]


def _pad(node: Node, x: Known, paddings: Known, *_: Known) -> list[int]:
    rows = zip(x.dims, paddings.ints[::2], paddings.ints[1::2], strict=True)
    return [-1 if size < 0 else size + before + after for size, before, after in rows]


def _slice(node: Node, x: Known, begin: Known, size: Known) -> list[int]:
    rows = zip(x.dims, begin.ints, size.ints, strict=True)
    return [length - start if count < 0 <= length else count for length, start, count in rows]


def _strided_slice(node: Node, x: Known, *bounds: Known) -> Shape:
    """The kernel slices a view, so it can be asked with one that takes no memory."""
    _require(is_static(x.shape) and all(each.value is not None for each in bounds))
    hollow = np.broadcast_to(np.False_, x.dims)
    call = Call(node.op, {**node.attrs(), "T": hollow.dtype})
    return tuple(call.run(np, [hollow, *(each.value for each in bounds)])[0].shape)


def _gather(node: Node, params: Known, indices: Known, axis: Known | None = None) -> Shape:
    _require(not node.get("batch_dims"))
    return _without(params.dims, 0 if axis is None else axis.ints[0], *indices.dims)


def _one_hot(node: Node, indices: Known, depth: Known, *_: Known) -> Shape:
    axis = _axis(node.get("axis"), len(indices.dims) + 1)
    return (*indices.dims[:axis], depth.ints[0], *indices.dims[axis:])


def _windowed(node: Node, x: Known, window: Sequence[int], channels: int) -> Shape:
    padding, strides = node.get("padding"), node.get("strides")[1:3]
    _require(node.get("data_format") == "NHWC" and padding in ("SAME", "VALID"))
    batch, *space, _ = x.shape or (-1,) * 4
    dilations, sizes = (node.get("dilations") or (1,) * 4)[1:3], []
    for length, size, stride, dilation in zip(space, window, strides, dilations, strict=True):
        room = length if padding == "SAME" else length - (size - 1) * dilation
        sizes.append(-(-room // stride) if min(length, size, room) > 0 else -1)
    return (batch, *sizes, channels)


def _depthwise(node: Node, x: Known, filters: Known) -> Shape:
    channels = math.prod(filters.dims[2:]) if is_static(filters.shape) else -1
    return _windowed(node, x, filters.dims[:2], channels)


def _pool(node: Node, x: Known) -> Shape:
    _require(node.get("ksize")[3] == 1)  # MaxPool can also pool over channels
    return _windowed(node, x, node.get("ksize")[1:3], x.dims[3])


def _rows(names: Iterable[str], rule: ShapeRule) -> dict[str, ShapeRule]:
    return dict.fromkeys(names, rule)


RULES: dict[str, ShapeRule] = {
    **_rows(SAME_VALUE | UNARY | _LIKE_FIRST | {"AddN"}, lambda node, x, *_: x.shape),
    **_rows(_BROADCASTING, lambda node, *inputs: _broadcast(*(each.dims for each in inputs))),
    **_rows(ops("Equal NotEqual"), _compare),
    **_rows(ops("All Any Max Mean Min Prod Sum"), _reduce),
    **_rows(ops("ArgMax ArgMin"), lambda node, x, axis: _without(x.dims, axis.ints[0])),
    **_rows(ops("BatchMatMul BatchMatMulV2 BatchMatMulV3"), _batch_matmul),
    **_rows(ops("Gather GatherV2"), _gather),
    **_rows(ops("MirrorPad Pad PadV2"), _pad),
    **_rows(ops("L2Loss Rank Size"), lambda node, x: ()),
    **_rows(
        ops(
            "Fill RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal "
            "StatelessRandomNormal StatelessRandomUniform StatelessRandomUniformInt "
            "StatelessTruncatedNormal StridedSliceGrad"
        ),
        lambda node, shape, *_: _given(shape),
    ),
    **_rows(ops("AvgPool MaxPool"), _pool),
    "BroadcastTo": lambda node, x, shape: _given(shape),
    "ConcatV2": _concat,
    "Conv2D": lambda node, x, filters: _windowed(node, x, filters.dims[:2], filters.dims[3]),
    "DepthwiseConv2dNative": _depthwise,
    "EnsureShape": lambda node, x: x.shape if is_static(x.shape) else node.get("shape") or x.shape,
    "ExpandDims": _expand_dims,
    "MatMul": _matmul,
    "Merge": _merge,
    "OneHot": _one_hot,
    "Pack": _pack,
    "Reshape": _reshape,
    "ScatterNd": lambda node, indices, updates, shape: _given(shape),
    "Select": lambda node, condition, x, y: x.shape,
    "Shape": lambda node, x: (-1 if x.shape is None else len(x.shape),),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": lambda node, x: _without(x.dims, node.get("axis")),
}
