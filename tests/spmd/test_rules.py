"""Each rule, on random meshes and shardings, against the same op on one device."""

import logging

import ml_dtypes
import numpy as np
import pytest

from cluster import Context, errors, start

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
MESHES = [
    {"hosts": 1, "devices_per_host": 4, "mesh": {"a": 4, "b": 1}},
    {"hosts": 2, "devices_per_host": 2, "mesh": {"a": 2, "b": 2}},
    {"hosts": 3, "devices_per_host": 2, "mesh": {"a": 2, "b": 3}},  # hosts straddle an axis
    {"hosts": 6, "devices_per_host": 1, "mesh": {"a": 3, "b": 2}},
]


def f(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def n(high, *shape):
    return RNG.integers(0, high, shape).astype(np.int32)


def edgy(*shape):
    return RNG.choice(np.float32([0, -0.0, 1, 1, -np.inf, np.inf, np.nan]), shape)


HALF = ml_dtypes.bfloat16
CONV = {"strides": [1, 2, 1, 1], "padding": "SAME"}
POOL = {"ksize": [1, 2, 2, 1], "strides": [1, 1, 1, 1], "padding": "VALID"}
IMAGE = f(3, 4, 4, 2)
# Arrays are sharded at random; Python values stay on the host.
CASES = [
    ("AddV2", [f(5, 1, 3), f(4, 1)], {}),
    ("SelectV2", [f(5, 1) > 0, f(5, 3), f()], {}),
    ("AddN", [f(5, 2), f(5, 2), f(5, 2)], {}),
    ("Cast", [f(5, 0)], {"DstT": "int32"}),
    ("BiasAdd", [f(3, 5, 2), f(5)], {"data_format": "NCHW"}),
    ("BiasAddGrad", [f(3, 5, 2)], {}),
    ("MatMul", [f(5, 3), f(2, 5)], {"transpose_a": True, "transpose_b": True}),
    ("MatMul", [f(3, 50, dtype=HALF), f(50, 2, dtype=HALF)], {}),
    ("MatMul", [f(3, 0), f(0, 2)], {}),
    ("BatchMatMulV2", [f(3, 1, 2, 5), f(4, 5, 3)], {}),
    ("Einsum", [f(3, 2, 5), f(3, 2, 4)], {"equation": "btd,btf->df"}),
    ("Einsum", [f(1, 2, 5), f(3, 5)], {"equation": "...td,...d->...t"}),
    ("Sum", [f(5, 3, 200), [0, -2]], {}),
    ("Sum", [np.ones((700, 2), HALF), 0], {}),
    ("Prod", [n(4, 5, 3), 0], {"keep_dims": True}),
    ("Max", [-abs(f(1, 5)), [0, 1]], {}),
    ("Max", [edgy(5, 7), 1], {}),
    ("Min", [n(9, 2, 3) + 1, 0], {}),
    ("Mean", [f(5, 7), 0], {}),
    ("Mean", [n(100, 5, 7).astype(np.int8) - 60, [0, 1]], {}),
    ("All", [f(2, 7) > -1, 0], {}),
    ("Any", [f(2, 7) > 1, 0], {}),
    ("ArgMax", [edgy(40, 5), 1], {}),
    ("ArgMin", [n(2, 2, 9), 0], {"output_type": "int32"}),
    ("Cumsum", [f(5, 3), 0], {"reverse": True}),
    ("Reshape", [f(5, 3, 2), [-1, 2]], {}),
    ("Reshape", [f(30, 1), [1, 5, 6]], {}),
    ("Reshape", [f(4, 6), [3, 8]], {}),
    ("Reshape", [f(1, 1), []], {}),
    ("Reshape", [f(0, 3), [3, 0, 2]], {}),
    ("ExpandDims", [f(5, 2), 1], {}),
    ("Squeeze", [f(1, 5, 1)], {}),
    ("Shape", [f(5, 2)], {}),
    ("Transpose", [f(5, 2, 3), [2, 0, 1]], {}),
    ("BroadcastTo", [f(5, 1), [2, 5, 3]], {}),
    ("Tile", [f(5, 2), [1, 3]], {}),
    ("Pack", [f(5, 2), f(5, 2)], {"axis": 1}),
    ("Unpack", [f(5, 3)], {"axis": 1, "num": 3}),
    ("ConcatV2", [f(5, 3), f(0, 3), f(2, 3), 0], {}),
    ("ConcatV2", [n(9, 3, 2).astype("S"), n(9, 3, 1).astype("S"), -1], {}),
    ("Split", [1, f(5, 6)], {"num_split": 3}),
    ("SplitV", [f(7, 2), [1, -1, 0], 0], {"num_split": 3}),
    ("Slice", [f(7, 5), [2, 1], [4, -1]], {}),
    ("StridedSlice", [f(9, 5), [8, 1], [0, 5], [-3, 2]], {}),
    (
        "StridedSlice",
        [f(4, 5), [0, 3], [0, 4], [1, 1]],
        {"new_axis_mask": 1, "shrink_axis_mask": 2},
    ),
    ("StridedSliceGrad", [[9, 5], [8, 1], [0, 5], [-3, 2], f(3, 2)], {}),
    ("StridedSliceGrad", [[4, 5], [2], [3], [1], f(5)], {"shrink_axis_mask": 1}),
    ("PadV2", [f(5, 2), [[3, 1], [0, 2]], 7.0], {}),
    ("GatherV2", [edgy(5, 3), n(5, 4, 2), 0], {}),
    ("GatherV2", [f(3, 2, 5, 2), n(5, 3, 4), 2], {"batch_dims": 1}),
    ("GatherV2", [f(5, 2) > 0, n(5), 0], {}),
    ("UnsortedSegmentSum", [f(5, 3, 2), n(5, 5, 3) - 1, 4], {}),
    ("OneHot", [n(6, 5, 2) - 1, 4, 2.0, -1.0], {"axis": 1}),
    ("MatrixBandPart", [f(3, 4, 4), -1, 0], {}),
    ("Softmax", [f(3, 5) * 50], {}),
    ("LogSoftmax", [np.float32([[0, -np.inf, -np.inf], [1, 2, 3]])], {}),
    ("SoftmaxCrossEntropyWithLogits", [f(3, 5), abs(f(3, 5))], {}),
    ("SparseSoftmaxCrossEntropyWithLogits", [f(3, 5), n(5, 3)], {}),
    ("Conv2D", [f(3, 4, 4, 12), f(3, 2, 12, 12)], CONV),
    ("Conv2D", [f(1, 4, 4, 4), f(3, 2, 2, 2)], CONV),
    ("Conv2DBackpropInput", [[3, 4, 4, 12], f(3, 2, 12, 12), f(3, 2, 4, 12)], CONV),
    ("Conv2DBackpropFilter", [f(3, 4, 4, 12), [3, 2, 12, 2], f(3, 2, 4, 2)], CONV),
    ("MaxPool", [IMAGE], POOL),
    ("MaxPoolGrad", [IMAGE, f(3, 3, 3, 2), f(3, 3, 3, 2)], POOL),
    ("AvgPoolGrad", [[3, 4, 4, 2], f(3, 3, 3, 2)], POOL),
    ("StatelessRandomNormal", [[5, 3], [1, 2]], {}),
    ("StatelessRandomUniformInt", [[5, 3], [1, 2], 0, 9], {}),
    ("Fill", [[5, 3], 2.0], {}),
    ("TopKV2", [f(3, 5), 2], {}),
]
EXACT = ("GatherV2", "StatelessRandomNormal")


@pytest.fixture(scope="module", params=MESHES, ids=lambda keys: f"{keys['hosts']}-hosts")
def job(request):
    with start({**request.param, "hang_timeout": 20}, in_process=True) as started:
        yield started


@pytest.mark.parametrize(("name", "inputs", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_gives_what_one_device_gives(job, random_sharding, name, inputs, attrs):
    expected = [tensor.numpy() for tensor in Context().execute(name, inputs, attrs)]

    def run(worker, mesh, shardings, change):
        given = [
            worker.distribute(change(x), sharding) if hasattr(x, "ndim") else x
            for x, sharding in zip(inputs, shardings, strict=True)
        ]
        return worker.context.execute(name, given, attrs, mesh.name)

    def program(worker):
        mesh, rng = worker.context.find_custom_device("MESH:0"), np.random.default_rng(1)
        for turn in range(6):
            shardings = [random_sharding(rng, getattr(x, "ndim", 0)) for x in inputs]
            shape = expected[0].shape if turn % 2 else (99,)
            with mesh.wanting(shape, random_sharding(rng, len(shape))):
                if turn < 2:  # leaves a plan that was made for other values
                    run(worker, mesh, shardings, np.flip)
                outputs = run(worker, mesh, shardings, np.asarray)
            for output, want in zip(outputs, expected, strict=True):
                got, shards = output.numpy(), output.payload
                for block, array in shards.blocks.items():
                    assert array.shape == tuple(stop - start for start, stop in shards.box(block))
                assert (got.shape, got.dtype, output.dtype) == (want.shape, want.dtype, want.dtype)
                if want.dtype == np.float32 and name not in EXACT:
                    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
                else:
                    assert repr(got.tolist()) == repr(want.tolist())

    job.run(program)


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("AddV2", [f(7), f(8)], r"\(7,\), \(8,\) do not broadcast"),
        ("MatMul", [f(2, 7), f(8, 2)], r"\(2, 7\), \(8, 2\) do not fit"),
        ("GatherV2", [f(5, 2), [5], 0], r"5 is not in \[0, 5\)"),
        ("Sum", [f(5), 1], "no axis 1"),
        ("ConcatV2", [f(5, 2), f(6, 2), 1], "may differ only along axis 1"),
    ],
)
def test_a_mistake_that_blocks_would_hide_is_refused_on_every_host(job, name, inputs, message):
    def program(worker):
        given = [worker.distribute(x, ("a",)) if hasattr(x, "ndim") else x for x in inputs]
        with pytest.raises(errors.InvalidArgumentError, match=f"{name}.*{message}"):
            worker.context.execute(name, given)

    job.run(program)


def test_an_op_with_no_rule_says_so_once(thread_job, caplog):
    values = f(4, 3)

    def program(worker):
        x = worker.distribute(values, ("x",))
        for _ in range(3):
            worker.context.execute("ReverseV2", [x, [0]])
            worker.context.execute("Exp", [x])

    with caplog.at_level(logging.WARNING):
        thread_job(hosts=2).run(program)
    [said] = caplog.messages
    assert said.startswith("ReverseV2 has no sharding rule, so it gathers float32[4, 3]")
    assert __file__ in said


def test_an_unseeded_random_op_gives_every_host_one_tensor(thread_job):
    def program(worker):
        [x] = worker.context.execute("RandomUniform", [[5]], {"dtype": "float32"}, "MESH:0")
        return x.numpy().tolist()

    first, *others = thread_job(hosts=3).run(program)
    assert others == [first] * 2


def test_replicas_on_one_host_share_their_work(thread_job):
    def program(worker):
        x = worker.distribute(f(4, 4), ("a",))
        [y] = worker.context.execute("MatMul", [x, f(4, 4)])
        return len(y.payload.blocks)

    assert thread_job(devices_per_host=8, mesh={"a": 2, "b": 4}).run(program) == [2]
