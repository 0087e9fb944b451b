"""Seeded random calls of one op, compared with tf.raw_ops and with the kernel traced by JAX.

A test passes `check_op` a function from a `Draw` to a mostly valid call: `(inputs, attrs)`.
A third of the calls then have a shape or an integer spoiled, so that errors are compared too.
KERNEL_TRIALS sets the number of calls for a longer search.
"""

import inspect
import os
import random
from itertools import cycle
from operator import methodcaller

import ml_dtypes
import numpy as np
import pytest

from cluster.core import errors
from cluster.eager.call import Call
from cluster.eager.context import Context
from cluster.eager.table import row_of

TRIALS = int(os.environ.get("KERNEL_TRIALS", "60"))
# By kind, the dtypes that hold the drawn values exactly. The 16-bit floats take float32.
WIDER = dict.fromkeys("biu", (np.int64, np.int32, np.float64)) | {"c": (np.complex128,), "O": ()}


class Draw(random.Random):
    FLOATS = (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)
    NUMBERS = (*FLOATS, np.int32, np.int64, np.int8, np.uint8, np.complex64)
    ANY = (*NUMBERS, np.bool_, object)

    def flag(self):
        return self.random() < 0.5

    def size(self):
        return self.choice([0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4])

    def shape(self, least=0, most=4):
        return tuple(self.size() for _ in range(self.randint(least, most)))

    def axis(self, rank):
        return self.randint(-rank, max(rank - 1, 0))

    def index_type(self):
        return self.choice([np.int32, np.int64])

    def ints(self, values):
        return np.array(values, self.index_type())

    def below(self, limit, shape):
        return np.random.default_rng(self.getrandbits(32)).integers(
            np.maximum(limit, 1), size=shape
        )

    def array(self, shape=None, dtype=None):
        """Small whole numbers, so that sums are exact in any order."""
        shape = self.shape() if shape is None else shape
        dtype = np.dtype(dtype or self.choice(self.ANY))
        values = np.asarray(self.below(9, shape) - 4)
        if dtype.kind == "O":
            return np.array([b"s%d" % each for each in values.flat], object).reshape(shape)
        if dtype.kind == "c":
            values = values + 1j * self.below(3, shape)
        return np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype)

    def spoiled(self, value):
        if isinstance(value, list):
            at = self.randrange(len(value))
            return [*value[:at], self.spoiled(value[at]), *value[at + 1 :]]
        if value.size and value.dtype in (np.int32, np.int64) and self.random() < 0.6:
            value = value.copy()
            value.flat[self.randrange(value.size)] = self.randint(-5, 5)
            return value
        shape = list(value.shape)
        at = self.randint(0, len(shape))
        shape[at : at + self.flag()] = [self.size()] * self.flag()
        return np.resize(value, shape) if value.size else self.array(shape, value.dtype)


def nested(function, inputs):
    return [nested(function, each) if isinstance(each, list) else function(each) for each in inputs]


def run_tensorflow(op, inputs, attrs):
    """The outputs or the error's name. A dtype that TensorFlow has no kernel for is widened."""
    if (expected := run_raw_op(op, inputs, attrs)) is not None:
        return expected
    signature = row_of(op).signature
    typed = [(arg.type_attr, value) for arg, value in zip(signature.inputs, inputs, strict=True)]
    for attr, dtype in {a: np.asarray(first(v)).dtype for a, v in typed if a}.items():
        for wide in WIDER.get(dtype.kind, (np.float32,)):
            cast = methodcaller("astype", wide)
            widened = [nested(cast, [value])[0] if a == attr else value for a, value in typed]
            expected = run_raw_op(op, widened, attrs)
            if isinstance(expected, str):
                return expected
            if expected is not None:
                args = cycle(signature.outputs)  # an op with a list of outputs has no other
                pairs = zip(expected, args, strict=False)
                return [x.astype(dtype) if arg.type_attr == attr else x for x, arg in pairs]
    raise AssertionError(f"no reference for {op} of {nested(lambda x: x.dtype, inputs)}, {attrs}")


def first(value):
    return value[0] if isinstance(value, list) else value


def run_raw_op(op, inputs, attrs):
    """None where TensorFlow has no kernel for the dtype."""
    import tensorflow as tf

    # tf.raw_ops renames a few arguments.
    function = getattr(tf.raw_ops, op)
    names = list(inspect.signature(function).parameters)[: len(inputs)]
    attrs = {"axis" if name == "squeeze_dims" else name: value for name, value in attrs.items()}
    tensors = nested(lambda x: tf.constant(x, tf.as_dtype(x.dtype)), inputs)
    try:
        result = function(**dict(zip(names, tensors, strict=True)), **attrs)
    except tf.errors.NotFoundError:
        return None
    except tf.errors.OpError as error:
        return type(error).__name__
    return [np.asarray(each.numpy(), each.dtype.as_numpy_dtype) for each in tf.nest.flatten(result)]


def run_kernel(context, op, inputs, attrs):
    try:
        return [each.numpy() for each in context.execute(op, inputs, attrs)]
    except errors.Error as error:
        return type(error).__name__


def run_traced(op, inputs, attrs, traced):
    import jax

    signature, attrs = row_of(op).signature, dict(attrs)
    for arg, value in zip(signature.inputs, inputs, strict=True):
        if arg.number_attr:
            attrs[arg.number_attr] = len(value)
        if arg.type_attr:
            attrs[arg.type_attr] = jax.tree.leaves(value)[0].dtype

    def run(values):
        merged = [values.get(position, each) for position, each in enumerate(inputs)]
        return Call(op, attrs).run(jax.numpy, jax.tree.leaves(merged))

    with jax.enable_x64():
        return [np.asarray(each) for each in jax.jit(run)({at: inputs[at] for at in traced})]


def is_same(actual, expected):
    if isinstance(actual, str) or isinstance(expected, str):
        return isinstance(actual, str) and actual == expected
    return len(actual) == len(expected) and all(
        a.dtype == b.dtype and a.shape == b.shape and ((a == b) | (a != a) & (b != b)).all()
        for a, b in zip(actual, expected, strict=True)
    )


@pytest.fixture
def check_op():
    def check(op, make_call, *, traced=(0,), skip=lambda inputs, attrs: False):
        """`traced` lists the inputs that JAX sees as unknown values. `skip` names calls on which
        TensorFlow crashes or leaves the result unspecified."""
        context, draw, successes = Context(), Draw(op), []
        for _ in range(TRIALS):
            inputs, attrs = make_call(draw)
            if draw.random() < 1 / 3:
                inputs = draw.spoiled(inputs)
            expected = None if skip(inputs, attrs) else run_tensorflow(op, inputs, attrs)
            if expected is not None:
                assert is_same(run_kernel(context, op, inputs, attrs), expected), (inputs, attrs)
                if not isinstance(expected, str):
                    successes.append((inputs, attrs, expected))
        assert len(successes) > TRIALS / 8
        if row_of(op).host_only:
            return
        numeric = [call for call in successes if not has_strings(call[0])]
        numeric.sort(key=lambda call: -sum(each.size for each in call[2]))
        for inputs, attrs, expected in numeric[: max(1, TRIALS // 60)]:
            assert is_same(run_traced(op, inputs, attrs, traced), expected), (inputs, attrs)

    return check


def has_strings(inputs):
    return any(has_strings(x) if isinstance(x, list) else x.dtype.kind == "O" for x in inputs)


@pytest.fixture
def compare():
    def check(op, inputs, *, rtol=0, **attrs):
        """One call must give TensorFlow's outputs, or its error."""
        inputs = nested(np.asarray, inputs)
        expected = run_tensorflow(op, inputs, attrs)
        actual = run_kernel(Context(), op, inputs, attrs)
        if not rtol:
            assert is_same(actual, expected), (actual, expected)
            return
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol, strict=True)

    return check
