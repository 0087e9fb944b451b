"""Signatures, and how a call's inputs and attributes are bound to them."""

import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.core import errors
from cluster.eager import Context
from cluster.eager.binding import bind
from cluster.eager.call import Call
from cluster.eager.signature import op_names, signature_of
from cluster.eager.table import add_kernels, keywords_of, row_of, rows_with_kernels

X = np.float32([1, 2])
AXIS = np.int32(0)


def bound(name, inputs, attrs=None):
    return bind(name, inputs, attrs, Context().adopt)


@pytest.fixture
def split_kernel(monkeypatch):
    """A call of Split, which has a list for an output, with a kernel of the test's choice."""

    def make(function):
        monkeypatch.setattr(row_of("Split"), "kernel", function)
        return Call("Split", {"T": "float32", "num_split": 2})

    return make


def test_every_signature_parses_and_refers_to_its_own_attributes():
    assert len(op_names()) > 1500
    for signature in map(signature_of, op_names()):
        assert "resource_manager" not in signature.attrs
        for arg in signature.inputs + signature.outputs:
            used = {arg.type_attr, arg.number_attr, arg.type_list_attr} - {""}
            assert used <= signature.attrs.keys()
            assert arg.type is not None or arg.type_attr or arg.type_list_attr


def test_signatures_keep_their_flags():
    assert signature_of("Mul").is_commutative
    assert not signature_of("Sub").is_commutative
    assert signature_of("ReadVariableOp").is_stateful
    assert signature_of("Assign").inputs[0].is_ref


@pytest.mark.parametrize("row", rows_with_kernels(), ids=lambda row: row.name)
def test_kernel_asks_only_for_what_its_op_has(row):
    assert set(keywords_of(row.kernel)) <= {*row.signature.attrs, "resource_manager"}
    assert row.host_only or "resource_manager" not in keywords_of(row.kernel)


def test_op_has_one_kernel():
    row_of("AddV2")
    with pytest.raises(errors.AlreadyExistsError, match="elementwise"):
        add_kernels({"AddV2": lambda xp, x, y: x})


def test_unknown_op_and_missing_kernel_differ():
    with pytest.raises(errors.NotFoundError, match="did you mean 'MatMul'"):
        Context().execute("Matmul", [X, X])
    with pytest.raises(errors.UnimplementedError, match="DecodeGif"):
        Context(asynchronous=True).execute("DecodeGif", [b""])


@pytest.mark.parametrize("inputs", [[[X, X, X], AXIS], [X, X, X, AXIS], [(X, X, [3, 4]), 0]])
def test_list_argument_may_be_nested_or_flat(inputs):
    call, tensors = bound("ConcatV2", inputs)
    assert dict(call.attrs) == {"N": 3, "T": np.float32, "Tidx": np.int32}
    assert call.group(tensors) == [tensors[:3], tensors[3]]


def test_flat_lists_may_share_a_length():
    call, _ = bound("DynamicStitch", [AXIS, AXIS, X, X])
    assert call.group("abcd") == [["a", "b"], ["c", "d"]]


def test_attributes_are_completed_and_normalized():
    image = np.zeros((1, 1, 1, 1), np.float32)
    attrs = {"strides": np.int64([1, 2, 2, 1]), "padding": b"SAME", "T": "float32", "_note": 1}
    call, _ = bound("Conv2D", [image, image], attrs)
    assert (call.attrs["strides"], call.attrs["dilations"]) == ((1, 2, 2, 1), (1, 1, 1, 1))
    assert (call.attrs["padding"], call.attrs["data_format"]) == ("SAME", "NHWC")
    assert isinstance(call.attrs["T"], np.dtype)
    assert "_note" not in call.attrs
    assert bound("Conv2D", [image, image], call.attrs)[0].attrs == call.attrs
    assert bound("EnsureShape", [X], {"shape": [None]})[0].attrs["shape"] == (-1,)


def test_cache_keeps_equal_looking_attributes_apart():
    alphas = [bound("LeakyRelu", [X], {"alpha": zero})[0].attrs["alpha"] for zero in (0.0, -0.0)]
    assert np.signbit(alphas).tolist() == [False, True]
    bound("MatMul", [X, X], {"transpose_a": True})
    with pytest.raises(errors.InvalidArgumentError, match="transpose_a"):
        bound("MatMul", [X, X], {"transpose_a": 1})


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        ("AddV2", [X], None, r"inputs \(x, y\), but got 1"),
        ("AddV2", X, None, "as a list"),
        ("AddV2", [X, X], ["T"], "as a dict"),
        ("AddV2", [X, np.float64(1)], None, "'y' is float64"),
        ("AddV2", [X, X], {"T": "int32"}, "'x' is float32"),
        ("AddV2", [X, X], {"axis": 0}, "no attribute 'axis'"),
        ("AddV2", [True, True], None, "cannot be bool"),
        ("AddV2", [X, None], None, "not NoneType"),
        ("AddV2", [X, [[1], [1, 2]]], None, "equal length"),
        ("AddV2", [X, np.float32([1, 2, 3])], None, r"shapes \(2,\), \(3,\)"),
        ("MatMul", [X, X], None, "matrices"),
        ("Cast", [X], None, "'DstT' is missing"),
        ("ConcatV2", [[X], AXIS], None, "at least 2"),
        ("ConcatV2", [[X, X], AXIS], {"N": 3}, "a list of 2"),
        ("MirrorPad", [X, [[0, 0]]], {"mode": "WRAP"}, "one of 'REFLECT'"),
        ("Split", [0, X], {"num_split": 10**12}, "limit"),
        ("ReadVariableOp", [X], {"dtype": "float32"}, "calls for resource"),
        ("Const", [], {"value": X, "dtype": "int32"}, "says int32"),
    ],
)
def test_bad_call_names_the_op_and_the_cause(name, inputs, attrs, message):
    with pytest.raises(errors.InvalidArgumentError, match=f"{name}.*{message}"):
        Context().execute(name, inputs, attrs)


@pytest.mark.parametrize("dtype", [np.int8, np.uint64, ml_dtypes.bfloat16, float, np.complex64])
def test_python_scalar_takes_the_tensors_dtype(dtype):
    ctx = Context()
    for ones in (np.ones(1, dtype), ctx.tensor([1], dtype)):
        [result] = ctx.execute("Sub", [7, ones])
        assert (result.numpy().dtype, result.numpy().tolist()) == (dtype, [6])


def test_python_float_keeps_its_precision_for_float64():
    ctx = Context()
    assert float(ctx.execute("Mul", [np.float64(1), 0.1])[0]) == 0.1
    assert float(ctx.execute("Const", [], {"value": 0.1, "dtype": "float64"})[0]) == 0.1


@pytest.mark.parametrize(
    ("scalar", "dtype"),
    [
        (0.5, np.int32),
        (float("nan"), np.int64),
        (-1, np.uint8),
        (1e5, np.float16),
        (1e39, np.float32),
        (10**400, np.float64),
        (1j, np.float32),
        ("1", np.float32),
    ],
    ids=lambda value: str(value)[:24],
)
def test_lossy_scalar_is_refused(scalar, dtype):
    ctx = Context()
    for ones in (np.ones(1, dtype), ctx.tensor([1], dtype)):
        with pytest.raises(errors.InvalidArgumentError, match=r"Mul: .* does not fit"):
            ctx.execute("Mul", [ones, scalar])


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.builds(
        lambda bits, sign, off: sign * 2**bits + off, st.integers(0, 65), *[st.integers(-1, 1)] * 2
    ),
    st.sampled_from([np.int8, np.uint16, np.int32, np.int64, np.uint64, ml_dtypes.int4]),
)
def test_int_is_taken_exactly_when_it_is_in_range(number, dtype):
    limits = ml_dtypes.iinfo(dtype)
    if limits.min <= number <= limits.max:
        assert int(Context().tensor(number, dtype)) == number
    else:
        with pytest.raises(errors.InvalidArgumentError):
            Context().tensor(number, dtype)


def test_overflow_is_silent_in_kernels_alone():
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        [result] = Context().execute("Mul", [np.float32(1e30), 1e30])
        assert np.geterr()["over"] == "raise"
    assert type(result.numpy()) is np.ndarray
    assert float(result) == np.inf


@pytest.mark.parametrize("dtype", [np.int32, np.float16, ml_dtypes.bfloat16, np.complex128])
def test_matmul_keeps_its_dtype(dtype):
    a = np.arange(6).reshape(2, 3)
    [result] = Context().execute("MatMul", [a.astype(dtype)] * 2, {"transpose_a": True})
    assert (result.numpy().dtype, result.numpy().tolist()) == (dtype, (a.T @ a).tolist())


def test_scalar_string_result_keeps_its_trailing_zeros(monkeypatch):
    monkeypatch.setattr(row_of("StringStrip"), "kernel", lambda xp, text: text[()])
    [result] = Call("StringStrip", {}).run(np, [np.array(b"a\0", object)])
    assert (result.dtype, result[()]) == (object, b"a\0")


def test_list_output_is_flattened(split_kernel):
    call = split_kernel(lambda xp, axis, x, *, num_split: xp.split(x, num_split, axis))
    assert [part.tolist() for part in call.run(np, [AXIS, X])] == [[1], [2]]


@pytest.mark.parametrize("outputs", [[X.copy()], [X.copy(), X.astype(float)]])
def test_kernel_that_breaks_its_signature_is_caught(split_kernel, outputs):
    with pytest.raises(errors.InternalError, match="kernel of Split"):
        split_kernel(lambda xp, axis, x: outputs).run(np, [AXIS, X])
