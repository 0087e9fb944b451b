"""A run's record on a store."""

import pytest

from cluster import start
from cluster.record import parts, writer
from cluster.record.reading import Record
from cluster.record.summary import summarize


def train(worker, steps, fails):
    done, _ = worker.checkpoints.restore({"step": 0})
    with open(worker.output_dir / "starts.txt", "a") as file:
        file.write(f"{done} ")
    for step in range(done + 1, steps + 1):
        worker.report(step, loss=-step if fails else step)
        if step % 1000 == 0:
            worker.checkpoints.save(step, {"step": step}).result()
    if fails:
        raise ValueError("bad batch")


def test_a_run_on_a_store_is_continued(store, monkeypatch):
    monkeypatch.setattr(parts, "OBJECT_PART_BYTES", 20_000)
    monkeypatch.setattr(writer, "_STORE_SECONDS", 0)
    config = {"checkpoints": {"directory": store.url}}
    with pytest.raises(ValueError, match="bad batch"), start(config, in_process=True) as job:
        job.run(train, 2900, True)
    with start(config, in_process=True) as job:
        job.run(train, 2500, False)
        job.run(lambda worker: worker.checkpoints.save(2500, {"step": 0}).result())
    run = summarize(Record(store.url))
    assert (run.status, len(run.restarts)) == ("succeeded", 1)
    assert run.metrics["loss"].values.tolist() == [*range(-1, -2001, -1), *range(2001, 2501)]
    assert store.get("record/files/starts.txt") == b"0 2000 "
    assert len([name for name in store.names() if name.startswith("record/metrics")]) > 3
