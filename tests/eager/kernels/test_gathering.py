import numpy as np
import pytest

from cluster import Context


def test_gather(check_op):
    def call(draw):
        params = draw.array(draw.shape(1))
        return [params, draw.ints(draw.below(len(params), draw.shape(0, 2)))], {}

    check_op("Gather", call, traced=[0, 1])


def test_gather_v2(check_op):
    def call(draw):
        params = draw.array(draw.shape(1))
        axis = draw.axis(params.ndim)
        batch = draw.randint(0, axis % params.ndim)
        indices = draw.below(params.shape[axis], params.shape[:batch] + draw.shape(0, 2))
        batch = draw.choice([batch, batch, batch - indices.ndim, draw.axis(3)])
        return [params, draw.ints(indices), draw.ints(axis)], {"batch_dims": batch}

    check_op("GatherV2", call, traced=[0, 1])


def points(draw, shape):
    depth = draw.choice([0, *[draw.randint(1, len(shape))] * 7])
    indices = draw.ints(draw.below(np.array(shape[:depth], int), (*draw.shape(0, 2), depth)))
    return indices, {"bad_indices_policy": draw.choice(["", "ERROR", "IGNORE"])}


def test_gather_nd(check_op):
    def call(draw):
        params = draw.array(draw.shape(1))
        indices, attrs = points(draw, params.shape)
        return [params, indices], attrs

    check_op("GatherNd", call, traced=[0, 1])


def scatter(draw):
    tensor = draw.array(draw.shape(1))
    indices, attrs = points(draw, tensor.shape)
    updates = draw.array(indices.shape[:-1] + tensor.shape[indices.shape[-1] :], tensor.dtype)
    return [tensor, indices, updates], attrs


@pytest.mark.parametrize("op", ["TensorScatterAdd", "TensorScatterUpdate"])
def test_tensor_scatter(check_op, op):
    check_op(op, scatter, traced=[0, 1, 2])


def test_scatter_nd(check_op):
    def call(draw):
        (tensor, indices, updates), attrs = scatter(draw)
        return [indices, updates, np.array(tensor.shape, indices.dtype)], attrs

    check_op("ScatterNd", call, traced=[0, 1])


def test_a_scatter_of_many_chunks_adds_every_row():
    rng = np.random.default_rng(0)
    rows, updates = rng.integers(7, size=(3000, 1)), rng.integers(100, size=(3000, 50))
    [total] = Context().execute("ScatterNd", [rows, updates, [7, 50]])
    np.testing.assert_array_equal(total.numpy(), (rows == np.arange(7)).T @ updates)
