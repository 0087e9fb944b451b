"""jax2tf's ops, in a session and under to_jax. TensorFlow's own XLA gives the expected values."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cluster import errors, graph
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.eager import Context

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
ODD = np.float32([0.0, np.nan, -0.0, -np.inf, -np.nan, 1, -1, 0.0])


@pytest.fixture(autouse=True)
def quick_compiles():
    """A session compiles each op apart."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def agree(tf, model, *arrays):
    """Runs `model`, a function from tensors to a dict of tensors, in all three ways."""
    wanted = tf.function(model, jit_compile=True, autograph=False)(*arrays)
    with tf.Graph().as_default() as built:
        inputs = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in arrays]
        outputs = model(*inputs)
    g = graph.Graph(GraphDef.FromString(built.as_graph_def().SerializeToString()))
    fetches, feeds = [each.name for each in outputs.values()], [each.name for each in inputs]
    with graph.Session(g) as session:
        in_session = session.run(fetches, dict(zip(feeds, arrays, strict=True)))
    for results in (in_session, graph.to_jax(g, fetches, feeds)(*arrays)):
        for name, got in zip(outputs, results, strict=True):
            want = wanted[name].numpy()
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            got, want = np.asarray(got, np.float64), want.astype(np.float64)
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, err_msg=name)
            if "sort" in name:
                np.testing.assert_array_equal(np.signbit(got), np.signbit(want), name)


def test_array_ops(tf):
    from tensorflow.compiler.tf2xla.python import xla
    from tensorflow.compiler.xla import xla_data_pb2 as data

    dot = data.DotDimensionNumbers(
        lhs_contracting_dimensions=[1],
        rhs_contracting_dimensions=[1],
        lhs_batch_dimensions=[0],
        rhs_batch_dimensions=[0],
    )
    conv = data.ConvolutionDimensionNumbers(
        input_feature_dimension=2,
        input_spatial_dimensions=[1],
        kernel_input_feature_dimension=1,
        kernel_output_feature_dimension=2,
        kernel_spatial_dimensions=[0],
        output_batch_dimension=1,
        output_spatial_dimensions=[2],
    )

    def gather(x, indices, axis):
        numbers = data.GatherDimensionNumbers(
            offset_dims=[0, 1], collapsed_slice_dims=[1], start_index_map=[1], index_vector_dim=axis
        )
        return xla.gather(x, indices, numbers, [2, 1, 2])

    def model(x, at, odd):
        small, half = tf.cast(x * 40, tf.int8), tf.cast(tf.round(x * 2), tf.bfloat16)
        keys, values = xla.key_value_sort(x[0], small[1])
        return {
            "dot": xla.dot_general(x, x, dot),
            "dot-widens": xla.dot_general(small, small, dot, None, np.int32, use_v2=True),
            "dot-half": xla.dot_general(half, half, dot, None, np.float32, use_v2=True),
            "conv": xla.conv(x, x[:, :3], [2], [[1, 2]], [2], [1], conv),
            "conv-groups": xla.conv(x, x[:, :1], [1], [[-1, 0]], [1], [2], conv, 3, use_v2=True),
            "einsum": xla.einsum(x[0], x[1], "ab,cb->ca"),
            "pad": xla.pad(x, 7.0, [0, -1, 2], [1, 0, -1], [0, 1, 2]),
            "slice-clamps": xla.dynamic_slice(x, at, [1, 2, 2]),
            "slice-empty": xla.dynamic_slice(x, at, [1, 0, 2]),
            "update-clamps": xla.dynamic_update_slice(x, -x[:1, :2, :2], at),
            "gather-scalars": gather(x, at, 1),
            "gather-vectors-first": gather(x, at[None], 0),
            "sort": xla.sort(odd),
            "sort-keys": keys,
            "sort-values": values,
            "precision": xla.reduce_precision(x, 5, 3),
            "barrier": xla.optimization_barrier(x, at)[1],
            "broadcast": xla.add(x, x[0, :, 0], broadcast_dims=[1]),
        }

    agree(tf, model, X, np.int32([-1, 9, 1]), ODD)


def test_ops_that_call_functions(tf):
    from tensorflow.compiler.tf2xla.python import xla
    from tensorflow.compiler.xla import xla_data_pb2 as data

    def of(function, *dtypes):
        scalars = [tf.TensorSpec([], each) for each in dtypes or [tf.float32] * 2]
        return tf.function(function, autograph=False).get_concrete_function(*scalars)

    def arg_max(a, i, b, j):
        is_first = (a > b) | (tf.equal(a, b) & (i < j))
        return tf.where(is_first, a, b), tf.where(is_first, i, j)

    numbers = data.ScatterDimensionNumbers(
        update_window_dims=[1],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0],
        index_vector_dim=1,
    )
    f32, i32 = tf.float32, tf.int32
    add, greatest = of(lambda a, b: a + b), of(lambda a, b: tf.maximum(a, b))
    largest = of(lambda a, b: tf.maximum(tf.abs(a), tf.abs(b)))
    descending = of(lambda a, b, i, j: a > b, f32, f32, i32, i32)
    replace, at_least = of(lambda a, b: b), of(lambda a, b: a >= b)
    arg_max = of(arg_max, f32, i32, f32, i32)
    window = [1, 2, 2], [1, 2, 1]
    padding = [[0, 0], [1, 0], [0, 1]]

    def model(x, at):
        places, ties = tf.reshape(tf.range(30), x.shape), tf.round(x)
        pooled = xla.reduce_window(x, -np.inf, greatest, *window, padding=padding)
        return {
            "reduce": xla.reduce(x, 0.0, [0, 2], add),
            "reduce-any-function": xla.reduce(x, 0.0, [1], largest),
            "arg-max": xla.variadic_reduce([ties, places], [-np.inf, 0], [1], arg_max)[1],
            "pool": pooled,
            "window-dilated": xla.reduce_window(x, 0.0, largest, *window, [1, 2, 1], [1, 1, 2]),
            "unpool": xla.select_and_scatter(ties, *window, padding, pooled, 0.0, at_least, add),
            "scatter-add": xla.scatter(x[0], at, x[1, :4], add, numbers),
            "scatter-drops": xla.scatter(x[0], at[:3], x[1, :3], replace, numbers),
            "sort-stable": xla.variadic_sort([ties, places], 1, descending, True)[1],
        }

    agree(tf, model, X, np.int32([-1, 9, 1, 1]))


def layer(w, x):
    hidden = jnp.tanh(x @ w)
    return jax.lax.scan(lambda a, b: (a + b, a * b), hidden[0], hidden)[1] / x.shape[0]


def test_a_model_from_jax2tf(tf, tmp_path):
    from jax.experimental import jax2tf

    model = tf.Module()
    model.w = tf.Variable(X[0].T, name="w")
    converted = jax2tf.convert(
        layer,
        polymorphic_shapes=[None, "(2 * b, 3)"],
        native_serialization_platforms=("tpu", "cpu"),
        with_gradient=False,
    )
    serve = tf.function(lambda x: {"y": converted(model.w, x)}, autograph=False)
    signature = serve.get_concrete_function(tf.TensorSpec([None, 3], name="x"))
    tf.saved_model.save(model, tmp_path, signature)
    g = graph.load(tmp_path)
    serving = g.signatures["serving_default"]
    function = graph.to_jax(g, [serving.outputs["y"].name], [serving.inputs["x"].name])
    close = {"rtol": 1e-5, "atol": 1e-6, "strict": True}
    with graph.Session(g) as session:
        for x in (X[1, :2], X[1, :4]):
            got = session.call("serving_default", {"x": x})["y"]
            np.testing.assert_allclose(got, layer(X[0].T, x), **close)
        with pytest.raises(errors.InvalidArgumentError, match="do not fit its module"):
            session.call("serving_default", {"x": X[1]})
    got = jax.vmap(lambda x: function(x, variables={"w": X[1].T})[0])(X[:, :4])
    np.testing.assert_allclose(got, np.stack([layer(X[1].T, x) for x in X[:, :4]]), **close)


def module_attrs(function, *arrays):
    exported = jax.export.export(jax.jit(function))(*arrays)
    return {
        "module": exported.mlir_module_serialized,
        "version": exported.calling_convention_version,
        "Sout": [each.shape for each in exported.out_avals],
        "Tout": [each.dtype for each in exported.out_avals],
    }


def test_a_module_for_another_platform_runs_but_has_no_gradient(tf):
    from tensorflow.compiler.tf2xla.python import xla

    with tf.Graph().as_default() as built:
        x = tf.compat.v1.placeholder(tf.float32, name="x")
        tf.identity(xla.call_module([x], platforms=["TPU"], **module_attrs(jnp.sin, X))[0], "y")
    g = graph.Graph(GraphDef.FromString(built.as_graph_def().SerializeToString()))
    function = graph.to_jax(g, ["y:0"], ["x:0"])
    np.testing.assert_allclose(function(X)[0], np.sin(X), atol=1e-6)
    with pytest.raises(errors.UnimplementedError, match="has no gradient"):
        jax.grad(lambda x: function(x)[0].sum())(X)


def test_a_module_keeps_64_bits_and_calls_lapack():
    matrix = np.float64([[4, 1], [1, 3]]) + 2.0**-40
    with jax.enable_x64():
        attrs = module_attrs(jnp.linalg.cholesky, matrix)
    [got] = Context().execute("XlaCallModule", [[matrix]], attrs)
    np.testing.assert_allclose(got.numpy(), np.linalg.cholesky(matrix), rtol=1e-14, strict=True)


@pytest.mark.parametrize(
    ("x", "change", "error", "message"),
    [
        (X[0], {}, errors.InvalidArgumentError, "takes tensor<2x5x3xf32>"),
        (X, {"Tout": ["int32"]}, errors.InvalidArgumentError, "'Tout' does not match"),
        (X, {"module": b"ML\xefR"}, errors.InvalidArgumentError, "corrupt"),
        (X, {"version": 2}, errors.UnimplementedError, "version 2"),
    ],
)
def test_a_module_that_does_not_fit_is_explained(x, change, error, message):
    with pytest.raises(error, match=message):
        Context().execute("XlaCallModule", [[x]], module_attrs(jnp.sin, X) | change)


@pytest.mark.parametrize(
    ("numbers", "message"),
    [(b"\x0a\x05\x01", "not a serialized"), (b"\x0a\x01\x00\x12\x01\x01", "same shape")],
)
def test_bad_dimension_numbers_are_explained(numbers, message):
    attrs = {"dimension_numbers": numbers, "precision_config": ""}
    with pytest.raises(errors.InvalidArgumentError, match=message):
        Context().execute("XlaDot", [X, X], attrs)


def test_without_jax_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(errors.FailedPreconditionError, match=r"podslice\[jax\]"):
        Context().execute("XlaSort", [ODD])
