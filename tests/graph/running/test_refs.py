"""Ref variables, and the order of reads and writes, against TensorFlow."""

import numpy as np
import pytest

from cluster import Context, errors
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.graph import Graph, Session

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1


def variable(value, resource=False):
    return v1.Variable(value, use_resource=resource)


def training(optimizer, resource=False):
    def build():
        w = variable([[1.0, -2.0], [0.5, 3.0]], resource)
        loss = tf.reduce_sum(tf.square(tf.matmul(w, w)))
        return [optimizer().minimize(loss), loss]

    return build


def snapshot_before_and_after_a_write():
    v = variable(1.0)
    before = v * 2
    with tf.control_dependencies([v1.assign_add(v, before)]):
        return [before, v * 10]


def variable_with_its_update():
    v = variable(1.0)
    return [v.value(), v1.assign_add(v, 1.0).op]


def scatters():
    writes = (v1.scatter_add, v1.scatter_sub, v1.scatter_mul, v1.scatter_max, v1.scatter_update)
    return [write(variable([1.0, 2.0, 3.0]), [2, 0], [5.0, 0.5]) for write in writes]


def growing():
    v = v1.Variable([1.0], validate_shape=False, shape=tf.TensorShape(None), use_resource=False)
    return [v1.assign(v, tf.concat([v, v], 0), validate_shape=False)]


def counting():
    v = variable(0)
    return [v.count_up_to(10), v1.is_variable_initialized(v)]


def initialized_from_another():
    v1.disable_control_flow_v2()
    try:
        return [variable(variable(2.0).initialized_value() * 3).value()]
    finally:
        v1.enable_control_flow_v2()


def temporary():
    ref = tf.raw_ops.TemporaryVariable(shape=[2], dtype=tf.float32, var_name="t")
    ref = v1.assign_add(v1.assign(ref, [1.0, 2.0]), [1.0, 1.0])
    return [tf.raw_ops.DestroyTemporaryVariable(ref=ref, var_name="t")]


def seeded_draws():
    return [tf.random.uniform([2], seed=1), tf.random.uniform([2], seed=1) + 1]


def no_native_kernel():
    return [tf.math.igamma(variable(2.0), 1.5)]


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(training(lambda: v1.train.GradientDescentOptimizer(0.001)), id="descent"),
        pytest.param(training(lambda: v1.train.MomentumOptimizer(0.001, 0.9)), id="momentum"),
        pytest.param(training(lambda: v1.train.AdamOptimizer(0.1)), id="adam"),
        pytest.param(training(lambda: v1.train.AdamOptimizer(0.1), True), id="resource-adam"),
        snapshot_before_and_after_a_write,
        variable_with_its_update,
        scatters,
        growing,
        counting,
        initialized_from_another,
        temporary,
        seeded_draws,
        no_native_kernel,
    ],
)
def test_three_runs_match_tensorflow(build):
    config = v1.ConfigProto(inter_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default() as graph, v1.Session(config=config) as theirs:
        fetches = [each.name for each in build()]
        init = v1.global_variables_initializer().name
        graph_def = GraphDef.FromString(graph.as_graph_def().SerializeToString())
        context = Context(fallback="tf" if build is no_native_kernel else None)
        ours = Session(Graph(graph_def), context)
        for names in ([init], fetches, fetches, fetches):
            for actual, expected in zip(ours.run(names), theirs.run(names), strict=True):
                if expected is None:
                    assert actual is None
                else:
                    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_a_refused_write_changes_nothing(g):
    g.variable("v", [1, 2])
    g.add("set", "Assign", "v", g.placeholder("x"))
    g.add("step", "ApplyGradientDescent", "v", g.const("rate", 1), "x")
    session = g.session()
    with pytest.raises(errors.FailedPreconditionError, match=r"'step'.*'v' has no value"):
        session.run("step", {"x": [1, 1]})
    with pytest.raises(errors.InvalidArgumentError, match="shape"):
        session.run("set", {"x": [1]})
    session.run("v/init")
    for name, feeds in [("set", {}), ("step", {}), ("set", {"v": [0]})]:
        with pytest.raises(errors.InvalidArgumentError, match=f"'{name}'"):
            session.run(name, {"x": [1], **feeds})
    assert session.run("v:0").tolist() == [1, 2]
