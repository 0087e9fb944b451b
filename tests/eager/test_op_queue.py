"""Asynchronous execution."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from cluster.core import errors
from cluster.eager import Context
from cluster.eager.op_queue import MAX_QUEUED_OPS
from cluster.eager.resources import ResourceManager

FLOAT = {"dtype": "float32"}


def fail(ctx):
    return ctx.execute("AddV2", [np.ones(2, "f"), np.ones(3, "f")])[0]


def variable(ctx, value):
    [handle] = ctx.execute("VarHandleOp", [], {**FLOAT, "shape": None})
    ctx.execute("AssignVariableOp", [handle, value], FLOAT)
    return handle


def test_full_queue_makes_the_caller_wait_and_repr_never_does(monkeypatch):
    gate, lookup = threading.Event(), ResourceManager.lookup
    monkeypatch.setattr(ResourceManager, "lookup", lambda *args: gate.wait(30) and lookup(*args))
    ctx = Context(asynchronous=True)
    [total] = ctx.execute("ReadVariableOp", [variable(ctx, 0)], FLOAT)
    for _ in range(MAX_QUEUED_OPS - 1):
        [total] = ctx.execute("AddV2", [total, 1])
    assert "pending" in repr(total)
    one_more = threading.Thread(target=ctx.execute, args=("Identity", [total]))
    one_more.start()
    one_more.join(0.1)
    assert one_more.is_alive()
    gate.set()
    one_more.join()
    assert float(ctx.copy(total, "CPU:0")) == MAX_QUEUED_OPS - 1


def test_error_reaches_consumers_and_spares_other_ops():
    ctx = Context(asynchronous=True)
    [consumer] = ctx.execute("Mul", [fail(ctx), 2])
    assert int(ctx.execute("Mul", [3, 2])[0]) == 6
    for read in (consumer.numpy, lambda: consumer.shape, ctx.sync, consumer.numpy):
        with pytest.raises(errors.InvalidArgumentError, match="AddV2 on shapes"):
            read()
    ctx.sync()
    assert "failed" in repr(consumer)


def test_lost_assignment_is_never_read_as_a_stale_value():
    ctx = Context(asynchronous=True)
    handle, bad = variable(ctx, 1), fail(ctx)
    for _ in range(2):  # the second time, sync has already reported why `bad` failed
        ctx.execute("AssignVariableOp", [handle, bad], FLOAT)
        with pytest.raises(errors.InvalidArgumentError, match="AddV2"):
            ctx.execute("ReadVariableOp", [handle], FLOAT)[0].numpy()
        with pytest.raises(errors.InvalidArgumentError, match="AddV2"):
            ctx.sync()
    assert float(ctx.execute("ReadVariableOp", [handle], FLOAT)[0]) == 1


def test_close_logs_only_the_errors_that_nobody_read(caplog):
    ctx = Context(asynchronous=True)
    with pytest.raises(errors.InvalidArgumentError):
        fail(ctx).numpy()
    ctx.execute("MatMul", [1.0, 1.0])
    ctx.close()
    ctx.close()
    [message] = caplog.messages
    assert "MatMul" in message


def test_sync_raises_the_first_error_and_logs_the_rest(caplog):
    ctx = Context(asynchronous=True)
    fail(ctx)
    ctx.execute("MatMul", [1.0, 1.0])
    with pytest.raises(errors.InvalidArgumentError, match="AddV2"):
        ctx.sync()
    [message] = caplog.messages
    assert "MatMul" in message


def test_dropped_context_logs_its_error_and_ends_its_thread(caplog):
    before = set(threading.enumerate())
    fail(Context(asynchronous=True))
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
    assert "AddV2" in caplog.text


def test_exit_logs_an_unread_error():
    program = (
        "from cluster.eager import Context\n"
        "ctx = Context(asynchronous=True)\n"
        "ctx.execute('MatMul', [1.0, 1.0])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr.count(b"nobody read it")) == (0, 1)
