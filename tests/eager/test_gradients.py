"""What `value_and_grad` follows, what it refuses and what it frees."""

import threading
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from cluster import Context, CustomDevice, errors, ops


@pytest.fixture
def x():
    return Context(cpus=2).tensor([1.0, 2.0])


def grad(fn, x):
    return ops.value_and_grad(fn)(x)[1].numpy().tolist()


def test_gradients_have_the_form_of_their_arguments(x):
    Pair = namedtuple("Pair", "used unused")

    def loss(nest, label, y, *, scale):
        return (nest["pair"].used * y).sum() * scale, label

    nest = {"pair": Pair(x, [x]), "none": None}
    (value, aux), (by_y, by_nest) = ops.value_and_grad(loss, (-1, 0), True)(nest, "a", -x, scale=2)
    assert (float(value), aux, by_nest["none"]) == (-10, "a", None)
    assert by_y.numpy().tolist() == [2, 4]
    assert by_nest["pair"].used.numpy().tolist() == [-2, -4]
    assert by_nest["pair"].unused[0].numpy().tolist() == [0, 0]


def test_each_use_of_one_tensor_is_apart(x):
    _, (a, b) = ops.value_and_grad(lambda a, b, c: (a * x + 5 * b + c).sum(), (0, 1))(x, x, x)
    assert (a.numpy().tolist(), b.numpy().tolist()) == ([1, 2], [5, 5])


def test_constants(x):
    assert grad(lambda x: (x * x.numpy()).sum(), x) == [1, 2]
    assert grad(lambda x: (x * ops.stop_gradient(x)).sum(), x) == [1, 2]
    assert grad(lambda x: (x * x.astype("int32").astype("float32")).sum(), x) == [1, 2]
    assert grad(lambda _: x.sum(), x) == [0, 0]


def test_a_gradient_has_its_parameters_dtype_and_device(x):
    half = x.context.tensor(np.ones(2**17), "float16", "CPU:1")  # its size overflows float16
    _, found = ops.value_and_grad(lambda x: x.mean().astype("float32") * 1024)(half)
    assert (found.dtype, found.device, float(found[0])) == (half.dtype, half.device, 2**-7)


def test_what_a_custom_device_does_inside_is_not_recorded(x):
    class Boxed(CustomDevice):
        def copy_to_device(self, tensor):
            return self.wrap(tensor, shape=tensor.shape, dtype=tensor.dtype)

        def copy_from_device(self, tensor, target_name):
            return self.context.copy(tensor.payload, target_name)

        def execute(self, op):
            if op.name == "StopGradient":
                return op.inputs
            inputs = [t.payload if t.device == self.name else t for t in op.inputs]
            return list(map(self.copy_to_device, self.context.execute(op.name, inputs, op.attrs)))

    def loss(x):
        boxed = x.context.copy(x, "BOX:0")
        return (boxed * x + ops.stop_gradient(boxed)).sum()

    x.context.register_custom_device("/job:localhost/replica:0/task:0/device:BOX:0", Boxed())
    assert grad(loss, x) == [2, 4]


def test_an_op_with_no_gradient_matters_only_on_the_path(x):
    def cumprod(x):
        return x.context.execute("Cumprod", [x, 0])[0]

    with pytest.raises(errors.UnimplementedError, match="Cumprod has no gradient"):
        grad(lambda x: cumprod(x).sum(), x)
    assert grad(lambda x: (x + ops.stop_gradient(cumprod(x))).sum(), x) == [1, 1]
    assert x.context.recorder is None


def test_a_variable_and_complex_numbers_do_not_hide_a_path(x):
    def through_a_variable(x):
        [handle] = x.context.execute("VarHandleOp", [], {"dtype": "float32", "shape": [2]})
        x.context.execute("AssignVariableOp", [handle, x])
        return x.context.execute("ReadVariableOp", [handle], {"dtype": "float32"})[0].sum()

    with pytest.raises(errors.UnimplementedError, match="ReadVariableOp"):
        grad(through_a_variable, x)
    with pytest.raises(errors.UnimplementedError, match="complex64"):
        grad(lambda x: x.astype("complex64").astype("float32").sum(), x)


def test_a_users_op_brings_its_gradient(x):
    def slope(g, x, *, n):
        return g * n * x ** (n - 1)

    x.context.add_op("Raise", lambda x, *, n: x**n, inputs=1, attrs={"n": 3}, gradient=slope)
    x.context.add_op("Wrong", lambda x: x, inputs=1, gradient=lambda g, x: g.sum())
    x.context.add_op("Both", np.add, inputs=2, gradient=lambda g, x, y: (g, None))
    assert grad(lambda x: x.context.execute("Both", [x, x])[0].sum(), x) == [1, 1]
    assert grad(lambda x: x.context.execute("Raise", [x])[0].sum(), x) == [3, 12]
    with pytest.raises(errors.InvalidArgumentError, match=r"Wrong must give a float32\[2\]"):
        grad(lambda x: x.context.execute("Wrong", [x])[0].sum(), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: grad(ops.exp, x), r"float scalar, not float32\[2\]"),
        (lambda x: grad(ops.argmax, x), "float scalar, not int64"),
        (lambda x: grad(lambda x: float(x.sum()), x), "must be a tensor"),
        (lambda x: grad(lambda x: (x.sum(), 1), x), "has_aux=True"),
        (lambda x: grad(ops.sum, {"step": x.astype("int32")}), r"0\['step'\], which is int32"),
        (lambda x: grad(ops.sum, SimpleNamespace(value=x)), r"\.value"),
        (lambda x: grad(ops.sum, x.numpy()), "ndarray"),
        (lambda x: grad(lambda x: (x * np.exp(x)).sum(), x), "lose its gradient"),
        (lambda x: grad(lambda x: x.context.tensor(x, "float64").sum(), x), "lose its gradient"),
        (lambda x: grad(lambda x: (x + list(x)).sum(), x), "lose its gradient"),
        (lambda x: ops.value_and_grad(ops.sum, 1)(x), "the call has 1"),
        (lambda x: ops.value_and_grad(ops.sum, has_aux=True)(x), "must return"),
    ],
)
def test_a_mistake_is_named(x, call, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        call(x)


def test_a_long_chain_does_not_recurse(x):
    assert grad(lambda x: sum([x] * 5000).sum(), x) == [5000, 5000]


def test_tensors_are_kept_only_while_a_rule_needs_them(x):
    refs, alive = {}, {}

    def look(g, x):
        alive["at the end of the sweep"] = [name for name, ref in refs.items() if ref() is not None]
        return g

    def loss(x):
        shifted = x.context.execute("Look", [x])[0] + 1
        grown = ops.exp(shifted * 2)
        refs.update(shifted=weakref.ref(shifted), grown=weakref.ref(grown))
        total = grown.sum()
        del shifted, grown
        alive["before"] = [name for name, ref in refs.items() if ref() is not None]
        return total

    x.context.add_op("Look", lambda x: x, inputs=1, gradient=look)
    grad(loss, x)
    assert alive == {"before": ["grown"], "at the end of the sweep": []}


def test_threads_have_their_own_tapes(x):
    together, found = threading.Barrier(2, timeout=10), {}

    def work(scale):
        def loss(x):
            together.wait()
            total = (x * scale).sum()
            together.wait()
            return total

        found[scale] = grad(loss, x)

    thread = threading.Thread(target=work, args=(2,))
    thread.start()
    work(3)
    thread.join()
    assert found == {2: [2, 2], 3: [3, 3]}
    assert x.context.recorder is None


def test_a_gradient_passes_through_another_thread(x):
    def loss(x):
        with ThreadPoolExecutor(1) as pool:
            return (x + pool.submit(lambda: x * 2).result()).sum()

    assert grad(loss, x) == [3, 3]


def test_an_asynchronous_context():
    assert grad(lambda x: (x * x).sum(), Context(asynchronous=True).tensor([3.0])) == [6]


def test_a_second_derivative_that_is_missing_is_an_error(x):
    slope = ops.value_and_grad(lambda x: ops.cross_entropy(x, 0))
    with pytest.raises(errors.UnimplementedError, match="for second derivatives"):
        grad(lambda x: slope(x)[1][0], x)
