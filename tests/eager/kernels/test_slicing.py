import numpy as np

from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.slicing import as_subscript, resolve_strided_slice

MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def test_slice(check_op):
    def call(draw):
        value, dtype = draw.array(), draw.index_type()
        begin = [draw.randint(0, size) // 2 for size in value.shape]
        size = [draw.randint(-1, size - at) for size, at in zip(value.shape, begin, strict=True)]
        return [value, np.array(begin, dtype), np.array(size, dtype)], {}

    check_op("Slice", call)


def random_slice(draw, rank):
    length, dtype = draw.randint(0, rank + 1), draw.index_type()
    pools = [range(-5, 6), range(-5, 6), [1, 1, 1, 2, 3, -1, -2]]
    masks = {name: draw.getrandbits(length + 1) & draw.getrandbits(length + 1) for name in MASKS}
    masks["ellipsis_mask"] = draw.choice([0, 1 << draw.randint(0, length), masks["ellipsis_mask"]])
    return [np.array(draw.choices(pool, k=length), dtype) for pool in pools], masks


def test_strided_slice(check_op):
    def call(draw):
        value = draw.array()
        bounds, masks = random_slice(draw, value.ndim)
        return [value, *bounds], masks

    check_op("StridedSlice", call)


def test_strided_slice_grad(check_op):
    def call(draw):
        shape = draw.shape()
        bounds, masks = random_slice(draw, len(shape))
        try:
            sliced = np.empty(shape)[as_subscript(resolve_strided_slice(shape, *bounds, **masks))]
        except InvalidArgumentError:
            sliced = np.empty(shape)
        dy = draw.array(sliced.shape, draw.choice(draw.NUMBERS))
        return [np.array(shape, bounds[0].dtype), *bounds, dy], masks

    check_op("StridedSliceGrad", call, traced=[4])


def test_a_resolved_index_covers_every_axis():
    masks = dict(zip(MASKS, [0b1000, 0b1000, 0b0100, 0b0010, 0b0001], strict=True))
    index = resolve_strided_slice((5, 6, 7), [-1, 0, 0, 0], [0] * 4, [1, 1, 1, -2], **masks)
    assert index == (4, None, range(6), range(6, -1, -2))


def test_reverse(check_op):
    def call(draw):
        value = draw.array()
        return [value, draw.ints([draw.axis(value.ndim) for _ in range(draw.randint(0, 2))])], {}

    check_op("ReverseV2", call)


def test_reverse_sequence(check_op):
    def call(draw):
        value = draw.array(draw.shape(2))
        seq, batch = draw.sample(range(value.ndim), 2)
        lengths = draw.ints(draw.below(value.shape[seq] + 1, value.shape[batch]))
        return [value, lengths], {"seq_dim": draw.choice([seq] * 6 + [-1, 0]), "batch_dim": batch}

    check_op("ReverseSequence", call, traced=[0, 1])
