"""TensorFlow still loads, runs, saves and differentiates an optimized SavedModel."""

import numpy as np
import pytest

from cluster import graph

X = np.array([1, 2], np.float32)


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def size(g):
    return len(g.graph_def.node) + sum(len(f.node_def) for f in g.graph_def.library.function)


@pytest.mark.parametrize("keep", [None, ["x:0", "y:0"]])
def test_a_tf1_model(tf, tmp_path, keep):
    v1, words = tf.compat.v1, tmp_path / "words.txt"
    words.write_text("a\nb\n")
    with v1.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2], "x")
        weight = v1.Variable([3.0, 4.0], name="weight", use_resource=False)
        table = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), -1
        )
        index = tf.cast(table.lookup(tf.constant("b")), tf.float32)
        y, z = tf.identity(x * 1.0 * weight + index, "y"), tf.negative(x, "z")
        v1.add_to_collection("losses", tf.reduce_sum(y))
        session.run(weight.initializer)
        builder = v1.saved_model.Builder(str(tmp_path / "old"))
        signature = v1.saved_model.predict_signature_def
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {"y": signature({"x": x}, {"y": y}), "z": signature({"x": x}, {"z": z})},
            v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()
    old = graph.load(tmp_path / "old")
    new = graph.optimize(old, keep)
    assert size(new) < size(old)
    assert list(old.signatures) == ["y", "z"]
    assert list(new.signatures) == (["y"] if keep else ["y", "z"])
    graph.save(new, tmp_path / "new")
    words.unlink()
    with v1.Graph().as_default(), v1.Session() as session:
        meta = v1.saved_model.load(session, ["serve"], str(tmp_path / "new"))
        assert session.run("y:0", {"x:0": X}).tolist() == [4, 9]
        assert [v.name for v in v1.trainable_variables()] == ["weight:0"]
        assert v1.get_collection("losses") == []
        v1.train.Saver(saver_def=meta.saver_def).save(session, str(tmp_path / "again"))
    assert tf.train.load_variable(str(tmp_path / "again"), "weight").tolist() == [3, 4]


def test_a_tf2_model(tf, tmp_path):
    class Model(tf.Module):
        def __init__(self):
            self.weight, self.calls = tf.Variable([3.0, 4.0]), tf.Variable(0)
            self.shift = tf.constant([1.0, 1.0])

        @tf.function(input_signature=[tf.TensorSpec([2])])
        def serve(self, x):
            self.calls.assign_add(1)
            self.calls.assign_add(1)
            x = tf.identity(x) * (tf.constant(0.5) + 0.5) * tf.stop_gradient(self.weight)
            for _ in tf.range(2):
                x = x + self.shift if x[0] > 0 else -x
            return x * self.weight

        @tf.function(input_signature=[tf.TensorSpec([2])])
        def unsigned(self, x):
            return -(-x)  # noqa: B002

    model = Model()
    tf.saved_model.save(model, str(tmp_path / "old"), model.serve)
    old = graph.load(tmp_path / "old")
    new = graph.optimize(old)
    assert size(new) < size(old)
    [result] = graph.Session(new).call("serving_default", {"x": X}).values()
    graph.save(new, tmp_path / "new")
    loaded = tf.saved_model.load(str(tmp_path / "new"))
    with tf.GradientTape() as tape:
        y = loaded.serve(X)
    assert y.numpy().tolist() == result.tolist() == [15, 40]
    assert tape.gradient(y, loaded.weight).numpy().tolist() == [5, 10]
    assert int(loaded.calls) == 2
    assert loaded.unsigned(X).numpy().tolist() == [1, 2]
