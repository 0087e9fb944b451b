"""TensorFlow loads what podslice saves, as it was loaded and after every pass."""

import shutil

import pytest

from cluster import errors, graph

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1
PASSES = {"as-loaded": lambda g: g, "rewritten": lambda g: graph.optimize(graph.upgrade(g))}


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    root = tmp_path_factory.mktemp("objects")
    (root / "words.txt").write_text("a\nb\nc\n")
    model = tf.Module()
    model.weight, model.constant = tf.Variable(3.0), tf.constant([1.0, 2.0] * 100)
    words = tf.lookup.TextFileInitializer(str(root / "words.txt"), tf.string, -2, tf.int64, -1)
    model.table = tf.lookup.StaticHashTable(words, -1)
    model.find = tf.function(lambda word: model.table[word], [tf.TensorSpec([], tf.string)])
    model.scale = tf.function(
        lambda x: x * model.weight * model.constant[1], [tf.TensorSpec([], tf.float32)]
    )
    tf.saved_model.save(model, str(root / "model"), {"find": model.find})
    (root / "words.txt").unlink()
    return root / "model"


@pytest.mark.parametrize("rewrite", PASSES)
def test_tf2_objects(objects, rewrite, tmp_path):
    source = shutil.copytree(objects, tmp_path / "source")
    graph.save(PASSES[rewrite](graph.load(source)), tmp_path / "copy")
    shutil.rmtree(source)
    loaded = tf.saved_model.load(str(tmp_path / "copy"))
    assert loaded.scale(5.0).numpy() == 30  # which no signature calls
    assert loaded.signatures["find"](word=tf.constant("c"))["output_0"].numpy() == 2


@pytest.mark.parametrize("rewrite", PASSES)
@pytest.mark.parametrize("target", ["copy.meta", "copy.meta.txt", "copy", "copy/saved_model.pbtxt"])
def test_a_training_checkpoint(rewrite, target, tmp_path):
    flow_v2 = v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [], name="x")
            w = v1.get_variable("w", initializer=0.0, use_resource=False)
            v1.add_to_collection("out", tf.identity(tf.cond(x > 0, lambda: x * w, lambda: -x), "y"))
            session.run(w.assign(4.0))
            prefix = v1.train.Saver().save(session, str(tmp_path / "model.ckpt"), 7)
    finally:
        if flow_v2:
            v1.enable_control_flow_v2()
    graph.save(PASSES[rewrite](graph.load(f"{prefix}.meta")), tmp_path / target)
    with tf.Graph().as_default(), v1.Session() as session:
        if ".meta" in target:
            saver = v1.train.import_meta_graph(str(tmp_path / target))
            saver.restore(session, str(tmp_path / "copy"))
        else:
            v1.saved_model.load(session, ["serve"], str(tmp_path / "copy"))
        assert session.run("y:0", {"x:0": 2}) == 8
        assert session.run(v1.trainable_variables()) == [4]
    assert graph.Session(graph.load(tmp_path / target)).run(["y:0"], {"x:0": 2.0}) == [8]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_v1_checkpoint_goes_with_its_meta_file(sharded, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(v1.get_variable("w", initializer=3.0, use_resource=False).initializer)
        v1.train.Saver(write_version=1, sharded=sharded).save(session, str(tmp_path / "old"))
    g = graph.load(tmp_path / "old.meta")
    graph.save(g, tmp_path / "new/copy.meta")
    copy = graph.load(tmp_path / "new/copy.meta")
    assert copy.restore.prefix.startswith(str(tmp_path / "new/copy"))
    with tf.Graph().as_default(), v1.Session() as session:
        saver = v1.train.import_meta_graph(str(tmp_path / "new/copy.meta"))
        session.run(saver.saver_def.restore_op_name, {"save/Const:0": copy.restore.prefix})
        assert session.run("w:0") == 3
    with pytest.raises(errors.UnimplementedError, match="V1 checkpoint"):
        graph.save(g, tmp_path / "folder")
