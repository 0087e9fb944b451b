"""TensorFlow builds and runs each graph, and its JAX function must agree or refuse by name."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.experimental import checkify

from cluster import errors, graph
from cluster.core.protos.graph_pb2 import GraphDef

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)


@pytest.fixture
def build():
    """Gives the Graph of `out = model(tf, x, n)`, and a function that runs it on TensorFlow."""
    from tensorflow.compat import v1

    was_on = v1.control_flow_v2_enabled()

    def build(model, flow="v1"):
        (v1.enable_control_flow_v2 if flow == "v2" else v1.disable_control_flow_v2)()
        with v1.Graph().as_default() as built:
            x, n = v1.placeholder(v1.float32, [None, 3], "x"), v1.placeholder(v1.int32, [], "n")
            v1.identity(model(v1, x, n), "out")
            initializer = v1.global_variables_initializer()

        def reference(x, n):
            with v1.Session(graph=built) as session:
                session.run(initializer)
                return session.run("out:0", {"x:0": x, "n:0": n})

        return graph.Graph(GraphDef.FromString(built.as_graph_def().SerializeToString())), reference

    yield build
    (v1.enable_control_flow_v2 if was_on else v1.disable_control_flow_v2)()


def function_of(g, **options):
    return graph.to_jax(g, ["out:0"], ["x:0", "n:0"], **{"initialize": True, **options})


def repeat(tf, count, step, start, **options):
    body = lambda i, value: (i + 1, step(i, value))  # noqa: E731
    return tf.while_loop(lambda i, _: i < count, body, [0, start], **options)[1]


def shapes_inside_flow(tf, x, n):
    rows = tf.shape(x)[0]

    def step(i, value):
        counted = lambda: value + tf.cast(tf.range(rows), tf.float32)[:, None]  # noqa: E731
        return tf.cond(i > 0, counted, lambda: tf.reshape(value, [rows, 3]) * 2)

    return repeat(tf, n, step, x)


def variables(tf, x, n):
    old = tf.Variable(X[0], use_resource=False)
    new = tf.Variable(X, use_resource=True)
    return repeat(tf, n, lambda i, value: value * old + tf.gather(new, i), x)


def gradient_of_scan(tf, x, n):
    x = tf.reshape(x, [4, 3])
    return tf.gradients(tf.scan(lambda a, b: tf.tanh(a * b), x), x)[0]


def gradient_of_cond(tf, x, n):
    return tf.gradients(tf.cond(n > 1, lambda: tf.sin(x * x), lambda: tf.exp(x[1:])[0] * x), x)[0]


def gradient_of_cond_in_loop(tf, x, n):
    def step(i, value):
        return tf.cond(tf.equal(i, n), lambda: tf.sin(value) * x[0], lambda: tf.tanh(value * x))

    return tf.gradients(repeat(tf, 3, step, x), x)[0]


def computed_slices(tf, x, n):
    taken = x[n - 1, 1:] * x[..., None, n - 2][:2, 0] + tf.slice(x, [n, 1], [1, -1])
    return tf.gradients(tf.square(x[n, ::-1]), x)[0] + tf.reduce_sum(taken)


MODELS = {
    "shapes-inside-flow": shapes_inside_flow,
    "variables": variables,
    "map": lambda tf, x, n: tf.map_fn(lambda row: row[:2] * tf.cast(n, tf.float32), x),
    "gradient-of-scan": gradient_of_scan,
    "gradient-of-cond": gradient_of_cond,
    "gradient-of-cond-in-loop": gradient_of_cond_in_loop,
}


@pytest.mark.parametrize(
    ("model", "flow"),
    [
        *(pytest.param(m, v, id=f"{k}-{v}") for k, m in MODELS.items() for v in ("v1", "v2")),
        pytest.param(computed_slices, "v2", id="computed-slices"),
        pytest.param(
            lambda tf, x, n: tf.switch_case(n - 1, [lambda: x, lambda: -x, lambda: x * x]),
            "v2",
            id="case-out-of-range",
        ),
        pytest.param(
            lambda tf, x, n: tf.dynamic_stitch([[5, 0, 1, 2], 3], [tf.roll(x, 1, 0), x[0]])[:4],
            "v2",
            id="moved-elements",
        ),
        pytest.param(
            lambda tf, x, n: tf.cond(tf.size(x) > 99, lambda: tf.random.normal([3]), lambda: x[0]),
            "v1",
            id="random-branch-turned-off",
        ),
    ],
)
def test_it_agrees_with_tensorflow(build, model, flow):
    g, reference = build(model, flow)
    function = jax.jit(function_of(g))
    for n in (0, 2):
        [got] = function(X, n)
        np.testing.assert_allclose(got, reference(X, n), rtol=1e-5, atol=1e-6, strict=True)


def test_flow_stays_flow(build):
    g, _ = build(
        lambda tf, x, n: repeat(tf, 5, lambda i, v: tf.cond(i > n, lambda: v, v.__neg__), x)
    )
    text = str(jax.make_jaxpr(function_of(g))(X, 1))
    assert (text.count("while["), text.count("cond[")) == (1, 1)


def test_products_have_the_highest_precision_and_a_gradient(build):
    function = function_of(build(lambda tf, x, n: tf.matmul(x, X.T))[0])
    assert "HIGHEST" in str(jax.make_jaxpr(function)(X, 1))
    gradient = jax.grad(lambda x: function(x, 1)[0].sum())(X)
    np.testing.assert_allclose(gradient, np.tile(X.sum(0), (4, 1)), rtol=1e-5)


def growing(tf, x, n):
    shapes = [tf.TensorShape([]), tf.TensorShape([None, 3])]
    step = lambda i, value: tf.concat([value, value], 0)  # noqa: E731
    return repeat(tf, n, step, x, shape_invariants=shapes, name="bad")


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            lambda tf, x, n: tf.assign_add(tf.Variable(0, use_resource=False), n, name="bad"),
            "changes a variable",
        ),
        (lambda tf, x, n: tf.random.normal([3], name="bad"), "random state"),
        (lambda tf, x, n: tf.strings.length(tf.as_string(x, name="bad")), "of string"),
        (lambda tf, x, n: tf.unique(x[0], name="bad")[0], "on the host"),
        (lambda tf, x, n: tf.fill([n], 1.0, name="bad"), "'dims' depends on the data"),
        (lambda tf, x, n: tf.cond(n > 0, lambda: x, lambda: x[1:], name="bad"), "one shape"),
        (growing, "one shape"),
    ],
)
def test_a_refusal_names_the_node(build, model, reason):
    g, _ = build(model, "v2")
    with pytest.raises(errors.UnimplementedError, match=f"node 'bad.*{reason}"):
        jax.jit(function_of(g))(X, 1)


def test_64_bits_are_kept_or_refused(build):
    g, reference = build(lambda tf, x, n: tf.cast(x, tf.float64, "wide") + 2.0**-40)
    function = jax.jit(function_of(g))
    with jax.enable_x64(False), pytest.raises(errors.UnimplementedError, match=r"'wide'.*float64"):
        function(X, 0)
    with jax.enable_x64():
        np.testing.assert_array_equal(function(X, 0)[0], reference(X, 0), strict=True)


def test_checkify_sees_asserts_and_bad_indices(build):
    def model(tf, x, n):
        with tf.control_dependencies([tf.Assert(n > 0, ["too {few}", n])]):
            return tf.gather(x, n, name="row") + tf.gather_nd(x, [[0, n]], name="cell")

    function = jax.jit(checkify.checkify(function_of(build(model)[0])))
    assert function(X, 2)[0].get() is None
    assert "too {few}" in function(X, 0)[0].get()
    assert "'cell'" in function(X, 3)[0].get()
    assert "'row'" in function(X[:2], 2)[0].get()


def asserted(tf, x, n):
    with tf.control_dependencies([tf.Assert(n < 9, ["too many"], name="bad")]):
        return x * 2


def endless_past_the_end(tf, x, n):
    """XLA clamps the index, so with no check the loop would read the last row for good."""
    rows = tf.constant([0, 0, 0, 1])
    [end] = tf.while_loop(
        lambda i: tf.not_equal(tf.gather(rows, i, name="bad"), 0),
        lambda i: [i + 1],
        [n],
        return_same_structure=True,
    )
    return x * tf.cast(end, tf.float32)


def as_factor(model):
    return lambda tf, x, n: x * tf.cast(model(tf, n), tf.float32)


# Each passes with n = 2, and fails with n = 9.
FAILING = {
    "assert": asserted,
    "check-numerics": lambda tf, x, n: tf.check_numerics(
        x / tf.cast(9 - n, tf.float32), "inf", name="bad"
    ),
    "gather": lambda tf, x, n: tf.gather(x, n, name="bad"),
    "in-a-branch": lambda tf, x, n: tf.cond(
        n > 3, lambda: tf.gather(x, n + 4, name="bad"), lambda: x[0]
    ),
    "in-a-loop": lambda tf, x, n: repeat(tf, n, lambda i, v: v + tf.gather(x, i, name="bad"), x),
    "in-a-loops-condition": endless_past_the_end,
    "floor-div": as_factor(lambda tf, n: tf.raw_ops.FloorDiv(x=7, y=9 - n, name="bad")),
    "floor-mod": as_factor(lambda tf, n: tf.raw_ops.FloorMod(x=8, y=9 - n, name="bad")),
    "constant-zero-divisor": lambda tf, x, n: tf.cond(
        n > 3,
        lambda: as_factor(lambda tf, n: tf.raw_ops.Div(x=n, y=0, name="bad"))(tf, x, n),
        lambda: x,
    ),
    "power": as_factor(lambda tf, n: tf.pow(2, 3 - n, name="bad")),
    "label": lambda tf, x, n: tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
        features=x, labels=tf.fill([4], n), name="bad"
    )[0],
    "segment": lambda tf, x, n: tf.math.unsorted_segment_sum(x, [0, -1, n, 1], 3, name="bad"),
}


@pytest.mark.parametrize("name", FAILING)
def test_a_failed_check_is_an_error(build, name):
    g, reference = build(FAILING[name], "v2")
    function = function_of(g)
    for run, error in [(function, errors.InvalidArgumentError), (jax.jit(function), RuntimeError)]:
        with pytest.raises(error, match=r"node '[^']*(bad|Assert)"):
            jax.block_until_ready(run(X, 9))
        np.testing.assert_allclose(run(X, 2)[0], reference(X, 2), rtol=1e-5)


def test_checks_hold_under_transformations(build):
    function = function_of(build(asserted)[0])
    gradient = jax.grad(lambda x, n: function(x, n)[0].sum())
    batched = jax.vmap(lambda x, n: function(x, n)[0], (None, 0))
    for run, good, bad in [(gradient, 2, 9), (batched, np.int32([1, 2]), np.int32([1, 9]))]:
        for form in (run, jax.jit(run)):
            with pytest.raises((errors.InvalidArgumentError, RuntimeError), match="too many"):
                jax.block_until_ready(form(X, bad))
            assert form(X, good).shape[-2:] == X.shape
    np.testing.assert_array_equal(gradient(X, 2), np.full_like(X, 2))


@pytest.mark.parametrize("name", ["in-a-branch", "in-a-loop"])
def test_vmap_checks_only_the_way_that_each_row_takes(build, name):
    g, reference = build(FAILING[name])
    counts = np.int32([0, 3])
    [got] = jax.jit(jax.vmap(function_of(g), (None, 0)))(X, counts)
    np.testing.assert_allclose(got, [reference(X, n) for n in counts], rtol=1e-5)


def test_only_a_graph_with_checks_on_calls_the_host(build):
    g, _ = build(asserted)
    unchecked = function_of(g, checks=False)
    np.testing.assert_array_equal(jax.jit(unchecked)(X, 9)[0], X * 2)
    assert "too many" in checkify.checkify(unchecked)(X, 9)[0].get()
    cannot_fail = function_of(build(lambda tf, x, n: repeat(tf, n, lambda i, v: v * 2, x))[0])
    for function, calls in [(function_of(g), True), (unchecked, False), (cannot_fail, False)]:
        assert ("callback" in jax.jit(function).lower(X, 2).as_text()) == calls


SHARDED = """
import sys, jax, numpy as np
from cluster import graph
function = jax.jit(graph.to_jax(graph.load(sys.argv[1]), ["out:0"], ["x:0"]))
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    rows = jax.NamedSharding(jax.make_mesh((4,), ("rows",), (kind,)), jax.P("rows"))
    x = np.ones((4, 3), np.float32)
    [y] = function(jax.device_put(x, rows))
    print(y.sharding.shard_shape(y.shape), float(y.sum()))
    x[3] = np.nan
    try:
        jax.block_until_ready(function(jax.device_put(x, rows)))
    except RuntimeError as error:
        print("not finite" in str(error))
"""


def test_sharded_inputs_are_checked_and_stay_sharded(build, tmp_path):
    g, _ = build(lambda tf, x, n: tf.check_numerics(x * 2, "not finite"))
    graph.save(g, tmp_path / "g.pb")
    result = subprocess.run(
        [sys.executable, "-c", SHARDED, tmp_path / "g.pb"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.stdout.splitlines() == ["(1, 3) 24.0", "True"] * 2, result.stderr


def test_a_model_with_no_checkpoint_is_refused(build):
    g, _ = build(variables)
    with pytest.raises(errors.FailedPreconditionError, match=r"no checkpoint.*initialize=True"):
        graph.to_jax(g, ["out:0"], ["x:0", "n:0"])


def test_a_gradient_that_the_graph_forbids_or_replaces_is_refused(build):
    def reversal(tf, x, n):
        return tf.custom_gradient(lambda x: (x * 2, lambda g: -g))(x)

    def prevented(tf, x, n):
        return tf.raw_ops.PreventGradient(input=x * 2, message="frozen")

    for model, reason in [(reversal, "custom gradient"), (prevented, "frozen")]:
        function = jax.jit(function_of(build(model)[0]))
        np.testing.assert_array_equal(function(X, 0)[0], X * 2)
        with pytest.raises(errors.UnimplementedError, match=reason):
            jax.grad(lambda x, f=function: f(x, 0)[0].sum())(X)


def test_wrong_calls_are_explained(build):
    g, _ = build(lambda tf, x, n: x + tf.raw_ops.VariableV2(shape=[], dtype=tf.float32, name="v"))
    function = jax.jit(function_of(g))
    for arguments, message in [
        ((X,), "one array for each"),
        ((X.T, 0), "takes the shape"),
        ((X, 0.5), "takes int32"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=message):
            function(*arguments)
    with pytest.raises(errors.FailedPreconditionError, match="'v' has no value"):
        function(X, 0)
    with pytest.raises(errors.InvalidArgumentError, match="feed 'x:0'"):
        graph.to_jax(g, ["out:0"], [])
