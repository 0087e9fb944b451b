"""Matrix products, convolutions and pooling."""

import numpy as np

from cluster.core import boxes
from cluster.core.dtypes import Array, Shape
from cluster.eager.call import Runner
from cluster.eager.kernels.linalg import parse_einsum
from cluster.layout.labels import Label, Labels, Where
from cluster.layout.moves import even_ranges
from cluster.spmd.rules.elementwise import broadcast_labels
from cluster.spmd.rules.table import RuleResult, rule
from cluster.spmd.sharded_op import ShardedOp


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def matmul(op: ShardedOp) -> RuleResult:
    a, b = op.inputs
    if min(len(a.shape), len(b.shape)) < 2 or op.attrs.get("Tout", a.dtype) != a.dtype:
        return None
    if op.name in ("MatMul", "BatchMatMul") and a.shape[:-2] != b.shape[:-2]:
        return None
    flips = ("transpose_a", "transpose_b") if op.name == "MatMul" else ("adj_x", "adj_y")
    left, right = ("km" if op.attrs[flips[0]] else "mk"), ("nk" if op.attrs[flips[1]] else "kn")
    (batch_a, batch_b), batch = broadcast_labels([a.shape[:-2], b.shape[:-2]])
    return op.blockwise([(*batch_a, *left), (*batch_b, *right)], [(*batch, "m", "n")])


@rule("Einsum")
def einsum(op: ShardedOp) -> RuleResult:
    ranks = tuple(len(each.shape) for each in op.inputs)
    inputs, output = parse_einsum(op.attrs["equation"], ranks)
    if any(len(set(labels)) < len(labels) for labels in (*inputs, output)):
        return None  # a diagonal
    pairs = [
        list(zip(labels, each.shape, strict=True))
        for labels, each in zip(inputs, op.inputs, strict=True)
    ]
    wide = {label for pair in pairs for label, size in pair if size != 1}
    labelled = [
        tuple(None if size == 1 and label in wide else label for label, size in pair)
        for pair in pairs
    ]
    return op.blockwise(labelled, [tuple(output)])


def _image(op: ShardedOp, channel: Label | None) -> Labels:
    if op.attrs.get("data_format") == "NCHW":
        return ("batch", channel, None, None)
    return ("batch", None, None, channel)


def _convolution_labels(op: ShardedOp, image: Shape, weights: Shape) -> list[Labels]:
    """For the image, the filter and the output. Channels split unless grouped or too few."""
    depth = image[_image(op, "in").index("in")]
    sizes = op.device.mesh.axes.values()

    def channel(label: str, size: int) -> str | None:
        filled = all(start < stop for n in sizes for start, stop in even_ranges(size, n))
        return label if filled and depth == weights[2] and "Depthwise" not in op.name else None

    into, out = channel("in", weights[2]), channel("out", weights[3])
    return [_image(op, into), (None, None, into, out), _image(op, out)]


def _local_shape(shape: Shape, labels: Labels, where: Where) -> Array:
    box = tuple(where.get(label, (0, size)) for label, size in zip(labels, shape, strict=True))
    return np.array(boxes.shape_of(box), np.int32)


def _sizes(shape: Shape, labels: Labels) -> dict[Label, int]:
    return {label: size for label, size in zip(labels, shape, strict=True) if label is not None}


@rule("Conv2D DepthwiseConv2dNative")
def convolution(op: ShardedOp) -> RuleResult:
    x, weights = op.inputs
    if len(x.shape) != 4 or len(weights.shape) != 4:
        return None
    *inputs, output = _convolution_labels(op, x.shape, weights.shape)
    return op.blockwise(inputs, [output])


@rule("""
    Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput
    Conv2DBackpropFilter DepthwiseConv2dNativeBackpropFilter
""")
def convolution_gradient(op: ShardedOp) -> RuleResult:
    """Of the image and the filter, the one whose gradient is made comes as a shape."""
    made = 0 if op.name.endswith("Input") else 1
    shapes = [each.shape for each in op.inputs]
    shapes[made] = tuple(op.integers(made, 1))
    if any(len(shape) != 4 for shape in shapes):
        return None
    labels = _convolution_labels(op, shapes[0], shapes[1])

    def local(kernel: Runner, arrays: list[Array], where: Where) -> list[Array]:
        arrays[made] = _local_shape(shapes[made], labels[made], where)
        return kernel(arrays)

    inputs = [None if index == made else each for index, each in enumerate(labels)]
    return op.blockwise(inputs, [labels[made]], local, sizes=_sizes(shapes[made], labels[made]))


@rule("AvgPool MaxPool MaxPoolGrad")
def pooling(op: ShardedOp) -> RuleResult:
    labels = _image(op, None)
    return op.blockwise([labels] * len(op.inputs), [labels])


@rule("AvgPoolGrad")
def average_pooling_gradient(op: ShardedOp) -> RuleResult:
    shape, labels = tuple(op.integers(0, 1)), _image(op, None)
    if len(shape) != 4:
        return None
    return op.blockwise(
        [None, labels],
        [labels],
        lambda kernel, arrays, where: kernel([_local_shape(shape, labels, where), arrays[1]]),
        sizes=_sizes(shape, labels),
    )
