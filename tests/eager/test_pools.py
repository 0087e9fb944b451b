import gc
import logging
import threading
import time

import ml_dtypes
import numpy as np
import pytest
from threadpoolctl import threadpool_info

from cluster import Context, errors, start
from cluster.core import limits
from cluster.eager import splitting, threads
from cluster.eager.binding import call_for
from cluster.eager.signature import signature_of
from cluster.eager.table import rows_with_kernels

MUCH = 1 << 30


def blas():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


@pytest.mark.parametrize("cores", [1, 2, 7, 96])
def test_chosen_sizes_never_oversubscribe(monkeypatch, cores):
    monkeypatch.setattr(threads, "usable_cores", lambda: cores)
    for hosts in (1, 2, 5, 200):
        share = max(1, cores // hosts)
        for width in (1, 4, 8):
            chosen = threads.Threads.choose(0, 0, hosts=hosts, width=width)
            assert chosen.intra * chosen.inter == share
        assert threads.Threads.choose(3, 0, hosts=hosts) == threads.Threads(3, max(1, share // 3))
        assert threads.Threads.choose(0, 3, hosts=hosts) == threads.Threads(max(1, share // 3), 3)


@pytest.mark.parametrize(
    ("line", "files", "quotas"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, (2.5,)),
        ("3:cpu:/x", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, (0.5,)),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, ()),
    ],
)
def test_cgroup_quotas(tmp_path, line, files, quotas):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": line, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert limits.cgroup_quotas(tmp_path) == quotas


@pytest.mark.parametrize("count", [-1, 1.5, True, 10**6])
def test_a_wrong_size_is_refused(count):
    with pytest.raises(errors.InvalidArgumentError, match="inter_op_threads"):
        Context(inter_op_threads=count)


def test_blas_changes_only_on_request_and_until_close(monkeypatch):
    monkeypatch.setattr("cluster.eager.context.BLAS", threads._Blas())
    gc.collect()  # a context that an earlier test dropped would change BLAS midway
    before = blas()
    Context()
    assert blas() == before
    five, three = Context(intra_op_threads=5), Context(intra_op_threads=3)
    assert blas() - before == {3} - before
    three.close()
    assert blas() - before == {5} - before
    five.close()
    assert blas() == before


def test_hosts_share_the_cores_and_one_line_says_so(monkeypatch, caplog):
    monkeypatch.setattr(threads, "usable_cores", lambda: 9)
    config = {"hosts": 2, "devices_per_host": 4}
    with caplog.at_level(logging.INFO, "podslice"), start(config, in_process=True) as job:
        sizes = job.run(lambda w: (w.context.intra_op_threads, w.context.inter_op_threads))
    assert sizes == [(1, 4)] * 2
    lines = [line for line in caplog.messages if "intra-op" in line]
    assert lines == ["each host has 1 intra-op and 4 inter-op threads"]


def test_blocks_run_side_by_side_only_when_it_pays():
    ctx, meeting = Context(inter_op_threads=3), threading.Barrier(3, timeout=10)
    assert ctx.map_blocks(lambda n: (meeting.wait(), n)[1], range(6), MUCH) == list(range(6))
    inline = ctx.map_blocks(lambda _: threading.get_ident(), range(6), 100)
    assert set(inline) == {threading.get_ident()}
    ctx.close()


def test_nested_maps_end_and_the_first_error_in_order_wins():
    ctx = Context(inter_op_threads=2)
    nested = ctx.map_blocks(lambda a: ctx.map_blocks(lambda b: a * b, [1, 2], MUCH), range(9), MUCH)
    assert nested == [[a, 2 * a] for a in range(9)]

    def fail(n):
        time.sleep(0.05 if n == 0 else 0)
        raise KeyError(n)

    with pytest.raises(KeyError, match="0"):
        ctx.map_blocks(fail, range(4), MUCH)
    ctx.close()


SPLIT = splitting.ELEMENTWISE | splitting.SAME_SHAPE
SHAPES = [((1501,), (1501,)), ((1501,), ()), ((1, 37, 41), (41,)), ((37, 1), (37, 41))]


@pytest.mark.parametrize("name", sorted(SPLIT & {row.name for row in rows_with_kernels()}))
def test_splitting_changes_no_bit(monkeypatch, name):
    monkeypatch.setattr(splitting, "MIN_ELEMENTS", 100)
    monkeypatch.setattr(splitting, "_PIECE", 256)
    one, many = Context(intra_op_threads=1), Context(intra_op_threads=3)
    rng, compared = np.random.default_rng(0), 0
    attrs = {"DstT": "float16"} if name == "Cast" else None

    def outcome(ctx, inputs):
        try:
            array = ctx.execute(name, inputs, attrs)[0].numpy()
        except errors.InvalidArgumentError as error:
            return str(error)
        return array.shape, array.flags.c_contiguous, array.tobytes()

    for dtype in (np.float32, np.float64, ml_dtypes.bfloat16, np.int32):
        for shapes in SHAPES:
            inputs = []
            for arg, shape in zip(signature_of(name).inputs, shapes * 2, strict=False):
                values = np.asarray(rng.normal(size=shape) * 4)
                if dtype is not np.int32 and values.size > 5:
                    values.flat[:5] = np.nan, np.inf, -np.inf, -0.0, 1e-42
                inputs.append(values.astype(dtype) if arg.type is None else values > 0)
            expected = outcome(one, inputs)
            assert outcome(many, inputs) == expected
            compared += not isinstance(expected, str)
    assert compared
    one.close()
    many.close()


def test_pieces_meet_on_the_intra_op_pool():
    ctx, meeting = Context(intra_op_threads=2), threading.Barrier(2, timeout=10)
    x = np.arange(splitting.MIN_ELEMENTS, dtype=np.float32)
    call = call_for("AddV2", [x.dtype] * 2, None)

    def run(inputs):
        meeting.wait()
        return [inputs[0] + inputs[1]]

    np.testing.assert_array_equal(splitting.run_split(call, run, ctx._intra, [x, x])[0], 2 * x)
    ctx.close()


def test_independent_asynchronous_ops_overlap_but_state_and_errors_keep_order():
    ctx = Context(asynchronous=True, inter_op_threads=2)
    meeting, seen = threading.Barrier(2, timeout=10), []

    def meet(x, fail):
        meeting.wait()
        time.sleep(0.05 if fail == "first" else 0)
        seen.append("pure")
        if fail:
            raise ValueError(fail)
        return x + 1

    ctx.add_op("Meet", meet, inputs=1, attrs={"fail": ""})
    ctx.add_op("Note", lambda: seen.append("state"), inputs=0, outputs=0, stateful=True)
    a = b = ctx.tensor(np.zeros(1 << 18, np.float32))
    for _ in range(3):
        [a] = ctx.execute("Meet", [a])
    for _ in range(3):
        [b] = ctx.execute("Meet", [b])
    ctx.execute("Note", [])
    assert (ctx.execute("AddV2", [a, b])[0].numpy() == 6).all()
    assert seen == ["pure"] * 6 + ["state"]
    ctx.execute("Meet", [a], {"fail": "first"})
    ctx.execute("Meet", [a], {"fail": "second"})
    with pytest.raises(errors.InvalidArgumentError, match="first"):
        ctx.sync()
    ctx.close()
