import pytest
from google.protobuf import text_format

from cluster import errors, graph
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.graph.codec import decode, encode
from cluster.graph.verify import verify

FLOAT = "attr { key: 'T' value { type: DT_FLOAT } }"
Invalid, NotFound = errors.InvalidArgumentError, errors.NotFoundError


def attr(key, value):
    return f"attr {{ key: '{key}' value {{ {value} }} }}"


def node(name, op, *inputs, attrs=FLOAT, field="node"):
    return f"{field} {{ name: '{name}' op: '{op}' input: {list(inputs)} {attrs} }}"


def fed(name, dtype="DT_FLOAT"):
    return node(name, "Placeholder", attrs=attr("dtype", f"type: {dtype}"))


def inner(*args, **kwargs):
    return node(*args, **kwargs, field="node_def")


def function(*nodes, ret="a", result="DT_FLOAT", rest=""):
    return f"""library {{ function {{
        signature {{ name: 'f' input_arg {{ name: 'a' type: DT_FLOAT }}
                     output_arg {{ name: 'r' type: {result} }} }}
        {" ".join(nodes)} ret {{ key: 'r' value: '{ret}' }} {rest} }} }}"""


def call(returns="DT_FLOAT"):
    types = attr("Tin", "list { type: DT_FLOAT }") + attr("Tout", f"list {{ type: [{returns}] }}")
    return node("bad", "PartitionedCall", "x", attrs=types + attr("f", "func { name: 'f' }"))


def variable(name, rest="", op="VariableV2", field="node"):
    attrs = attr("dtype", "type: DT_FLOAT") + attr("shape", "shape {}") + rest
    return node(name, op, attrs=attrs, field=field)


def parse(text):
    return text_format.Parse(fed("x") + text, GraphDef())


INT_VALUE = attr("dtype", "type: DT_FLOAT") + attr("value", "tensor { dtype: DT_INT32 }")
MALFORMED = {
    "repeated-name": (fed("bad") + fed("bad"), Invalid, "two nodes"),
    "dangling-input": (node("bad", "Neg", "y"), Invalid, "no node"),
    "dangling-control": (node("bad", "Neg", "x", "^y"), Invalid, "no node"),
    "no-such-output": (node("bad", "Neg", "x:1"), Invalid, "has 1 output"),
    "data-after-control": (node("bad", "Neg", "^x", "x"), Invalid, "follows a control"),
    "too-few-inputs": (node("bad", "Mul", "x"), Invalid, "takes 2 inputs"),
    "too-many-inputs": (node("bad", "Neg", "x", "x"), Invalid, "takes 1 input"),
    "wrong-type": (fed("i", "DT_INT32") + node("bad", "Neg", "i"), Invalid, "must be float32"),
    "not-a-ref": (node("bad", "Assign", "x", "x"), Invalid, "ref variable"),
    "missing-attr": (node("bad", "Neg", "x", attrs=""), Invalid, "is missing"),
    "attr-of-wrong-kind": (node("bad", "Neg", "x", attrs=attr("T", "i: 1")), Invalid, "kind type"),
    "constant-of-other-type": (node("bad", "Const", attrs=INT_VALUE), Invalid, "'dtype'"),
    "cycle": (node("bad", "Neg", "y") + node("y", "Neg", "bad"), Invalid, "on itself"),
    "control-cycle": (node("bad", "Neg", "x", "^bad"), Invalid, "on itself"),
    "unknown-op": (node("bad", "Frob"), NotFound, "no op named"),
    "missing-function": (call(), NotFound, "library"),
    "call-of-other-type": (call("DT_INT32") + function(), Invalid, r"returns \[float32\]"),
    "call-by-name": (node("bad", "f", "x", "x") + function(), Invalid, "takes 1 input"),
    "result-of-no-node": (function(ret="bad:y:0"), Invalid, "result 'r'"),
    "result-of-other-type": (
        function(inner("bad", "Neg", "a"), ret="bad:y:0", result="DT_BOOL"),
        Invalid,
        "function 'f', the result 'r' must be bool",
    ),
    "missing-effect": (function(rest="control_ret { key: 'e' value: 'bad' }"), Invalid, "no node"),
}
LEGAL = {
    "any-order": node("b", "Neg", "a") + node("a", "Neg", "x:0"),
    "attr-of-another-version": node("a", "Neg", "x", attrs=FLOAT + attr("later", "b: true")),
    "ref-read-as-value": variable("v") + node("a", "Assign", "v", "x") + node("b", "Neg", "a"),
    "fed-ref": fed("v", "DT_FLOAT_REF") + node("a", "Assign", "v", "x"),
    "op-with-no-kernel": node("a", "BatchCholesky", "x"),
    "dtype-of-the-future": fed("v", "77") + node("a", "Identity", "v", attrs=attr("T", "type: 77")),
    "unknown-op-in-function": function(
        inner("u", "Frob", "a"), inner("n", "Neg", "u:out:3"), ret="u:other:0"
    ),
    "back-edge": node("m", "Merge", "x", "n", attrs=FLOAT + attr("N", "i: 2"))
    + node("n", "NextIteration", "m"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_graph_names_its_node(case, tmp_path):
    text, error, reason = MALFORMED[case]
    (tmp_path / "g.pb").write_bytes(parse(text).SerializeToString())
    with pytest.raises(error, match=reason) as caught:
        graph.load(tmp_path / "g.pb")
    assert "'bad" in str(caught.value)


@pytest.mark.parametrize("case", LEGAL)
def test_a_legal_graph_passes_through(case):
    module = decode(parse(LEGAL[case]))
    verify(module)
    assert encode(module) == parse(LEGAL[case].replace("'x:0'", "'x'"))


def test_depth_needs_no_recursion(tmp_path):
    chain = parse(node("n0", "Neg", "x"))
    for index in range(1, 5000):
        chain.node.add(name=f"n{index}", op="NoOp", input=[f"^n{index - 1}"])
    chain.node.reverse()
    graph.save(graph.Graph(chain), tmp_path / "g.pb")
    assert graph.load(tmp_path / "g.pb").graph_def == chain


def test_shared_names():
    table = attr("key_dtype", "type: DT_INT64") + attr("value_dtype", "type: DT_INT64")
    before = parse(
        variable("absent")
        + variable("empty", attr("shared_name", "s: ''"), op="Variable")
        + variable("named", attr("shared_name", "s: 'mine'"))
        + variable("handle", op="VarHandleOp")
        + node("table", "MutableHashTableOfTensorsV2", attrs=table)
        + node("queue", "FIFOQueueV2", attrs="")
        + function(
            inner("t", "HashTableV2", attrs=table),
            inner("u", "Frob"),
            variable("v", field="node_def"),
        )
    )
    after = graph.share_resource_names(graph.Graph(before)).graph_def
    nodes = [*after.node, *after.library.function[0].node_def]
    assert {n.name: n.attr["shared_name"].s for n in nodes if "shared_name" in n.attr} == {
        "absent": b"absent",
        "empty": b"empty",
        "named": b"mine",
        "table": b"table",
        "t": b"t@f",
        "v": b"v@f",
    }
    assert "shared_name" not in before.node[1].attr
    with pytest.raises(NotFound, match="'u'"):
        graph.share_resource_names(graph.Graph(parse(node("u", "Frob"))))
