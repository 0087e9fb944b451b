"""Graphs from TensorFlow's TPU API, which it cannot run here. NumPy says what they should give."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cluster import Context, Topology, checkpoint, errors, graph
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.core.protos.saved_model_pb2 import SavedModel
from cluster.eager.tpu import TpuSystem
from cluster.layout import Layout

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1
X = np.random.default_rng(0).standard_normal((8, 4, 2)).astype(np.float32)
ODD_AND_EVEN = [[6, 4, 2, 0], [1, 3, 5, 7]]


def built(build):
    with tf.Graph().as_default() as made:
        build()
    return graph.Graph(GraphDef.FromString(made.as_graph_def().SerializeToString()))


def replicated(function, count=8, before=tuple, **options):
    """`y` is the stack of `function` on each row of `x`."""

    def build():
        extras, x = before(), v1.placeholder(tf.float32, [count, 4, 2], "x")
        rows = [[each] for each in tf.unstack(x)]
        results = v1.tpu.replicate(lambda x: function(x, *extras), rows, **options)
        tf.stack([each[0] for each in results], name="y")
        v1.variables_initializer(v1.global_variables(), "init")

    return built(build)


def variable(name, value):
    made = v1.get_variable(name, initializer=value, use_resource=True)
    tf.identity(made, f"read_{name}")
    return made


def in_a_loop(x):
    def body(i, x):
        x = tf.cond(x[0, 0] > 0, lambda: x / 2, lambda: x + 1)
        return i + 1, x + v1.tpu.cross_replica_sum(x) / 8

    return tf.while_loop(lambda i, _: i < 2, body, [0, x])[1]


def looped(x):
    for _ in range(2):
        x = np.where(x[:, :1, :1] > 0, x / 2, x + 1)
        x = x + x.sum(0) / 8
    return x


def swapped(x):
    found = np.empty((8, 1, 8), np.float32)
    for group in ODD_AND_EVEN:
        for place, replica in enumerate(group):
            found[replica] = x[group, place].reshape(1, 8)
    return found


COLLECTIVES = {
    "sum in groups": (
        lambda x: v1.tpu.cross_replica_sum(x, ODD_AND_EVEN),
        lambda x: np.stack([x[replica % 2 :: 2].sum(0) for replica in range(8)]),
    ),
    "all-to-all": (
        lambda x: tf.raw_ops.AllToAll(
            input=x,
            group_assignment=ODD_AND_EVEN,
            concat_dimension=1,
            split_dimension=0,
            split_count=4,
        ),
        swapped,
    ),
    "permute": (
        lambda x: tf.raw_ops.CollectivePermute(input=x, source_target_pairs=[[0, 7], [7, 1]]),
        lambda x: np.stack([0 * x[0], x[7], *[0 * x[0]] * 5, x[0]]),
    ),
    "in a loop": (in_a_loop, looped),
}


@pytest.fixture(scope="module")
def graphs():
    return {name: replicated(function) for name, (function, _) in COLLECTIVES.items()}


def on_slice(thread_job, g, use):
    job = thread_job(slice="v4:2x2x2")
    return job.run(lambda worker: use(graph.Session(g, worker.context)))


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_alone_optimized_on_a_slice_and_under_to_jax(graphs, thread_job, name):
    g, expected = graphs[name], COLLECTIVES[name][1](X)
    results = [graph.Session(each).run("y:0", {"x:0": X}) for each in (g, graph.optimize(g, "y"))]
    results += on_slice(thread_job, g, lambda session: session.run("y:0", {"x:0": X}))
    results += graph.to_jax(g, ["y:0"], ["x:0"])(X)
    for result in results:
        np.testing.assert_allclose(result, expected, 1e-5, 1e-6)


def test_under_jax_a_job_runs_them_with_xlas_collectives(graphs, podslice_job, caplog):
    def count_up(x, w):
        def body(i):
            with tf.control_dependencies([w.assign_add(v1.tpu.cross_replica_sum(x))]):
                return i + 1

        with tf.control_dependencies(tf.nest.flatten(tf.while_loop(lambda i: i < 3, body, [0]))):
            return w + 0

    def on_host(x):
        return v1.tpu.outside_compilation(lambda x: x + 1, x)

    few = replicated(count_up, 2, lambda: [variable("w", np.zeros((4, 2), np.float32))])
    outside = replicated(on_host)

    def program(worker, graphs):
        def run(g, x=X):
            session = graph.Session(g, worker.context)
            session.run("init")
            return session.run("y:0", {"x:0": x})

        return {name: run(g, X[:2] if name == "few" else X) for name, g in graphs.items()}

    job = podslice_job(slice="v4:2x2x2", backend="jax")
    for results in job.run(program, graphs | {"few": few, "outside": outside}):
        for name, (_, reference) in COLLECTIVES.items():
            np.testing.assert_allclose(results[name], reference(X), 1e-5, 1e-6, err_msg=name)
        np.testing.assert_allclose(results["few"], [3 * X[:2].sum(0)] * 2, 1e-5, 1e-6)
        np.testing.assert_array_equal(results["outside"], X + 1)
    [warning] = [each for each in caplog.messages if "and not XLA" in each]
    assert "marked to run on the host" in warning


def test_to_jax_differentiates_by_a_variable_that_the_replicas_read():
    import jax

    g = replicated(lambda x, w: x * w, before=lambda: [variable("w", np.float32(2))])
    function = graph.to_jax(g, ["y:0"], ["x:0"], initialize=True)
    gradient = jax.grad(lambda each: function(X, variables=each)[0].sum())(function.variables)
    np.testing.assert_allclose(gradient["w"], X.sum(), 1e-4)


def test_a_shared_variable_is_updated_once_and_starts_as_on_host_0(thread_job):
    def step(x, w):
        with tf.control_dependencies([w.assign_add(v1.tpu.cross_replica_sum(x))]):
            return w + 0

    g = replicated(step, before=lambda: [variable("w", tf.random.normal([4, 2]))])

    def use(session):
        session.run("init")
        first = session.run("read_w:0")
        return first, session.run("y:0", {"x:0": X}), session.run("read_w:0")

    hosts = on_slice(thread_job, g, use)
    assert not np.array_equal(hosts[0][0], hosts[1][0])
    for _, seen, after in hosts:
        np.testing.assert_allclose([*seen, after], [hosts[0][0] + X.sum(0)] * 9, 1e-5, 1e-6)


def test_each_mirrored_variable_is_its_replicas_own(thread_job):
    def build():
        copies = [variable(f"w{at}", np.float32(at)) for at in range(8)]
        handle = tf.raw_ops.TPUReplicatedInput(
            inputs=[each.handle for each in copies], is_mirrored_variable=True
        )

        def step():
            own = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
            return tf.raw_ops.AssignAddVariableOp(resource=handle, value=own + 1)

        tf.group(v1.tpu.replicate(step, [[]] * 8), name="step")
        v1.variables_initializer(copies, "init")

    def use(session):
        session.run("init")
        session.run("step")
        return [float(each) for each in session.run([f"read_w{at}:0" for at in range(8)])]

    expected = [2 * at + 1 for at in range(8)]
    assert on_slice(thread_job, built(build), use) == [expected] * 2


def test_each_host_computes_only_its_own_replicas(graphs, thread_job):
    def program(worker):
        seen = []
        worker.context.add_op("Neg", lambda x: seen.append(x) or -x)
        graph.Session(g, worker.context).run("y:0", {"x:0": X})
        return sorted(float(each[0, 0]) for each in seen)

    g = replicated(tf.negative)
    expected = [sorted(X[:4, 0, 0].tolist()), sorted(X[4:, 0, 0].tolist())]
    assert thread_job(slice="v4:2x2x2").run(program) == expected


def test_too_many_replicas_are_refused_with_both_numbers(graphs, thread_job):
    def program(worker):
        graph.Session(graphs["permute"], worker.context).run("y:0", {"x:0": X})

    with pytest.raises(errors.InvalidArgumentError, match="8 replicas, but the job has 4 devices"):
        thread_job(slice="v4:2x2x1").run(program)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: tf.cond(is_fifth(x), lambda: x, lambda: v1.tpu.cross_replica_sum(x)),
            "replica 5 has finished.*same cross-replica ops",
        ),
        (
            lambda x: v1.tpu.cross_replica_sum(tf.gather(x, 9 * tf.cast(is_fifth(x), tf.int32))),
            r"9.*not in \[0, 4\)",
        ),
        (lambda x: v1.tpu.cross_replica_sum(x, [[0, 1]]), "names each of the 8 replicas once"),
    ],
    ids=["one skips a sum", "one fails before a sum", "bad groups"],
)
def test_replicas_that_part_ways_raise_on_every_host(thread_job, function, message):
    def use(session):
        with pytest.raises(errors.InvalidArgumentError, match=message):
            session.run("y:0", {"x:0": X})

    threads = threading.active_count()
    use(graph.Session(g := replicated(function)))
    on_slice(thread_job, g, use)
    assert threading.active_count() < threads + 8


def is_fifth(x):
    return tf.equal(x[0, 0], X[5, 0, 0])


@pytest.fixture(scope="module")
def fed():
    """8 replicas on 2 tasks each take 3 items, and put out the sum of each."""

    def build():
        def body(i):
            item = tf.raw_ops.InfeedDequeue(dtype=tf.float32, shape=[])
            out = tf.raw_ops.OutfeedEnqueue(input=v1.tpu.cross_replica_sum(item) + item)
            with tf.control_dependencies([out]):
                return i + 1

        loop = v1.tpu.replicate(lambda: tf.while_loop(lambda i: i < 3, body, [0]), [[]] * 8)
        tf.group(loop, name="run")
        x, puts, takes = v1.placeholder(tf.float32, [8], "x"), [], []
        for at in range(8):
            with tf.device(f"/job:worker/task:{at // 4}/device:CPU:0"):
                puts.append(tf.raw_ops.InfeedEnqueue(input=x[at], device_ordinal=at % 4))
                takes.append(
                    tf.raw_ops.OutfeedDequeue(dtype=tf.float32, shape=[], device_ordinal=at % 4)
                )
        tf.group(puts, name="put")
        tf.stack(takes, name="take")

    return graph.optimize(built(build), ["run", "put", "take", "x"])


def test_infeed_and_outfeed_on_another_thread(fed, thread_job):
    items = np.arange(24, dtype=np.float32).reshape(3, 8)

    def use(session):
        def feed():
            for item in items:
                session.run("put", {"x:0": item})
            return [session.run("take:0") for _ in items]

        with ThreadPoolExecutor(1) as thread:
            feeding = thread.submit(feed)
            session.run("run")
            return feeding.result()

    for result in [use(graph.Session(fed)), *on_slice(thread_job, fed, use)]:
        np.testing.assert_array_equal(result, items + items.sum(1, keepdims=True))


@pytest.mark.parametrize(("fetch", "queue"), [("run", "infeed"), ("take:0", "outfeed")])
def test_an_empty_queue_has_a_deadline(fed, monkeypatch, fetch, queue):
    monkeypatch.setattr(TpuSystem, "timeout", 0.1)
    with pytest.raises(errors.DeadlineExceededError, match=f"the {queue} of device .* is empty"):
        graph.Session(fed).run(fetch)


def test_a_saved_model_for_tpus_with_a_partitioned_call(tmp_path):
    with tf.Graph().as_default() as made:
        w, x = variable("w", np.float32(3)), v1.placeholder(tf.float32, [2])

        @tf.function
        def served(x):
            return v1.tpu.rewrite(lambda x: x * w, [x])

        serve = served.get_concrete_function(x)
        serve.add_to_graph()
        saver = v1.train.Saver()
        [y] = tf.raw_ops.TPUPartitionedCall(
            args=[x, *serve.captured_inputs],
            device_ordinal=tf.raw_ops.TPUOrdinalSelector(),
            Tout=[tf.float32],
            f=serve,
        )
        meta = v1.train.export_meta_graph(graph=made, saver_def=saver.saver_def)
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": y})
    # TensorFlow's own builder needs a session, which cannot open on this graph without a TPU.
    saved = SavedModel(saved_model_schema_version=1)
    meta.signature_def["predict"].CopyFrom(signature)
    meta.meta_info_def.tags.extend(["serve", "tpu"])
    saved.meta_graphs.add().ParseFromString(meta.SerializeToString())
    checkpoint.write(tmp_path / "model/variables/variables", {"w": np.float32(3)})
    (tmp_path / "model/saved_model.pb").write_bytes(saved.SerializeToString())
    loaded = graph.load(tmp_path / "model")
    assert graph.Session(loaded).call("predict", {"x": [1, 2]})["y"].tolist() == [3, 6]


def test_the_optimizer_leaves_a_cluster_and_its_edge_alone():
    def inside(x, two):
        tf.raw_ops.OutfeedEnqueue(input=x)  # which no result needs
        return x * (two + 1) + tf.constant(2.0)

    g = replicated(inside, 2, lambda: [tf.constant(1.0) + 1])
    optimized = {node.name: node for node in graph.optimize(g, "y").graph_def.node}
    for node in g.graph_def.node:
        if "_tpu_replicate" in node.attr:
            data = [
                [name for name in n.input if name[0] != "^"] for n in (node, optimized[node.name])
            ]
            assert (node.op, data[0]) == (optimized[node.name].op, data[1])


def test_the_system_is_the_jobs_or_else_the_processs(thread_job):
    def configure(context):
        [topology] = context.execute("ConfigureDistributedTPU", [], {})
        context.execute("ShutdownDistributedTPU", [], {})
        return Topology.from_bytes(topology.numpy().item())

    assert configure(Context()).num_tasks == 1
    job = thread_job(slice="v5e:4x4")
    assert job.run(lambda worker: configure(worker.context)) == [job.topology] * 4
    assert job._gang.system.initializations == 1


def test_dtensors_ops_save_merge_and_restore_onto_the_mesh(thread_job, tmp_path):
    whole = np.arange(16, dtype=np.float32).reshape(4, 4)

    def program(worker):
        run, text = worker.context.execute, worker.context.tensor
        rows, columns = (
            Layout(worker.mesh, each).to_string() for each in (("x", None), (None, "x"))
        )
        [w] = run("Relayout", [worker.distribute(whole)], {"layout": rows})
        names = [text(each) for each in (str(tmp_path / "ckpt"), ["w"], [""])]
        mesh = text(worker.mesh.to_string())
        parts = run("DTensorShardedPrefix", [*names, mesh, text([rows]), [w]], {})[0].numpy()
        if worker.index == 0:
            for at, part in enumerate(parts):
                run(
                    "SaveV2",
                    [text(part), names[1], text([f"4 4 {at},1:-"]), [text(whole[[at]])]],
                    {},
                )
            run("MergeV2Checkpoints", [text(parts), names[0]], {})
        worker.barrier()
        attrs = {"input_shapes": [(4, 4)], "input_layouts": [columns], "dtypes": ["float32"]}
        [back] = run("DTensorRestoreV2", names, attrs, w.device)
        return w.layout.sharding, len(parts), back.layout.sharding, back.numpy().tolist()

    expected = ("x", None), 4, (None, "x"), whole.tolist()
    assert thread_job(hosts=2, devices_per_host=2).run(program) == [expected] * 2
    np.testing.assert_array_equal(checkpoint.open(tmp_path / "ckpt").read("w"), whole)
