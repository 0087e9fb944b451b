"""Each rewrite, what it must leave alone, and random graphs compared bit for bit."""

import tracemalloc

import numpy as np
import pytest

from cluster import Context, errors, graph
from cluster.core.protos.graph_pb2 import GraphDef, NameAttrList
from cluster.graph.codec import decode, encode, parse_port
from cluster.graph.ir import Body, Module, Node
from cluster.graph.optimizing.kept import what_to_keep
from cluster.graph.optimizing.pipeline import PASSES
from cluster.graph.optimizing.pruning import prune_nodes
from cluster.graph.optimizing.scope import scopes
from cluster.graph.optimizing.shape_rules import Known, infer_shape
from cluster.graph.optimizing.sweep import sweep
from cluster.graph.values import encode_shape
from cluster.graph.verify import verify
from cluster.ops import value_and_grad

F32, I32, BOOL = np.dtype("float32"), np.dtype("int32"), np.dtype("bool")
EDGES = np.array([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 3e38, 0.1, 2.5], F32)
X = np.array([[0.0, -0.0, np.inf], [np.nan, 1e-45, -2.5]], F32)


class Builder:
    """`b.Mul(x, 1.0)` adds a node and gives its name. Values become constants."""

    def __init__(self, shape=(2, 3), dtype=F32, producer=27):
        self.module = Module(Body(), {}, GraphDef(versions={"producer": producer}))
        self.dtype = np.dtype(dtype)
        self.x = self.Placeholder(name="x", dtype=self.dtype, shape=encode_shape(shape))

    def const(self, value, **options):
        if not isinstance(value, np.ndarray | np.generic):
            value = np.array(value, self.dtype if np.array(value).dtype.kind == "f" else I32)
        return self.Const(value=np.asarray(value), dtype=value.dtype, **options)

    def __getattr__(self, op):
        def add(*inputs, name=None, after=(), device="", **attrs):
            ports = [parse_port(i if isinstance(i, str) else self.const(i)) for i in inputs]
            node = Node.new(name or f"{op}_{len(self.module.main.nodes)}", op, ports, after)
            if "T" in self.module.signature(node).attrs:
                attrs.setdefault("T", self.dtype)
            for key, value in attrs.items():
                node.set(key, value)
            node.proto.device = device
            return self.module.main.add(node).name

        return add

    def graph(self, out):
        self.Identity(out, name="out", T=self.type_of(out))
        return graph.Graph(encode(self.module))

    def type_of(self, name):
        port = parse_port(name)
        return self.module.outputs(self.module.main.nodes[port.node])[port.output].dtype


def outcome(g, fetches, feeds):
    """The bits of the results, with every NaN alike, or the kind of error."""
    try:
        results = map(np.asarray, graph.Session(g).run(fetches, feeds))
    except errors.Error as error:
        return type(error)
    results = (np.where(r != r, np.nan, r).astype(r.dtype) for r in results)
    return [(r.dtype, r.shape, r.tobytes()) for r in results]


def checked(g, feeds, fetches=("out:0",), keep=()):
    """Optimizes pass by pass with the verifier between, and then as users do."""
    fetches, keep = list(fetches), [*fetches, *feeds, *keep]
    expected, module = outcome(g, fetches, feeds), decode(g.graph_def)
    for scope in scopes(module, what_to_keep(g, module, keep)):
        for rewrite in PASSES:
            sweep(scope, [rewrite])
            verify(module)
            prune_nodes(scope)
            verify(module)
    assert outcome(graph.Graph(encode(module)), fetches, feeds) == expected
    optimized = graph.optimize(g, keep)
    verify(decode(optimized.graph_def))
    assert outcome(optimized, fetches, feeds) == expected
    return optimized


def ops(g):
    """Without constants, the input and the output."""
    nodes = g.graph_def.node
    return " ".join(sorted(n.op for n in nodes if n.op != "Const" and n.name not in ("x", "out")))


def whole(b, x, begin, end, **masks):
    return b.StridedSlice(x, begin, end, [1] * len(begin), Index=I32, **masks)


def branch(b, make):
    """`make(pivot, x)` in a branch that is not taken."""
    switch = b.Switch(b.x, np.False_)
    pivot = b.Identity(f"{switch}:1")
    return b.Merge(make(pivot, pivot), switch, N=2)


ROWS = {
    "times-one": (lambda b: b.Mul(1.0, b.RealDiv(b.x, np.ones(3, F32))), ""),
    "minus-zero": (lambda b: b.Sub(b.AddV2(b.x, -0.0), 0.0), ""),
    "plus-zero-changes-a-sign": (lambda b: b.Sub(b.AddV2(b.x, 0.0), -0.0), "AddV2 Sub"),
    "times-zero-keeps-nan": (lambda b: b.Mul(b.x, 0.0), "Mul"),
    "one-over": (lambda b: b.RealDiv(1.0, b.x), "RealDiv"),
    "ones-that-broadcast": (lambda b: b.Mul(b.x, np.ones((1, 2, 3), F32)), "Mul"),
    "ones-that-fail": (lambda b: b.Mul(b.x, np.ones(4, F32)), "Mul"),
    "negations": (lambda b: b.Neg(b.Neg(b.Neg(b.x))), "Neg"),
    "repeats": (lambda b: b.Relu(b.Relu(b.Abs(b.Abs(b.x)))), "Abs Relu"),
    "transposes": (lambda b: b.Transpose(b.Transpose(b.x, [1, 0]), [1, 0]), ""),
    "bad-transposes": (
        lambda b: b.Transpose(b.Transpose(b.x, [1, 2, 0]), [2, 0, 1]),
        "EnsureShape",
    ),
    "reshapes": (lambda b: b.Reshape(b.Reshape(b.x, [6]), [-1, 3]), ""),
    "bad-reshape": (lambda b: b.Reshape(b.Reshape(b.x, [-1, 4]), [2, 3]), "Reshape Reshape"),
    "tile-and-cast": (lambda b: b.Tile(b.Cast(b.x, SrcT=F32, DstT=F32), [1, 1]), ""),
    "tile-of-wrong-rank": (lambda b: b.Tile(b.x, [1]), "Tile"),
    "slices": (lambda b: whole(b, b.Slice(b.x, [0, 0], [-1, 3], Index=I32), [0], [9]), ""),
    "identities": (lambda b: b.Snapshot(b.Identity(b.x)), ""),
    "copy-to-a-device": (lambda b: b.Identity(b.x, device="/cpu:0"), "Identity"),
    "swapped": (lambda b: b.Sub(b.Mul(b.x, 2.0), b.Mul(2.0, b.x)), "Mul Sub"),
    "not-swapped": (
        lambda b: b.Atan2(b.Maximum(b.x, 0.0), b.Maximum(0.0, b.x)),
        "Atan2 Maximum Maximum",
    ),
    "two-zeros": (lambda b: b.Atan2(b.Mul(b.x, 0.0), b.Mul(b.x, -0.0)), "Atan2 Mul Mul"),
    "two-devices": (lambda b: b.Sub(b.Sin(b.x), b.Sin(b.x, device="/cpu:0")), "Sin Sin Sub"),
    "default-spelled-out": (
        lambda b: b.Sub(b.Sum(b.x, 0), b.Sum(b.x, 0, keep_dims=False)),
        "Sub Sum",
    ),
    "random": (
        lambda b: b.Sub(*(b.RandomUniform([2], T=I32, dtype=F32, seed=1) for _ in "ab")),
        "RandomUniform RandomUniform Sub",
    ),
    "constants": (lambda b: b.Mul(b.x, b.Exp(b.Unpack([1.0, 2.0], num=2) + ":1")), "Mul"),
    "failing-kernel": (lambda b: b.FloorDiv(1, 0, T=I32), "FloorDiv"),
    "shapes": (lambda b: b.Reshape(b.x, b.Shape(b.Exp(b.x))), ""),
    "shape-of-a-failure": (lambda b: b.Shape(b.Reshape(b.x, [5])), "Reshape"),
    "recorded-shape-is-wrong": (
        lambda b: b.Shape(b.Unique(b.Reshape(b.x, [6]), _output_shapes=[encode_shape((1,))] * 2)),
        "Reshape Shape Unique",
    ),
    "idle-controls": (lambda b: b.Identity(b.x, after=[b.NoOp(after=[b.const(1), b.NoOp()])]), ""),
    "check-stays": (
        lambda b: b.Neg(1.0, after=[b.NoOp(after=[b.CheckNumerics(b.x, message="")])]),
        "CheckNumerics",
    ),
    "folded-in-a-branch": (
        lambda b: branch(b, lambda pivot, x: b.Exp(b.const(1.0, after=[b.NoOp(after=[pivot])]))),
        "Identity Merge Switch",
    ),
    "dead-by-a-neutral-operand": (
        lambda b: branch(b, lambda pivot, x: b.Mul(b.Sin(b.x), b.const(1.0, after=[pivot]))),
        "Identity Identity Merge Sin Switch",
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_rewrite(name):
    make, left = ROWS[name]
    b = Builder()
    assert ops(checked(b.graph(make(b)), {"x:0": X})) == left


def test_a_complex_one_is_not_neutral():
    b = Builder((1,), "complex64")
    feeds = {"x:0": np.array([complex(np.inf, 1)], b.dtype)}
    assert ops(checked(b.graph(b.Mul(b.x, 1.0)), feeds)) == "Mul"


def test_nothing_is_assumed_of_a_kept_node():
    b = Builder()
    one, copy = b.const(1.0, name="one"), b.Identity(b.x, name="copy")
    g = b.graph(b.Mul(b.Reshape(b.Mul(copy, one), [2, 3]), b.Exp(one)))
    optimized = checked(g, {"one:0": np.float32(2), "copy:0": X.ravel()})
    assert ops(optimized) == "Exp Identity Mul Mul Reshape"


def test_an_old_scalar_placeholder_has_any_shape():
    b = Builder((), producer=21)
    assert ops(checked(b.graph(b.Rank(b.x)), {"x:0": X})) == "Rank"


def test_known_sizes_beside_an_unknown_batch_fold():
    b = Builder((-1, 3))
    sizes = [whole(b, b.Shape(b.x), [i], [i + 1], T=I32) for i in (0, 1)]
    assert ops(checked(b.graph(b.Mul(*sizes, T=I32)), {"x:0": X})) == "Mul Shape StridedSlice"


def test_pooling_over_channels_changes_their_number():
    b = Builder((1, 2, 2, 4))
    pooled = b.MaxPool(b.x, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID")
    g = checked(b.graph(b.Shape(pooled)), feeds := {"x:0": np.ones((1, 2, 2, 4), F32)})
    assert graph.Session(g).run(["out:0"], feeds)[0].tolist() == [1, 2, 2, 2]


def test_reads_of_a_ref_variable_stay_in_their_places():
    b = Builder()
    v = b.VariableV2(shape=encode_shape((2, 3)), dtype=F32)
    before = b.Mul(b.Identity(v, after=[b.Assign(v, b.x)]), 1.0)
    after = b.Identity(v, after=[b.Assign(v, b.Cos(b.x), after=[before])])
    optimized = checked(b.graph(b.Sub(after, before)), {"x:0": X})
    assert ops(optimized) == "Assign Assign Cos Identity Identity Mul Sub VariableV2"


@pytest.mark.parametrize(
    "make",
    [
        lambda b: b.Fill([10_000, 10_000], 1.0),
        lambda b: b.Range(0, 10**8, 1, Tidx=I32),
        lambda b: b.Tile([1.0], [10**8]),
        lambda b: b.OneHot([1], 10**8, 1.0, 0.0, TI=I32),
        lambda b: b.AddV2(np.ones((10_000, 1), F32), np.ones(10_000, F32)),
        lambda b: b.UnsortedSegmentSum([1.0], [0], 10**8, Tindices=I32),
    ],
)
def test_a_large_result_is_neither_folded_nor_computed(make):
    b = Builder()
    g = b.graph(make(b))
    tracemalloc.start()
    optimized = graph.optimize(g, ["out"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ops(optimized) == ops(g)
    assert peak < 50e6


def test_weights_above_the_cap_fold_if_they_do_not_grow():
    b = Builder()
    assert ops(graph.optimize(b.graph(b.Neg(np.ones(10**5, F32))), ["out"])) == ""


@pytest.mark.parametrize("device", ["", "/cpu:0"])
def test_a_colocation_stays_or_goes_with_its_node(device):
    b = Builder()
    anchor = b.Exp(b.x, device=device)
    optimized = checked(b.graph(b.Sin(b.x, _class=[f"loc:@{anchor}"])), {"x:0": X})
    assert ops(optimized) == ("Exp Sin" if device else "Sin")
    assert any("_class" in node.attr for node in optimized.graph_def.node) == bool(device)


def test_without_keep_a_bare_graph_keeps_its_inputs_and_ends():
    b = Builder()
    rate = b.PlaceholderWithDefault(1.0, name="rate", dtype=F32, shape=encode_shape(()))
    b.Sin(b.Identity(b.x), name="other")
    optimized = graph.optimize(b.graph(b.Mul(b.x, rate)))
    assert ops(optimized) == "Mul PlaceholderWithDefault Sin"


def test_unused_functions_go_and_unknown_ops_stay():
    b = Builder()
    for name in ("used", "unused"):
        function = b.module.proto.library.function.add()
        function.signature.name = name
        function.signature.input_arg.add(name="a", type=1)
        function.signature.output_arg.add(name="r", type=1)
        function.node_def.add(name="i", op="Identity", input=["a"]).attr["T"].type = 1
        for node in ("m", "n"):
            function.node_def.add(name=node, op="Mystery", input=["i:output:0"])
        function.ret["r"] = "m:y:0"
    g = b.graph(b.PartitionedCall(b.x, Tin=[F32], Tout=[F32], f=NameAttrList(name="used")))
    [function] = graph.optimize(g, "out").graph_def.library.function
    assert [(n.name, *n.input) for n in function.node_def] == [("m", "a"), ("n", "a")]


@pytest.mark.parametrize(
    ("name", "error"),
    [("y", errors.NotFoundError), ("x:1", errors.InvalidArgumentError), (1, errors.Error)],
)
def test_a_wrong_name_is_refused(name, error):
    with pytest.raises(error, match="keep"):
        graph.optimize(Builder().graph("x"), [name])


def test_a_deep_chain_of_shapes_takes_one_call():
    b = Builder()
    x = b.x
    for _ in range(1000):
        x = b.Reshape(b.Neg(x), b.Shape(x))
    assert len(graph.optimize(b.graph(x), ["x", "out"]).graph_def.node) == 2


def random_graph(rng):
    """Square matrices, mostly, so that most graphs run; the others must fail as they did."""
    side = int(rng.choice([3, 17]))
    b = Builder([(side, side), (-1, side), None][rng.integers(3)])
    values = [b.x]

    def pick(items=values):
        return items[rng.integers(len(items))]

    def after():
        return [parse_port(pick()).node] if rng.random() < 0.15 else []

    def matrix():
        noise = rng.standard_normal((side, side)).astype(F32)
        return np.where(rng.random(noise.shape) < pick([0, 0, 0.5]), pick(EDGES), noise)

    def neutral():
        shape = pick([(), (), (side,), (1, 1), (side, side)])
        return b.const(np.full(shape, pick([0.0, -0.0, 1.0]), F32), after=after())

    def cond():
        switch = b.Switch(pick(), b.Less(b.Max(pick(), [0, 1]), 1.0))
        pivot = b.Identity(f"{switch}:1")
        inside = b.Mul(pick([pivot, pick()]), b.Abs(b.const(pick([1.0, 2.0]), after=[pivot])))
        return b.Identity(b.Merge(b.Neg(b.Neg(switch)), inside, N=2))

    binary = [b.AddV2, b.Sub, b.Mul, b.RealDiv, b.Maximum]
    makers = [
        lambda: b.const(matrix(), after=after()),
        lambda: pick([b.Neg, b.Neg, b.Abs, b.Relu, b.Tanh, b.Identity])(pick(), after=after()),
        lambda: pick([*binary, b.MatMul])(pick(), pick(), after=after()),
        lambda: pick(binary)(*rng.permutation([pick(), neutral()]).tolist()),
        lambda: b.Transpose(pick(), pick([[0, 1], [1, 0], [1, 0]])),
        lambda: b.Reshape(b.Reshape(pick(), pick([[-1], [side, -1]])), b.Shape(pick())),
        lambda: b.Fill(b.Shape(pick()), pick(EDGES)),
        lambda: b.BroadcastTo(b.Sum(pick(), pick([0, 1])), [side, side]),
        lambda: b.Identity(pick(), after=[b.NoOp(after=after())]),
        lambda: b.CheckNumerics(pick(), message="") if rng.random() < 0.2 else b.x,
        cond,
    ]
    for _ in range(25):
        values.append(pick(makers)())
    feeds = {f"{name}:0": matrix() for name in [b.x, pick()]}
    return b.graph(values[-1]), feeds, ["out:0", *(f"{pick()}:0" for _ in range(5))]


@pytest.mark.parametrize("seed", range(80))
def test_random_graphs_keep_every_bit(seed):
    checked(*random_graph(np.random.default_rng(seed)))


IMAGE, CUBE = np.ones((2, 7, 6, 3), F32), np.ones((2, 1, 4), F32)
WINDOW = {"strides": [1, 2, 3, 1], "padding": "SAME"}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("ArgMax", [CUBE, -1], {}),
        ("AvgPool", [IMAGE], {**WINDOW, "ksize": [1, 2, 2, 1]}),
        ("BatchMatMulV2", [CUBE, np.ones((3, 1, 5, 4), F32)], {"adj_y": True}),
        ("ConcatV2", [CUBE, CUBE, -2], {"N": 2}),
        ("Conv2D", [IMAGE, np.ones((3, 2, 3, 5), F32)], {**WINDOW, "padding": "VALID"}),
        (
            "DepthwiseConv2dNative",
            [IMAGE, np.ones((3, 2, 3, 2), F32)],
            {**WINDOW, "strides": [1] * 4},
        ),
        ("ExpandDims", [CUBE, -1], {}),
        ("GatherV2", [CUBE, [[0, 1]], 2], {"Tparams": F32, "Tindices": I32, "Taxis": I32}),
        ("MatMul", [X, X], {"transpose_a": True}),
        ("Mean", [CUBE, [0, -1]], {"keep_dims": True}),
        ("OneHot", [[[0, 1]], 5, 1.0, 0.0], {"TI": I32, "axis": 1}),
        ("Pack", [CUBE, CUBE], {"N": 2, "axis": -1}),
        ("Pad", [X, [[1, 0], [2, 3]]], {}),
        ("Reshape", [CUBE, [-1, 2]], {}),
        ("Slice", [CUBE, [1, 0, 1], [-1, 1, 2]], {"Index": I32}),
        ("Split", [-1, CUBE], {"num_split": 2}),
        ("Squeeze", [CUBE], {}),
        ("StridedSlice", [CUBE, [1, 0], [2, 0], [1, 1]], {"Index": I32, "new_axis_mask": 2}),
        ("Tile", [X, [2, 0]], {}),
        ("Transpose", [CUBE, [2, 0, 1]], {}),
        ("Unpack", [CUBE], {"num": 4, "axis": -1}),
    ],
)
def test_shape_rules_agree_with_the_kernels(op, inputs, attrs):
    b = Builder()
    name = getattr(b, op)(*inputs, **attrs)
    nodes = b.module.main.nodes
    values = [nodes[port.node].get("value") for port in nodes[name].inputs]
    [result] = graph.Session(b.graph(name)).run(["out:0"])
    assert infer_shape(nodes[name], [Known(v.shape, v) for v in values]) == result.shape


@pytest.mark.parametrize(
    "use", [lambda b, t: b.Sum(b.Mul(t, b.x), 1), lambda b, t: b.MatMul(b.Fill([1, 200], b.x), t)]
)
def test_folding_a_view_does_not_change_the_order_of_a_later_sum(use):
    b, matrix = Builder(()), np.random.default_rng(0).standard_normal((200, 200), F32)
    g, feeds = b.graph(use(b, b.Transpose(matrix, [1, 0]))), {"x:0": np.float32(1.3)}
    optimized = graph.optimize(g, ["x", "out"])
    assert outcome(g, ["out:0"], feeds) == outcome(optimized, ["out:0"], feeds)


def gradient_of(g):
    """The gradient of the sum of `out` by `x`, or the kind of error."""
    session = graph.Session(g)
    loss = value_and_grad(lambda x: session.run("out:0", {"x:0": x}).sum())
    try:
        return loss(Context().tensor(np.full((2, 3), 3, F32)))[1].numpy().max()
    except errors.UnimplementedError as error:
        return type(error)


CUSTOM = {"_gradient_op_type": "CustomGradient-1"}
REFUSED = errors.UnimplementedError


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        pytest.param(lambda b: b.Mul(b.x, b.StopGradient(b.x)), 3, id="stopped"),
        pytest.param(lambda b: b.Neg(b.StopGradient(b.Neg(b.x))), 0, id="between-inverses"),
        pytest.param(
            lambda b: b.AddV2(b.Square(b.x), b.Square(b.StopGradient(b.x))), 6, id="no-duplicate"
        ),
        pytest.param(lambda b: b.PreventGradient(b.x), REFUSED, id="prevented"),
        pytest.param(lambda b: b.Bitcast(b.x, type=F32), REFUSED, id="bitcast"),
        pytest.param(lambda b: b.IdentityN(b.x, T=[F32], **CUSTOM), REFUSED, id="custom"),
        pytest.param(lambda b: b.Neg(b.Neg(b.x, **CUSTOM), **CUSTOM), REFUSED, id="overridden"),
    ],
)
def test_no_gradient_changes(make, expected):
    b = Builder()
    g = b.graph(make(b))
    optimized = graph.optimize(g, ["x", "out"])
    assert gradient_of(g) == gradient_of(optimized) == expected
    assert ops(optimized) == ops(g)
