import numpy as np
import pytest

from cluster.checkpoint.formats.bundle.writer import Piece
from cluster.checkpoint.pieces import data_in, data_out
from cluster.core import boxes


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Sends small arrays down the paths that large ones take."""
    for module in (data_in, data_out):
        monkeypatch.setattr(module, "CHUNK_BYTES", 48)
        monkeypatch.setattr(module, "SPAN_BYTES", 160)
    monkeypatch.setattr(data_in, "_SMALL_BYTES", 16)


@pytest.fixture
def pieces_of():
    def cut(name, array, *cuts):
        return [Piece(name, array.shape, box, array[boxes.index(box)]) for box in cuts]

    return cut


@pytest.fixture
def assert_same():
    def check(got, want):
        assert isinstance(got, np.ndarray)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype == object:
            assert got.tolist() == want.tolist()
        else:
            assert got.tobytes() == want.tobytes()

    return check
