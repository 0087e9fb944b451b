"""Sparse tensors, sets, crosses and ragged tensors."""

import numpy as np
import pytest

from cluster.core import errors
from cluster.eager.context import Context

REALS = (np.float32, np.float64, np.int32, np.int64)
NUMBERS = (*REALS, np.float16, np.complex64)


def longs(values):
    return np.array(values, np.int64)


def sparse(draw, dtype, shape=None, *, shuffled=False, least=1):
    shape = draw.shape(least, 3) if shape is None else shape
    indices = np.argwhere(draw.below(3, shape) > 0)
    if shuffled:
        indices = indices[draw.sample(range(len(indices)), len(indices))]
    return [indices, draw.array([len(indices)], dtype), longs(shape)]


def is_malformed(indices, values, shape):
    """TensorFlow checks such a tensor only in part, and may read past its end."""
    if values.ndim != 1 or shape.ndim != 1 or indices.shape != (len(values), len(shape)):
        return True
    outside = (shape < 0).any() or ((indices < 0) | (indices >= shape)).any()
    return outside or not len(shape) or len(np.unique(indices, axis=0)) < len(indices)


def malformed_at(*starts):
    return lambda inputs, attrs: any(is_malformed(*inputs[at : at + 3]) for at in starts)


def test_reorder(check_op):
    def call(draw):
        return sparse(draw, draw.choice([*REALS, object]), shuffled=True), {}

    check_op("SparseReorder", call, skip=malformed_at(0))


def test_concat(check_op):
    def call(draw):
        shape, dtype = list(draw.shape(1, 3)), draw.choice([*REALS, object])
        axis, parts = draw.randrange(-len(shape), len(shape)), []
        for _ in range(draw.randint(2, 3)):
            shape[axis] = draw.size()
            parts.append(sparse(draw, dtype, shape, shuffled=True))
        return list(map(list, zip(*parts, strict=True))), {"concat_dim": axis}

    check_op("SparseConcat", call, skip=lambda inputs, attrs: any(map(is_malformed, *inputs)))


def test_slice(check_op):
    def call(draw):
        parts = sparse(draw, draw.choice([*REALS, object]), shuffled=True)
        return [*parts, draw.below(3, parts[2].shape), draw.below(5, parts[2].shape)], {}

    def skip(inputs, attrs):
        return is_malformed(*inputs[:3]) or any((each < 0).any() for each in inputs[3:])

    check_op("SparseSlice", call, skip=skip)


def test_split(check_op):
    def call(draw):
        parts = sparse(draw, draw.choice([*REALS, object]), shuffled=True)
        return [longs(draw.axis(len(parts[2]))), *parts], {"num_split": draw.randint(1, 3)}

    check_op("SparseSplit", call, skip=malformed_at(1))


@pytest.mark.parametrize("op", ["SparseAdd", "SparseSparseMaximum", "SparseSparseMinimum"])
def test_two_sparse_operands(check_op, op):
    def call(draw):
        dtype, shape = draw.choice(REALS), draw.shape(1, 3)
        a, b = (sparse(draw, dtype, shape, shuffled=draw.random() < 0.2) for _ in range(2))
        return [*a, *b, *[np.array(draw.randint(0, 3), dtype)] * (op == "SparseAdd")], {}

    check_op(op, call, skip=malformed_at(0, 3))


@pytest.mark.parametrize(
    "op",
    ["SparseTensorDenseAdd", "SparseDenseCwiseAdd", "SparseDenseCwiseMul", "SparseDenseCwiseDiv"],
)
def test_sparse_with_dense(check_op, op):
    def call(draw):
        dtype, shape = draw.choice(REALS), draw.shape(1, 3)
        parts = sparse(draw, dtype, shape, shuffled=True)
        if "Cwise" in op:
            shape = [draw.choice([1, size]) for size in shape[draw.randint(0, len(shape)) :]]
        return [*parts, np.asarray(draw.array(shape, dtype) * 2 + 1, dtype)], {}

    def skip(inputs, attrs):
        return is_malformed(*inputs[:3]) or not (inputs[2].all() and inputs[3].all())

    check_op(op, call, skip=skip)


def test_matmul(check_op):
    def call(draw):
        dtype, (m, k, n) = draw.choice(NUMBERS), draw.shape(3, 3)
        a, b = draw.flag(), draw.flag()
        parts = sparse(draw, dtype, (k, m) if a else (m, k), shuffled=True)
        dense = draw.array((n, k) if b else (k, n), dtype)
        return [*parts, dense], {"adjoint_a": a, "adjoint_b": b}

    check_op("SparseTensorDenseMatMul", call, skip=malformed_at(0))


@pytest.mark.parametrize("name", ["Sum", "Max", "SumSparse", "MaxSparse"])
def test_reduce(check_op, name):
    def call(draw):
        parts = sparse(draw, draw.choice([*REALS, np.float16]), shuffled=True)
        rank = len(parts[2])
        axes = [a - rank * draw.flag() for a in draw.sample(range(rank), draw.randint(0, rank))]
        return [*parts, np.array(axes, np.int32)], {"keep_dims": draw.flag()}

    def skip(inputs, attrs):
        axes = inputs[3] % max(inputs[2].size, 1)
        return is_malformed(*inputs[:3]) or len(np.unique(axes)) < axes.size

    check_op(f"SparseReduce{name}", call, skip=skip)


def test_fill_empty_rows_grad(check_op):
    def call(draw):
        size = draw.randint(0, 6)
        places = longs(draw.sample(range(size), draw.randint(0, size)))
        return [places, draw.array([size], draw.choice(REALS))], {}

    check_op("SparseFillEmptyRowsGrad", call)


INDICES = longs([[1, 2], [0, 1], [1, 0], [3, 3]])
ROWS = np.float32([[1, 2], [3, 5], [-7, 11], [13, 17]])
PICKS, IDS = np.int32([3, 0, 3, 1, 3]), np.int32([0, 0, 0, 2, 2])
ROUNDED = [("SparseSoftmax", [INDICES, np.float32([1, 200, 3, -4]), longs([4, 4])])] + [
    (f"SparseSegment{name}{form}", [ROWS, PICKS, IDS, np.int32(5)])
    for name in ("Sum", "Mean", "SqrtN")
    for form in ("WithNumSegments", "Grad", "GradV2")
]


@pytest.mark.parametrize(("op", "inputs"), ROUNDED, ids=[op for op, _ in ROUNDED])
def test_ops_that_round(compare, op, inputs):
    compare(op, inputs, rtol=1e-6)


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        ("SparseReorder", [INDICES, ROWS[:, 0], longs([3, 4])], r"indices\[3, 0\] = 3"),
        ("SparseReorder", [INDICES, ROWS[0], longs([4, 4])], r"must have shape \(2, 2\)"),
        ("SparseSegmentSumWithNumSegments", [ROWS, PICKS, IDS, 2], "ids need 3"),
        ("SparseSegmentMeanGrad", [ROWS, PICKS, IDS, 3], "indices"),
        (
            "SparseCrossV2",
            [[INDICES], [longs(PICKS[1:])], [longs([4, 4])], [], ""],
            "SparseReorder",
        ),
        ("RaggedTensorToSparse", [[longs([0, 3, 2, 4])], ROWS], "must rise from 0 to 4"),
    ],
)
def test_malformed_tensors_are_refused(op, inputs, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        Context().execute(op, inputs)


@pytest.mark.parametrize("kinds", ["DenseToDense", "DenseToSparse", "SparseToSparse"])
def test_set_operations(check_op, kinds):
    def call(draw):
        dtype, groups, inputs = draw.choice([np.int8, np.int64, object]), draw.shape(1, 2), []
        for kind in kinds.split("To"):
            shape = (*groups, draw.size())
            inputs += [draw.array(shape, dtype)] if kind == "Dense" else sparse(draw, dtype, shape)
        return inputs, {"set_operation": draw.choice(["a-b", "b-a", "intersection", "union"])}

    starts = {"DenseToDense": (), "DenseToSparse": (1,), "SparseToSparse": (0, 3)}[kinds]
    check_op(f"{kinds}SetOperation", call, skip=malformed_at(*starts))


def test_set_size(check_op):
    def call(draw):
        return sparse(draw, draw.choice([np.int32, object]), least=2), {}

    check_op("SetSize", call, skip=malformed_at(0))


WORDS = np.array([b"a", b"", b"a word of more than sixteen bytes", b"\xff"], object)
NUMBERED = longs([7, -3, 1 << 40, 0])
PLACES, SHAPE = longs([[0, 0], [0, 1], [2, 0], [2, 3]]), longs([3, 4])
COLUMNS = [
    [PLACES, PLACES],
    [WORDS, NUMBERED],
    [SHAPE, SHAPE],
    [WORDS[:3, None], np.tile(NUMBERED[1:, None], 2)],
]


@pytest.mark.parametrize(("dtype", "buckets"), [(object, 0), (np.int64, 0), (np.int64, 1000)])
def test_crosses(compare, dtype, buckets):
    attrs = {"hashed_output": dtype is not object, "num_buckets": buckets, "hash_key": 956888297470}
    as_text = [COLUMNS[0], [WORDS, WORDS[::-1]], COLUMNS[2], COLUMNS[3][:1]]
    compare(
        "SparseCross",
        as_text if dtype is object else COLUMNS,
        **attrs,
        out_type=dtype,
        internal_type=dtype,
    )
    inputs = [[NUMBERED, WORDS], [np.int32([0, 1, 1, 4]), np.int32([0, 2, 3, 4])], *COLUMNS]
    types = {"out_values_type": dtype, "out_row_splits_type": np.int32}
    compare("RaggedCross", inputs, **attrs, **types, input_order="SRDDRS")


def test_crosses_with_options_as_inputs(compare):
    compare("SparseCrossV2", [*COLUMNS, np.array(b"+", object)])
    compare("SparseCrossHashed", [*COLUMNS, longs(0), False, longs([5, -6])])
    # TensorFlow crashes on the strong hash of a dense integer.
    compare("SparseCrossHashed", [*COLUMNS[:3], COLUMNS[3][:1], longs(99), True, longs([5, -6])])


def ragged(draw, dtype=None):
    count, splits, index_type = draw.size(), [], draw.index_type()
    for _ in range(draw.randint(1, 3)):
        splits.append(np.array([0, *draw.below(4, count).cumsum()], index_type))
        count = splits[-1][-1]
    return splits, draw.array((count, *draw.shape(0, 1)), dtype or draw.choice([*REALS, object]))


def is_torn(splits, values):
    """TensorFlow lets some such partitions pass, and gives what they happen to point at."""
    if not values.ndim or any(each.ndim != 1 or not each.size for each in splits):
        return True
    ends = [*(len(each) - 1 for each in splits[1:]), len(values)]
    pairs = zip(splits, ends, strict=True)
    return any(each[0] or each[-1] != end or (np.diff(each) < 0).any() for each, end in pairs)


def test_ragged_range(check_op):
    def call(draw):
        dtype, size = draw.choice(REALS), draw.size()
        bounds = [draw.array(draw.choice([(), (size,)]), dtype) for _ in range(3)]
        if np.dtype(dtype).kind == "f":
            bounds[2] = np.asarray(bounds[2] * 0.3, dtype)
        return bounds, {"Tsplits": draw.index_type()}

    check_op("RaggedRange", call)


def test_ragged_gather(check_op):
    def call(draw):
        splits, values = ragged(draw)
        indices = draw.ints(draw.below(len(splits[0]) - 1, draw.shape(0, 3)))
        return [splits, values, indices], {"OUTPUT_RAGGED_RANK": indices.ndim + len(splits) - 1}

    def skip(inputs, attrs):
        rank = inputs[2].ndim + len(inputs[0]) - 1
        return is_torn(*inputs[:2]) or rank != attrs["OUTPUT_RAGGED_RANK"]

    check_op("RaggedGather", call, skip=skip)


def test_ragged_to_sparse(check_op):
    def skip(inputs, attrs):
        return is_torn(*inputs)

    check_op("RaggedTensorToSparse", lambda draw: (list(ragged(draw)), {}), skip=skip)


def test_ragged_to_dense(check_op):
    made = []

    def call(draw):
        splits, values = ragged(draw)
        kinds = [draw.choice(["ROW_SPLITS", "VALUE_ROWIDS"]) for _ in splits]
        parts = [
            each if kind == "ROW_SPLITS" else np.repeat(np.arange(len(each) - 1), np.diff(each))
            for kind, each in zip(kinds, splits, strict=True)
        ]
        if kinds[0] == "VALUE_ROWIDS":
            kinds, parts = ["FIRST_DIM_SIZE", *kinds], [len(splits[0]) - 1, *parts]
        outer = [draw.choice([-1, draw.size()]) for _ in range(len(splits) + 1)]
        shape = draw.ints(draw.choice([-1, [*outer, *values.shape[1:]]]))
        default = draw.array(values.shape[draw.randint(1, 2) :], values.dtype)
        made[:] = [shape, values, default, [np.array(each, splits[0].dtype) for each in parts]]
        return list(made), {"row_partition_types": kinds}

    def is_spoiled(inputs, attrs):
        return any(each is not original for each, original in zip(inputs, made, strict=True))

    check_op("RaggedTensorToTensor", call, skip=is_spoiled)


def test_ragged_fill_empty_rows(compare):
    compare("RaggedFillEmptyRows", [longs([3, 0, 3, 1]), WORDS, longs(5), np.array(b"?", object)])
