import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster import checkpoint
from cluster.checkpoint.distributed.save_plan import Kind, Writer, plan_save
from cluster.checkpoint.dtensor_prefixes import device_prefix
from cluster.checkpoint.formats.bundle import table
from cluster.checkpoint.pieces.checksum import combine, crc32c
from cluster.checkpoint.pieces.delivery import Wanted
from cluster.checkpoint.pieces.tiling import find_overlap, split
from cluster.core import boxes
from cluster.layout import Layout, Mesh

quick = settings(derandomize=True, deadline=None, max_examples=60)
spans = st.tuples(st.integers(0, 8), st.integers(0, 3)).map(lambda s: (s[0], s[0] + s[1]))
PINWHEEL = [
    ((0, 1), (0, 2)),
    ((0, 2), (2, 3)),
    ((2, 3), (1, 3)),
    ((1, 3), (0, 1)),
    ((1, 2), (1, 2)),
]


@quick
@given(st.lists(st.binary(max_size=300), max_size=5))
def test_combined_crc_is_the_crc_of_the_whole(parts):
    assert combine((crc32c(part), len(part)) for part in parts) == crc32c(b"".join(parts))


@quick
@given(st.dictionaries(st.binary(max_size=6).map(lambda key: key * 40), st.binary(max_size=200)))
def test_table_round_trip(tmp_path_factory, entries):
    path = tmp_path_factory.getbasetemp() / "table"
    path.write_bytes(table.encode(entries))
    assert list(table.LoadedTable(str(path)).entries.items()) == sorted(entries.items())
    assert {key: table.Table(str(path)).get(key) for key in entries} == entries


@quick
@given(st.tuples(spans, spans), st.lists(st.tuples(spans, spans), max_size=4), st.integers(1, 10))
def test_chunks_give_each_window_its_part_of_a_piece_and_no_more(piece, windows, limit):
    whole, marked = np.arange(121).reshape(11, 11), np.full((11, 11), -1)
    marked[boxes.index(piece)] = stored = whole[boxes.index(piece)]
    wanted, done = Wanted("w", piece, whole.dtype), 0
    for window in windows:
        wanted.add(window, np.full(boxes.shape_of(window), -1))
    for chunk in wanted.chunks(piece, limit):
        values = stored.ravel()[done : done + chunk.size].reshape(chunk.shape)
        landed, place = wanted.landing_place(chunk)
        if place is not None:
            place.reshape(-1)[:] = values.ravel()  # as a read does, which needs one run of memory
        wanted.deliver(chunk, values, landed)
        done += chunk.size
    assert done == stored.size
    for window, target in zip(windows, wanted.targets, strict=True):
        np.testing.assert_array_equal(target, marked[boxes.index(window)])


@quick
@given(st.binary(max_size=40))
def test_a_bad_block_raises_only_value_error(entries):
    with contextlib.suppress(ValueError):
        decoded = table._decode_block(entries + bytes(4))
        assert list(decoded) == sorted(decoded)


@quick
@given(st.lists(st.tuples(spans, spans), max_size=8), st.booleans())
def test_overlap_agrees_with_comparing_every_pair(pieces, with_pinwheel):
    pieces += PINWHEEL * with_pinwheel
    expected = any(boxes.overlap(a, b) for a, b in itertools.combinations(pieces, 2))
    found = find_overlap(pieces)
    assert (found is not None) == expected
    assert found is None or boxes.overlap(*found)


@quick
@given(st.tuples(spans, spans, spans), st.integers(1, 12))
def test_split_keeps_row_major_order(box, limit):
    cube = np.arange(11**3).reshape(11, 11, 11)
    parts = [cube[boxes.index(part)].ravel() for part in split(box, limit)]
    assert max(map(len, parts)) <= limit
    assert np.concatenate(parts).tolist() == cube[boxes.index(box)].ravel().tolist()


@quick
@given(st.lists(st.integers(0, 7), max_size=3), st.permutations(["x", "y", "z", None, None]))
def test_each_element_of_a_small_tensor_is_saved_once_by_its_lowest_holder(shape, axes):
    shape, layout = tuple(shape), Layout(Mesh({"x": 2, "y": 3, "z": 2}), tuple(axes[: len(shape)]))
    held, holders = [layout.box(shape, layout.block_of(device)) for device in range(12)], {}
    for device, box in enumerate(held):
        holders.setdefault(box, []).append(Writer(device, 0))
    plan = plan_save([Kind("w", 1, shape, np.dtype("f4"), holders)], 12)
    assert list(plan) == sorted(plan)
    if 0 in shape:
        assert [(at.rank, order.piece) for at, (order,) in plan.items()] == [
            (0, boxes.whole(shape))
        ]
        return
    times_saved = np.zeros(shape, int)
    for writer, (order,) in plan.items():
        assert boxes.size_of(order.piece)
        assert writer.rank == held.index(order.piece)
        times_saved[boxes.index(order.piece)] += 1
    assert (times_saved == 1).all()


@pytest.mark.parametrize(
    ("specs", "local_shape", "devices"),
    [
        pytest.param("x,unsharded,", (1, 1), [0, 5], id="unused-axis"),
        pytest.param("x,y,", (0, 1), [0, 1, 2, 3, 4], id="empty-dimension-is-unused"),
        pytest.param("", (), [0], id="scalar"),
    ],
)
def test_sharded_prefixes(specs, local_shape, devices):
    mesh = "m|x=2,y=5|*CPU"
    layout = f"sharding_specs:{specs} mesh:{mesh}"
    got = checkpoint.sharded_prefixes("p", ["w"], [""], mesh, [layout], [local_shape])
    assert got == [f"p_dev-0{device}-of-10" for device in devices]
    assert got[0] == device_prefix("p", 0, 10)


@quick
@given(st.sets(st.lists(st.sampled_from([0, 1, 255]), max_size=5).map(bytes)), st.integers(0, 1030))
def test_keys_with_zeros_and_long_starts_cross_blocks_whole(tmp_path_factory, ends, start):
    entries, path = {bytes(start) + end: end for end in ends}, tmp_path_factory.getbasetemp() / "t"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_MOST_KEYS", 5)
        path.write_bytes(table.encode(entries))
    assert table.LoadedTable(str(path)).entries == entries
