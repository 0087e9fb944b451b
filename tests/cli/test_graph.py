import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from cluster import graph
from cluster.cli.app import app
from cluster.core.dtypes import STRING, as_dtype
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.core.protos.saved_model_pb2 import MetaGraphDef
from cluster.graph.codec import encode
from cluster.graph.ir import Body, Module, Node, Port
from cluster.graph.values import encode_shape

F32 = np.dtype(np.float32)
X = np.array([1, np.inf], F32)


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    """y = -x if flip else x, in V1 flow."""
    monkeypatch.chdir(tmp_path)
    nodes = [
        Node.new("x", "Placeholder", dtype=F32, shape=encode_shape((-1,))),
        Node.new("flip", "Placeholder", dtype=np.dtype(bool)),
        Node.new("switch", "Switch", [Port("x"), Port("flip")], T=F32),
        Node.new("negated", "Neg", [Port("switch", 1)], T=F32),
        Node.new("y", "Merge", [Port("switch"), Port("negated")], T=F32, N=2),
        Node.new("v", "VariableV2", dtype=F32, shape=encode_shape((2,))),
        Node.new("set", "Assign", [Port("v"), Port("start")], T=F32),
        Node.new("start", "Const", dtype=F32, value=X),
        Node.new("file", "Const", dtype=STRING, value=np.array([b"a", b"\xff"], object)),
        Node.new("half", "Cast", [Port("start")], SrcT=F32, DstT=as_dtype("bfloat16")),
        Node.new('odd"\x1b', "BesselJ0", [Port("x")], ["start"], T=F32),
    ]
    graph_def = encode(Module(Body({node.name: node for node in nodes}), {}, GraphDef()))
    meta = MetaGraphDef()
    signature = meta.signature_def["flipper"]
    signature.inputs["values"].name, signature.inputs["values"].dtype = "x:0", 1
    signature.inputs["values"].tensor_shape.dim.add(size=-1)
    signature.inputs["flip"].name, signature.inputs["flip"].dtype = "flip:0", 10
    signature.outputs["result"].name, signature.outputs["result"].dtype = "y:0", 1
    graph.save(graph.Graph(graph_def), "g.pb")
    graph.save(graph.Graph(graph_def, meta), "model")
    np.save("x.npy", X)
    np.save("yes.npy", True)
    np.savez("in.npz", values=X, flip=True)


@pytest.fixture(autouse=True)
def _one_op_has_no_kernel(without_kernels):
    without_kernels("BesselJ0")


def command(line, status=0):
    result = CliRunner().invoke(app, ["graph", *line.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "\x1b" not in result.output
    return json.loads(result.stdout) if "--json" in line else result.output


def test_show():
    report = command("show model --json")
    inputs = report["signatures"]["flipper"]["inputs"]
    assert inputs["values"] == {"name": "x:0", "dtype": "float32", "shape": [-1]}
    assert (report["nodes"], report["ops"]["Const"]) == (11, 2)
    assert report["missing_kernels"] == {"BesselJ0": ['odd"\x1b']}
    assert "input   values  float32  [?]  x:0" in command("show model")
    assert "placeholder  flip  bool     any shape" in command("show g.pb")


@pytest.mark.parametrize(("op", "shape"), [("Placeholder", None), ("PlaceholderV2", [])])
def test_an_old_scalar_placeholder_is_shown_and_fed_as_a_session_takes_it(op, shape):
    node = Node.new("x", op, dtype=F32, shape=encode_shape(()))
    graph.save(graph.Graph(encode(Module(Body({"x": node}), {}, GraphDef()))), "old.pb")
    assert command("show old.pb --json")["placeholders"]["x"]["shape"] == shape
    np.save("two.npy", np.float32(2))
    assert command("run old.pb -i two.npy --fetch x --json")["outputs"]["x"]["value"] == 2


def test_dot_escapes_names():
    picture = command("show g.pb --dot")
    assert r'n0_10 [label="odd\"\\x1b\nBesselJ0", color=red];' in picture
    assert "n0_7 -> n0_10 [style=dashed];" in picture
    assert 'n0_2 -> n0_3 [label="1"];' in picture


def test_upgrade():
    assert command("upgrade model same --tpu-only --json")["after"]["ops"]["Switch"] == 1
    report = command("upgrade model new --json")
    assert (report["before"]["nodes"], report["new_shared_names"]) == (11, ["v"])
    assert "Switch" not in report["after"]["ops"]
    assert report["after"]["nodes"] == command("show new --json")["nodes"]
    command("upgrade model kept --optimize --keep half")
    assert "result: float32" in command("run kept -i in.npz")
    assert "half: bfloat16" in command("run kept --fetch half")
    assert "BesselJ0" in command("upgrade model model --optimize")
    assert "BesselJ0" not in command("show model")
    assert "[ -1. -inf]" in command("run model -i in.npz")


def test_run_a_signature():
    outputs = command("run model -i in.npz --json")["outputs"]
    assert outputs == {"result": {"dtype": "float32", "shape": [2], "value": [-1, "-Infinity"]}}
    command("run model --signature flipper -i values=x.npy -i flip=yes.npy -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), -X, strict=True)


def test_run_by_name():
    feeds = "--feed x=x.npy --feed flip:0=yes.npy"
    command(f"run g.pb {feeds} --init set --fetch y --fetch v:0 --fetch file --fetch half -o o.npz")
    with np.load("o.npz") as found:
        assert {name: found[name].tolist() for name in found} == {
            "y": [-1, -np.inf],
            "v:0": [1, np.inf],
            "file": [b"a", b"\xff"],
            "half": [1, np.inf],
        }


def test_the_fallback_runs_what_has_no_kernel():
    pytest.importorskip("tensorflow")
    g = graph.load("g.pb")
    g.graph_def.node[-1].name = "j0"
    graph.save(g, "g.pb")
    np.save("zero.npy", np.zeros(1, F32))
    assert "BesselJ0" in command("run g.pb -i x=zero.npy --fetch j0", status=1)
    report = command("run g.pb -i x=zero.npy --fetch j0 --fallback tf --json")
    assert report["outputs"]["j0"]["value"] == [1]


@pytest.mark.parametrize(
    ("line", "status", "reason"),
    [
        ("show absent.pb", 1, "absent.pb"),
        ("show model --tag train", 1, "['serve']"),
        ("upgrade g.pb new.pb --keep y", 2, "--optimize"),
        ("run g.pb", 2, "--fetch"),
        ("run model --signature other", 2, "'flipper'"),
        ("run model -i x.npy", 2, "NAME=x.npy"),
        ("run model -i values=x.npy", 2, "flip"),
        ("run model -i values=x.npy -i in.npz", 2, "fed twice"),
        ("run model -i values=objects.npy", 2, "never read"),
        ("run model -i values=pickle.npy", 2, "never read"),
        ("run model -i cut.npz", 2, "not a whole"),
        ("run model -i in.npz -o y.txt", 2, ".npz"),
        ("run g.pb --fetch start --fetch half -o y.npy", 2, "one array"),
    ],
)
def test_mistakes(line, status, reason):
    np.save("objects.npy", np.array([{}]))
    Path("pickle.npy").write_bytes(pickle.dumps(X))
    Path("cut.npz").write_bytes(Path("in.npz").read_bytes()[:100])
    assert reason in command(line, status)


def test_run_on_jax():
    command("run model -i in.npz --backend jax -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), -X, strict=True)
    command("run g.pb --init set --fetch v --backend jax -o v.npy")
    np.testing.assert_array_equal(np.load("v.npy"), X, strict=True)
    assert "cannot trace node 'set'" in command("run g.pb --fetch set --backend jax", 1)
    assert "numpy or jax" in command("run model --backend tpu", 2)


def test_a_variable_with_no_checkpoint_needs_init_on_both_backends():
    g = graph.load("g.pb")
    next(node for node in g.graph_def.node if node.name == "set").name = "v/Assign"
    graph.save(g, "g.pb")
    for backend in ("numpy", "jax"):
        assert "'v' has no value" in command(f"run g.pb --fetch v --backend {backend}", 1)
        command(f"run g.pb --fetch v --backend {backend} --init v/Assign -o {backend}.npy")
        np.testing.assert_array_equal(np.load(f"{backend}.npy"), X, strict=True)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    np.save(home / "x.npy", X)
    command("upgrade model ~/model")
    assert command("show ~/model --json")["signatures"]
    command("run ~/model -i values=~/x.npy -i flip=yes.npy -o ~/y.npy")
    np.testing.assert_array_equal(np.load(home / "y.npy"), -X, strict=True)
    assert not Path("~").exists()
