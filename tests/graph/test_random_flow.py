"""Random nests of V1 conds and loops, built and run by TensorFlow, then run by podslice."""

import jax
import numpy as np
import pytest

from cluster import graph

pytestmark = pytest.mark.slow

FLOW = {"Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond"}
FORMS = {
    "loaded": lambda g, keep: g,
    "upgraded": lambda g, keep: graph.upgrade(g),
    "optimized": graph.optimize,
    "upgraded-and-optimized": lambda g, keep: graph.optimize(graph.upgrade(g), keep),
}


class Builder:
    """Every value is a float64 vector of three, so that any can stand in for any other."""

    def __init__(self, v1, rng):
        self.v1, self.rng = v1, rng
        self.counter = v1.Variable(0, name="counter", use_resource=bool(rng.integers(2)))

    def pick(self, values):
        return values[self.rng.integers(len(values))]

    def value(self, values, depth):
        kinds = [self.arithmetic] if depth == 0 else [self.arithmetic, self.cond, self.loop]
        return self.pick(kinds)(values, depth - 1)

    def arithmetic(self, values, depth):
        v1, a = self.v1, self.pick(values)
        b = self.value(values, depth) if depth >= 0 else self.pick(values)
        return self.pick(
            [
                lambda: v1.tanh(a + b),
                lambda: v1.sin(a) * b,
                lambda: v1.identity(a * 1.0) - b * 0.5,
                lambda: v1.constant(self.rng.standard_normal(3)),
                lambda: a,
                lambda: self.counted(b),
            ]
        )()

    def counted(self, value):
        """An effect that happens once each time that `value` is made."""
        with self.v1.control_dependencies([self.v1.assign_add(self.counter, 1, use_locking=True)]):
            return self.v1.identity(value)

    def cond(self, values, depth):
        def branch():
            return [self.value(values, depth), self.value(values, 0)]

        predicate = self.v1.reduce_sum(self.pick(values)) > self.rng.standard_normal()
        first, second = self.v1.cond(predicate, branch, branch)
        return self.pick([lambda: first, lambda: first + second])()

    def loop(self, values, depth):
        v1 = self.v1
        trips = v1.cast(v1.abs(self.pick(values)[0]) * 2, v1.int32) % 3 + int(self.rng.integers(2))

        def body(i, a, b):
            inside = [a, b, a, self.pick(values)]
            return i + 1, self.value(inside, depth), self.pick([a, b, v1.cos(b)])

        start = [0, self.pick(values), self.pick(values)]
        _, a, b = v1.while_loop(lambda i, *_: i < trips, body, start, parallel_iterations=1)
        return self.pick([lambda: a, lambda: a - b])()


class StatelessBuilder(Builder):
    def counted(self, value):
        return value + self.v1.cast(self.counter, self.v1.float64)


@pytest.fixture(scope="module")
def v1():
    from tensorflow.compat import v1

    was_on = v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    yield v1
    if was_on:
        v1.enable_control_flow_v2()


@pytest.fixture(scope="module", params=range(24))
def case(request, v1, tmp_path_factory):
    """The graph, and steps of (fetches, feeds, TensorFlow's results)."""
    rng = np.random.default_rng(request.param)
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with v1.Graph().as_default() as built, v1.Session(config=config) as session:
        builder = Builder(v1, rng)
        inputs = [v1.placeholder(v1.float64, [3], name) for name in "xy"]
        inner = builder.pick([builder.cond, builder.loop])(inputs, 2)
        outputs = [v1.identity(inner + builder.value([inner, *inputs], 1), "out")]
        if request.param % 2:
            outputs += [g for g in v1.gradients(outputs[0], inputs) if g is not None]
        runs = [([v1.global_variables_initializer().name], {})]
        count = v1.identity(builder.counter, "count").name
        for _ in range(3):
            feeds = {tensor.name: rng.standard_normal(3) for tensor in inputs}
            runs += [([tensor.name for tensor in outputs], feeds), ([count], {})]
        steps = [(fetches, feeds, session.run(fetches, feeds)) for fetches, feeds in runs]
    file = tmp_path_factory.mktemp("flow") / "graph.pb"
    file.write_bytes(built.as_graph_def().SerializeToString())
    return graph.load(file), steps


@pytest.mark.parametrize("form", FORMS)
def test_podslice_agrees_with_tensorflow(case, form):
    loaded, steps = case
    assert FLOW & {node.op for node in loaded.graph_def.node}
    keep = sorted({name for fetches, feeds, _ in steps for name in (*fetches, *feeds)})
    changed = FORMS[form](loaded, keep)
    if "upgraded" in form:
        inner = [node for f in changed.graph_def.library.function for node in f.node_def]
        assert not FLOW & {n.op.removeprefix("Ref") for n in (*changed.graph_def.node, *inner)}
    session = graph.Session(changed)
    for fetches, feeds, expected in steps:
        for got, want in zip(session.run(fetches, feeds), expected, strict=True):
            if want is not None:
                np.testing.assert_allclose(got, want, rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize("seed", range(4))
def test_jax_agrees_with_tensorflow(seed, v1, tmp_path):
    rng = np.random.default_rng(seed)
    with v1.Graph().as_default() as built, v1.Session() as session:
        builder = StatelessBuilder(v1, rng)
        inputs = [v1.placeholder(v1.float64, [3], name) for name in "xy"]
        v1.identity(builder.pick([builder.cond, builder.loop])(inputs, 2), "out")
        session.run(v1.global_variables_initializer())
        feeds = rng.standard_normal((4, 2, 3))
        expected = [session.run("out:0", {"x:0": x, "y:0": y}) for x, y in feeds]
    (tmp_path / "graph.pb").write_bytes(built.as_graph_def().SerializeToString())
    model = graph.load(tmp_path / "graph.pb")
    function = jax.jit(graph.to_jax(model, ["out:0"], ["x:0", "y:0"], initialize=True))
    with jax.enable_x64():
        got = [function(x, y)[0] for x, y in feeds]
    np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-12, strict=True)
