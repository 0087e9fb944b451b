import codecs
import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cluster import checkpoint, errors, graph
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.core.protos.saved_model_pb2 import AssetFileDef, SavedModel
from cluster.graph import folders
from cluster.graph.codec import decode, encode

UNKNOWN = b"\xf8\x3f\x07"  # field 1023, which no message has
GRAPH = """# café
node { name: "path" op: "Const" attr { key: "dtype" value { type: DT_STRING } }
       attr { key: "value" value { tensor { dtype: DT_STRING string_val: "é\\001" } } } }
node { name: "init" op: "NoOp" input: "^path"
       attr { key: "_notes" value { list { f: [1f, -inf, -0.0] } } } }
"""
META = f"""
meta_info_def {{ tags: "serve" }}
graph_def {{ {GRAPH} }}
saver_def {{ filename_tensor_name: "path:0" restore_op_name: "init" version: V2 }}
collection_def {{ key: "legacy_init_op" value {{ node_list {{ value: "init" }} }} }}
collection_def {{ key: "saved_model_assets" value {{ any_list {{ value {{
  [type.googleapis.com/tensorflow.AssetFileDef] {{
    tensor_info {{ name: "path:0" }} filename: "words.txt" }} }} }} }} }}
"""


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def contents(folder="."):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def model(folder="model [é]", meta=META, value=1.0):
    other = "meta_info_def { tags: ['train', 'gpu'] } graph_def { node { name: 'n' op: 'NoOp' } }"
    written(f"{folder}/saved_model.pbtxt", f"meta_graphs {{ {other} }} meta_graphs {{ {meta} }}")
    for name in ("assets/words.txt", "assets.extra/deep/notes", "fingerprint.pb"):
        written(f"{folder}/{name}", name)
    checkpoint.write(f"{folder}/variables/variables", {"w": np.float32(value)})
    return folder


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(codecs.BOM_UTF8 + GRAPH.replace("\n", "\r\n").encode(), id="bom-and-crlf"),
        pytest.param(GRAPH.replace("\n", "\r").encode(), id="cr"),
        pytest.param(b"# caf\xe9\n" + GRAPH.encode(), id="latin-1-comment"),
    ],
)
def test_text_as_editors_save_it(content):
    clean = graph.load(written("clean.pbtxt", GRAPH)).graph_def
    assert clean.node[0].attr["value"].tensor.string_val == ["é\1".encode()]
    assert graph.load(written("g.pbtxt", content)).graph_def == clean


def test_text_in_another_encoding_is_told_so():
    with pytest.raises(errors.DataLossError, match="in UTF-8 text"):
        graph.load(written("g.pbtxt", GRAPH.encode("utf-16")))


@pytest.mark.parametrize("name", ["g.pb", "g.pbtxt", "g.meta", "g.meta.txt", "g"])
def test_every_format_round_trips(name):
    g = graph.load(written("source.pbtxt", GRAPH))
    graph.save(g, name)
    assert graph.load(name).graph_def == g.graph_def


def test_a_saved_model_in_text():
    g = graph.load(folder := model())
    assert g.assets == {"path:0": os.path.abspath(f"{folder}/assets/words.txt")}
    assert g.restore == ("init", "path:0", os.path.abspath(f"{folder}/variables/variables"))
    assert (g.init_ops, g.essential_names()) == (["init"], ["init", "path:0"])
    (packed,) = g.meta_graph.collection_def["saved_model_assets"].any_list.value
    assert packed.type_url == "type.googleapis.com/tensorflow.AssetFileDef"
    graph.save(g, "copy/saved_model.pbtxt")
    assert graph.load("copy").meta_graph == g.meta_graph


def test_tags_must_match_exactly():
    folder = model()
    assert graph.load(folder).tags == ["serve"]
    assert graph.load(folder, ["train", "gpu"]).graph_def.node[0].name == "n"
    with pytest.raises(errors.NotFoundError, match=r"\['gpu', 'train'\], \['serve'\]"):
        graph.load(folder, "train")


@pytest.mark.parametrize(
    "extra",
    [
        "later { a: 1 }",
        "collection_def { key: 'k' value { any_list { value { [a.com/b.C] { later: 1 } } } } }",
    ],
)
def test_unknown_text_is_skipped_aloud(extra):
    with pytest.warns(UserWarning, match='"later"'):
        assert len(graph.load(written("g.meta.txt", META + extra)).graph_def.node) == 2


def test_unknown_fields_and_files_survive():
    graph.save(graph.load(model()), "source")
    saved = SavedModel.FromString(Path("source/saved_model.pb").read_bytes())
    meta = saved.meta_graphs[1]
    first = meta.graph_def.node[0]
    for message in (saved, saved.meta_graphs[0], meta, meta.graph_def, first, first.attr["value"]):
        message.MergeFromString(UNKNOWN)
    written("source/saved_model.pb", saved.SerializeToString(deterministic=True))
    expected = contents("source")
    assert {"assets.extra/deep/notes", "variables/variables.index"} < expected.keys()
    written("source/fingerprint.pb", "stale")
    g = graph.share_resource_names(graph.load("source"))
    for target in ("copy", "copy", "source"):
        graph.save(g, target)
        assert contents(target) == expected
    with pytest.warns(UserWarning, match="leaves out fields"):
        graph.save(graph.Graph(g.graph_def), "g.pbtxt")
    with pytest.warns(UserWarning, match="variables and assets"):
        graph.save(g, "g.pb")


@pytest.mark.parametrize(
    ("name", "content", "error", "reason"),
    [
        ("g.pb", b"", errors.DataLossError, "no graph"),
        ("g.pb", b"\x0a\x7fcut", errors.DataLossError, "cut short"),
        ("g.pb", GRAPH, errors.DataLossError, "named .pbtxt"),
        ("g.pb", "version https://git-lfs.github.com/spec/v1", errors.DataLossError, "lfs pull"),
        ("g.meta", b"", errors.DataLossError, "no graph"),
        ("g.pbtxt", "\nnode { name: ", errors.DataLossError, "2:"),
        ("g.pbtxt", "item { id: 1 }", errors.DataLossError, '"item"'),
        *(
            pytest.param(
                "g.pbtxt",
                "node { experimental_type {" + "args {" * depth + "}" * (depth + 2),
                errors.ResourceExhaustedError,
                "100 deep",
                id=f"{depth}-deep",
            )
            for depth in (101, 5000)
        ),
    ],
)
def test_bad_files(name, content, error, reason):
    with pytest.raises(error, match=reason):
        graph.load(written(name, content))


def test_a_file_past_the_limit_is_not_read():
    os.truncate(written("g.pb", ""), 1 << 31)
    with pytest.raises(errors.ResourceExhaustedError, match="limit"):
        graph.load("g.pb")


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(
    derandomize=True, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
@given(st.booleans(), st.integers(0, 999), st.integers(0, 3), st.binary(max_size=3))
def test_damage_gives_a_graph_or_a_clear_error(is_text, at, cut, junk):
    content = META.encode()
    if not is_text:
        content = graph.load(written("g.pbtxt", GRAPH)).graph_def.SerializeToString()
    at %= len(content)
    name = written("g.meta.txt" if is_text else "g.pb", content[:at] + junk + content[at + cut :])
    try:
        g = graph.load(name)
    except errors.Error as error:
        assert name in str(error)  # noqa: PT017
    else:
        assert len(encode(decode(g.graph_def)).node) == len(g.graph_def.node)


@pytest.mark.parametrize("name", ["../../secret", "a/../../../secret", "{here}/secret", "link"])
def test_an_asset_cannot_leave_the_folder(name, tmp_path):
    folder = model(meta=META.replace("words.txt", name.format(here=tmp_path)))
    os.symlink(tmp_path / written("secret", "secret"), f"{folder}/assets/link")
    with pytest.raises(errors.InvalidArgumentError, match="of node 'path' leads out"):
        graph.load(folder)


def test_only_links_to_variables_are_followed(tmp_path):
    folder = Path(model())
    (folder / "variables").rename("elsewhere")
    (folder / "variables").symlink_to(tmp_path / "elsewhere")
    (folder / "outside").symlink_to(tmp_path / written("secret", "secret"))
    (folder / "assets/words.txt").rename(folder / "words")
    (folder / "assets/words.txt").symlink_to(tmp_path / folder / "words")
    graph.save(graph.load(folder), "copy")
    shutil.rmtree(folder)
    shutil.rmtree("elsewhere")
    g = graph.load("copy")
    assert Path(g.assets["path:0"]).read_text() == "assets/words.txt"
    assert g.restore is not None
    assert Path("copy/outside").is_symlink()


@pytest.mark.parametrize("target", ["old", "source", "new", "new.meta"])
@pytest.mark.filterwarnings("ignore:.*no place")
def test_a_failure_at_any_step_loses_nothing(target, monkeypatch):
    g = graph.load(model("source"))
    model("old", value=2.0)
    before, steps_left = contents(), 0

    def failing(real):
        def call(*args):
            nonlocal steps_left
            steps_left -= 1
            if steps_left == -1:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        return call

    for owner, name in [(os, "rename"), (os, "replace"), (os, "pwritev"), (shutil, "copyfile")]:
        monkeypatch.setattr(owner, name, failing(getattr(owner, name)))
    for step in range(30):
        steps_left = step
        try:
            graph.save(g, target)
        except errors.ResourceExhaustedError:
            assert contents() == before
        else:
            break
    assert 0 < step < 29
    assert contents(Path(graph.load(target).restore.prefix).parent).keys() >= {
        "new.index" if target == "new.meta" else "variables.index"
    }


@pytest.mark.parametrize("target", [".", "work", "work/source/in", "old", "notes", "old/mine.py"])
def test_saving_never_deletes_what_is_not_a_model(target):
    g = graph.load(model("work/source"))
    model("old")
    written("old/mine.py", "")
    written("notes/assets/mine.txt", "")
    before = contents()
    with pytest.raises((errors.AlreadyExistsError, errors.InvalidArgumentError)):
        graph.save(g, target)
    assert contents() == before


def test_a_meta_file_goes_with_its_checkpoint():
    assert graph.load(written("run/model.ckpt-7.meta.txt", META)).restore is None
    checkpoint.write("run/model.ckpt-7", {"w": np.float32(7)})
    checkpoint.write("run/model.ckpt-70", {"w": np.float32(70)})
    g = graph.load("run/model.ckpt-7.meta.txt")
    for target in ("run/model.ckpt-7.meta", "new/copy.meta", "new/copy.meta"):
        graph.save(g, target)
        assert checkpoint.open(graph.load(target).restore.prefix).read("w") == 7
    assert len(os.listdir("new")) == 3
    with pytest.raises(errors.AlreadyExistsError, match="another checkpoint"):
        graph.save(g, "run/model.ckpt-70.meta")


def test_vanished_variables_are_not_saved_as_none():
    g = graph.load(folder := model())
    shutil.rmtree(Path(folder, folders.VARIABLES).parent)
    with pytest.raises(errors.NotFoundError, match="are gone"):
        graph.save(g, "copy")


def test_collections_forget_the_nodes_that_a_pass_removed():
    g = graph.load(model())
    collections = g.meta_graph.collection_def
    collections["ops"].node_list.value[:] = ["init", "path:0"]
    records = [AssetFileDef(filename=name).SerializeToString() for name in ("init", "path:0")]
    collections["records"].bytes_list.value[:] = records
    collections["cond_context"].bytes_list.value.append(b"")
    after = g.with_graph_def(GraphDef(node=g.graph_def.node[:1])).meta_graph.collection_def
    assert after["ops"].node_list.value == ["path:0"]
    assert after["records"].bytes_list.value == records[1:]
    assert "cond_context" not in after
    assert "cond_context" in g.with_graph_def(g.graph_def).meta_graph.collection_def
