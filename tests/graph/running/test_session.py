import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cluster import Context, CustomDevice, errors
from cluster.devices import NanCheck, Trace
from cluster.graph.codec import decode
from cluster.graph.running import missing_kernels
from cluster.graph.values import encode_shape

FLOAT = np.dtype(np.float32)
HOST = "/job:localhost/replica:0/task:0/device:"


class Logger(CustomDevice):
    def __init__(self):
        self.ops = []

    def copy_to_device(self, tensor):
        return self.wrap(tensor, shape=tensor.shape, dtype=tensor.dtype)

    def copy_from_device(self, tensor, target_name):
        return self.context.copy(tensor.payload, target_name)

    def execute(self, op):
        self.ops.append(op.name)
        inputs = [t.payload if t.device == self.name else t for t in op.inputs]
        return [self.copy_to_device(t) for t in self.context.execute(op.name, inputs, op.attrs)]


def with_device(device):
    context = Context()
    context.register_custom_device(HOST + "LOG:0", device)
    return context


def test_results_take_the_form_of_the_fetches(g):
    g.add("y", "Neg", g.placeholder("x"))
    session = g.session()
    assert session.run("y:0", {"x": 2}) == -2
    assert session.run(["y:0", "y", "x:0", "x"], {"x:0": 2}) == [-2, None, 2, None]
    assert session.run({"a": "y:0", 7: "y"}, {"x": 2}) == {"a": -2, 7: None}
    assert session.run([]) == []


def test_no_array_is_shared_with_the_caller(g):
    g.variable("v", [0, 0])
    g.add("set", "Assign", "v", g.placeholder("x"))
    session, fed = g.session(), np.ones(2, np.float32)
    for result in session.run(["set:0", "x:0", "x:0", "v/first:0"], {"x": fed}):
        assert result.max() <= 1
        result += 5
    assert fed.tolist() == [1, 1]
    fed += 1
    assert np.array_equal(session.run(["v:0", "v/first:0"]), [[1, 1], [0, 0]])


@pytest.mark.parametrize(
    ("fetch", "feeds", "error", "text"),
    [
        ("y:0", {}, errors.InvalidArgumentError, "feed 'x:0'"),
        ("y:0", {"x": [1, 2]}, errors.InvalidArgumentError, r"\(-1, 2\), not \(2,\)"),
        ("y:0", {"x": [["a", "b"]]}, errors.InvalidArgumentError, "'x:0'.*float32"),
        ("y:0", {"x": 1, "x:0": 1}, errors.InvalidArgumentError, "twice"),
        ("y:0", {"x": [[1, 2]]}, errors.InvalidArgumentError, "node 'y'.*shapes"),
        ("y:0", [1], errors.InvalidArgumentError, "dict"),
        ("y:1", {}, errors.InvalidArgumentError, "1 outputs"),
        ("yy:0", {}, errors.NotFoundError, "did you mean 'y'"),
        (None, {}, errors.InvalidArgumentError, "by name"),
    ],
)
def test_a_wrong_run_names_its_cause(g, fetch, feeds, error, text):
    g.add("y", "MatMul", g.placeholder("x", (-1, 2)), "x")
    with pytest.raises(error, match=text):
        g.session().run(fetch, feeds)


def test_one_output_among_several_may_be_fed(g):
    g.add("parts", "Unpack", g.placeholder("x"), num=2)
    g.add("y", "Sub", "parts", "parts:1")
    session = g.session()
    assert session.run("y:0", {"x": [5, 1], "parts:1": 3}) == 2
    assert session.run("y:0", {"parts:0": 7, "parts:1": 3}) == 4


def test_all_missing_kernels_are_listed_before_anything_runs(g, without_kernels):
    without_kernels("Zeta", "Igamma")
    g.function("f", ["a"], "inner:z:0").add("inner", "Zeta", "a", "a")
    g.variable("v", 1)
    g.add("outer", "Igamma", "v/init", g.call("call", "f", "v/init"))
    session = g.session()
    with pytest.raises(errors.UnimplementedError, match=r'(?s)outer.*inner@f.*fallback="tf"'):
        session.run("outer:0")
    with pytest.raises(errors.FailedPreconditionError, match="'v' has no value"):
        session.run("v:0")
    module = decode(g.graph_def)
    assert missing_kernels(module) == {"Igamma": ["outer"], "Zeta": ["inner@f"]}
    assert missing_kernels(module, ["call:0"]) == {"Zeta": ["inner@f"]}


def test_a_deep_chain_holds_few_tensors_at_once(g):
    name = g.placeholder("x")
    for index in range(1500):
        name = g.add(f"n{index}", "Neg", name)
    session, x = g.session(), np.ones(50_000, np.float32)
    session.run(name, {"x": 1})
    tracemalloc.start()
    session.run(name, {"x": x})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * x.nbytes


def test_sessions_on_one_context_share_nothing(g):
    g.variable("v", 1)
    g.add("h", "VarHandleOp", dtype=FLOAT, shape=encode_shape(()))
    g.add("set", "AssignVariableOp", "h", "v/first", dtype=FLOAT)
    g.add("get", "ReadVariableOp", "h", dtype=FLOAT)
    size = g.const("size", [3], dtype=np.int32)
    g.add("draw", "RandomUniform", size, T=np.dtype(np.int32), dtype=FLOAT, seed=1, seed2=2)
    context = Context()
    first, second = g.session(context), g.session(context)
    first.run(["v/init", "set"])
    for name in ("v:0", "get:0"):
        assert first.run(name) == 1
        with pytest.raises(errors.FailedPreconditionError):
            second.run(name)
    drawn = first.run("draw:0").tolist()
    assert drawn == second.run("draw:0").tolist() != first.run("draw:0").tolist()
    first.close()
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        first.run("v:0")
    assert second.run("v/init:0") == 1


def test_threads_lose_no_update(g):
    g.variable("v", 0)
    g.add("step", "AssignAdd", "v", g.loop("loop", "v/first", g.placeholder("n")))
    session = g.session()
    session.run("v/init")
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda n: session.run(["loop:0", "step"], {"n": n})[0], range(100))
        assert list(counts) == list(range(100))
    assert session.run("v:0") == sum(range(100))


def test_a_handler_applies_from_when_it_is_added(g):
    g.add("y", "Neg", g.const("x", 2))
    context, asked = Context(), []
    session = g.session(context)
    assert session.run("y:0") == -2
    context.add_handler(lambda name, attrs: asked.append(name) or np.square)
    assert [session.run("y:0"), session.run("y:0")] == [4, 4]
    assert asked == ["Neg"]


@pytest.mark.parametrize(("device", "seen"), [(None, ["Abs"]), ("LOG:0", ["Neg", "Abs", "Square"])])
def test_custom_devices_take_their_nodes(g, device, seen):
    g.add("a", "Neg", g.variable("v", 3), device="/gpu:0")
    g.add("b", "Abs", "a", device="/device:LOG:0")
    g.add("c", "Square", "b", device="/job:ps")
    logger = Logger()
    session = g.session(with_device(logger), device)
    session.run("v/init")
    assert session.run("c:0") == 9
    assert logger.ops == seen


def test_a_loop_runs_on_the_device_of_a_fed_tensor(g):
    g.loop("loop", g.const("zero", 0), g.placeholder("n"))
    logger = Logger()
    context = with_device(logger)
    assert g.session(context).run("loop:0", {"n": context.tensor(2.0, device="LOG:0")}) == 2
    assert logger.ops.count("AddV2") == 2


def test_a_session_refuses_a_device_that_does_not_exist(g):
    with pytest.raises(errors.InvalidArgumentError, match="no device matches"):
        g.session(device="LOG:0")


def test_nan_check_names_the_node_that_spoils_a_variable(g):
    g.variable("v", np.inf)
    g.add("step", "AssignSub", "v", "v/first")
    session = g.session(with_device(NanCheck()))
    session.run("v/init")
    with pytest.raises(errors.InvalidArgumentError, match=r"node 'step'.*gave a NaN"):
        session.run("step")


def test_trace_sees_each_op_once(g, tmp_path):
    g.add("y", "Abs", g.add("a", "Neg", g.const("x", 1)), device="/device:LOG:0")
    context = with_device(Trace(tmp_path / "trace.json"))
    assert g.session(context).run("y:0") == 1
    context.close()
    events = json.loads((tmp_path / "trace.json").read_text())
    events = events["traceEvents"] if isinstance(events, dict) else events
    assert [event["name"] for event in events if event.get("ph") == "X"] == ["Neg", "Abs"]


def test_workers_run_a_graph_on_their_share_or_on_the_mesh(g, thread_job):
    g.add("y", "MatMul", g.placeholder("x", (-1, 2)), g.variable("w", [[1], [10]]))
    batch = np.arange(8, dtype=np.float32).reshape(4, 2)

    def program(worker):
        session = g.session(worker.context)
        session.run("w/init")
        feeds = np.array_split(batch, worker.count)[worker.index], worker.distribute(batch, ("x",))
        return [session.run("y:0", {"x": x}).ravel().tolist() for x in feeds]

    whole = [10, 32, 54, 76]
    assert thread_job(hosts=2).run(program) == [[whole[:2], whole], [whole[2:], whole]]
