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
DATA_ATTRS = {"T", "Ta", "Tb", "Tout", "Tparams", "dtype"}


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
    """The outputs or the error's name. Where TensorFlow has no kernel, by an equivalent call."""
    for reference in (
        run_raw_op,
        refused_on_cpu,
        joined_strings,
        halves_as_bits,
        widened,
        numbered,
    ):
        if (expected := reference(op, inputs, attrs)) is not None:
            return expected
    raise AssertionError(f"no reference for {op} of {nested(lambda x: x.dtype, inputs)}, {attrs}")


def converted(outcome, convert):
    return outcome if outcome is None or isinstance(outcome, str) else list(map(convert, outcome))


def refused_on_cpu(op, inputs, attrs):
    """As docs/reference/kernels.md says."""
    is_refused = op in ("SpaceToDepth", "DepthToSpace") and attrs["data_format"] == "NCHW"
    return "InvalidArgumentError" if is_refused else None


def joined_strings(op, inputs, attrs):
    """Python's `+` for the scatter that adds strings, with TensorFlow's errors for its indices."""
    if op != "TensorScatterAdd" or inputs[0].dtype.kind != "O":
        return None
    (tensor, indices, updates), total = inputs, inputs[0].copy()
    for at in np.ndindex(updates.shape):
        one_hot = np.zeros(updates.shape, np.int32)
        one_hot[at] = 1
        hit = run_raw_op(op, [np.zeros(tensor.shape, np.int32), indices, one_hot], attrs)
        if isinstance(hit, str):
            return hit
        total[hit[0] == 1] += np.array(updates[at], object)
    return [total] if updates.size else numbered(op, inputs, attrs)


def halves_as_bits(op, inputs, attrs):
    if not op.startswith("Decode") or np.dtype(half := attrs["out_type"]).itemsize != 2:
        return None
    return converted(run_raw_op(op, inputs, attrs | {"out_type": np.int16}), lambda y: y.view(half))


def with_data_as(op, inputs, attrs, dtype, encode, decode):
    """The call with the op's data, as opposed to its indices, in another dtype."""
    signature, data = row_of(op).signature, data_of(op, inputs)
    changed = [nested(encode, [x])[0] if at in data else x for at, x in enumerate(inputs)]
    outcome = run_raw_op(op, changed, attrs | ({"Tout": dtype} if "Tout" in attrs else {}))
    args = cycle(signature.outputs)  # an op with a list of outputs has no other
    return converted(outcome, lambda y: decode(y) if next(args).type_attr in DATA_ATTRS else y)


def data_of(op, inputs):
    args = enumerate(row_of(op).signature.inputs)
    return {at: inputs[at] for at, arg in args if arg.type_attr in DATA_ATTRS}


def data_arrays(op, inputs):
    values = data_of(op, inputs).values()
    return [x for value in values for x in (value if isinstance(value, list) else [value])]


def widened(op, inputs, attrs):
    narrow = data_arrays(op, inputs)[0].dtype
    for wide in WIDER.get(narrow.kind, (np.float32,)):
        there, back = (methodcaller("astype", to) for to in (wide, attrs.get("Tout", narrow)))
        if (outcome := with_data_as(op, inputs, attrs, wide, there, back)) is not None:
            return outcome
    return None


def numbered(op, inputs, attrs):
    """For an op that only moves elements: each distinct one as a number, and the blank as 0."""
    arrays = data_arrays(op, inputs)
    blank = b"" if (dtype := arrays[0].dtype).kind == "O" else 0
    values = list(dict.fromkeys([blank, *(each for x in arrays for each in x.flat)]))
    table = np.array(values, dtype)

    def encode(x):
        return np.array([values.index(each) for each in x.flat], np.int32).reshape(x.shape)

    return with_data_as(op, inputs, attrs, np.int32, encode, lambda y: np.asarray(table[y], dtype))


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
