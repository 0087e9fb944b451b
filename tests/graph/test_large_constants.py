"""A few bytes can declare a constant of any size."""

from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

from cluster import errors, graph
from cluster.cli.app import app
from cluster.core.limits import memory_limit
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.graph.values import decode_tensor, encode_shape


def constants(shape, values, count=1):
    graph_def = GraphDef()
    for index in range(count):
        node = graph_def.node.add(name=f"c{index}", op="Const")
        tensor = node.attr["value"].tensor
        node.attr["dtype"].type = tensor.dtype = 1
        tensor.tensor_shape.CopyFrom(encode_shape(shape))
        tensor.float_val.extend(values)
    return graph_def


TOO_LARGE = {
    "one-value": constants((memory_limit() // 4,), [1]),
    "two-values": constants((memory_limit() // 4,), [1, 2]),
    "beyond-64-bits": constants((1 << 62,) * 3, []),
    "only-together": constants((memory_limit() // 40,), [1, 2], count=20),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_every_call_refuses_them(tmp_path, name):
    file, g = tmp_path / "g.pb", graph.Graph(TOO_LARGE[name])
    file.write_bytes(g.graph_def.SerializeToString())
    passes = (graph.upgrade, graph.optimize, graph.Session, partial(graph.to_jax, fetches=["c0:0"]))
    for call in (partial(graph.load, file), *(partial(each, g) for each in passes)):
        with pytest.raises(errors.ResourceExhaustedError, match=r"'c0'.*bytes of memory"):
            call()
    shown = CliRunner().invoke(app, ["graph", "show", str(file)], catch_exceptions=False)
    assert shown.exit_code == 1
    assert "bytes of memory" in shown.output


def test_a_tensor_in_any_other_attribute_is_refused_when_read():
    with pytest.raises(errors.ResourceExhaustedError, match="bytes of memory"):
        decode_tensor(TOO_LARGE["two-values"].node[0].attr["value"].tensor)


def test_one_that_fits_is_filled_with_its_last_value():
    result = graph.Session(graph.Graph(constants((1000,), [1, 2]))).run("c0:0")
    np.testing.assert_array_equal(result, [1] + [2] * 999)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/a", "memory/a/memory.limit_in_bytes")],
)
def test_a_cgroup_lowers_the_limit(tmp_path, line, file):
    for path, text in [("proc/self/cgroup", line), (f"sys/fs/cgroup/{file}", "4096\n")]:
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert memory_limit(tmp_path) == 4096
