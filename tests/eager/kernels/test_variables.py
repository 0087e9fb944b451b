from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from cluster import Context, errors
from cluster.eager.signature import signature_of


def variable(context, value):
    attrs = {"dtype": value.dtype, "shape": value.shape}
    [handle] = context.execute("VarHandleOp", [], attrs)
    context.execute("AssignVariableOp", [handle, value])
    return handle


def read(context, handle, dtype):
    return context.execute("ReadVariableOp", [handle], {"dtype": dtype})[0].numpy()


def run_in_tensorflow(op, values, inputs, attrs):
    variables = [tf.Variable(each) for each in values]
    arguments = [*(each.handle for each in variables), *map(tf.constant, inputs)]
    names = (arg.name for arg in signature_of(op).inputs)
    output = getattr(tf.raw_ops, op)(**dict(zip(names, arguments, strict=True)), **attrs)
    return [each.numpy() for each in ([output] if tf.is_tensor(output) else variables)]


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float16", 1e-2), ("bfloat16", 5e-2), ("float32", 1e-6), ("float64", 1e-14)],
)
def test_variable_ops_match_tensorflow(dtype, tolerance):
    x, m, v, grad = np.random.default_rng(0).uniform(0.5, 2, (4, 3, 4)).astype(dtype)
    a, b, c = np.array([0.5, 0.75, 0.125], dtype)
    cases = [
        ("AssignAddVariableOp", [x], [grad], {}),
        ("AssignSubVariableOp", [x], [grad], {}),
        ("AssignAddVariableOp", [np.asarray(a)], [b], {}),
        ("ResourceApplyGradientDescent", [x], [a, grad], {}),
        ("ResourceScatterAdd", [x], [np.int32([2, 0, 2]), grad], {}),
        ("ResourceScatterAdd", [x], [np.int64([[1], [1]]), a], {}),
        ("ResourceScatterAdd", [x], [np.int32(1), grad[0]], {}),
        ("ResourceScatterAdd", [x], [np.int32([]), grad[:0]], {}),
        ("ResourceGather", [x], [np.int32([[2, 0], [1, 1]])], {"dtype": dtype}),
        ("ResourceGather", [x], [np.int32(1)], {"dtype": dtype}),
        ("ResourceGather", [x], [np.int32([[3], [0], [1]])], {"dtype": dtype, "batch_dims": 1}),
        ("VariableShape", [x], [], {"out_type": "int64"}),
    ]
    for attrs in ({"use_nesterov": False}, {"use_nesterov": True}):
        cases.append(("ResourceApplyMomentum", [x, m], [a, grad, b], attrs))
        cases.append(("ResourceApplyAdam", [x, m, v], [a, b, c, b, a, c, grad], attrs))
    context = Context()
    for op, values, inputs, attrs in cases:
        handles = [variable(context, each) for each in values]
        outputs = [each.numpy() for each in context.execute(op, [*handles, *inputs], attrs)]
        outputs = outputs or [read(context, each, dtype) for each in handles]
        for actual, expected in zip(
            outputs, run_in_tensorflow(op, values, inputs, attrs), strict=True
        ):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), op
            np.testing.assert_allclose(
                np.float64(actual), np.float64(expected), tolerance, tolerance, err_msg=op
            )


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        pytest.param("AssignAddVariableOp", [np.float32(1)], {}, id="no-broadcast"),
        pytest.param("AssignAddVariableOp", [np.ones(3)], {}, id="dtype"),
        pytest.param("ResourceScatterAdd", [[0, 3], np.float32([1, 1])], {}, id="index-too-big"),
        pytest.param("ResourceScatterAdd", [[0, 1], np.float32([1])], {}, id="too-few-updates"),
        pytest.param("ResourceGather", [[-1]], {"dtype": "float32"}, id="negative-index"),
        pytest.param("ResourceApplyGradientDescent", [np.ones(3, "f")] * 2, {}, id="vector-rate"),
    ],
)
def test_a_refused_op_changes_nothing(op, inputs, attrs):
    context = Context()
    handle = variable(context, np.float32([1, 2, 3]))
    with pytest.raises(errors.InvalidArgumentError):
        context.execute(op, [handle, *inputs], attrs)
    assert read(context, handle, "float32").tolist() == [1, 2, 3]


def test_threads_lose_no_update_and_earlier_reads_stay():
    context, ones = Context(), np.ones(50_000, np.int32)
    handle = variable(context, ones * 0)
    before = read(context, handle, "int32")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: context.execute("AssignAddVariableOp", [handle, ones]), range(400)))
    assert (read(context, handle, "int32") == 400).all()
    assert not before.any()
