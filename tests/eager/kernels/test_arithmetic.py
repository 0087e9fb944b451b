"""The elementwise, reduction and string kernels, against TensorFlow on edge values."""

import inspect
import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from cluster import Context, errors
from cluster.eager.call import Call
from cluster.eager.signature import signature_of
from cluster.eager.table import row_of

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
NUMBERS = [*FLOATS, *INTS, "complex64", "complex128"]
TOLERANCES = {  # relative, absolute
    "float16": (4e-3, 1e-3),
    "bfloat16": (3e-2, 1e-2),
    "float32": (2e-5, 1e-6),
    "float64": (1e-12, 1e-14),
    "complex64": (1e-4, 1e-5),
    "complex128": (1e-11, 1e-13),
}
UNARY = """Abs Acos Asin Atan Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor IsFinite IsInf IsNan
    LeakyRelu Log Log1p Neg Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Square Tan Tanh"""
BINARY = """Add AddV2 Atan2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual
    Maximum Minimum Mod Mul MulNoNan NotEqual Pow RealDiv SquaredDifference Sub TruncateDiv
    TruncateMod EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SigmoidGrad
    SoftplusGrad SqrtGrad TanhGrad"""
# Which of 0 and -0 these give depends on the dtype and the processor, in TensorFlow too.
ZEROS_TIE = {"ClipByValue", "Max", "Maximum", "Min", "Minimum", "Relu", "Relu6", "RsqrtGrad"}
CONTEXT = Context()


def edges(dtype):
    if dtype in INTS:
        limits = np.iinfo(dtype)
        values = [0, 1, 2, 3, 6, 7, 100, -1, -2, -7, limits.min, limits.max]
        return np.array([each for each in values if each >= limits.min], dtype)
    if dtype.startswith("complex"):
        return np.array([0.5 + 2j, -1.5 - 0.25j, 3, 0.75j, 2 - 1j], dtype)
    magnitudes = [0, 0.001, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 6, 7.25, 30, 200, np.inf]
    return np.array([*magnitudes, *(-float(each) for each in magnitudes), np.nan]).astype(dtype)


def sample(dtype, *shape):
    rng = np.random.default_rng(0)
    if dtype == "bool":
        return rng.random(shape) < 0.7
    if dtype in INTS:
        return np.asarray(rng.integers(-100, 100, shape)).astype(dtype)
    return np.asarray(rng.integers(-8, 9, shape) / 4).astype(dtype)


def dtypes_of(op):
    allowed = {str(each) for each in signature_of(op).attrs["T"].allowed}
    return [each for each in NUMBERS if each in allowed]


def run_tensorflow(op, inputs, attrs):
    """The result, or the error's name."""
    named = dict(zip(inspect.signature(getattr(tf.raw_ops, op)).parameters, inputs, strict=False))
    named = {
        name: [*map(tf.constant, each)] if isinstance(each, list) else tf.constant(each)
        for name, each in named.items()
    }
    try:
        expected = getattr(tf.raw_ops, op)(**named, **attrs).numpy()
    except tf.errors.NotFoundError:  # TensorFlow has no CPU kernel for this dtype
        return WITHOUT_A_KERNEL[op](*inputs)
    except tf.errors.OpError as error:
        return type(error).__name__
    return np.asarray(expected, object if isinstance(expected, bytes) else None)


def in_dtype(op, wide):
    def run(*inputs):
        result = run_tensorflow(op, [x.astype(wide) for x in inputs], {})
        return result if isinstance(result, str) else result.astype(inputs[0].dtype)

    return run


def round_parts(x):
    parts = (run_tensorflow("Round", [part], {}) for part in (x.real, x.imag))
    return np.asarray(next(parts) + 1j * next(parts), x.dtype)


def clip(x, low, high):
    checked = run_tensorflow("ClipByValue", [each.astype(float) for each in (x, low, high)], {})
    return checked if isinstance(checked, str) else np.maximum(np.minimum(x, high), low)


# What stands in for TensorFlow on the dtypes that its CPU lacks. Any other such op fails the test.
WITHOUT_A_KERNEL = {
    "ClipByValue": clip,
    "RealDiv": lambda x, y: run_tensorflow("Div", [x, y], {}),
    "Reciprocal": lambda x: run_tensorflow("Div", [np.ones_like(x), x], {}),
    "Round": lambda x: round_parts(x) if x.dtype.kind == "c" else in_dtype("Round", np.int32)(x),
    **{op: in_dtype(op, np.float32) for op in ("Mod", "Rint", "TruncateMod")},
    # Complex numbers have no order to round by.
    **dict.fromkeys(("FloorDiv", "TruncateDiv"), lambda x, y: "InvalidArgumentError"),
}


def differences(op, inputs, **attrs):
    """How the op's result or error differs from TensorFlow's, as a list that is empty if not."""
    inputs = [each if isinstance(each, list) else np.asarray(each) for each in inputs]
    expected = run_tensorflow(op, inputs, attrs)
    try:
        actual = CONTEXT.execute(op, inputs, attrs)[0].numpy()
    except errors.Error as error:
        actual = type(error).__name__
    case = f"{op} {attrs} on {[(x.dtype.name, x.shape) for x in inputs if type(x) is not list]}"
    if isinstance(actual, str) or isinstance(expected, str):
        same = type(actual) is type(expected) and actual == expected
        return [] if same else [f"{case}: {actual!r}, not {expected!r}"]
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return [f"{case}: {actual!r}, not {expected!r}"]
    same = np.asarray(actual == expected)
    if actual.dtype.name in TOLERANCES:
        wide = actual.astype(complex), expected.astype(complex)
        same = np.isclose(*wide, *TOLERANCES[actual.dtype.name], equal_nan=True)
        zeros = (wide[0] == 0) & (wide[1] == 0) & (actual.dtype.kind != "c" and op not in ZEROS_TIE)
        same &= ~zeros | (np.signbit(wide[0].real) == np.signbit(wide[1].real))
    if same.all():
        return []
    at = [x[~same][:6] for x in inputs if getattr(x, "shape", None) == same.shape]
    return [f"{case} at {at}: {actual[~same][:6]}, not {expected[~same][:6]}"]


@pytest.fixture
def check():
    found = []
    with np.errstate(all="ignore"):
        yield lambda op, *inputs, **attrs: found.extend(differences(op, inputs, **attrs))
    assert not found, "\n".join(found)


@pytest.mark.parametrize("op", UNARY.split())
def test_unary(check, op):
    for dtype in dtypes_of(op):
        values = edges(dtype)
        if (op, dtype) == ("Erf", "float64"):  # TensorFlow gives NaN at infinity
            values = values[~np.isinf(values)]
        for x in (values, values[2], values[:0]):
            check(op, x)


@pytest.mark.parametrize("op", BINARY.split())
def test_binary(check, op):
    for dtype in NUMBERS if op in ("Equal", "NotEqual") else dtypes_of(op):
        x, y = (each.ravel() for each in np.meshgrid(edges(dtype), edges(dtype)))
        if (op, dtype) == ("SoftplusGrad", "float16"):  # TensorFlow overflows in float16
            x, y = x[np.isfinite(x)], y[np.isfinite(x)]
        check(op, x, y)
        if dtype in INTS:  # one bad divisor or exponent fails the whole op
            keep = (y >= 0) & (y < 101) if op == "Pow" else (y != 0) & (y != -1)
            check(op, x[keep], y[keep])
        check(op, x[:0], y[:0])
        check(op, x[2], x[3])
        check(op, x[:2], x[:3])
        if not op.endswith("Grad"):
            check(op, x[:0], y[0])
            check(op, x[1:4, None], x[1:3])
            for scalar in (2, 3):
                check(op, edges(dtype), np.array(scalar, dtype))


@pytest.mark.parametrize("op", ["All", "Any", "Max", "Mean", "Min", "Prod", "Sum"])
def test_reduction(check, op):
    for dtype in ["bool"] if op in ("All", "Any") else dtypes_of(op):
        x = sample(dtype, 2, 3, 4)
        for axes in (0, -1, [0, 2], [2, -2, 0], [], [1, 1], [1, -2], 3, -4, [[0], [1]]):
            check(op, x, np.array(axes, np.int32))
        check(op, x, np.array([1]), keep_dims=True)
        for axis in (0, 1):
            check(op, x[:, :0], axis)
        check(op, x[0, 0, 0], 0)
        check(op, x[0, 0, 0], np.zeros(0, np.int32))
        if dtype != "bool":
            check(op, np.stack([edges(dtype), edges(dtype)[::-1], edges(dtype)]), 0)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_position_of_extreme(check, op):
    for dtype in [*FLOATS, *INTS, "bool"]:
        x = sample(dtype, 3, 40)
        for axis in (0, -1, 2, np.array([0])):
            check(op, x, axis)
        for output_type in ("int16", "int32", "uint16"):
            check(op, x, 1, output_type=output_type)
        check(op, x[:0], 0)
        check(op, x[:0], 1)
        check(op, x[0, 0], 0)
    for dtype in FLOATS:
        limit = float(ml_dtypes.finfo(dtype).max)
        values = [np.nan, np.inf, -np.inf, limit, -limit, 1]
        check(op, np.array(list(itertools.product(values, repeat=3))).astype(dtype), 1)


@pytest.mark.parametrize("op", ["Cumsum", "Cumprod"])
def test_scan(check, op):
    for dtype, exclusive, reverse in itertools.product(NUMBERS, [False, True], [False, True]):
        x = sample(dtype, 3, 4)
        for inputs in ((x, 0), (x, -1), (x, 2), (x[:0], 0), (x[0, 0], 0), (x, np.array([0]))):
            check(op, *inputs, exclusive=exclusive, reverse=reverse)
    check(op, np.float32([1, np.inf, 0, np.nan, 2]), 0, exclusive=True)


@pytest.mark.parametrize("op", ["SegmentSum", "SegmentMean"])
def test_sorted_segments(check, op):
    for dtype in NUMBERS:
        x = sample(dtype, 4, 3)
        for ids in ([0, 0, 0, 3], [2, 2, 3, 3], [0, 1, 0, 1], [-1, 0, 0, 1], [0, 1], [[0] * 4], 0):
            check(op, x, np.int32(ids))
        check(op, x[:0], np.int32([]))
        check(op, x[:, :0], np.int32([0, 0, 1, 1]))
        check(op, x[:, 0], np.int64([0, 0, 1, 1]))


@pytest.mark.parametrize("op", ["UnsortedSegmentSum", "UnsortedSegmentMax"])
def test_unsorted_segments(check, op):
    for dtype in dtypes_of(op):
        x = sample(dtype, 2, 3)
        for ids in ([2, 2], [-1, 0], [0, 4], [[0, 1, -3], [1, 1, 3]], 1, [0, 1, 2]):
            check(op, x, np.int32(ids), 4)
        for count in (0, -1, np.array([2])):
            check(op, x, np.int32([-1, -1]), count)
        check(op, x[:0], np.int32([]), 2)
        check(op, x[:, :0], np.int32([0, 7]), 2)
        check(op, sample(dtype, 5, 300), np.int64([1, 0, 1, -1, 1]), 3)
    x = np.float32([np.nan, 1, 1, np.nan, -np.inf, np.nan])
    check(op, x, np.int32([0, 0, 1, 1, 2, 3]), 5)
    check(op, np.tile(x[:, None], 19), np.int32([0, 0, 1, 1, 2, 3]), 5)


def test_cast(check):
    for source, target in itertools.product([*NUMBERS, "bool"], repeat=2):
        x = sample(source, 40) if source == "bool" else edges(source)
        if source not in INTS and target in INTS:  # out of range is undefined in C++
            wide = x.real.astype(float)
            x = x[(wide > np.iinfo(target).min - 1) & (wide < np.iinfo(target).max)]
        check("Cast", x, DstT=target)
    check("Cast", np.array([b"1"], object), DstT="int32")
    check("Cast", np.int32([1]), DstT="string")


@pytest.mark.parametrize("truncate", [False, True])
def test_cast_rounds_bit_for_bit(truncate):
    values = np.append(
        np.random.default_rng(0).normal(size=200), [np.inf, np.nan, 1 + 2**-11 + 2**-30]
    )
    for source, target in itertools.product([*FLOATS, "complex64", "complex128"], repeat=2):
        if truncate and source != target and "complex" in source + target:
            continue  # TensorFlow clears the wrong number of bits
        x = values.astype(source)
        expected = tf.raw_ops.Cast(x=x, DstT=target, Truncate=truncate).numpy()
        [actual] = CONTEXT.execute("Cast", [x], {"DstT": target, "Truncate": truncate})
        np.testing.assert_array_equal(
            actual.numpy().astype(complex), expected.astype(complex), f"{source} to {target}"
        )


@pytest.mark.parametrize("target", ["int4", "uint4"])
def test_cast_to_four_bits_keeps_the_low_bits(target):
    for source in [*INTS, "int4", "uint4"]:
        x = np.int64([0, 7, -9, 2**24 + 1, -(2**24) - 5, 2**40 + 3]).astype(source)
        [actual] = CONTEXT.execute("Cast", [x], {"DstT": target})
        assert actual.numpy().tolist() == tf.raw_ops.Cast(x=x, DstT=target).numpy().tolist()


@pytest.mark.parametrize("target", ["float8_e4m3fn", "float8_e5m2"])
def test_cast_from_float64_to_float8_rounds_once(target):
    near_ties = np.arange(-40, 41)[:, None] / 16 + [-(2.0**-40), 0, 2.0**-40]
    x = np.append(near_ties, [1e-300, 1e300, -np.inf, np.nan])
    expected = tf.raw_ops.Cast(x=x, DstT=target).numpy()
    [actual] = CONTEXT.execute("Cast", [x], {"DstT": target})
    np.testing.assert_array_equal(actual.numpy().astype(float), expected.astype(float))


def test_selection_and_clipping(check):
    text = np.array([[b"a", b"b\0"], [b"", b"a"]], object)
    for x in (sample("float16", 2, 2), sample("bfloat16", 2, 2), text):
        for op, shape in itertools.product(
            ["Select", "SelectV2"], [(), (1,), (2,), (2, 1), (2, 2)]
        ):
            check(op, sample("bool", *shape), x, x[::-1])
            check(op, sample("bool", *shape), x, x[0])
            check(op, sample("bool", *shape), x[0, :1].reshape(()), x[1, :1].reshape(()))
        for op, other in itertools.product(["Equal", "NotEqual"], [x[0], x.ravel()]):
            check(op, x, other, incompatible_shape_error=False)
    for dtype in [*FLOATS, *INTS]:
        x = edges(dtype)
        for low, high in itertools.product([x[1], x[5], x[-1], x[::-1], x[:1]], repeat=2):
            check("ClipByValue", x, low, high)
    for dtype in FLOATS:
        check("L2Loss", sample(dtype, 3, 4))
        check("L2Loss", sample(dtype, 0))
        for alpha in (-1.0, 0.0, 2.5):
            check("LeakyRelu", edges(dtype), alpha=alpha)
            check("LeakyReluGrad", edges(dtype)[::-1], edges(dtype), alpha=alpha)
    for dtype, count in itertools.product(NUMBERS, [1, 2, 11]):
        check("AddN", [sample(dtype, 2, 3)] * count)
        check("AddN", [sample(dtype)] * count)


def test_strings(check):
    a, b = np.array([b"a", b"\xff\0"], object), np.array(b"x", object)
    for inputs in ([a, b], [b, b], [a, a[:1]], [a[:0], b], [b, a, a]):
        check("StringJoin", inputs, separator="é")
    check("Add", a, b)
    check("Add", b, b)
    texts = [
        "",
        "a",
        "A",
        "ab\n",
        "a\nb",
        "é",
        "É",
        "٣",
        "12",
        "a.b",
        "\v",
        " ",
        "a{,2}",
        "]",
        "aa",
    ]
    texts = np.array([*(each.encode() for each in texts), b"\xff"], object)
    patterns = r""". .* \d+ \w* \s \S [^a] (?i)a (?s).* ab$\n ^a$ a| ( a** [[:alpha:]]+
        [[:^digit:]x]
        \pL \p{Lu} \PL [\p{Nd}a]+
        \Qa.b\E a\z \x{e9} (a)\1 (?=a)a (?P<n>a) (?<n>a) a{,2} []] a*+
        (?i)é (?m)a$\nb a(?i)A (?i:a)a [^\s] [\S]
        \141 a\Z (?U)a+ a{1001} [a&&b] [ a) [a-] \ba\b (a|(?i)b)*"""
    for pattern in patterns.split():
        check("StaticRegexFullMatch", texts, pattern=pattern)


def test_halves_add_up_in_float32():
    ones = np.ones((4096, 2), np.float16)
    assert CONTEXT.execute("Sum", [ones, 0])[0].numpy().tolist() == [4096, 4096]
    assert CONTEXT.execute("Mean", [ones * 100, 0])[0].numpy().tolist() == [100, 100]


@pytest.mark.parametrize(
    ("dtype", "near", "far"), [("float32", 5e-7, 1e-5), ("float64", 4e-15, 2e-13)]
)
def test_erf_keeps_its_relative_accuracy_in_the_tails(dtype, near, far):
    x = np.append(np.linspace(-6, 9 if dtype == "float32" else 26, 40_000), 1e-20).astype(dtype)
    for op, reference, rtol in (("Erf", math.erf, near), ("Erfc", math.erfc, far)):
        expected = [reference(each) for each in x.tolist()]
        np.testing.assert_allclose(CONTEXT.execute(op, [x])[0].numpy(), expected, rtol)


def test_a_long_sum_over_rows_does_not_drift():
    x = np.full((1_000_000, 2), 0.1, np.float32)
    np.testing.assert_allclose(CONTEXT.execute("Mean", [x, 0])[0].numpy(), 0.1, 1e-6)
    np.testing.assert_allclose(CONTEXT.execute("Sum", [x, 0])[0].numpy(), 1e5, 1e-6)


def test_erf_at_infinity():
    assert CONTEXT.execute("Erf", [np.array([np.inf, -np.inf])])[0].numpy().tolist() == [1, -1]


def test_assert_shows_its_data():
    assert CONTEXT.execute("Assert", [True, [np.int32(1)]]) == []
    with pytest.raises(errors.InvalidArgumentError, match=r"failed: \[why\] \[0 1 2\.\.\.\]"):
        CONTEXT.execute("Assert", [False, [b"why", np.arange(5)]])


def test_kernels_trace_under_jax():
    import jax

    x, axis, ids = np.float32([[0.25, 0.5], [0.75, 0.125]]), np.int32(1), np.int32([-1, 1])
    along = "ArgMax ArgMin Cumprod Cumsum Max Mean Min Prod Sum"
    cases = [(op, [x], [], {}) for op in [*UNARY.split(), "L2Loss"]]
    cases += [(op, [x, x.T], [], {}) for op in BINARY.split()]
    cases += [(op, [ids, ids + 3], [], {}) for op in ("Div", "FloorDiv", "FloorMod", "Mod", "Pow")]
    cases += [(op, [x], [axis], {}) for op in along.split()]
    cases += [
        (f"UnsortedSegment{op}", [x, ids], [axis + 1], {"Tindices": "int32"})
        for op in ("Sum", "Max")
    ]
    cases += [
        ("AddN", [x, x], [], {"N": 2}),
        ("ClipByValue", [x, x.T, x], [], {}),
        ("Cumsum", [x], [axis], {"exclusive": True, "reverse": True}),
        ("Mean", [ids], [axis - 1], {}),
        ("Select", [x[0] > 0.3, x, x.T], [], {}),
    ]
    calls = [
        Call(op, {"T": traced[-1 if op == "Select" else 0].dtype, **attrs})
        for op, traced, _, attrs in cases
    ]
    cases.append(("Cast", [x], [], {}))
    calls.append(Call("Cast", {"SrcT": "float32", "DstT": "bfloat16", "Truncate": True}))

    def run(xp, inputs):
        rows = zip(calls, inputs, cases, strict=True)
        return [call.run(xp, [*traced, *case[2]])[0] for call, traced, case in rows]

    inputs = [case[1] for case in cases]
    with jax.enable_x64():
        traced = jax.jit(lambda inputs: run(jax.numpy, inputs))(inputs)
    for call, actual, expected in zip(calls, traced, run(np, inputs), strict=True):
        assert not row_of(call.name).host_only
        np.testing.assert_allclose(
            np.float64(actual), np.float64(expected), 1e-5, 0, True, call.name
        )
