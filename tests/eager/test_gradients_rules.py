"""Values and gradients equal JAX's, on one device and on a mesh of two hosts."""

from functools import cache, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cluster import Context, ops, start

pytestmark = pytest.mark.slow


def _pool(x, window, strides, padding, start, reduce):
    sizes, steps = (1, window, window, 1), (1, strides, strides, 1)
    return jax.lax.reduce_window(x, start, reduce, sizes, steps, padding)


def _mean_pool(x, *window):
    return _pool(x, *window, 0.0, jax.lax.add) / _pool(jnp.ones_like(x), *window, 0.0, jax.lax.add)


def _cross_entropy(logits, labels):
    wanted = labels if labels.ndim == logits.ndim else jax.nn.one_hot(labels, logits.shape[-1])
    return -(wanted * jax.nn.log_softmax(logits)).sum(-1)


def _conv2d(x, filters, strides, padding, dilation=1):
    names = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, filters, (strides,) * 2, padding, None, (dilation,) * 2, names
    )


JAX = SimpleNamespace(
    **{name: getattr(jax.nn if hasattr(jax.nn, name) else jnp, name, None) for name in ops.__all__}
    | {
        "rsqrt": jax.lax.rsqrt,
        "erf": jax.lax.erf,
        "stop_gradient": jax.lax.stop_gradient,
        "cross_entropy": _cross_entropy,
        "layer_norm": lambda x, scale, bias: jax.nn.standardize(x) * scale + bias,
        "conv2d": _conv2d,
        "max_pool": partial(_pool, start=-np.inf, reduce=jax.lax.max),
        "avg_pool": _mean_pool,
    }
)
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 3, 4, 5)).astype(np.float32)
LABELS = RNG.integers(0, 5, (3, 4), np.int32)
PLACES = RNG.integers(-4, 4, (3, 2, 5), np.int32)
SMOOTH = "negative square exp expm1 sin cos tanh erf sigmoid softplus silu gelu"
KINKED = "abs sign floor ceil round relu leaky_relu elu"


def coarse(xp, x):
    """Whole numbers, and so ties and zeros, with a slope of 1."""
    return xp.round(xp.stop_gradient(x)) + (x - xp.stop_gradient(x))


def each(xp, names, *args, **kwargs):
    return [getattr(xp, name)(*args, **kwargs) for name in names.split()]


CASES = {
    "smooth": lambda xp, x, y: [*each(xp, SMOOTH, x), xp.gelu(y, approximate=False)],
    "positive": lambda xp, x, y: each(xp, "sqrt rsqrt reciprocal log log1p", x * x + 0.5),
    "kinks": lambda xp, x, y: each(xp, KINKED, coarse(xp, x)),
    "arithmetic": lambda xp, x, y: each(
        xp, "add subtract multiply divide mod floor_divide", x[:, :1], abs(y[0]) + 0.5
    ),
    "powers": lambda xp, x, y: [
        (abs(x) + 0.5) ** y[0],
        2**y,
        *(coarse(xp, x) ** n for n in (0, 3)),
    ],
    "ties": lambda xp, x, y: [
        *each(xp, "maximum minimum", coarse(xp, x), coarse(xp, y[0, :, :1])),
        xp.clip(coarse(xp, x), -1, 1),
        xp.where(x > 0, x, y[0]),
    ],
    "reductions": lambda xp, x, y: [
        *each(xp, "sum mean var std logsumexp", x, (0, 2)),
        *each(xp, "sum mean", y),
        *each(xp, "sum mean", y, -2, keepdims=True),
        xp.cumsum(x, 1),
    ],
    "tied-reductions": lambda xp, x, y: [
        *each(xp, "max min prod", coarse(xp, x), 1),
        *each(xp, "max min", coarse(xp, y), (0, -1), keepdims=True),
        xp.prod(y[:2, :, :3], (0, 2)),
    ],
    "matmul": lambda xp, x, y: [x[0] @ y[0].T, x @ y[0].T, x @ xp.swapaxes(y, 1, 2), x @ y[0, 0]],
    "matmul-broadcast": lambda xp, x, y: [x[:, None] @ xp.swapaxes(y, 1, 2)[None], x[0, :, 0] @ y],
    "einsum": lambda xp, x, y: [
        xp.einsum("abc,adc->db", x, y),
        xp.einsum("abc,de->a", x, y[0]),
        xp.einsum("aii,ai->ia", x[..., :4], y[..., 0]),
        xp.einsum("...c,...c->...", x[:1], y[:, :1]),
        xp.einsum("abc->b", x),
    ],
    "shapes": lambda xp, x, y: [
        x.reshape(6, 10),
        x.transpose(1, 2, 0),
        xp.squeeze(xp.expand_dims(y, (0, -1)), 0),
        xp.broadcast_to(y[:, :1], (2, 3, 4, 5)),
        xp.tile(x, (2, 1, 3)),
        xp.pad(x, ((1, 0), (0, 0), (2, 1)), constant_values=y[0, 0, 0]),
        xp.tril(x, -1) + xp.triu(y),
    ],
    "parts": lambda xp, x, y: [
        xp.concatenate([x, y[:, :1], x], -2),
        xp.stack([x, y], -1),
        xp.split(x, 2, 1)[1],
        *xp.split(y, [1, 3], -1)[:2],
        x[::-1, None, 1:, -2],
    ],
    "take": lambda xp, x, y: [
        xp.take(x, LABELS % 3, 0),
        xp.take(y, LABELS - 2, -1),
        xp.take(x, 7),
        xp.take_along_axis(x, PLACES, 1),
        xp.take_along_axis(y, LABELS[..., None], -1),
    ],
    "softmax": lambda xp, x, y: [
        *each(xp, "softmax log_softmax", x),
        *each(xp, "softmax log_softmax", y, 0),
        xp.layer_norm(x, y[0, 0], y[1, 1]),
    ],
    "cross-entropy": lambda xp, x, y: [
        xp.cross_entropy(x, LABELS),
        xp.cross_entropy(x[0], LABELS[0]),
        xp.cross_entropy(x[0, 0], LABELS[0, 0]),
        xp.cross_entropy(x, abs(y)),
    ],
    "images": lambda xp, x, y: [
        xp.conv2d(x[..., None], y[:2, :3, None], 2, "SAME"),
        xp.conv2d(x[..., None], y[:2, :2, None], 1, "VALID", 2),
        xp.max_pool(coarse(xp, x)[..., None], 2, 1, "VALID"),
        xp.avg_pool(y[..., None], 3, 2, "SAME"),
    ],
}


def weighed(xp, name, x, y):
    """A loss in which each element of each result counts differently."""
    results = CASES[name](xp, x, y)
    rng = np.random.default_rng(1)
    return sum((r * rng.normal(size=r.shape).astype(np.float32)).sum() for r in results), results


def differentiate(name, x, y):
    (_, results), gradients = ops.value_and_grad(partial(weighed, ops, name), (0, 1), True)(x, y)
    assert [each.layout for each in gradients] == [x.layout, y.layout]
    return [each.numpy() for each in (*results, *gradients)]


@cache
def reference(name):
    function = jax.jit(jax.value_and_grad(partial(weighed, JAX, name), (0, 1), True))
    (_, results), gradients = function(X, Y)
    return [np.asarray(each) for each in (*results, *gradients)]


def check(actual, name):
    for ours, theirs in zip(actual, reference(name), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=5e-5, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_on_one_device(name):
    context = Context()
    check(differentiate(name, context.tensor(X), context.tensor(Y)), name)


@pytest.fixture(scope="module")
def job():
    config = {"hosts": 2, "devices_per_host": 2, "mesh": {"a": 2, "b": 2}, "hang_timeout": 20}
    with start(config, in_process=True) as job:
        yield job


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "shardings", [(("a", None, "b"), (None, "a")), ((None, "b", "a"), ("b",))], ids=str
)
def test_on_a_mesh(job, name, shardings):
    for actual in job.run(lambda w: differentiate(name, *map(w.distribute, (X, Y), shardings))):
        check(actual, name)


def test_gradients_cross_layouts_and_devices(job):
    def program(worker):
        def loss(plain, sharded, unused):
            moved = worker.distribute(sharded, (None, "b")) * worker.distribute(plain, ("a",))
            return worker.context.copy((moved + plain).sum(), "CPU:0")

        given = worker.context.tensor(X), worker.distribute(Y, ("a",)), worker.distribute(Y, ("b",))
        _, found = ops.value_and_grad(loss, (0, 1, 2))(*given)
        assert [(g.device, g.layout) for g in found] == [(x.device, x.layout) for x in given]
        return [g.numpy() for g in found]

    np.testing.assert_allclose(job.run(program)[1], [Y + 1, X, 0 * Y])


def test_constructors_and_dropout_are_the_same_on_a_mesh(job):
    def made(context, x, layout):
        return [
            ops.ones(context, X.shape, layout=layout),
            ops.full(context, X.shape, X[0, 0], layout=layout),
            ops.random_normal(context, X.shape, 1, layout=layout),
            ops.random_integers(context, X.shape, 2, 0, 9, layout=layout),
            ops.value_and_grad(lambda x: ops.dropout(x, 0.5, 3).sum())(x)[1],
        ]

    def program(worker):
        x = worker.distribute(X, ("a", "b"))
        tensors = made(worker.context, x, x.layout)
        assert all(each.layout == x.layout for each in tensors)
        counted = ops.arange(worker.context, 5, layout=("a",))
        assert (counted.layout.sharding, counted.numpy().tolist()) == (("a",), [0, 1, 2, 3, 4])
        return [each.numpy() for each in tensors]

    context = Context()
    expected = [each.numpy() for each in made(context, context.tensor(X), None)]
    np.testing.assert_array_equal(job.run(program)[1], expected)


def raw(name, *rest, **attrs):
    return lambda x: x.context.execute(name, [x, *rest], attrs)[-1]


def twice(name, **attrs):
    return lambda x: x.context.execute(name, [x[0, :, :4], x[1, :, 1:]], attrs)[0]


def batch_norm(**attrs):
    def normalized(x):
        rows = x.reshape(-1, 5)
        images = rows[4:].reshape(2, 2, 2, 5)
        if attrs.get("data_format") == "NCHW":
            images = images.transpose(0, 3, 1, 2)
        inputs = [images, rows[0], rows[1], rows[2], rows[3] + 2]
        return x.context.execute("FusedBatchNormV3", inputs, attrs)[0]

    return normalized


def depthwise(x):
    filters = x[:2, :2, :4].reshape(2, 2, 2, 2)
    attrs = {"strides": [1, 1, 1, 1], "padding": "SAME"}
    return raw("DepthwiseConv2dNative", filters, **attrs)(x.reshape(1, 6, 5, 2))


RAW = {
    **{
        name: raw(name)
        for name in ["Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Relu6", "LeakyRelu"]
    },
    **{name: twice(name) for name in ("AddN", "Div", "SquaredDifference")},
    **{
        f"MatMul-{a}-{b}": twice("MatMul", transpose_a=a, transpose_b=b)
        for a, b in [(True, False), (False, True), (True, True)]
    },
    "SoftmaxCrossEntropyWithLogits": twice("SoftmaxCrossEntropyWithLogits"),
    "BatchMatMulV2": lambda x: raw("BatchMatMulV2", x[0].T, adj_x=True, adj_y=True)(x),
    "BiasAdd": lambda x: raw("BiasAdd", x[0, 0])(x),
    "ClipByValue": lambda x: raw("ClipByValue", x[::-1] * 0.3 - 0.3, x[:, ::-1] * 0.3 + 0.3)(x),
    "Cumsum": raw("Cumsum", -1, exclusive=True, reverse=True),
    "DepthwiseConv2dNative": depthwise,
    "EnsureShape": raw("EnsureShape", shape=(3, -1, 5)),
    "Fill": lambda x: ops.full(x.context, (2, 3), x.sum()),
    "GatherV2": raw("GatherV2", LABELS, 2, batch_dims=1),
    "MatrixBandPart": raw("MatrixBandPart", 1, 0),
    "ReverseV2": raw("ReverseV2", [1]),
    "Select": lambda x: x.context.execute("Select", [[True, False, True], x, x * x], {})[0],
    "Slice": raw("Slice", [1, 0, 2], [1, -1, 2]),
    "Unpack": raw("Unpack", num=4, axis=1),
    "UnsortedSegmentSum": raw("UnsortedSegmentSum", LABELS - 1, 4),
}


@pytest.mark.parametrize("name", RAW)
def test_raw_ops_match_finite_differences(name):
    x = Context().tensor(np.tanh(X.astype(np.float64)) * 0.9)
    step = Y.astype(np.float64) * 1e-7

    def loss(x):
        result = RAW[name](x)
        return (result * np.random.default_rng(2).normal(size=result.shape)).sum()

    slope = float((ops.value_and_grad(loss)(x)[1] * step).sum())
    assert slope == pytest.approx(float(loss(x + step) - loss(x - step)) / 2, rel=1e-5)


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize("is_training", [False, True])
def test_batch_norm_matches_its_formula(is_training, data_format):
    def formula(x):
        rows = x.reshape(-1, 5)
        images = rows[4:].reshape(2, 2, 2, 5)
        mean, variance = rows[2], rows[3] + 2
        if is_training:
            mean, variance = images.mean((0, 1, 2)), ops.var(images, (0, 1, 2))
        y = (images - mean) * ops.rsqrt(variance + 0.01) * rows[0] + rows[1]
        return y.transpose(0, 3, 1, 2) if data_format == "NCHW" else y

    fused = batch_norm(is_training=is_training, data_format=data_format, epsilon=0.01)
    x = Context().tensor(np.tanh(X), "float32")
    got, expected = (
        ops.value_and_grad(lambda x, f=f: ops.sin(f(x)).sum())(x)[1] for f in (fused, formula)
    )
    np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)


def test_second_derivatives():
    def curvature(xp, transform, x):
        def inner(y):  # it also closes over the outer parameter
            hidden = xp.tanh(y @ x[0].T) * xp.sigmoid(y[..., 1:]) + xp.relu(y[..., :4]) ** 3
            return xp.std(xp.take(xp.softmax(hidden), LABELS % 3, 0))

        return transform(inner)(x)[1]

    def outer(xp, transform, x):
        return transform(lambda x: (curvature(xp, transform, x) * Y).sum())(x)[1]

    expected = jax.jit(partial(outer, JAX, jax.value_and_grad))(X)
    actual = outer(ops, ops.value_and_grad, Context().tensor(X))
    np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-3, atol=1e-5)
