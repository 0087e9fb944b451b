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

pytestmark = pytest.mark.slow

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


@pytest.fixture
def quick_compiles():
    """Optimizing a random number generator or a loop's gradient takes XLA seconds."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def function_of(g, **options):
    return graph.to_jax(g, ["out:0"], ["x:0", "n:0"], **{"initialize": True, **options})


def repeat(tf, count, step, start, **options):
    body = lambda i, value: [i + 1, step(i, value)]  # noqa: E731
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
    assert (text.count("scan["), text.count("cond[")) == (1, 1)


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
        (lambda tf, x, n: tf.random.normal([3], name="bad"), "Pass key="),
        (lambda tf, x, n: x * tf.random.uniform([3], name="bad"), "Pass key="),
        (lambda tf, x, n: tf.random.poisson(1.0, [3], name="bad"), "random state"),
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
    "in-a-scan": lambda tf, x, n: repeat(
        tf, 2, lambda i, v: v + tf.gather(x, i + n, name="bad"), x
    ),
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

model = graph.to_jax(graph.load(sys.argv[1]), ["loss:0"], ["x:0"], initialize=True)
mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)

@jax.jit
def step(variables, x):
    loss, grads = jax.value_and_grad(lambda v: model(x, variables=v)[0])(variables)
    return jax.tree.map(lambda v, g: v - 0.1 * g, variables, grads), loss

def train(variables, x):
    losses = []
    for _ in range(5):
        variables, loss = step(variables, x)
        losses.append(float(loss))
    return variables, losses

x = np.random.default_rng(0).standard_normal((4, 3), np.float32)
columns, rows = (jax.NamedSharding(mesh, spec) for spec in (jax.P(None, "model"), jax.P("data")))
_, alone = train(model.variables, x)
tuned, losses = train(jax.device_put(model.variables, columns), jax.device_put(x, rows))
print(tuned["w"].sharding.shard_shape((3, 4)), np.allclose(losses, alone), losses[4] < losses[0])
"""


def test_sharded_arguments_are_checked_and_trained_and_stay_sharded(build, tmp_path):
    def model(tf, x, n):
        hidden = tf.matmul(x, tf.Variable(X.T, name="w"))
        tf.reduce_mean(tf.square(repeat(tf, 2, lambda i, v: tf.tanh(v), hidden) - 1), name="loss")
        return tf.check_numerics(x * 2, "not finite")

    g, _ = build(model)
    graph.save(g, tmp_path / "g.pb")
    result = subprocess.run(
        [sys.executable, "-c", SHARDED, tmp_path / "g.pb"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    expected = [*["(1, 3) 24.0", "True"] * 2, "(3, 2) True True"]
    assert result.stdout.splitlines() == expected, result.stderr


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


def weights(tf, x, n):
    old = tf.Variable(X[0], use_resource=False, name="old")
    new = tf.Variable(X, use_resource=True, name="new")
    tf.Variable(1.0, name="unused")
    count = tf.Variable(2, name="count") + 0
    return repeat(tf, count, lambda i, v: tf.tanh(v * old + tf.gather(new, i) + new[3]), x)


def recurrent(tf, x, n):
    """Reads one TensorArray or list, and writes another."""
    return tf.scan(lambda a, b: tf.tanh(a * b + x[0]), x)


def nested(tf, x, n):
    def inner(i, value):
        return repeat(tf, 2, lambda j, v: tf.cond(i > j, lambda: tf.sin(v), lambda: v * x), value)

    return repeat(tf, tf.shape(x)[0], inner, x, maximum_iterations=3)


def doubling(tf, x, n):
    """The condition reads the shape of a variable, and a counter that another counter drives."""
    return tf.while_loop(
        lambda i, step, v: i < 3 * tf.shape(v)[0],
        lambda i, step, v: (i + step, step * 2, tf.sin(v) * x),
        [0, 1, x],
    )[2]


@pytest.mark.parametrize(
    ("model", "flow"), [(recurrent, "v1"), (recurrent, "v2"), (nested, "v2"), (doubling, "v1")]
)
def test_a_loop_with_a_known_trip_count_has_a_gradient(build, quick_compiles, model, flow):
    function = function_of(build(model, flow)[0])
    _, reference = build(lambda tf, x, n: tf.gradients(tf.square(model(tf, x, n)), x)[0], flow)
    gradient = jax.jit(jax.grad(lambda x: (function(x, 0)[0] ** 2).sum()))
    assert "scan[" in str(gradient.trace(X).jaxpr)
    np.testing.assert_allclose(gradient(X), reference(X, 0), rtol=1e-4, atol=1e-6)


def test_a_count_that_the_data_changes_is_not_known(build):
    def model(tf, x, n):
        step = lambda i, v: (i + tf.cond(i < 2, lambda: 1, lambda: n), v * 2)  # noqa: E731
        return tf.while_loop(lambda i, v: i < 6, step, [0, x])[1]

    g, reference = build(model)
    for n in (1, 4):
        np.testing.assert_array_equal(function_of(g)(X, n)[0], reference(X, n))


def test_variables_are_arguments(build, quick_compiles):
    def gradients(tf, x, n):
        found = tf.gradients(weights(tf, x, n), tf.global_variables()[:2])
        return tf.concat([found[0][None], tf.convert_to_tensor(found[1])], 0)

    g, reference = build(weights)
    function = function_of(g)
    assert list(function.variables) == ["new", "old"]
    got = jax.jit(jax.grad(lambda v: function(X, 0, variables=v)[0].sum()))(function.variables)
    wanted = build(gradients)[1](X, 0)
    np.testing.assert_allclose([got["old"], *got["new"]], wanted, rtol=1e-4, atol=1e-6)
    [zeroed] = jax.jit(function)(X, 0, variables={"old": np.zeros(3, np.float32)})
    np.testing.assert_allclose(zeroed, np.tile(np.tanh(X[1] + X[3]), (4, 1)), rtol=1e-5)
    np.testing.assert_allclose(function(X, 0)[0], reference(X, 0), rtol=1e-5, atol=1e-6)
    for wrong, message in [
        ({"olds": X[0]}, "did you mean 'old'"),
        ({"old": X}, r"float32 of shape \(3,\)"),
        ({"old": np.zeros(3, np.int32)}, "not int32"),
        ([X], "as a dict"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=message):
            function(X, 0, variables=wrong)


def old_dropout(tf, x, keep):
    return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))


# Each is off with n = 0, and with n = 1 drops half.
DROPOUTS = {
    "fed-flag": lambda tf, x, n: tf.cond(n > 0, lambda: tf.nn.dropout(x, rate=0.5), lambda: x),
    "fed-rate": lambda tf, x, n: tf.nn.dropout(x, rate=tf.cast(n, tf.float32) / 2),
    "fed-keep-in-a-loop": lambda tf, x, n: repeat(
        tf, 1, lambda i, v: old_dropout(tf, v, 1 - tf.cast(n, tf.float32) / 2), x
    ),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_needs_a_key_only_when_it_is_on(build, name):
    g, _ = build(DROPOUTS[name])
    function, ones = function_of(g), np.ones((400, 3), np.float32)
    np.testing.assert_array_equal(function(ones, 0)[0], ones)
    with pytest.raises(errors.InvalidArgumentError, match=r"RandomUniform.*Pass key="):
        function(ones, 1)
    with pytest.raises(errors.UnimplementedError, match="Pass key="):
        function_of(g, checks=False)(ones, 0)


def test_dropout_draws_from_the_key(build, quick_compiles):
    function, ones = function_of(build(DROPOUTS["fed-rate"])[0]), np.ones((400, 3), np.float32)
    np.testing.assert_array_equal(function(ones, 0, key=jax.random.key(0))[0], ones)
    [dropped] = function(ones, 1, key=jax.random.key(0))
    assert np.unique(dropped).tolist() == [0, 2]
    assert 0.9 < dropped.mean() < 1.1


def test_dropout_that_is_off_by_default_leaves_no_check(build):
    g, _ = build(lambda tf, x, n: old_dropout(tf, x, tf.placeholder_with_default(1.0, [])))
    np.testing.assert_array_equal(function_of(g, checks=False)(X, 0)[0], X)


def test_each_draw_is_new_unless_the_seeds_are_equal(build, quick_compiles):
    def model(tf, x, n):
        def draw(_=None):
            return tf.cond(n > 0, lambda: tf.random.uniform([3]), lambda: x[0])

        twins = [tf.random.uniform([1, 3], seed=7) for _ in range(2)]
        return tf.concat([*twins, [draw()], tf.map_fn(draw, x)], 0)

    function = jax.jit(function_of(build(model)[0]))
    first, again, other = (function(X, 1, key=jax.random.key(seed))[0] for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    np.testing.assert_array_equal(first[0], first[1])
    assert len(np.unique([first[1:], other[1:]])) == 2 * first[1:].size


def test_samples_have_their_distributions(build, quick_compiles):
    def model(tf, x, n):
        logits = tf.math.log([[1.0, 0.0, 3.0]])
        samples = [
            tf.random.normal([4000]),
            tf.random.truncated_normal([4000]),
            tf.random.uniform([4000], 1, n, tf.int32),
            tf.random.categorical(logits, 4000, tf.int32)[0],
            tf.random.shuffle(tf.range(4000)),
        ]
        return tf.stack([tf.cast(each, tf.float32) for each in samples])

    function = function_of(build(model)[0])
    [samples] = function(X, 4, key=jax.random.PRNGKey(0))
    normal, truncated, integers, classes, shuffled = np.asarray(samples)
    np.testing.assert_allclose(
        [normal.mean(), normal.std(), truncated.std()], [0, 1, 0.88], atol=0.06
    )
    assert abs(truncated).max() < 2
    assert (set(integers), set(classes)) == ({1, 2, 3}, {0, 2})
    assert 1.4 < classes.mean() < 1.6
    assert sorted(shuffled) == list(range(4000)) != list(shuffled)
    with pytest.raises(errors.InvalidArgumentError, match="minval must be less"):
        function(X, 1, key=jax.random.PRNGKey(0))
    for wrong in (0, jax.random.split(jax.random.key(0)), np.zeros(3, np.uint32)):
        with pytest.raises(errors.InvalidArgumentError, match="one PRNG key"):
            function(X, 4, key=wrong)
