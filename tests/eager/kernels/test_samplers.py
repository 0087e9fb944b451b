"""The samplers beyond plain uniform and normal ones, against TensorFlow's streams."""

import inspect
import itertools

import numpy as np
import pytest
import tensorflow as tf

from cluster import Context, errors

FLOATS = ["float16", "float32", "float64"]
SEED, SEEDS = np.int32([-3, 7]), {"seed": 5, "seed2": -9}
PHILOX = np.int32(1)
# The low half of this counter wraps within the first few samples.
KEYED = np.uint64([2**63 + 5]), np.uint64([2**64 - 3, 2**32 + 1]), PHILOX
RTOL = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5, "float64": 1e-11}


def outcome(function, *arguments, **keywords):
    try:
        result = function(*arguments, **keywords)
    except (errors.Error, tf.errors.OpError) as error:
        return type(error).__name__
    return [np.asarray(each.numpy()) for each in tf.nest.flatten(result) if each is not None]


def assert_same(actual, expected):
    if isinstance(actual, str) or isinstance(expected, str):
        assert actual == expected
        return
    for a, b in zip(actual, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if rtol := RTOL.get(a.dtype.name):
            np.testing.assert_allclose(np.float64(a), np.float64(b), rtol, rtol / 10)
        else:
            np.testing.assert_array_equal(a, b)


def tensorflows(op, inputs, attrs):
    function = getattr(tf.raw_ops, op)
    named = dict(zip(inspect.signature(function).parameters, inputs, strict=False))
    return outcome(function, **named, **attrs)


@pytest.fixture
def check():
    """Runs a seeded op twice, so that its stream must also move as TensorFlow's does."""
    tf.random.set_seed(None)  # restarts TensorFlow's seeded ops
    context = Context()

    def compare(op, *inputs, **attrs):
        inputs = [np.int32(each) if isinstance(each, list | int) else each for each in inputs]
        for _ in range(1 + ("seed" in attrs)):
            expected = tensorflows(op, [*map(tf.constant, inputs)], attrs)
            assert_same(outcome(context.execute, op, inputs, attrs), expected)

    return compare


def test_keys_and_counters(check):
    check("StatelessRandomGetAlg")
    for seed in (SEED, np.int64([1 << 40, -5]), SEED[:1]):
        check("StatelessRandomGetKeyCounter", seed)
        check("StatelessRandomGetKeyCounterAlg", seed)
    key, counter, _ = KEYED
    for inputs in ((key, counter, 2), (key, counter, 3), (key, counter, 4), (key, key, 1)):
        check("StatelessRandomUniformV2", [3], *inputs)
    check("StatelessRandomUniformV2", [3], counter, counter, 1)


@pytest.mark.parametrize("shape", [[5, 7], [], [0, 2], [-1]])
def test_samples_from_a_key(check, shape):
    for op in ("RandomUniform", "RandomNormal", "TruncatedNormal"):
        for dtype in RTOL:
            check(f"Stateless{op}V2", shape, *KEYED, dtype=dtype)
    for dtype in ("int32", "int64", "uint32", "uint64"):
        check("StatelessRandomUniformFullIntV2", shape, *KEYED, dtype=dtype)
        check("StatelessRandomUniformFullInt", shape, SEED, dtype=dtype)
    for dtype, bounds in itertools.product(["int32", "int64"], [(-3, 10), (4, 4)]):
        check("StatelessRandomUniformIntV2", shape, *KEYED, *np.array(bounds, dtype))


def test_a_generators_variable_moves_as_in_tensorflow():
    state, context = np.int64([-700, 5, -2]), Context()
    variable, shape, alg = tf.Variable(state), np.int64([3, 3]), np.int64(1)
    [handle] = context.execute("VarHandleOp", [], {"dtype": "int64", "shape": [3]})
    context.execute("AssignVariableOp", [handle, state])
    for op, inputs, attrs in [
        ("StatefulUniform", [alg, shape], {"dtype": "float32"}),
        ("RngReadAndSkip", [PHILOX, np.uint64(9)], {}),
        ("RngSkip", [alg, np.int64(2**40)], {}),
        ("StatefulStandardNormalV2", [alg, shape], {"dtype": "float64"}),
        ("StatefulTruncatedNormal", [alg, shape], {"dtype": "float16"}),
        ("StatefulUniformFullInt", [alg, shape], {"dtype": "uint32"}),
        ("StatefulUniformInt", [alg, shape, np.int64(-4), np.int64(90)], {}),
        ("RngSkip", [np.int64(7), np.int64(1)], {}),
    ]:
        expected = tensorflows(op, [variable.handle, *map(tf.constant, inputs)], attrs)
        assert_same(outcome(context.execute, op, [handle, *inputs], attrs), expected)
        [after] = context.execute("ReadVariableOp", [handle], {"dtype": "int64"})
        np.testing.assert_array_equal(after.numpy(), variable.numpy(), op)


def test_nondeterministic_ints_differ():
    draws = [Context().execute("NonDeterministicInts", [np.int64([9])])[0] for _ in range(2)]
    assert (draws[0].numpy() != draws[1].numpy()).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_gamma(check, dtype):
    alpha = np.array([[0.05, 0.5, 1], [1.01, 4, 300]], dtype)
    for shape in ([200], [], [0]):
        check("RandomGamma", shape, alpha, **SEEDS)
        check("StatelessRandomGammaV2", [*shape, 2, 3], SEED, alpha)
        check("StatelessRandomGammaV3", [*shape, 2, 3], *KEYED, alpha)
    check("RandomGamma", [4], np.array([0, -2, np.nan, np.inf], dtype), **SEEDS)
    check("StatelessRandomGammaV2", [4, 3], SEED, alpha)


@pytest.mark.parametrize("dtype", [*FLOATS, "int32", "int64"])
def test_poisson(check, dtype):
    rate = np.array([[0, 0.5, 9.9], [10, 47, 2000]]).astype(dtype)
    for shape in ([200], [], [0]):
        check("RandomPoissonV2", shape, rate, dtype=dtype, **SEEDS)
        check("StatelessRandomPoisson", [*shape, 2, 3], SEED, rate, dtype="int64")
    check("StatelessRandomPoisson", [3, 2], SEED, rate, dtype=dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_binomial(check, dtype):
    counts = np.array([[0], [1], [12], [40], [1500]], dtype)
    probs = np.array([0, 0.01, 0.25, 0.5, 0.7, 0.99, 1], dtype)
    for shape in ([60, 5, 7], [5, 7], [0, 5, 7], [7]):
        check("StatelessRandomBinomial", shape, SEED, counts, probs, dtype="int32")
    check("StatelessRandomBinomial", [5, 1], SEED, counts, np.array(np.nan, dtype), dtype=dtype)


@pytest.mark.parametrize(
    ("rate", "dtype", "cause"), [(np.nan, "int32", "NaN"), (1e6, "float16", "wider dtype")]
)
def test_a_rate_with_no_sample_is_refused(rate, dtype, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        Context().execute("RandomPoissonV2", [np.int32([2]), np.float32(rate)], {"dtype": dtype})


BOUNDS = [(-2, 2), (0.75, 1.5), (4, np.inf), (-np.inf, -3), (-9, -2), (1, 1), (-np.inf, np.inf)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_truncated_normal(check, dtype):
    """TensorFlow's stream depends on its number of threads once it splits the work."""
    mean, stddev = np.array([0.5, 1.5], dtype)
    for bounds in np.array(BOUNDS, dtype):
        check("StatelessParameterizedTruncatedNormal", [3, 5], SEED, mean, stddev, *bounds)
    low, high = np.array(BOUNDS[:5], dtype).T
    check("StatelessParameterizedTruncatedNormal", [3, 5], SEED, mean, stddev, low, high)
    check("StatelessParameterizedTruncatedNormal", [5, 3], SEED, mean, stddev, low, high)
    for shape in ([5, 3], [0], [3, 5], []):
        check("ParameterizedTruncatedNormal", shape, mean, stddev, low, high, **SEEDS)
    for bounds in np.array(BOUNDS, dtype):
        check("ParameterizedTruncatedNormal", [9, 10], mean, stddev, *bounds, **SEEDS)


@pytest.mark.parametrize(("low", "high"), BOUNDS[:5])
def test_many_truncated_normal_samples_follow_the_distribution(low, high):
    from scipy.special import ndtr

    inputs = [np.int32([20_000]), *np.float64([0, 1, low, high])]
    samples = np.sort(Context().execute("ParameterizedTruncatedNormal", inputs, SEEDS)[0].numpy())
    quantiles = (ndtr(samples) - ndtr(low)) / (ndtr(high) - ndtr(low))
    np.testing.assert_allclose(quantiles, np.linspace(0, 1, len(samples)), atol=0.015)


@pytest.mark.parametrize("dtype", RTOL)
def test_multinomial(check, dtype):
    logits = np.array([[0, 1, -1, 0.5], [-np.inf, 900, np.nan, 901], [-np.inf] * 4]).astype(dtype)
    for value, count in [
        (logits, 9),
        (logits[:1], 500),
        (logits, 0),
        (logits[:0], 2),
        (logits, -1),
    ]:
        check("Multinomial", value, count, **SEEDS)
        check("StatelessMultinomial", value, count, SEED, output_dtype="int32")
    for value in (logits[0], logits[:, :0]):
        check("StatelessMultinomial", value, 1, SEED)


def test_shuffles(check):
    for shape in [(50,), (), (1, 4), (4, 0), (6, 2), (2,)]:
        value = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        check("RandomShuffle", value, **SEEDS)
        check("StatelessShuffle", value, *KEYED)
    check("RandomShuffle", np.array([b"a", b"bc", b"", b"d"], object), **SEEDS)


def test_random_crop():
    """The op is retired, so TensorFlow runs it only in a graph of an old version."""
    image, graph_def = np.arange(126, dtype=np.float32).reshape(7, 9, 2), tf.compat.v1.GraphDef()
    graph_def.versions.producer = 7
    for name, dtype in (("image", tf.float32), ("size", tf.int64)):
        graph_def.node.add(name=name, op="Placeholder").attr["dtype"].type = dtype.as_datatype_enum
    node = graph_def.node.add(name="crop", op="RandomCrop", input=["image", "size"])
    node.attr["T"].type, node.attr["seed"].i = tf.float32.as_datatype_enum, 5
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        context = Context()
        for size in np.int64([[3, 4], [3, 9], [7, 2], [7, 9], [1, 1]]):
            expected = session.run("crop:0", {"image:0": image, "size:0": size})
            assert_same(
                outcome(context.execute, "RandomCrop", [image, size], {"seed": 5}), [expected]
            )


def test_candidates(check):
    classes = np.int64([[0, 7], [3, 3], [11, 2]])
    for op, unique, limit in itertools.product(["Uniform", "LogUniform"], [False, True], [12, 64]):
        attrs = {"num_true": 2, "num_sampled": 10, "unique": unique, "range_max": limit}
        check(f"{op}CandidateSampler", classes, **attrs, **SEEDS)
        check(f"{op}CandidateSampler", classes[:, :1], **attrs, **SEEDS)
        check(f"{op}CandidateSampler", classes + 60, **attrs, **SEEDS)
    check("AllCandidateSampler", classes, num_true=2, num_sampled=12, unique=True)
    for sampled in ([3, 9, 0, 3, 2], [5], []):
        check("ComputeAccidentalHits", classes, np.int64(sampled), num_true=2)
