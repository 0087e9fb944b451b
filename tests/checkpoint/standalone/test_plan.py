"""`plan_save`: every element is written once, by a holder, and replicas share the work."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cluster import errors
from cluster.checkpoint.distributed.save_plan import Kind, Writer, plan_save
from cluster.core import boxes

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
FLOAT = np.dtype("float32")


def replicated(shape, tensors=1, dtype=FLOAT, ranks=8):
    holders = {boxes.whole(shape): [Writer(rank, 0) for rank in range(ranks)]}
    return Kind("w", tensors, shape, dtype, holders)


def loads_of(kinds, ranks):
    loads = [0] * ranks
    for writer, orders in plan_save(kinds, ranks).items():
        for order in orders:
            size = boxes.size_of(order.piece) * kinds[order.kind].dtype.itemsize
            loads[writer.rank] += size * (order.stop - order.start)
    return loads


@st.composite
def held_anyhow(draw, ranks):
    """A grid of uneven boxes, some of them empty, each held by any ranks."""
    sizes = st.sampled_from([0, 1, 2, 7, 24, 61, 130])
    shape = tuple(draw(st.lists(sizes, max_size=4).filter(lambda each: math.prod(each) < 500_000)))
    cuts = [sorted([0, size, *draw(st.lists(st.integers(0, size), max_size=1))]) for size in shape]
    holders = {}
    for box in itertools.product(*map(itertools.pairwise, cuts)):
        some = draw(st.sets(st.integers(0, ranks - 1), min_size=1) | st.just(range(ranks)))
        holders[box] = [Writer(rank, draw(st.integers(0, 1))) for rank in sorted(some)]
    dtype = np.dtype(draw(st.sampled_from(["float32", "float16", "complex128", "int8"])))
    return Kind("w", draw(st.integers(1, 4)), shape, dtype, holders)


@seeded
@given(st.integers(1, 8), st.data())
def test_every_element_is_written_once_by_a_device_that_holds_it(ranks, data):
    kinds = data.draw(st.lists(held_anyhow(ranks), min_size=1, max_size=3))
    writes = [np.zeros((kind.tensors, *kind.shape), np.int8) for kind in kinds]
    recorded = [np.zeros(kind.tensors, int) for kind in kinds]
    for writer, orders in plan_save(kinds, ranks).items():
        for number, start, stop, box, piece in orders:
            recorded[number][start:stop] += 1
            if 0 not in kinds[number].shape:
                assert writer in kinds[number].holders[box]
                assert boxes.overlap(piece, box) == piece
                writes[number][start:stop, *(slice(*span) for span in piece)] += 1
    for kind, counts, records in zip(kinds, writes, recorded, strict=True):
        assert (counts == 1).all()
        assert (records == 1).all() or 0 not in kind.shape


shapes = st.lists(st.integers(1, 40) | st.integers(1, 5000), max_size=5).map(tuple)
models = st.lists(st.tuples(shapes, st.integers(1, 50)), min_size=1, max_size=12)
GPT2 = [((50257, 768), 1), ((1024, 768), 1), ((768, 2304), 12), ((768, 3072), 24), ((768,), 74)]


@seeded
@given(models.filter(lambda model: sum(math.prod(shape) * n for shape, n in model) >= 2**20))
@example(GPT2)
@example([((1024, 1024), 9)])
@example([((9,) * 7, 1)])
def test_the_busiest_of_8_replicas_writes_little_more_than_an_even_share(model):
    loads = loads_of([replicated(*each) for each in model], 8)
    assert sum(loads) == sum(4 * math.prod(shape) * tensors for shape, tensors in model)
    assert max(loads) <= 1.2 * sum(loads) / 8


def test_a_large_replicated_tensor_is_cut_into_rows():
    plan = plan_save([replicated((4096, 512))], 8)
    pieces = sorted(order.piece for [order] in plan.values())
    assert pieces == [((512 * n, 512 * (n + 1)), (0, 512)) for n in range(8)]


def test_replicas_make_up_for_what_only_one_rank_holds():
    own = Kind("own", 1, (2**20,), FLOAT, {((0, 2**20),): [Writer(0, 0)]})
    assert loads_of([own, replicated((2**16,), 48, ranks=4)], 4) == [4 << 20] * 4


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(replicated((100,), 100), id="too-small-to-share"),
        pytest.param(
            replicated((4096, 512), dtype=np.dtype("float16")), id="tensorflow-cannot-join"
        ),
    ],
)
def test_some_tensors_stay_whole(kind):
    [[order]] = plan_save([kind], 8).values()
    assert order.piece == boxes.whole(kind.shape)


@pytest.mark.parametrize("spans", [[(0, 4)], [(0, 4), (3, 7)]], ids=["gap", "overlap"])
def test_shards_that_do_not_make_up_the_tensor_are_refused(spans):
    holders = {(span,): [Writer(rank, 0)] for rank, span in enumerate(spans)}
    with pytest.raises(errors.InvalidArgumentError, match="shards of 'w' do not make up"):
        plan_save([Kind("w", 1, (8,), FLOAT, holders)], 2)
