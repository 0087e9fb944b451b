"""The memory that a restore fills."""

import sys

import numpy as np
import psutil
import pytest

from cluster.checkpoint.pieces.arena import Arena

FLOAT = np.dtype(np.float32)


def filled(count, size):
    arena = Arena()
    arrays = [arena.empty((size, 3), FLOAT) for _ in range(count)]
    for value, array in enumerate(arrays):
        array[...] = value
    return arrays


@pytest.mark.parametrize(
    "keep",
    [lambda array: array[5:].T, memoryview, lambda array: np.from_dlpack(array.view(np.int32))],
    ids=["view", "buffer", "dlpack"],
)
def test_values_last_as_long_as_anything_points_to_them(keep):
    kept = [keep(array) for array in filled(7, 10_001)[1::2]]
    assert [set(np.asarray(each).view(FLOAT).flat) for each in kept] == [{1}, {3}, {5}]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take pages back lazily")
def test_one_array_does_not_keep_its_neighbours_memory():
    before = psutil.Process().memory_info().rss
    kept = filled(100, 100_000)[50]
    assert psutil.Process().memory_info().rss - before < 20 << 20
    assert (kept == 50).all()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take pages back lazily")
def test_small_restores_take_no_huge_page_each():
    before = psutil.Process().memory_info().rss
    kept = [filled(1, 10_000) for _ in range(100)]
    assert psutil.Process().memory_info().rss - before < 2 * len(kept) * kept[0][0].nbytes
