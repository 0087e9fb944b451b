"""`ops` and the operators give NumPy's values, shapes and dtypes."""

import operator
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from cluster import Context, errors, ops

CTX = Context()
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
ODD = np.array([-np.inf, -2.5, -0.5, -0.0, 0.0, 0.5, 1, 1.5, np.inf, np.nan], np.float32)
INTS = np.array([-7, -1, 0, 2, 5], np.int32)


def check(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            check(*pair)
        return
    np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-5, atol=1e-6, strict=True)


def both(call, *arrays):
    with np.errstate(all="ignore"):
        expected = call(np, *arrays)
    check(call(ops, *map(CTX.tensor, arrays)), expected)


ANY_NUMBER = "negative abs sign square floor ceil round isnan isinf isfinite zeros_like ones_like"
FLOATS_ONLY = "sqrt reciprocal exp expm1 log log1p sin cos tanh"
BINARY = (
    "add subtract multiply divide floor_divide mod power maximum minimum "
    "equal not_equal less less_equal greater greater_equal"
)


@pytest.mark.parametrize("name", [*ANY_NUMBER.split(), *FLOATS_ONLY.split()])
def test_unary(name):
    both(lambda xp, x: getattr(xp, name)(x), ODD)
    if name in ANY_NUMBER.split():
        check(getattr(ops, name)(CTX.tensor(INTS)), getattr(np, name)(INTS * 1))


@pytest.mark.parametrize("name", BINARY.split())
def test_binary(name):
    finite = np.array([-3, -0.1, 0, 0.1, 1, 2.5, np.nan], np.float32)
    both(lambda xp, x, y: getattr(xp, name)(x, y), finite[:, None], finite)


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
        "matmul",
        "and_",
        "or_",
        "xor",
    ],
)
def test_operators_take_tensors_arrays_and_scalars_on_either_side(name):
    apply = getattr(operator, name)
    a, b, scalar = np.abs(X[0, :, :3]), np.abs(X[1, :, :3]), 2
    if name in ("and_", "or_", "xor"):
        a, b, scalar = a > 0.5, b > 0.5, True
    x, y = CTX.tensor(a), CTX.tensor(b)
    for pair in [(x, y), (x, b), (a, y)]:
        check(apply(*pair), apply(a, b))
    if name != "matmul":
        check(apply(x, scalar), apply(a, scalar))
        check(apply(scalar, y), apply(scalar, b))
        check(apply(a[0, 0], y), apply(a[0, 0], b))


@pytest.mark.parametrize(
    "name", ["sum", "mean", "prod", "max", "min", "var", "std", "all", "any", "argmax", "argmin"]
)
def test_reductions(name):
    holed = np.where(X > 1, np.nan, np.round(X))
    for array in (X, holed):
        for axis in [None, 0, -1, *([] if "arg" in name else [(2, 0), ()])]:
            for keepdims in (False, True):
                expected = getattr(np, name)(array, axis, keepdims=keepdims)
                check(getattr(ops, name)(CTX.tensor(array), axis, keepdims=keepdims), expected)


CALLS = {
    "var-ddof": lambda xp, x: xp.var(x, 1, ddof=1),
    "cumsum": lambda xp, x: [xp.cumsum(x), xp.cumsum(x, -2)],
    "clip": lambda xp, x: [xp.clip(x, -1, 0.5), xp.clip(x, None, 0), xp.clip(x, 1, 0)],
    "where": lambda xp, x: xp.where(x > 0, x[0], -1),
    "reshape": lambda xp, x: [xp.reshape(x, (-1, 6)), x.reshape(4, 6), x.reshape(-1)],
    "transpose": lambda xp, x: [x.T, x.transpose(1, -1, 0), x.transpose(), xp.swapaxes(x, 0, -2)],
    "expand": lambda xp, x: [
        xp.expand_dims(x, (-1, 0)),
        xp.squeeze(x[:1, :, :1]),
        xp.squeeze(x, ()),
    ],
    "broadcast": lambda xp, x: xp.broadcast_to(x[:, :1], (5, 2, 3, 4)),
    "join": lambda xp, x: [xp.concatenate([x, X[:, :1]], -2), xp.concatenate([x, x], None)],
    "stack": lambda xp, x: [xp.stack([x, X], -1), xp.stack(x, 1), xp.concatenate([x])],
    "split": lambda xp, x: [xp.split(x, at, -1) for at in (2, [1, 9], [3, 1], [-1], [])],
    "tile": lambda xp, x: [xp.tile(x, 2), xp.tile(x, (2, 1, 0, 3))],
    "pad": lambda xp, x: [xp.pad(x, 1), xp.pad(x, [(0, 1), (2, 0), (0, 0)], constant_values=2)],
    "take": lambda xp, x: [xp.take(x, [[0, -1]], 1), xp.take(x, -5), xp.take(x, [], 0)],
    "take-tokens": lambda xp, x: xp.take(x, np.array([3, 0], np.uint16), -1),
    "along": lambda xp, x: [xp.take_along_axis(x, np.argsort(X, a) - 1, a) for a in (0, 1, -1)],
    "along-broadcast": lambda xp, x: xp.take_along_axis(x[:1], np.ones((2, 5, 1), int), 1),
    "triangles": lambda xp, x: [f(x, k) for f in (xp.tril, xp.triu) for k in (-9, -1, 0, 1)],
    "bool-triangle": lambda xp, x: xp.tril(x > 0),
    "vectors": lambda xp, x: [x[0, 0] @ x[1, 1], x @ x[0, 0], x[0, :, 0] @ x, x @ x[0].T],
    "methods": lambda xp, x: [x.sum(), x.mean(0), x.max(1, keepdims=True), x.astype("int8")],
    "signs": lambda xp, x: [-x, +x, abs(x), ~(x > 0), xp.logical_not(x > 0)],
    "numpy-calls-methods": lambda xp, x: [np.sum(x), np.mean(x, 0), np.max(x)],
    "rows": lambda xp, x: list(x),
    "einsum-implicit": lambda xp, x: [xp.einsum("cbA", x), xp.einsum("...j,...j", x, x[0])],
    "einsum-three": lambda xp, x: xp.einsum("abc,dbc,ec->ead", x, x, x[0]),
    "einsum-trace": lambda xp, x: xp.einsum("aii->a", x[:, :, :3]),
    "einsum-broadcast": lambda xp, x: xp.einsum("abc,abc->ab", x[:1], x[:, :, :1]),
}


@pytest.mark.parametrize("name", CALLS)
def test_calls(name):
    both(CALLS[name], X)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.data(), array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
def test_any_basic_index_and_its_gradient(data, shape):
    key = data.draw(basic_indices(shape, allow_newaxis=True))
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    check(CTX.tensor(array)[key], array[key])
    expected = np.zeros_like(array)
    expected[key] = 2 * array[key]
    check(ops.value_and_grad(lambda x: (x[key] ** 2).sum())(CTX.tensor(array))[1], expected)


def test_constructors():
    check(ops.zeros(CTX, 3), np.zeros(3, np.float32))
    check(ops.ones(CTX, (2, 0), bool), np.ones((2, 0), bool))
    check(ops.full(CTX, (2, 2), [1, 2]), np.full((2, 2), [1, 2], np.int32))
    check(ops.arange(CTX, 4), np.arange(4, dtype=np.int32))
    check(ops.arange(CTX, 1, 0, -0.25), np.arange(1, 0, -0.25, dtype=np.float32))
    check(ops.one_hot(CTX.tensor([1, 5]), 2), np.array([[0, 1], [0, 0]], np.float32))


def test_random_numbers_depend_on_the_seed_alone():
    normal = ops.random_normal(CTX, 10_000, 1).numpy()
    assert (normal.mean(), normal.std()) == pytest.approx((0, 1), abs=0.05)
    check(ops.random_normal(Context(), 10_000, (1, 0)), normal)
    assert not np.array_equal(ops.random_normal(CTX, 10_000, (1, 1)).numpy(), normal)
    assert float(ops.random_uniform(CTX, 10_000, 2).mean()) == pytest.approx(0.5, abs=0.02)
    assert set(ops.random_integers(CTX, 100, 3, -1, 2).numpy()) == {-1, 0, 1}
    dropped = ops.dropout(ops.ones(CTX, 10_000), 0.75, 4).numpy()
    assert set(dropped) == {0, 4}
    assert dropped.mean() == pytest.approx(1, abs=0.1)


def test_masked_classes_and_large_halves_stay_finite():
    logits = CTX.tensor([[0, 0, -np.inf]])
    check(ops.cross_entropy(logits, [[1.0, 0, 0]]), np.log(np.float32([2])))
    check(ops.logsumexp(logits, 0), np.float32([0, 0, -np.inf]))
    check(ops.layer_norm(CTX.tensor([-1000, 1000], "float16")), np.float16([-1, 1]))


def test_a_tensor_is_a_key_by_identity():
    x, twin = CTX.tensor(X), CTX.tensor(X)
    assert {x: 1, twin: 2}[x] == 1
    assert x not in (None, ...)
    assert (len(x), x.size) == (2, 24)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + X.astype(np.float64), "Nothing is cast silently"),
        (lambda x: x.astype("int32") * 0.5, "does not fit"),
        (lambda x: x.astype("int32") / 2, "divide needs floats"),
        (lambda x: x.astype("int32").mean(), "mean needs floats"),
        (lambda x: x * SimpleNamespace(value=x), r"\.value"),
        (lambda x: x @ SimpleNamespace(value=x), r"\.value"),
        (lambda x: ops.sum(SimpleNamespace(value=x)), r"\.value"),
        (lambda x: ops.exp(X), "needs a tensor"),
        (lambda x: ops.sum(x, 3), "axis 3 is out of range"),
        (lambda x: ops.sum(x, (0, -3)), "twice"),
        (lambda x: ops.max(x[:0]), "no elements"),
        (lambda x: x.reshape(5, -1), "cannot reshape"),
        (lambda x: x.reshape(-1, -1, 24), "cannot reshape"),
        (lambda x: x[2], "index 2 is out of range"),
        (lambda x: x[[0]], "ops.take"),
        (lambda x: x[True], "ops.where"),
        (lambda x: x[::0], "step"),
        (lambda x: x[0, 0, 0, 0], "too many indices"),
        (lambda x: x @ x, "inner dimensions"),
        (lambda x: ops.take(x, [-3], 0), "-3"),
        (lambda x: ops.take(x, [0.5], 0), "must be integers"),
        (lambda x: ops.split(x, 2, 1), "equal parts"),
        (lambda x: ops.pad(x, -1), "non-negative"),
        (lambda x: ops.einsum("ab", x), "one letter"),
        (lambda x: ops.einsum("abc->d", x), "output"),
        (lambda x: ops.cross_entropy(x, [0, 1]), r"labels \(2, 3\)"),
        (lambda x: ops.cross_entropy(x[0], [0, 1, 4]), "4"),
        (lambda x: ops.dropout(x, 1, 0), "below 1"),
        (lambda x: ops.dropout(x, 0.5, (1, 2, 3)), "a pair"),
        (lambda x: ops.zeros((2, 3), "float32"), "first argument is a context"),
        (lambda x: ops.arange(CTX, 300, dtype="uint8"), "does not fit"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        call(CTX.tensor(X))
