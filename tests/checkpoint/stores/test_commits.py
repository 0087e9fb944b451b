"""Rival, dead and late writers."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.commit import objects
from cluster.checkpoint.commit.transaction import begin
from cluster.checkpoint.formats.bundle.writer import Piece, write_parts
from cluster.storage.files import storage_for

pytestmark = pytest.mark.slow


def fill(transaction, value):
    pieces = [[Piece(name, (2,), ((0, 2),), np.full(2, value))] for name in "ab"]
    write_parts(dict(zip(transaction.destinations, pieces, strict=True)))


def save(prefix, value):
    with begin(prefix, ["a", "b"]) as transaction:
        fill(transaction, value)
        transaction.commit()


def values(prefix):
    with checkpoint.open(prefix) as reader:
        return {int(value) for name in "ab" for value in reader.read(name)}


def is_one_checkpoint(keys):
    count = len(keys) - 1
    return keys == [*(f"ckpt.data-{n:05d}-of-{count:05d}" for n in range(count)), "ckpt.index"]


def let_pass(monkeypatch, hours):
    clock = SimpleNamespace(time=lambda: time.time() + hours * 3600, sleep=time.sleep)
    monkeypatch.setattr(objects, "time", clock)


KILLED_AT_EVERY_STEP = """
    import functools, itertools, os, signal, sys
    import numpy as np
    from botocore.loaders import JSONFileLoader
    from cluster import checkpoint, errors
    from cluster.storage import gcs, parts, s3

    # So that each child need not parse the description of S3 again, or send more than it must.
    JSONFileLoader.load_file = staticmethod(functools.cache(JSONFileLoader().load_file))
    parts.PART_BYTES, gcs.REWRITE_SECONDS = 5 << 20, 0

    def tensors(value, size=2):
        return {"a": np.full(size, value, np.int8), "b": np.int8(value)}

    def state(prefix):
        try:
            with checkpoint.open(prefix) as reader:
                a = reader.read("a")
                (value,) = {int(a.min()), int(a.max()), int(reader.read("b"))}
                return value
        except errors.NotFoundError as error:
            assert "there is no checkpoint" in str(error)
            return 0

    def die_before(step):
        client = gcs.Gcs if sys.argv[1].startswith("gs:") else s3.S3
        changes, once = itertools.count(), client.once
        def counted(self, method, *arguments, **options):
            if not method.lower().startswith(("get", "head", "list")) and next(changes) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return once(self, method, *arguments, **options)
        client.once = counted

    for step in itertools.count():
        prefix = f"{sys.argv[1]}/{step}/ckpt"
        checkpoint.write(prefix, tensors(1))
        if not (child := os.fork()):
            die_before(step)
            checkpoint.write(prefix, tensors(2, parts.PART_BYTES + 1))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(state(prefix), end="")
        if status != -signal.SIGKILL:
            sys.exit(status)
"""


def test_a_kill_at_any_step_leaves_old_or_new_and_debris_that_goes(store, run_python, monkeypatch):
    states = run_python(KILLED_AT_EVERY_STEP, store.url, env=store.env).stdout
    assert re.fullmatch("1{8,}2{3,}", states)
    assert store.uploads()
    let_pass(monkeypatch, hours=25)
    for step in range(len(states)):
        checkpoint.write(f"{store.url}/{step}/ckpt", {"a": [3], "b": [3]})
        assert values(f"{store.url}/{step}/ckpt") == {3}
    assert not store.uploads()
    keys = [key.split("/", 1) for key in store.names()]
    untidy = [
        step
        for step in range(len(states))
        if not is_one_checkpoint([name for folder, name in keys if folder == str(step)])
    ]
    assert untidy == []


def test_a_save_under_way_neither_blocks_another_nor_is_swept(store):
    prefix = f"{store.url}/ckpt"
    with begin(prefix, ["a", "b"]) as slow:
        fill(slow, 1)
        with pytest.raises(errors.NotFoundError):
            checkpoint.open(prefix)
        save(prefix, 2)
        assert values(prefix) == {2}
        slow.commit()
    assert values(prefix) == {1}
    assert is_one_checkpoint(store.names())


@pytest.mark.parametrize("moment", [".of-3", "ckpt.data-00000-of-00003", "ckpt.index"])
def test_a_rival_that_gets_in_just_before_a_put_is_noticed(store, proxy, moment):
    prefix, rivals = f"{store.url}/ckpt", [2]
    save(prefix, 1)

    def overtake(request):
        if request.action == "write" and request.key.endswith(moment) and rivals:
            save(prefix, rivals.pop())

    proxy.fault = overtake
    save(prefix, 3)
    assert not rivals
    assert values(prefix) == {3}
    assert is_one_checkpoint(store.names())


def test_racing_writers_leave_one_whole_checkpoint(store):
    if not store.is_real:
        pytest.skip("moto's conditional writes are not atomic")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda value: save(f"{store.url}/ckpt", value), range(12)))
    assert len(values(f"{store.url}/ckpt")) == 1
    assert is_one_checkpoint(store.names())


def test_a_late_writer_of_a_failed_save_cannot_touch_the_next(store):
    prefix = f"{store.url}/ckpt"
    with begin(prefix, ["a", "b"]) as failed:
        file = failed.destinations[1].data
        late = storage_for(file).create(file)
    save(prefix, 1)
    assert storage_for(file).is_file(file)
    with closing(late):
        late.write_at(0, [bytes(16)])
        with pytest.raises(errors.AlreadyExistsError):
            late.sync()
    assert values(prefix) == {1}


def test_a_commit_in_doubt_keeps_its_data(store, proxy):
    def go_dark(request):
        puts = [e for e in proxy.requests if e.action == "write" and e.key.endswith("/ckpt.index")]
        if request in puts:
            return "lose the answer" if len(puts) == 1 else 503

    proxy.fault = go_dark
    with pytest.raises(errors.UnavailableError):
        save(f"{store.url}/ckpt", 1)
    assert values(f"{store.url}/ckpt") == {1}


def test_a_short_part_is_refused(store):
    with begin(f"{store.url}/ckpt", ["a", "b"]) as transaction:
        fill(transaction, 1)
        store.put("ckpt.data-00001-of-00002", b"short")
        with pytest.raises(errors.DataLossError):
            transaction.commit()
    assert store.names() == []


def test_a_save_that_could_pass_for_debris_does_not_commit(store, monkeypatch):
    with begin(f"{store.url}/ckpt", ["a", "b"]) as transaction:
        fill(transaction, 1)
        let_pass(monkeypatch, hours=13)
        with pytest.raises(errors.DeadlineExceededError):
            transaction.commit()
    assert store.names() == []
