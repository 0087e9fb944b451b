import numpy as np


def joinable(draw):
    shape, dtype = list(draw.shape()), draw.choice(draw.ANY)
    axis, values = draw.axis(len(shape)), []
    for _ in range(draw.randint(2, 3)):
        if shape:
            shape[axis] = draw.size()
        values.append(draw.array(shape, dtype))
    return np.array(axis, np.int32), values


def test_concat(check_op):
    check_op("Concat", lambda draw: ([*joinable(draw)], {}), traced=[1])


def test_concat_v2(check_op):
    check_op("ConcatV2", lambda draw: ([*reversed(joinable(draw))], {}))


def test_concat_offset(check_op):
    def call(draw):
        (axis, values), dtype = joinable(draw), draw.index_type()
        return [axis, [np.array(value.shape, dtype) for value in values]], {}

    check_op("ConcatOffset", call)


def test_pack(check_op):
    def call(draw):
        first = draw.array()
        rest = [draw.array(first.shape, first.dtype) for _ in range(draw.randint(0, 2))]
        return [[first, *rest]], {"axis": draw.axis(3)}

    check_op("Pack", call)


def test_unpack(check_op):
    def call(draw):
        value = draw.array(draw.shape(1))
        axis = draw.axis(value.ndim)
        return [value], {"axis": axis, "num": value.shape[axis] or 1}

    check_op("Unpack", call)


def test_split(check_op):
    def call(draw):
        return [np.array(draw.axis(2), np.int32), draw.array()], {"num_split": draw.randint(1, 3)}

    check_op("Split", call, traced=[1])


def test_split_v(check_op):
    def call(draw):
        sizes, shape = list(draw.shape(1, 3)), list(draw.shape(1))
        axis = draw.axis(len(shape))
        shape[axis] = sum(sizes)
        if draw.flag():
            sizes[draw.axis(len(sizes))] = -1
        inputs = [draw.array(shape), draw.ints(sizes), np.array(axis, np.int32)]
        return inputs, {"num_split": len(sizes)}

    check_op("SplitV", call)
