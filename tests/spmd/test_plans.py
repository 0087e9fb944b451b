"""A plan that the mesh device keeps serves only the ops that it was made for."""

import gc
import weakref

import numpy as np
import pytest

from cluster import ops
from cluster.spmd import kernel_cache
from cluster.spmd.rules import RULES

X = np.arange(16, dtype=np.float32).reshape(4, 4)


@pytest.mark.parametrize("sharded_axes", [False, True])
def test_the_same_shapes_with_other_axes(thread_job, sharded_axes):
    cube = X.reshape(2, 2, 4)

    def program(worker):
        x = worker.distribute(cube, ("x",))
        for axes in ([0, 1], [0, 2], [1, 2], [0, 1]):  # host 0 holds the same part of the first two
            given = worker.distribute(np.int32(axes), ("x",) if sharded_axes else ())
            [total] = worker.context.execute("Sum", [x, given])
            np.testing.assert_array_equal(total.numpy(), cube.sum(tuple(axes)), strict=True)

    thread_job(hosts=2).run(program)


def test_a_rule_is_asked_once_for_a_form_and_again_after_a_new_handler(thread_job, monkeypatch):
    asked, rule = [], RULES["Sub"]
    monkeypatch.setitem(RULES, "Sub", lambda op: asked.append(op.name) or rule(op))

    def program(worker):
        x = worker.distribute(X, ("x",))
        before = [float((x - step)[1, 1]) for step in (1, 2, 3)]
        worker.context.add_op("Sub", np.add)
        return before, float((x - 1)[1, 1])

    assert thread_job(devices_per_host=2).run(program) == [([4, 3, 2], 6)]
    assert len(asked) == 2


def test_plans_are_bounded_and_keep_no_tensor_alive(thread_job, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MAX_PLANS", 20)

    def program(worker):
        for size in range(1, 30):
            assert ops.exp(worker.distribute(np.zeros(size, np.float32), ("x",))).shape == (size,)
        kept = worker.context.find_custom_device("MESH:0")._plans._plans
        assert 0 < len(kept) <= 20
        kept.clear()
        x = worker.distribute(X, ("x",))
        blocks = [weakref.ref(block) for block in x.payload.blocks.values()]
        made = [x + x, x @ x, x.sum(0), x.T, x.reshape(-1), x[1:, 0], ops.take(x, [1], 0)]
        del x, made
        gc.collect()
        return [block() for block in blocks]

    assert thread_job(devices_per_host=2).run(program) == [[None, None]]
