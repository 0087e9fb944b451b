"""A gradient through a session is the right one, or an error."""

import numpy as np
import pytest

from cluster import Context, errors, ops, start
from cluster.core.protos.graph_pb2 import NameAttrList
from cluster.graph.values import encode_shape

F32, I32 = np.dtype(np.float32), np.dtype(np.int32)


def gradient(session, at=(1.0, 2.0), context=None, dtype=None):
    loss = ops.value_and_grad(lambda x: session.run("y:0", {"x:0": x}).sum())
    return loss((context or Context()).tensor(at, dtype))[1].numpy().tolist()


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("asynchronous", [True, False])
def test_it_passes_ops_and_reads_of_variables(g, is_shared, asynchronous):
    g.add("y", "Mul", g.add("squared", "Square", g.placeholder("x")), g.variable("w", [3, 5]))
    context = Context(asynchronous=asynchronous)
    session = g.session(context if is_shared else None)
    session.run("w/init")
    assert gradient(session, context=context) == [6, 20]
    assert gradient(session, context=context, dtype="float64") == [6, 20]
    assert type(session.run("y:0", {"x:0": context.tensor([1.0, 2.0])})) is np.ndarray


def test_it_follows_a_v1_loop(g):
    g.add("doubled", "AddV2", "y/count", "y/count")
    g.loop("y", g.placeholder("x"), g.const("limit", 10), body="doubled")
    assert [gradient(g.session(), at) for at in (1.0, 3.0, 11.0)] == [16, 4, 1]


def test_it_follows_calls_and_the_branch_taken(g):
    body = g.function("square", ["a"], "both:output:0")
    body.add("product", "Mul", "a", "a")
    body.add("both", "IdentityN", "product:z:0", "a", T=[F32, F32])
    g.function("one", ["a"], "c:output:0").const("c", 1)
    g.add("positive", "Greater", g.placeholder("x"), g.const("zero", 0))
    branches = {"then_branch": NameAttrList(name="square"), "else_branch": NameAttrList(name="one")}
    g.add("if", "If", "positive", "x", Tcond=np.dtype(bool), Tin=[F32], Tout=[F32], **branches)
    g.call("y", "square", "if")
    assert [gradient(g.session(), at) for at in (2.0, -2.0)] == [32, 0]


def test_stop_gradient_stops_it(g):
    g.add("y", "Mul", g.placeholder("x"), g.add("stopped", "StopGradient", "x"))
    assert gradient(g.session()) == [1, 2]


def test_second_derivatives(g):
    g.add("y", "Mul", g.add("squared", "Square", g.placeholder("x")), "x")
    session = g.session()
    slope = ops.value_and_grad(lambda x: session.run("y:0", {"x:0": x}))
    assert float(ops.value_and_grad(lambda x: slope(x)[1])(Context().tensor(2.0))[1]) == 12


def test_a_mesh_tensor_gets_its_gradient_in_its_layout(g):
    g.add("stopped", "StopGradient", g.placeholder("x"))
    g.add("y", "Mul", g.add("squared", "Square", "x"), "stopped")

    def program(worker):
        session, x = g.session(worker.context), worker.distribute(np.float32([1, 2, 3, 4]), ("x",))
        _, slope = ops.value_and_grad(lambda x: session.run("y:0", {"x:0": x}).sum())(x)
        return slope.layout == x.layout, slope.numpy().tolist()

    with start({"hosts": 2}, in_process=True) as job:
        assert job.run(program) == [(True, [2, 8, 18, 32])] * 2


def through_a_ref_variable(g):
    g.variable("v", [0, 0])
    g.add("y", "Assign", "v", "x")


def through_a_resource(g):
    for name in ("writer", "reader"):
        g.add(name, "VarHandleOp", dtype=F32, shape=encode_shape(None), shared_name="v")
    g.add("write", "AssignVariableOp", "writer", "x", dtype=F32)
    g.add("y", "ReadVariableOp", "reader", "^write", dtype=F32)


def through_a_list(g):
    shape = g.const("shape", -1, dtype=I32)
    g.add("list", "TensorListFromTensor", "x", shape, element_dtype=F32, shape_type=I32)
    g.add("y", "TensorListStack", "list", shape, element_dtype=F32)


def through_a_function_with_its_own_gradient(g):
    g.function("rounded", ["a"], "floor:y:0").add("floor", "Floor", "a")
    g.graph_def.library.gradient.add(function_name="rounded", gradient_func="rounded")
    g.call("y", "rounded", "x")


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (through_a_ref_variable, "'y'.*no gradient passes through a variable"),
        (through_a_resource, "'write'.*no gradient passes through a variable"),
        (through_a_list, "TensorListStack has no gradient"),
        (through_a_function_with_its_own_gradient, "'y'.*custom gradient"),
        (lambda g: g.add("y", "Floor", "x", _gradient_op_type="Identity"), "custom gradient"),
        (lambda g: g.add("y", "PreventGradient", "x", message="frozen"), "frozen"),
        (lambda g: g.add("y", "Lgamma", "x"), "Lgamma has no gradient"),
    ],
)
def test_what_has_no_gradient_is_refused(g, build, reason):
    g.placeholder("x")
    build(g)
    session = g.session(Context(fallback="tf"))
    with pytest.raises(errors.UnimplementedError, match=reason):
        gradient(session)


def test_a_parameter_inside_a_list_is_refused(g):
    g.add("y", "Square", g.placeholder("x"))
    loss = ops.value_and_grad(lambda x: (x * g.session().run("y:0", {"x:0": [x]})).sum())
    with pytest.raises(errors.InvalidArgumentError, match="lose its gradient"):
        loss(Context().tensor([1.0]))
