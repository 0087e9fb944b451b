import numpy as np


def test_where(check_op):
    check_op("Where", lambda draw: ([draw.array(dtype=draw.choice([*draw.NUMBERS, bool]))], {}))


def test_unique(check_op):
    def call(draw):
        x = draw.array([draw.randint(0, 30)])
        if x.dtype in draw.FLOATS:
            # Whether TensorFlow merges a 16-bit -0.0 with 0.0 depends on its hash table.
            x[::4] = draw.choice([np.nan, np.inf, -0.0 if x.itemsize > 2 else 0.0])
        return [x], {"out_idx": draw.index_type()}

    check_op("Unique", call)


def test_invert_permutation(check_op):
    def call(draw):
        size = draw.size()
        return [draw.ints(draw.sample(range(size), size))], {}

    check_op("InvertPermutation", call)


def test_dynamic_partition(check_op):
    def call(draw):
        data, count = draw.array(), draw.randint(1, 3)
        owners = np.asarray(draw.below(count, data.shape[: draw.randint(0, 2)]), np.int32)
        return [data, owners], {"num_partitions": count}

    check_op("DynamicPartition", call)


def test_dynamic_stitch(check_op):
    def call(draw):
        row, dtype = draw.shape(0, 2), draw.choice(draw.ANY)
        shapes = [draw.shape(0, 2) for _ in range(draw.randint(1, 3))]
        indices = [np.asarray(draw.below(3, shape), np.int32) for shape in shapes]
        return [indices, [draw.array(shape + row, dtype) for shape in shapes]], {}

    def leaves_a_row_unset(inputs, attrs):
        named = {index for each in inputs[0] for index in each.flat}
        return not named.issuperset(range(max(named, default=0)))

    check_op("DynamicStitch", call, skip=leaves_a_row_unset)
