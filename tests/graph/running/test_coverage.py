"""What is said about ops that have no kernel."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from cluster import graph
from cluster.cli.app import app
from cluster.core import errors
from cluster.eager.context import Context
from cluster.eager.fallback import obstacle
from cluster.graph.running.coverage import refusal

CUSTOM = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_STRING } } }
node { name: "words" op: "Tokenize" input: "x" attr { key: "lower" value { b: true } } }
node { name: "frames" op: "DecodeGif" input: "words:1" }
"""


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        ("Tokenize", "custom op"),
        ("FIFOQueueV2", "resources"),
        ("FIFOQueue", "reference variables"),
        ("MapDefun", "functions"),
        ("PyFunc", "Python process"),
        ("SendTPUEmbeddingGradients", "a TPU"),
        ("CollectiveReduce", "distributed runtime"),
        ("CudnnRNN", "on a CPU"),
        ("BatchCholesky", "on a CPU"),
    ],
)
def test_the_fallback_is_not_advised_where_it_would_fail(op, reason):
    assert reason in obstacle(op)
    assert "fallback" not in str(refusal({op: ["n"]}, has_fallback=False))
    message = str(refusal({op: ["n"], "DecodeGif": ["m"]}, has_fallback=False))
    assert reason in message
    assert message.endswith('Context(fallback="tf") would run only DecodeGif')


def test_an_eager_op_gets_the_same_advice():
    with pytest.raises(errors.UnimplementedError, match='fallback="tf"'):
        Context().execute("DecodeGif", [b""])
    with pytest.raises(errors.UnimplementedError, match="on a CPU") as caught:
        Context().execute("NcclBroadcast", [np.float32(1)], {"shape": []})
    assert "fallback" not in str(caught.value)


def test_show_describes_a_graph_with_custom_ops(tmp_path):
    (path := tmp_path / "custom.pbtxt").write_text(CUSTOM)

    def show(*options):
        return CliRunner().invoke(app, ["graph", "show", str(path), *options]).output

    report = json.loads(show("--json"))
    assert report["custom_ops"] == ["Tokenize"]
    assert report["missing_kernels"] == {"DecodeGif": ["frames"], "Tokenize": ["words"]}
    assert report["fallback_obstacles"] == {"Tokenize": "it is a custom op"}
    assert "--fallback tf`\n  DecodeGif  'frames'\n" in show()
    assert "Tokenize  'words'  it is a custom op" in show()
    assert r'"words\nTokenize", color=red' in show("--dot")
    with pytest.raises(errors.NotFoundError, match="Tokenize"):
        graph.load(path)
    path.write_text(CUSTOM.replace('input: "x"', 'input: "y"'))
    assert "'y', which is no node" in show()
