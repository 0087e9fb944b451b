import numpy as np
import pytest


@pytest.mark.parametrize("op", ["Identity", "Snapshot", "StopGradient", "ZerosLike"])
def test_ops_of_one_tensor(check_op, op):
    check_op(op, lambda draw: ([draw.array()], {}))


def test_ones_like(check_op):
    check_op("OnesLike", lambda draw: ([draw.array(dtype=draw.choice(draw.NUMBERS))], {}))


def test_fill(check_op):
    check_op("Fill", lambda draw: ([draw.ints(draw.shape()), draw.array(())], {}), traced=[1])


def test_range(check_op):
    def call(draw):
        dtype = draw.choice([*draw.FLOATS, np.int32, np.int64])
        scale = draw.choice([1, 0.1, 0.37]) if dtype in draw.FLOATS else 1
        values = draw.randint(-30, 30), draw.randint(-30, 30), draw.randint(-3, 3)
        return [np.array(each * scale, dtype) for each in values], {}

    check_op("Range", call)


def test_one_hot(check_op):
    def call(draw):
        indices = draw.array(draw.shape(0, 3), draw.choice([np.uint8, np.int8, np.int32, np.int64]))
        on = draw.array(())
        inputs = [indices, np.array(draw.size(), np.int32), on, draw.array((), on.dtype)]
        return inputs, {"axis": draw.randint(-2, indices.ndim + 1)}

    check_op("OneHot", call, traced=[0, 2, 3])


def test_bitcast(check_op):
    def call(draw):
        value = draw.array(dtype=draw.choice(draw.NUMBERS))
        return [value], {"type": draw.choice([np.uint8, np.int16, np.int32, np.int64])}

    check_op("Bitcast", call)


def test_check_numerics(check_op):
    def call(draw):
        value = draw.array(dtype=draw.choice(draw.FLOATS))
        value.flat[-1:] = draw.choice([0, 1, np.nan, np.inf, -np.inf])
        return [value], {"message": "loss"}

    check_op("CheckNumerics", call)
