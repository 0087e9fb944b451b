import resource

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cluster import checkpoint, errors
from cluster.checkpoint.commit.transaction import begin
from cluster.checkpoint.formats.bundle.writer import write_parts
from cluster.checkpoint.pieces.tiling import split
from cluster.core import boxes
from cluster.storage import posix


def saved(folder, pieces):
    with begin(str(folder / "ckpt"), ["part"]) as transaction:
        write_parts({transaction.destinations[0]: pieces})
        transaction.commit()
    return checkpoint.open(folder / "ckpt")


@st.composite
def tilings(draw):
    shape = tuple(draw(st.lists(st.integers(1, 6), min_size=1, max_size=3)))
    cuts = [boxes.whole(shape)]
    for _ in range(draw(st.integers(0, 8))):
        box = cuts.pop(draw(st.integers(0, len(cuts) - 1)))
        axis = draw(st.integers(0, len(shape) - 1))
        start, stop = box[axis]
        at = draw(st.integers(start, stop))
        halves = [(*box[:axis], ends, *box[axis + 1 :]) for ends in ((start, at), (at, stop))]
        cuts += filter(boxes.size_of, halves)
    return shape, cuts


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=50)
@given(tilings(), st.integers(1, 100))
def test_any_tiling_streams_in_order_and_each_byte_is_read_once(
    tmp_path, pieces_of, assert_same, tiling, chunk_bytes
):
    shape, cuts = tiling
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    reader = saved(tmp_path, pieces_of("w", array, *cuts))
    streams = {box: reader.stream("w", box, chunk_bytes) for box in cuts}
    sizes, read_into = [], posix.DiskSource.read_into

    def counting(source, offset, buffer):
        sizes.append(len(buffer))
        read_into(source, offset, buffer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(posix.DiskSource, "read_into", counting)
        for box, stream in [
            *streams.items(),
            (boxes.whole(shape), reader.chunks("w", chunk_bytes)),
        ]:
            chunks = list(stream)
            assert [part for part, _ in chunks] == list(split(box, max(1, chunk_bytes // 4)))
            for part, values in chunks:
                assert_same(values, array[boxes.index(part)])
    assert sum(sizes) == 2 * array.nbytes  # once by pieces, once whole


def test_damage_is_raised_before_the_last_chunk(tmp_path):
    checkpoint.write(tmp_path / "ckpt", {"w": np.zeros(8, np.uint8)})
    next(tmp_path.glob("ckpt.data-00000-*")).write_bytes(b"\1" + bytes(7))
    stream = checkpoint.open(tmp_path / "ckpt").stream("w", ((0, 8),), 4)
    next(stream)
    with pytest.raises(errors.DataLossError, match=r"'w'.*checksum"):
        next(stream)


def test_only_a_stored_piece_streams(tmp_path):
    checkpoint.write(tmp_path / "ckpt", {"w": np.zeros(8)})
    with pytest.raises(errors.InvalidArgumentError, match="not a stored piece"):
        next(checkpoint.open(tmp_path / "ckpt").stream("w", ((0, 4),), 4))


def test_more_columns_than_a_process_may_open_files(tmp_path, pieces_of, assert_same):
    array = np.arange(1200, dtype=np.int32).reshape(2, 600)
    reader = saved(tmp_path, pieces_of("w", array, *[((0, 2), (n, n + 1)) for n in range(600)]))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        rows = [values for _, values in reader.chunks("w", 2400)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(np.concatenate(rows), array)
