import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster import Context, errors
from cluster.core import boxes
from cluster.eager.kernels.random import STATELESS, sample_box

FLOATS = ["float16", "bfloat16", "float32", "float64"]
SHAPE = np.int32([7, 143])


def assert_same_stream(op, actual, expected):
    assert actual.dtype == expected.dtype
    if "Uniform" in op:
        np.testing.assert_array_equal(actual, expected)
    else:  # sines and logarithms differ in their last bits
        rtol = {"float16": 1e-3, "bfloat16": 1e-2, "float32": 1e-6, "float64": 1e-14}
        np.testing.assert_allclose(
            np.float64(actual), np.float64(expected), rtol[actual.dtype.name]
        )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", [op for op in STATELESS if not op.endswith("Int")])
def test_stateless_floats_are_tensorflows(op, dtype):
    for seed in (np.int32([-1, 7]), np.int64([1 << 40, -5])):
        [actual] = Context().execute(op, [SHAPE, seed], {"dtype": dtype})
        expected = getattr(tf.raw_ops, op)(shape=SHAPE, seed=seed, dtype=dtype)
        assert_same_stream(op, actual.numpy(), expected.numpy())


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_are_tensorflows(dtype):
    tf.random.set_seed(None)  # restarts TensorFlow's seeded ops
    context = Context()
    for low, high in (dtype([-3, 10]), dtype([np.iinfo(dtype).min, np.iinfo(dtype).max])):
        arguments, seed = {"shape": SHAPE, "minval": low, "maxval": high}, np.int32([1, 2])
        [actual] = context.execute("StatelessRandomUniformInt", [SHAPE, seed, low, high])
        expected = tf.raw_ops.StatelessRandomUniformInt(**arguments, seed=seed)
        np.testing.assert_array_equal(actual.numpy(), expected)
        [actual] = context.execute("RandomUniformInt", [SHAPE, low, high], {"seed": 3})
        np.testing.assert_array_equal(
            actual.numpy(), tf.raw_ops.RandomUniformInt(**arguments, seed=3)
        )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["RandomUniform", "RandomStandardNormal", "TruncatedNormal"])
def test_seeded_ops_advance_as_in_tensorflow(op, dtype):
    tf.random.set_seed(None)
    context, attrs = Context(), {"dtype": dtype, "seed": -4, "seed2": 9}
    for _ in range(3):
        expected = getattr(tf.raw_ops, op)(shape=SHAPE, **attrs)
        assert_same_stream(op, context.execute(op, [SHAPE], attrs)[0].numpy(), expected.numpy())


def test_unseeded_ops_differ():
    draws = [Context().execute("RandomUniform", [SHAPE], {"dtype": "float32"}) for _ in range(2)]
    assert (draws[0][0].numpy() != draws[1][0].numpy()).mean() > 0.99


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.sampled_from(list(STATELESS)),
    st.booleans(),
    st.lists(st.integers(0, 9), max_size=4),
    st.data(),
)
def test_a_box_is_a_part_of_the_whole(op, wide, shape, data):
    box = tuple(tuple(sorted(data.draw(st.integers(0, n)) for _ in range(2))) for n in shape)
    dtype = np.dtype(("i" if op.endswith("Int") else "f") + ("8" if wide else "4"))
    bounds = np.array([-5, 90], dtype) if op.endswith("Int") else ()
    whole = sample_box(op, shape, [1, 2], dtype, boxes.whole(shape), *bounds)
    part = sample_box(op, shape, [1, 2], dtype, box, *bounds)
    np.testing.assert_array_equal(part, whole[boxes.index(box)], strict=True)


def test_a_box_of_a_tensor_too_big_to_make():
    size = 1 << 24
    box = ((size - 3, size), (5, 1005))
    part = sample_box("StatelessTruncatedNormal", (size, size), [1, 2], np.float32, box)
    assert part.shape == (3, 1000)
    assert 0.8 < part.std() < 0.95


@pytest.mark.parametrize(
    ("shape", "seed", "high", "cause"),
    [
        ([-1], [1, 2], 5, "negative"),
        ([[1]], [1, 2], 5, "vector"),
        ([1], [1], 5, "seed"),
        ([1], [1, 2], 0, "less than"),
        ([1], [1, 2], [5], "scalar"),
    ],
)
def test_bad_inputs_name_their_cause(shape, seed, high, cause):
    inputs = [np.int32(each) for each in (shape, seed, 0, high)]
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        Context().execute("StatelessRandomUniformInt", inputs)
