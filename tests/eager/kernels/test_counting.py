"""Counts, sorted search, aliases, and updates of slices."""

import numpy as np
import pytest

from cluster import graph
from cluster.core import errors
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.eager.context import Context

REALS = (np.float32, np.float64, np.int32, np.int64)
ROWS = np.float32([[1, 9, 2], [3, 5, 5], [-7, 11, 0], [13, 17, -1]])


def test_dense_bincount(check_op):
    def call(draw):
        values, binary = draw.ints(draw.below(5, draw.shape(1, 2))), draw.flag()
        weights = draw.array(draw.choice([(0,), values.shape]), draw.choice(REALS))
        return [values, np.array(draw.size(), values.dtype), weights], {"binary_output": binary}

    def skip(inputs, attrs):
        return inputs[0].ndim == 0 or (inputs[0] < 0).any()

    check_op("DenseBincount", call, skip=skip)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("weights", [np.int64([]), ROWS[:, 0]])
def test_sparse_and_ragged_bincount(compare, binary, weights):
    values, size = np.int32([2, 2, 5, 0]), np.int32(3)
    places = np.int64([[0, 0], [0, 1], [2, 2], [2, 3]])
    for indices, shape in [(places, np.int64([4, 4])), (places[:, 1:], np.int64([4]))]:
        compare("SparseBincount", [indices, values, shape, size, weights], binary_output=binary)
    compare("RaggedBincount", [np.int64([0, 2, 2, 4]), values, size, weights], binary_output=binary)


def test_histogram(check_op):
    def call(draw):
        dtype = draw.choice(REALS)
        values = draw.array(dtype=dtype)
        if values.size and values.dtype.kind == "f":
            values.flat[0] = draw.choice([np.inf, -np.inf, np.nan, 0.1, 1e30])
        bounds = np.array([draw.randint(-4, 1), draw.randint(0, 4)], dtype)
        return [values, bounds, np.array(draw.randint(1, 7), np.int32)], {
            "dtype": draw.index_type()
        }

    check_op("HistogramFixedWidth", call)


@pytest.mark.parametrize("op", ["UniqueWithCounts", "UniqueV2", "UniqueWithCountsV2"])
def test_unique(check_op, op):
    def call(draw):
        dtype, has_axis = draw.choice([*REALS, bool, object]), op.endswith("V2")
        x = draw.array(draw.shape(1, 3) if has_axis else [draw.randint(0, 9)], dtype)
        if x.dtype.kind == "f":
            x.flat[::5] = draw.choice([np.nan, -0.0])
        axis = draw.randrange(-x.ndim, x.ndim)
        x = np.concatenate([x, np.flip(x, axis)], axis)
        axes = draw.ints([] if x.ndim == 1 and draw.flag() else [axis])
        return [x, axes][: 1 + has_axis], {"out_idx": draw.index_type()}

    check_op(op, call)


def with_nan(draw, x):
    if x.size and x.dtype.kind == "f" and draw.flag():
        x.flat[draw.randrange(x.size)] = np.nan
    return x


@pytest.mark.parametrize("op", ["LowerBound", "UpperBound"])
def test_bounds(check_op, op):
    def call(draw):
        dtype, batch = draw.choice([*REALS, np.float16]), draw.size()
        rows = with_nan(draw, np.sort(draw.array([batch, draw.randint(0, 9)], dtype)))
        values = with_nan(draw, draw.array([batch, draw.size()], dtype))
        return [rows, values], {"out_type": draw.index_type()}

    check_op(op, call, traced=(0, 1))


def test_bucketize(check_op, compare):
    def call(draw):
        edges = [draw.randint(-6, 6) / 2 for _ in range(draw.size())]
        x = with_nan(draw, draw.array(dtype=draw.choice(REALS)))
        return [x], {"boundaries": sorted(edges, reverse=draw.random() < 0.1)}

    check_op("Bucketize", call)
    compare("Bucketize", [np.int64([2**25 - 1, 2**25 - 2])], boundaries=[2.0**25])
    compare("Bucketize", [np.float64([0.1, 0.10000001])], boundaries=[0.1])


def test_boosted_trees_bucketize():
    """TensorFlow no longer has this kernel, which was a lower bound kept within the boundaries."""
    values = np.float32([-1, 0, 0.5, 1, 2, 3, np.nan])
    boundaries = [np.float32([0, 1, 1, 2]), np.float32([])]
    buckets = Context().execute("BoostedTreesBucketize", [[values] * 2, boundaries])
    assert [each.numpy().tolist() for each in buckets] == [[0, 0, 1, 1, 3, 3, 0], [0] * 7]


def test_nth_element(check_op):
    def call(draw):
        x = draw.array(draw.shape(1, 3), draw.choice([*draw.FLOATS, np.int32, np.uint8]))
        return [x, np.array(draw.below(x.shape[-1], ()), np.int32)], {"reverse": draw.flag()}

    check_op("NthElement", call, traced=(0, 1))


def test_segment_prod(check_op):
    def call(draw):
        data = draw.array(draw.shape(1, 2), draw.choice([*REALS, np.int8]))
        return [data, draw.ints(np.sort(draw.below(4, len(data))))], {}

    def skip(inputs, attrs):
        return inputs[1].ndim == 1 and (np.diff(inputs[1], prepend=0) < 0).any()

    check_op("SegmentProd", call, skip=skip)


@pytest.mark.parametrize(
    "op", ["TensorScatterSub", "TensorScatterMax", "TensorScatterMin", "ScatterNdNonAliasingAdd"]
)
def test_scatter(check_op, op):
    def call(draw):
        x, count = draw.array(draw.shape(1, 3), draw.choice(REALS)), draw.size()
        depth = draw.randint(1, x.ndim)
        indices = draw.ints(draw.below(x.shape[:depth], (count, depth)))
        updates = draw.array((count, *x.shape[depth:]), x.dtype)
        return [x, indices, updates], {"bad_indices_policy": draw.choice(["", "IGNORE"])}

    def skip(inputs, attrs):
        return inputs[1].ndim < 2 or not all(each.size for each in inputs)

    check_op(op, call, traced=(0, 1, 2), skip=skip)


@pytest.mark.parametrize("name", ["Add", "Sub", "Update", "Max", "Min"])
def test_scatter_into_a_variable(name):
    tf = pytest.importorskip("tensorflow")
    indices, updates = np.int32([[3, 1], [0, 0], [3, 1]]), np.float32([20, -2, 4])
    theirs, context = tf.Variable(ROWS), Context()
    getattr(theirs, f"scatter_nd_{name.lower()}")(indices, updates)
    [ours] = context.execute("VarHandleOp", [], {"dtype": "float32", "shape": ROWS.shape})
    context.execute("AssignVariableOp", [ours, ROWS])
    context.execute(f"ResourceScatterNd{name}", [ours, indices, updates])
    with pytest.raises(errors.InvalidArgumentError, match="indices"):
        context.execute(f"ResourceScatterNd{name}", [ours, indices + 1, updates])
    [found] = context.execute(
        "ResourceGatherNd", [ours, [[0], [1], [2], [3]]], {"dtype": "float32"}
    )
    np.testing.assert_array_equal(found.numpy(), theirs.numpy(), strict=True)


def test_scatter_into_a_ref_variable():
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default() as built, tf.compat.v1.Session() as session:
        variable = tf.compat.v1.Variable(ROWS, use_resource=False, name="v")
        scattered = tf.compat.v1.scatter_nd_sub(variable, [[3, 1], [3, 1]], [2.0, 5.0])
        session.run(variable.initializer)
        expected = session.run(scattered)
    g = graph.Graph(GraphDef.FromString(built.as_graph_def().SerializeToString()))
    for each in (g, graph.upgrade(g)):
        with graph.Session(each) as session:
            session.run(["v/Assign"], {})
            np.testing.assert_array_equal(session.run(scattered.name), expected, strict=True)


IMAGES = np.arange(32, dtype=np.float32).reshape(4, 2, 2, 2)
CALLS = [
    ("DeepCopy", [ROWS], {}),
    ("GuaranteeConst", [ROWS], {}),
    ("DebugGradientIdentity", [ROWS], {}),
    ("CheckNumericsV2", [ROWS], {"message": "m"}),
    ("CheckNumericsV2", [np.float32([np.inf])], {"message": "m"}),
    ("Empty", [np.int32([2, 0, 3])], {"dtype": np.float16}),
    ("Empty", [np.int32([2, 3])], {"dtype": np.int64, "init": True}),
    ("ParallelDynamicStitch", [[np.int32([2, 0]), np.int32(1)], [ROWS[:2], ROWS[3]]], {}),
    *(("ToBool", [x], {}) for x in (ROWS * 0, ROWS[:0], ROWS[0, 0], np.array(b"", object))),
    *(("Reverse", [ROWS, np.array(dims)], {}) for dims in ([True, False], [False] * 2, [True])),
    *(("BiasAddV1", [ROWS, bias], {}) for bias in (ROWS[0], ROWS[0, :1])),
    ("SpaceToBatch", [IMAGES, np.int32([[1, 1], [0, 2]])], {"block_size": 2}),
    ("BatchToSpace", [IMAGES, np.int32([[1, 0], [0, 2]])], {"block_size": 2}),
    *(("UnravelIndex", [np.int32(i), np.int32([2, 3])], {}) for i in (4, [0, 5], [6])),
    *(
        (f"Inplace{n}", [ROWS, np.int32([2, -1, 6]), ROWS[1:]], {})
        for n in ("Add", "Sub", "Update")
    ),
    ("InplaceAdd", [ROWS, np.int32([2]), ROWS], {}),
    *(
        ("TensorStridedSliceUpdate", [ROWS, *np.int32([[3], [0], [-2]]), value], {})
        for value in (ROWS[:2], ROWS[0], ROWS)
    ),
]


@pytest.mark.parametrize(("op", "inputs", "attrs"), CALLS, ids=[call[0] for call in CALLS])
def test_alias(compare, op, inputs, attrs):
    compare(op, inputs, **attrs)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "expected"),
    [
        ("AccumulateNV2", [[ROWS, ROWS, ROWS]], {"shape": ROWS.shape}, 3 * ROWS),
        ("ParallelConcat", [[ROWS[:1], ROWS[1:2]]], {"shape": (2, 3)}, ROWS[:2]),
        ("HostConst", [], {"value": ROWS, "dtype": "float32"}, ROWS),
    ],
)
def test_ops_that_tensorflow_runs_only_in_graphs(op, inputs, attrs, expected):
    found = Context().execute(op, inputs, attrs)[0].numpy()
    np.testing.assert_array_equal(found, expected, strict=True)
