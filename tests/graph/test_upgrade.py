"""TensorFlow runs each graph before and after its upgrade, and must do the same."""

from contextlib import contextmanager

import numpy as np
import pytest

from cluster import errors, graph
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.graph.codec import decode, encode
from cluster.graph.ir import Body, Module, Node, Port
from cluster.graph.verify import verify

FLOW = {"Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond"}
FLOAT = np.dtype(np.float32)


@pytest.fixture(scope="module")
def v1():
    from tensorflow.compat import v1

    was_on = v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    yield v1
    if was_on:
        v1.enable_control_flow_v2()


def upgraded(g):
    result = graph.upgrade(g)
    module = decode(result.graph_def)
    verify(module)
    ops = {node.op.removeprefix("Ref") for body in module.bodies() for node in body.nodes.values()}
    assert not ops & FLOW
    return result


def as_graph(built):
    return graph.Graph(GraphDef.FromString(built.as_graph_def().SerializeToString()))


@contextmanager
def session_of(v1):
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with v1.Graph().as_default(), v1.Session(config=config) as session:
        yield session


def outcomes(v1, g, steps):
    results = []
    with session_of(v1) as session:
        v1.import_graph_def(v1.GraphDef.FromString(g.graph_def.SerializeToString()), name="")
        for fetches, feeds in steps:
            try:
                results.append(session.run(fetches, feeds))
            except v1.errors.InvalidArgumentError:
                results.append("InvalidArgument")
    return results


def switch(v1, data, predicate):
    return v1.raw_ops.Switch(data=data, pred=predicate)


def merge(v1, *inputs):
    return v1.raw_ops.Merge(inputs=inputs)


def after(v1, effect, value):
    with v1.control_dependencies([effect]):
        return v1.identity(value)


# Each builder takes two scalar placeholders, and returns the lists of fetches to run in turn.


def three_ways(v1, x, y):
    low, high = switch(v1, x, x > 0)
    small, big = switch(v1, high, high > 2)
    return [list(merge(v1, big * 2, -low, small + 1))]


def ways_on_separate_predicates(v1, x, y):
    ways = [switch(v1, x * k, v1.equal(x, k))[1] for k in (1.0, 3.0, 7.0)]
    return [[merge(v1, *ways)[0] + 1]]


def negated_predicate(v1, x, y):
    p = x > 0
    return [list(merge(v1, switch(v1, x, p)[1] + 1, switch(v1, y, ~p)[1]))]


def dead_fetch(v1, x, y):
    return [[switch(v1, x, x > 0)[1] * 2]]


def same_predicate_nested(v1, x, y):
    p = x > 0
    return [[v1.cond(p, lambda: v1.cond(p, lambda: x + 1, lambda: y * 2), lambda: y - 1)]]


def outputs_with_their_own_feeds(v1, x, y):
    first, second = v1.cond(x > 0, lambda: (x + 1, y + 1), lambda: (x - 1, y - 1))
    return [[first], [second]]


def outputs_with_their_own_effects(v1, x, y):
    v = v1.Variable(0.0, use_resource=True)

    def both():
        shared = after(v1, v.assign_add(1.0), x)
        return shared + 1, after(v1, v.assign_add(10.0), shared)

    first, second = v1.cond(x > 0, both, lambda: (x, x))
    return [[first], [v.value()], [first, second], [v.value()]]


def exits_with_their_own_feeds_and_effects(v1, x, y):
    v = v1.Variable(0, use_resource=False)

    def body(i, a, b):
        return i + 1, a * 2, after(v1, v1.assign_add(v, 1), b + y)

    _, a, b = v1.while_loop(lambda i, *_: i < 3, body, [0, x, 0.0], parallel_iterations=1)
    return [[a], [v.value()], [a, b], [v.op.outputs[0]]]


def optimizer_on_a_ref_variable(v1, x, y):
    v = v1.Variable([1.0, 2.0], use_resource=False)
    train = v1.train.AdamOptimizer(0.1).minimize(v1.reduce_sum(v * v * x))
    changed = v1.cond(x > 0, lambda: v1.scatter_add(v, [0], [x]), lambda: v1.assign_sub(v, [x, x]))
    return [[changed], [train], [v.value()], [v1.is_variable_initialized(v)]]


def gradient_of_nested_conds_in_nested_loops(v1, x, y):
    def step(a):
        return v1.cond(a > 0, lambda: v1.cond(a > 1, lambda: v1.sin(a), lambda: a * x), lambda: -a)

    def repeat(f, start):
        return v1.while_loop(lambda i, _: i < 3, lambda i, a: (i + 1, f(a)), [0, start])[1]

    out = repeat(lambda a: repeat(step, a * y), x)
    return [[out], v1.gradients(out, [x, y])]


def second_gradient_of_a_cond(v1, x, y):
    out = v1.cond(x > 0, lambda: v1.exp(x) * x, lambda: v1.tanh(x * y))
    return [v1.gradients(v1.gradients(out, x), x)]


def second_gradient_of_nested_conds(v1, x, y):
    def inner():
        return v1.cond(x > 2, lambda: v1.sin(x) * y, lambda: x * x * x)

    out = v1.cond(x > 0, inner, lambda: v1.tanh(x * y))
    return [v1.gradients(v1.gradients(out, x), [x, y])]


def third_gradient_of_conds_nested_on_one_predicate(v1, x, y):
    p = x > 0

    def inner():
        return v1.cond(p, lambda: v1.sin(x) * x, lambda: x * y)

    out = v1.cond(p, lambda: v1.cond(x > 2, inner, lambda: v1.exp(x)), inner) * x
    orders = [out]
    for _ in range(3):
        orders += v1.gradients(orders[-1], x)
    return [orders]


def merge_with_one_possible_way_in_a_branch(v1, x, y):
    p = x > 0
    low, high = switch(v1, x, p)
    only = merge(v1, *switch(v1, high, p))[0]
    return [[merge(v1, low, only * y)[0]]]


def tensor_array_in_a_cond(v1, x, y):
    row = v1.stack([x, y, x])
    out = v1.cond(x > 0, lambda: v1.scan(lambda a, b: a * b, row), lambda: row)
    return [[out, *v1.gradients(out, [x, y])]]


def growing_shape(v1, x, y):
    loop = v1.while_loop(
        lambda a: v1.size(a) < 5,
        lambda a: v1.concat([a, a + 1], 0),
        [v1.stack([x])],
        [v1.TensorShape([None])],
    )
    return [[loop]]


def control_edge_around_a_cond(v1, x, y):
    v = v1.Variable(0.0, use_resource=True)
    with v1.control_dependencies([v.assign_add(1.0)]):
        out = v1.cond(x > 0, v.read_value, lambda: v1.constant(5.0))
    return [[out], [v.value()]]


def ref_as_a_loop_variable(v1, x, y):
    ref = v1.Variable(1.0, use_resource=False).op.outputs[0]

    def body(i, ref):
        return i + 1, v1.assign_add(ref, x)

    _, out = v1.while_loop(lambda i, _: i < 3, body, [0, ref], parallel_iterations=1)
    return [[out], [ref]]


def write_in_a_bare_branch(v1, x, y):
    v = v1.Variable(0.0, use_resource=False)
    return [[v1.assign_add(v, switch(v1, x, x > 0)[1]).op], [v.value()]]


def variable_in_a_loops_test(v1, x, y):
    v = v1.Variable(0.0, use_resource=True)
    out = v1.while_loop(
        lambda _: v.read_value() < x * 2, lambda a: after(v1, v.assign_add(1.0), a + y), [x]
    )
    return [[out], [v.value()]]


def old_table_in_a_cond(v1, x, y):
    ops = v1.raw_ops
    table = ops.MutableHashTable(key_dtype=v1.int64, value_dtype=v1.float32, shared_name="t")
    key = v1.constant([1], v1.int64)
    insert = ops.LookupTableInsert(table_handle=table, keys=key, values=v1.stack([x]))

    def find():
        return ops.LookupTableFind(table_handle=table, keys=key, default_value=0.0)

    return [[insert], [v1.cond(x > 0, find, lambda: v1.stack([y]))]]


@pytest.mark.parametrize(
    "build",
    [
        three_ways,
        ways_on_separate_predicates,
        negated_predicate,
        dead_fetch,
        same_predicate_nested,
        outputs_with_their_own_feeds,
        outputs_with_their_own_effects,
        exits_with_their_own_feeds_and_effects,
        optimizer_on_a_ref_variable,
        gradient_of_nested_conds_in_nested_loops,
        second_gradient_of_a_cond,
        second_gradient_of_nested_conds,
        third_gradient_of_conds_nested_on_one_predicate,
        merge_with_one_possible_way_in_a_branch,
        tensor_array_in_a_cond,
        growing_shape,
        control_edge_around_a_cond,
        ref_as_a_loop_variable,
        write_in_a_bare_branch,
        variable_in_a_loops_test,
        old_table_in_a_cond,
    ],
)
def test_tensorflow_sees_no_difference(v1, build):
    with v1.Graph().as_default() as built:
        runs = build(v1, *(v1.placeholder(v1.float32, [], name) for name in "xy"))
        steps = [([v1.global_variables_initializer().name], {})]
    for x in (-1.0, 1.0, 3.0):
        steps += [([each.name for each in run], {"x:0": x, "y:0": 0.5}) for run in runs]
    if "feeds" in build.__name__:
        steps.append(([runs[0][0].name], {"x:0": 2.0}))
    g = as_graph(built)
    expected = outcomes(v1, g, steps)
    assert expected[-1] != "InvalidArgument"
    np.testing.assert_equal(outcomes(v1, upgraded(g), steps), expected)


def test_a_saved_model_restores_its_converted_variable(v1, tmp_path):
    with session_of(v1) as session:
        v = v1.Variable(1.0, name="v", use_resource=False)
        p = v1.placeholder(v1.bool, [], "p")
        out = v1.cond(p, lambda: v1.assign_add(v, 1.0) * 1, lambda: v * 1)
        session.run(v.assign(41.0))
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"p": p}, {"out": out})
    g = upgraded(graph.load(tmp_path / "old"))
    assert "cond_context" not in g.meta_graph.collection_def
    graph.save(g, tmp_path / "new")
    with session_of(v1) as session:
        v1.saved_model.load(session, ["serve"], str(tmp_path / "new"))
        assert session.run(out.name, {"p:0": True}) == 42
        [variable] = v1.global_variables()
        assert session.run(variable.assign_add(1.0)) == 43
        session.run(variable.initializer)
        assert session.run("v:0") == 1


def racing_merge(v1, x):
    v1.raw_ops.Merge(inputs=[x, switch(v1, x, x > 0)[1]], name="culprit")


def exit_that_would_gain_a_write(v1, x):
    v = v1.Variable(0.0, use_resource=True)

    def body(i, a):
        return after(v1, v.assign_add(1.0), i + 1), after(v1, v.assign_add(10.0), a)

    v1.while_loop(lambda i, _: i < 3, body, [0, x], name="culprit")


@pytest.mark.parametrize("build", [racing_merge, exit_that_would_gain_a_write])
def test_a_refusal_names_the_node(v1, build):
    with v1.Graph().as_default() as built:
        build(v1, v1.placeholder(v1.float32, []))
    with pytest.raises(errors.UnimplementedError, match=r"node 'culprit.*still runs as it is"):
        graph.upgrade(as_graph(built))


def from_nodes(nodes):
    return graph.Graph(encode(Module(Body({node.name: node for node in nodes}), {}, GraphDef())))


def test_an_exit_without_a_loop_is_malformed():
    nodes = [Node.new("x", "Placeholder", dtype=FLOAT), Node.new("e", "Exit", [Port("x")], T=FLOAT)]
    with pytest.raises(errors.InvalidArgumentError, match="node 'e'"):
        graph.upgrade(from_nodes(nodes))


def test_nesting_deeper_than_pythons_stack():
    depth, value = 1_100, Port("x")
    nodes = [Node.new("x", "Placeholder", dtype=FLOAT)]
    for k in range(depth):
        nodes.append(Node.new(f"p{k}", "IsFinite", [value], T=FLOAT))
        nodes.append(Node.new(f"s{k}", "Switch", [value, Port(f"p{k}")], T=FLOAT))
        nodes.append(Node.new(f"n{k}", "Neg", [Port(f"s{k}", 1)], T=FLOAT))
        value = Port(f"n{k}")
    for k in reversed(range(depth)):
        nodes.append(Node.new(f"m{k}", "Merge", [Port(f"s{k}"), value], T=FLOAT, N=2))
        value = Port(f"m{k}")
    assert len(upgraded(from_nodes(nodes)).graph_def.library.function) == 2 * depth
