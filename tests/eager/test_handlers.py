import subprocess
import sys

import numpy as np
import pytest

from cluster import Context, errors, ops, start
from cluster.eager import tf_handler
from cluster.eager.binding import bind

X = np.array([1.0, 2.0], np.float32)


def test_the_newest_handler_that_takes_an_op_runs_it_in_its_context_alone():
    def subtracting(name, attrs):
        return np.subtract if name == "AddV2" else None

    ctx = Context(fallback="tf")
    assert float(ctx.execute("AddV2", [5.0, 3.0])[0]) == 8
    ctx.add_handler(subtracting)
    assert float(ctx.execute("AddV2", [5.0, 3.0])[0]) == 2
    assert float(ctx.execute("Mul", [5.0, 3.0])[0]) == 15
    ctx.add_op("AddV2", np.maximum)
    assert float(ctx.execute("AddV2", [5.0, 3.0])[0]) == 5
    assert ctx.handlers == ["op AddV2", "subtracting", "native", "tf"]
    assert float(Context().execute("AddV2", [5.0, 3.0])[0]) == 8


def test_a_new_op_has_a_signature():
    ctx = Context()
    ctx.add_op(
        "Pick",
        lambda x, at, scale: (x[at] * scale, at > 0),
        inputs=["T", "int32"],
        outputs=["T", bool],
        attrs={"scale": 2.0},
    )
    assert [each.numpy() for each in ctx.execute("Pick", [X, 1])] == [4, True]
    assert float(ctx.execute("Pick", [ctx.tensor(X), ctx.tensor(0)], {"scale": 7})[0]) == 7
    with pytest.raises(errors.InvalidArgumentError, match=r"Pick on shapes \(2,\)"):
        ctx.execute("Pick", [X, 9])
    with pytest.raises(errors.InvalidArgumentError, match="calls for int32"):
        ctx.execute("Pick", [X, X])
    with pytest.raises(errors.NotFoundError):
        Context().execute("Pick", [X, 1])


def test_a_users_buffer_is_copied_and_checked():
    ctx, buffer = Context(), np.zeros(2, np.float32)
    ctx.add_op("Twice", lambda x: np.add(x, x, out=buffer), inputs=1)
    [first] = ctx.execute("Twice", [X])
    ctx.execute("Twice", [first])
    assert first.numpy().tolist() == [2, 4]
    with pytest.raises(errors.InvalidArgumentError, match="gave float32 where Twice has float64"):
        ctx.execute("Twice", [X.astype(np.float64)])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("New", {}, "inputs=1"),
        ("AddV2", {"inputs": 2}, "keeps its signature"),
        ("New", {"inputs": 0}, "outputs' dtypes"),
        ("New", {"inputs": "float32"}, "a list of dtypes"),
        ("New", {"inputs": 1, "attrs": {"a": None}}, "needs a bool"),
        ("New", {"inputs": 1, "gradient": 3}, "must be a function"),
    ],
)
def test_a_wrong_definition_is_refused(name, options, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        Context().add_op(name, abs, **options)


def test_a_users_gradient_is_called_once_and_checked():
    ctx, calls = Context(), []

    def gradient(g, x, y, power):
        calls.append(power)
        return power * x * x * g, None

    ctx.add_op(
        "Lift", lambda x, y, power: x**power, inputs=2, attrs={"power": 3}, gradient=gradient
    )
    derive = ops.value_and_grad(lambda p: ops.sum(ctx.execute("Lift", p)[0]))
    _, grads = derive([ctx.tensor(X), ctx.tensor(X)])
    assert ([each.numpy().tolist() for each in grads], calls) == ([[3, 12], [0, 0]], [3])
    ctx.add_op("Lift", np.add, inputs=2, gradient=lambda g, x, y: (ops.sum(g), g))
    with pytest.raises(errors.InvalidArgumentError, match="gradient of Lift must give"):
        derive([ctx.tensor(X), ctx.tensor(X)])


def test_without_the_fallback_the_error_names_op_and_cure(without_kernels):
    without_kernels("Zeta")
    with pytest.raises(errors.UnimplementedError, match=r'Zeta.*fallback="tf"'):
        Context().execute("Zeta", [X, X])


def test_tensorflow_is_imported_on_first_need_and_may_be_missing():
    code = """
import sys
from cluster import Context
ctx = Context(fallback="tf")
ctx.execute("Mul", [1, 2])
assert not {"tensorflow", "threadpoolctl"} & set(sys.modules)
sys.modules["tensorflow"] = None
ctx.execute("SoftsignGrad", [2.0, 1.0])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "FailedPreconditionError: SoftsignGrad" in done.stderr
    assert "podslice[tf]" in done.stderr


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "expected"),
    [
        ("StringUpper", ["ab"], {}, [b"AB"]),
        ("StringJoin", [[["a"], ["b"]]], {"separator": "-"}, [[b"a-b"]]),
        ("Unique", [[3, 3, 1]], {"out_idx": "int64"}, [[3, 1], [0, 0, 1]]),
        ("Split", [0, X], {"num_split": 2}, [[1], [2]]),
        ("EnsureShape", [X], {"shape": [None]}, [[1, 2]]),
        ("Sum", [X, 0], {"keep_dims": True}, [[3]]),
        ("IdentityN", [[X, 1]], {}, [[1, 2], 1]),
        ("LeakyRelu", [-X], {"alpha": 0.5}, [[-0.5, -1]]),
        ("Cast", [X], {"DstT": "bfloat16"}, [[1, 2]]),
        ("NoOp", [], {}, []),
    ],
)
def test_values_and_attributes_reach_tensorflow(name, inputs, attrs, expected):
    call, tensors = bind(name, inputs, attrs, Context().adopt)
    outputs = tf_handler.runner_for(call)([each.numpy() for each in tensors])
    assert [each.tolist() for each in outputs] == expected
    assert tuple(each.dtype for each in outputs) == call.output_dtypes


def test_tensorflows_errors_become_ours(tmp_path, without_kernels):
    without_kernels("Zeta")
    ctx = Context(fallback="tf")
    with pytest.raises(errors.InvalidArgumentError, match=r"Zeta on shapes \(2,\), \(3,\)"):
        ctx.execute("Zeta", [X, [1.0, 2.0, 3.0]])
    with pytest.raises(errors.NotFoundError, match="ReadFile"):
        ctx.execute("ReadFile", [str(tmp_path / "none")])
    with pytest.raises(errors.UnimplementedError, match="own resources"):
        ctx.execute("FIFOQueueV2", [], {"component_types": ["float32"]})


def test_the_fallback_and_a_new_op_work_on_the_mesh(without_kernels):
    without_kernels("Zeta")

    def program(worker):
        ctx, x = worker.context, worker.distribute(2 * X, ("x",))
        ctx.add_op("Cube", lambda x: x**3, inputs=1)
        return ctx.execute("Zeta", [x, 1.0])[0].numpy(), ctx.execute("Cube", [x])[0].numpy()

    with start({"hosts": 2, "context": {"fallback": "tf"}}, in_process=True) as job:
        for zeta, cube in job.run(program):
            np.testing.assert_allclose(zeta, [np.pi**2 / 6, np.pi**4 / 90], rtol=1e-6)
            assert cube.tolist() == [8, 64]
