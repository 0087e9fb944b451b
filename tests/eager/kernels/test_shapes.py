import numpy as np
import pytest

from cluster import Context, errors


@pytest.mark.parametrize("op", ["Shape", "Size"])
def test_shape_and_size(check_op, op):
    check_op(op, lambda draw: ([draw.array()], {"out_type": draw.index_type()}))


def test_a_size_past_int32_is_refused():
    context = Context()
    [huge] = context.execute("BroadcastTo", [1.0, [1 << 16, 1 << 16]])
    with pytest.raises(errors.InvalidArgumentError, match="int64"):
        context.execute("Size", [huge])


def test_rank(check_op):
    check_op("Rank", lambda draw: ([draw.array()], {}))


def test_shape_n(check_op):
    check_op("ShapeN", lambda draw: ([[draw.array(dtype=np.float32) for _ in range(2)]], {}))


def test_ensure_shape(check_op):
    def call(draw):
        value = draw.array()
        shape = [draw.choice([size, size, -1, 2]) for size in value.shape]
        return [value], {"shape": draw.choice([shape, shape, None])}

    check_op("EnsureShape", call)


def test_reshape(check_op):
    def call(draw):
        value = draw.array()
        shape = draw.sample([*value.shape, 1], value.ndim + 1)
        shape[: draw.randint(0, 2)] = [-1] * draw.flag()
        return [value, draw.ints(shape)], {}

    check_op("Reshape", call)


def test_expand_dims(check_op):
    check_op("ExpandDims", lambda draw: ([draw.array(), draw.ints(draw.axis(3))], {}))


def test_squeeze(check_op):
    def call(draw):
        return [draw.array()], {"squeeze_dims": [draw.axis(2) for _ in range(draw.randint(0, 2))]}

    check_op("Squeeze", call)


def test_transpose(check_op):
    def call(draw):
        value = draw.array()
        perm = draw.sample(range(value.ndim), value.ndim)
        return [value, draw.ints([axis - value.ndim * (draw.random() < 0.1) for axis in perm])], {}

    check_op("Transpose", call)


def test_tile(check_op):
    def call(draw):
        value = draw.array()
        return [value, draw.ints(draw.shape(value.ndim, value.ndim))], {}

    check_op("Tile", call)


def narrowed(draw, shape):
    return [draw.choice([size, 1]) for size in shape[draw.randint(0, 1) :]]


def test_broadcast_to(check_op):
    def call(draw):
        shape = draw.shape()
        return [draw.array(narrowed(draw, shape)), draw.ints(shape)], {}

    check_op("BroadcastTo", call)


@pytest.mark.parametrize("op", ["BroadcastArgs", "BroadcastGradientArgs"])
def test_broadcast_arguments(check_op, op):
    def call(draw):
        shape, dtype = draw.shape(), draw.index_type()
        return [np.array(narrowed(draw, shape), dtype) for _ in range(2)], {}

    check_op(op, call)
