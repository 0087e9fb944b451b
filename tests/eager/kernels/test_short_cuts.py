"""Kernels that take a short cut on some inputs give the bits of the plain NumPy formula."""

import numpy as np
import pytest

from cluster import errors
from cluster.eager import Context
from cluster.eager.kernels import correlation
from cluster.eager.kernels.windows import window_over


def values(*shape, seed=0):
    x = np.random.default_rng(seed).standard_normal(shape, np.float32)
    x.reshape(-1)[:8] = [np.nan, 1, np.inf, np.inf, -np.inf, -0.0, 0.0, -0.0]
    return x


def assert_gives(expected, op, *inputs):
    got = Context().execute(op, inputs)[0].numpy()
    np.testing.assert_array_equal(got, expected, strict=True)
    numbers = ~np.isnan(expected)
    assert got[numbers].tobytes() == expected[numbers].tobytes()


@pytest.mark.parametrize("op", ["Select", "SelectV2"])
def test_a_large_selection_keeps_nan_and_the_sign_of_zero(op):
    x, y = values(64, 64), -values(64, 64, seed=1)
    for condition in (x > 0, ~(x > 0), np.array(True)):
        assert_gives(np.where(condition, x, y), op, condition, x, y)


def test_a_bias_over_a_large_image():
    x, bias = values(2, 32, 33, 10), values(10, seed=1)
    with np.errstate(invalid="ignore"):
        assert_gives(x + bias, "BiasAdd", x, bias)


def test_a_softmax_of_two_classes():
    x = values(5, 7, 2)
    with np.errstate(invalid="ignore"):
        weights = np.exp(x - x.max(-1, keepdims=True))
    assert_gives(weights / weights.sum(-1, keepdims=True), "Softmax", x)


@pytest.mark.parametrize(
    ("size", "strides", "dilations", "channels"),
    [
        pytest.param((3, 3), (1, 1), (1, 1), 3, id="short-runs"),
        pytest.param((2, 3), (2, 3), (2, 1), 1, id="strided"),
        pytest.param((3, 2), (1, 1), (1, 2), 3, id="broken-runs"),
        pytest.param((3, 3), (1, 1), (1, 1), 40, id="long-runs"),
        pytest.param((3,), (2,), (1,), 3, id="one-dimension"),
        pytest.param((2, 2, 2), (1, 2, 1), (1, 1, 1), 2, id="three-dimensions"),
    ],
)
def test_each_row_is_one_patch(size, strides, dilations, channels):
    x = values(2, *[9] * len(size), channels)
    window = window_over(x.shape[1:-1], size, strides, dilations, "VALID", ())
    expected = np.stack([x[tap] for tap in window.taps()], -2)
    rows = correlation._rows(np, window.patches(np, x), window, 1)
    assert rows.flags.c_contiguous
    assert rows.tobytes() == expected.tobytes()


def test_concat_refuses_the_axis_that_numpy_takes_for_none():
    with pytest.raises(errors.InvalidArgumentError, match="axis -2147483648"):
        Context().execute("ConcatV2", [[values(8), values(8)], np.int32(-(2**31))])
