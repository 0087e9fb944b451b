"""Work grows linearly. It is counted in lines of Python run, which load cannot disturb."""

import sys
import threading

import numpy as np
import pytest

from cluster import Layout, Mesh, checkpoint
from cluster.checkpoint.commit.transaction import begin
from cluster.checkpoint.distributed.restore_plan import RestorePlan, Takers
from cluster.checkpoint.distributed.save_plan import Kind, Writer, plan_save
from cluster.checkpoint.formats.bundle.writer import Piece, write_parts
from cluster.checkpoint.pieces.tiling import find_overlap
from cluster.core import boxes


def lines_run(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace(), threading.gettrace()
    sys.settrace(trace)
    threading.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous[0])
        threading.settrace(previous[1])
    return count


def costs(folder, devices, tensors):
    layout = Layout(Mesh({"x": devices // 4, "y": 4}), ("x", "y"))
    array = np.zeros(layout.global_shape((1, 2)), np.float32)
    holders = {
        layout.box(array.shape, layout.block_of(at)): [Writer(at, 0)] for at in range(devices)
    }
    kinds = [Kind(f"t{n}", 1, array.shape, array.dtype, holders) for n in range(tensors)]
    plan, prefix = plan_save(kinds, devices), str(folder / f"{devices}-{tensors}")

    def open_all():
        reader = checkpoint.open(prefix)
        for kind in kinds:
            reader.check_sizes(kind.name)
            assert len(reader.pieces(kind.name)) == devices

    def piece_of(order):
        return Piece(
            kinds[order.kind].name, array.shape, order.piece, array[boxes.index(order.piece)]
        )

    with begin(prefix, [f"part-{writer.rank}" for writer in plan]) as transaction:
        parts = [list(map(piece_of, orders)) for orders in plan.values()]
        write_parts(dict(zip(transaction.destinations, parts, strict=True)))
        merging = lines_run(transaction.commit)
    return np.array([lines_run(lambda: plan_save(kinds, devices)), merging, lines_run(open_all)])


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param([(16, 2), (64, 2), (256, 2)], id="devices"),
        pytest.param([(4, 16), (4, 64), (4, 256)], id="tensors"),
    ],
)
def test_planning_merging_and_opening_grow_linearly(tmp_path, sizes):
    costs(tmp_path, 8, 1)  # imports and other one-time work
    small, medium, large = (costs(tmp_path, *size) for size in sizes)
    # Differences drop the fixed cost. Linear growth gives 4, and quadratic growth 16.
    growth = (large - medium) / (medium - small)
    assert ((growth > 3) & (growth < 4.5)).all(), growth


@pytest.mark.parametrize("sharding", [("x",), (None, "x"), ()], ids=["same", "columns", "whole"])
def test_planning_a_restore_grows_with_the_pieces_and_not_with_pairs_of_hosts(tmp_path, sharding):
    def cost(count):
        mesh, array = Mesh({"x": 2 * count}), np.zeros((2 * count, 2 * count), np.int8)
        rows, wanted = (Layout.for_shape(mesh, each, array.shape) for each in (("x",), sharding))
        cut = [rows.box(array.shape, block) for block in rows.blocks()]
        pieces = [Piece(name, array.shape, b, array[boxes.index(b)]) for name in "ab" for b in cut]
        with begin(prefix := str(tmp_path / str(count)), ["part"]) as transaction:
            write_parts({transaction.destinations[0]: pieces})
            transaction.commit()

        def plan():
            reader = checkpoint.open(prefix)
            takers = {}
            for device in range(2 * count):
                takers.setdefault(wanted.box(array.shape, wanted.block_of(device)), {})[
                    device // 2
                ] = None
            planned = RestorePlan(reader, "ab", count, can_pass=True)
            planned.add([0, 1], Takers({box: list(ranks) for box, ranks in takers.items()}))
            cut = [reader._index.excerpt(duties.needs) for duties in planned.duties]
            assert set(map(len, cut)) == {1 + 2 + 4}

        return lines_run(plan)

    cost(4)
    small, medium, large = map(cost, (8, 32, 128))
    assert 3 < (large - medium) / (medium - small) < 4.5


def test_a_spiral_of_pieces_is_not_sorted_once_for_each():
    def spiral(turns):
        rows = [((n, n + 1), (n, turns)) for n in range(turns)]
        return rows + [((n + 1, turns), (n, n + 1)) for n in range(turns - 1)]

    assert find_overlap(spiral(100)) is None
    assert find_overlap([*spiral(100), ((90, 91), (95, 96))])
    small, large = (lines_run(lambda n=n: find_overlap(spiral(n))) for n in (100, 400))
    assert large < 5 * small
