"""An op that fails on a resource which several nodes name gives all of those nodes."""

import numpy as np
import pytest

from cluster import errors
from cluster.graph.values import encode_shape

FLOAT, INT = np.dtype(np.float32), np.dtype(np.int64)


def declare(g, name, op, dtype, **attrs):
    if op == "HashTableV2":
        return g.add(name, op, key_dtype=INT, value_dtype=dtype, shared_name="s", **attrs)
    return g.add(name, op, dtype=dtype, shape=encode_shape(None), shared_name="s", **attrs)


def set_first(g):
    declare(g, "first", "VarHandleOp", FLOAT)
    return g.add("set", "AssignVariableOp", "first", g.const("x", 1), dtype=FLOAT)


def read_as_another_dtype(g):
    return g.add("y", "ReadVariableOp", declare(g, "second", "VarHandleOp", INT), dtype=INT)


def assign_another_shape(g):
    return g.add("y", "Assign", declare(g, "second", "VariableV2", FLOAT), g.const("v", [1, 2]))


def use_a_ref_of_another_dtype(g):
    return g.add("y", "Neg", declare(g, "second", "VariableV2", INT), T=INT)


def fetch_a_ref_of_another_dtype(g):
    return declare(g, "second", "VariableV2", INT) + ":0"


def make_a_table(g):
    return declare(g, "second", "HashTableV2", FLOAT)


def make_a_table_in_a_function(g):
    body = g.function("f", ["a"], "a")
    declare(body, "second", "HashTableV2", FLOAT)
    return g.add("y", "f", "x")


@pytest.mark.parametrize(
    "misuse",
    [
        read_as_another_dtype,
        assign_another_shape,
        use_a_ref_of_another_dtype,
        fetch_a_ref_of_another_dtype,
        make_a_table,
        make_a_table_in_a_function,
    ],
)
def test_a_clash_names_both_nodes(g, misuse):
    first, second = set_first(g), misuse(g)
    declare(g, "elsewhere", "VarHandleOp", FLOAT, container="other")
    session = g.session()
    session.run(first)
    both = r"name 's' is that of node 'first' \(\w+\) in the graph and node 'second' [^:]*: unless"
    with pytest.raises(errors.InvalidArgumentError, match=both) as caught:
        session.run(second)
    assert "elsewhere" not in str(caught.value)


def test_a_resource_of_one_node_is_no_clash(g):
    g.add("y", "ReadVariableOp", declare(g, "only", "VarHandleOp", FLOAT), dtype=FLOAT)
    with pytest.raises(errors.FailedPreconditionError, match=r"assign to it first$"):
        g.session().run("y:0")
