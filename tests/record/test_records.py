"""Where a record goes, what it holds, and what it must not cost, in jobs of threads."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from cluster import checkpoint, errors, start
from cluster.record import layout, parts, recorder
from cluster.record.redaction import Redactor
from cluster.record.writer import RecordWriter

pytestmark = pytest.mark.slow


def train(worker, steps, fails=False, offset=0):
    done, _ = worker.checkpoints.restore({"step": 0})
    worker.report(0, parameters=5)
    for step in range(done + 1, steps + 1):
        worker.report(step, loss=step + offset)
        if step % 4 == 0:
            worker.checkpoints.save(step, {"step": step}).result()
    worker.barrier()
    if fails:
        raise ValueError("bad batch")
    return {"steps": np.int64(steps), "w": np.zeros((1000, 1000)), "f": len}


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def board(folder):
    from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

    old = event_accumulator.EventAccumulator(str(folder), {"scalars": 0}).Reload()
    new = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    found = [[each.step, each.value] for each in old.Scalars("loss")]
    assert [[each.step, *each.tensor_proto.float_val] for each in new.Tensors("loss")] == found
    return found


@pytest.mark.parametrize("part_bytes", [parts.DISK_PART_BYTES, 100])
def test_a_moved_run_goes_on_and_has_each_step_once(
    run_job, shown, cli, tmp_path, monkeypatch, part_bytes
):
    monkeypatch.setattr(parts, "DISK_PART_BYTES", part_bytes)
    first, second = tmp_path / "a", tmp_path / "b [é]*"
    with pytest.raises(ValueError, match="bad batch"):
        run_job(train, 11, True, checkpoints={"directory": str(first)})
    failed = shown(first)
    assert (failed["status"], failed["step"]) == ("failed", 11)
    assert 'raise ValueError("bad batch")' in cli("show", first).stdout
    first.rename(second)
    run_job(train, 10, False, 100, hosts=3, checkpoints={"directory": str(second)})
    run_job(train, 12, False, 100, hosts=1, checkpoints={"directory": str(second)})

    run, record = shown(second), second / "record"
    expected = [[step, step if step <= 8 else step + 100] for step in range(1, 13)]
    assert run["metrics"] == {"parameters": [[0, 5]], "loss": expected}
    lines = [line for f in sorted(record.glob("metrics*")) for line in f.read_text().splitlines()]
    rows = [row for row in map(json.loads, lines) if "loss" in row["metrics"]]
    assert [[row["step"], row["metrics"]["loss"]] for row in rows] == expected
    assert board(record / "tensorboard") == expected
    assert run["status"] == "succeeded"
    assert [(each["cause"], each["step"], each["restored_step"]) for each in run["restarts"]] == [
        ("the job failed: ValueError: bad batch", 11, 8)
    ]
    assert [each["step"] for each in run["checkpoints"]] == [4, 8, 12]
    assert run["result"] == [{"steps": 12, "w": "float64[1000, 1000]", "f": repr(len)}]
    assert run["seconds"]["redone work"] > 0
    assert checkpoint.open(second).read("step") == 12


def test_a_checkpoints_steps_are_in_the_record_before_it_is_committed(run_job, shown, tmp_path):
    def program(worker):
        worker.checkpoints.restore({"step": 0})
        for step in range(1, 4):
            if worker.index == 1:
                worker.report(step, loss=step)
            worker.checkpoints.save(step, {"step": step}).result()
            if worker.index == 1:
                seen.append((tmp_path / "record/metrics.jsonl").read_text().count("\n"))

    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "_COMMIT_SECONDS", 30)
        run_job(program, checkpoints={"directory": str(tmp_path)})
    assert seen == [1, 2, 3]


def test_secrets_stay_out(podslice_job, tmp_path, monkeypatch, cli):
    def program(worker, url):
        print(os.environ["TOKEN"], os.environ["HEADER"].split()[1], url)
        os.write(1, os.environ["OTHER"][:4].encode())
        time.sleep(0.3)
        os.write(1, os.environ["OTHER"][4:].encode() + b"\n")
        return os.environ["TOKEN"]

    def failing(worker):
        worker.checkpoints.save(1, {"w": 1}).result()
        raise KeyError(os.environ["TOKEN"])

    monkeypatch.setenv("OUTER", "SECRET-outer")
    url = "https://me:SECRET-word@example.com/a?X-Amz-Signature=SECRET-sign&part=2"
    job = podslice_job(
        args={"data": url},
        checkpoints={"directory": str(tmp_path)},
        env={"TOKEN": 'SECRET-"token"\\', "HEADER": "Bearer ${OUTER}", "FLAG": "1"},
        runtime_env={"env_vars": {"OTHER": "SECRET-other"}},
    )
    job.run(program, url)
    with pytest.raises(KeyError):
        job.run(failing)
    job.close()
    assert [name for name, content in files_in(tmp_path).items() if b"SECR" in content] == []
    assert "*** *** https://***@example.com/a?X-Amz-Signature=***&part=2\n[host 0] ***\n" in (
        cli("logs", tmp_path).stdout
    )
    assert "FLAG: '***'" in (tmp_path / "record/launch.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("s3://key:a/b+c@bucket/x", "s3://***@bucket/x"),
        ("git+https://token@host/r@v1", "git+https://***@host/r@v1"),
        ("http://host:80/users/@me?page=1", None),
        ("write to a@b.c, see http://host/", None),
    ],
)
def test_only_the_credentials_of_a_url_go(text, redacted):
    assert Redactor([])(text) == (redacted or text)


def evaluate(worker):
    for step in worker.checkpoints.watch(timeout=0):
        worker.checkpoints.restore({"step": 0}, step=step)
        worker.report(step, accuracy=1)
    worker.report(0, accuracy=0)


@pytest.mark.parametrize("writer", ["job", "checkpointer", "nobody yet"])
@pytest.mark.parametrize("program", [None, "evaluate:main"])
def test_a_job_that_only_reads_writes_nothing(run_job, tmp_path, writer, program):
    keys = {"checkpoints": {"directory": str(tmp_path)}, "args": {"rate": 1}}
    if writer == "job":
        run_job(train, 4, **keys)
    elif writer == "checkpointer":
        with checkpoint.Checkpointer(tmp_path) as checkpoints:
            checkpoints.save(4, {"step": 4})
    before = files_in(tmp_path), sorted(os.listdir(tmp_path))
    run_job(evaluate, program=program, **keys)
    assert (files_in(tmp_path), sorted(os.listdir(tmp_path))) == before


def test_a_second_live_job_leaves_the_first_ones_record(thread_job, run_job, shown, tmp_path):
    keys = {"checkpoints": {"directory": str(tmp_path)}}
    thread_job(**keys).run(train, 4)
    with pytest.raises(errors.FailedPreconditionError, match="is running"):
        run_job(train, 8, **keys)
    run = shown(tmp_path)
    assert (run["status"], len(run["jobs"]), run["step"]) == ("running", 1, 4)


def test_another_run_never_replaces_a_record_or_other_files(run_job, shown, cli, tmp_path, caplog):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/launch.yaml").write_text("mine")
    for rate in (1, 2, 1):
        run_job(lambda w, rate=rate: w.report(1, loss=rate), args={"rate": rate, "same": 0})
    assert files_in(tmp_path / "run") == {Path("launch.yaml"): b"mine"}
    assert f"record goes to {tmp_path}/run-3" in caplog.text
    runs = [tmp_path / "run-2", tmp_path / "run-3"]
    assert [(r["metrics"]["loss"], len(r["jobs"])) for r in shown(*runs)] == [
        ([[1, 1]], 2),
        ([[1, 2]], 1),
    ]
    head, first, *_ = cli("show", *runs).stdout.splitlines()
    assert (head.split()[-2:], first.split()[0]) == (["restarts", "args.rate"], "run-2")


def test_a_record_that_cannot_be_made_costs_one_warning_and_no_file(
    run_job, tmp_path, caplog, monkeypatch
):
    def program(worker):
        worker.report(1, loss=1)
        (worker.output_dir / "plot.txt").write_text("plot")
        return worker.index

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "file").touch()
    assert run_job(program, output=str(tmp_path / "file" / "run")) == [0, 1]
    assert caplog.text.count("record cannot be written: ") == 1
    [kept] = tmp_path.glob("podslice-*")
    assert (kept / "plot.txt").read_text() == "plot"
    assert f"kept in {kept}" in caplog.text


def test_a_record_whose_storage_was_away_catches_up(run_job, shown, tmp_path, caplog):
    def program(worker):
        worker.report(1, loss=1)
        (tmp_path / "run").rename(tmp_path / "away")
        worker.report(2, loss=2)
        deadline = time.monotonic() + 60
        while "cannot be written" not in caplog.text:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        (tmp_path / "away").rename(tmp_path / "run")  # which fails if the folder was made anew
        worker.report(3, loss=3)

    run_job(program, hosts=1)
    assert shown(tmp_path / "run")["metrics"]["loss"] == [[1, 1], [2, 2], [3, 3]]


def test_storage_that_hangs_holds_up_neither_the_job_nor_much_memory(run_job, monkeypatch, caplog):
    def program(worker):
        monkeypatch.setattr(RecordWriter, "flush", lambda *_: released.wait(60))
        for step in range(30_000):
            worker.report(step, loss=1.0)
        return "done"

    released = threading.Event()
    for name, value in {"MOST_ROWS_QUEUED": 10, "STUCK_SECONDS": 0.2, "CLOSE_SECONDS": 0.2}.items():
        monkeypatch.setattr(recorder, name, value)
    assert run_job(program, hosts=1) == ["done"]
    released.set()
    assert "will have a gap" in caplog.text
    assert "does not answer" in caplog.text


def test_the_programs_files_are_kept_and_a_resumed_run_sees_them(run_job, tmp_path):
    def program(worker):
        (folder := worker.output_dir / "samples").mkdir(exist_ok=True)
        with open(folder / f"{worker.index}.txt", "a") as file:
            file.write("x")
        worker.export(worker.output_dir / "model", {"w": np.ones(2)})
        train(worker, 4 + 4 * len((folder / f"{worker.index}.txt").read_text()))

    keys = {"checkpoints": {"directory": str(tmp_path)}}
    run_job(program, **keys)
    (tmp_path / "train.py").touch()
    run_job(program, output=str(tmp_path / "record"), **keys)
    run_job(program, **keys)
    assert (tmp_path / "record/files/samples/1.txt").read_text() == "xxx"
    assert checkpoint.open(tmp_path / "record/files/model").read("w").tolist() == [1, 1]


def test_start_keeps_no_record_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with start({}, in_process=True) as job:
        job.run(lambda worker: worker.report(1, loss=1))
    assert os.listdir() == []


@pytest.fixture
def record(run_job, tmp_path):
    run_job(lambda worker: [worker.report(step, loss=step) for step in range(3)])
    return tmp_path / "run"


def test_files_that_an_editor_or_a_crash_has_changed_still_open(record, shown, cli, run_job):
    before = shown(record)
    for file in [*record.glob("*.json*"), *record.glob("jobs/*")]:
        file.write_bytes(layout.BOM + file.read_bytes().replace(b"\n", b"\r\n"))
    assert shown(record) == before
    for name in ("events.jsonl", "metrics.jsonl"):
        with open(record / name, "ab") as file:
            file.write(b'\xff\n{"step": 3, "ti')
    assert "without 2 damaged lines" in cli("show", record).stderr
    run_job(lambda worker: worker.report(3, loss=3))
    assert shown(record)["metrics"]["loss"] == [[step, step] for step in range(4)]


@pytest.mark.parametrize(("age", "status"), [(0, "running"), (layout.LOST_SECONDS + 1, "lost")])
def test_a_driver_on_another_machine_is_judged_by_its_heartbeat(record, shown, age, status):
    head = json.loads((record / layout.HEAD).read_text())
    head |= {"status": None, "heartbeat": time.time() - age}
    head["driver"]["machine"] = "another"
    (record / layout.HEAD).write_text(json.dumps(head))
    assert shown(record)["status"] == status


def test_wrong_calls_name_their_cure(record, cli, tmp_path):
    assert "holds no record" in cli("show", tmp_path, status=1).stderr
    assert "is not a folder" in cli("logs", tmp_path / "none", status=1).stderr
    assert "have had hosts 0, 1" in cli("logs", record, "--host", 2, status=2).stderr
    assert "a folder that exists" in cli("show", record, "--html", "no/a.html", status=2).stderr
    later = shutil.copytree(record, tmp_path / "later")
    (later / layout.HEAD).write_text('{"format": 2}')
    assert "upgrade podslice" in cli("show", later, status=1).stderr


def test_files_wait_for_a_record_that_is_slow_to_open(monkeypatch, tmp_path):
    def slow_writer(*arguments, writer=recorder.RecordWriter):
        time.sleep(1)
        return writer(*arguments)

    def program(worker):
        worker.report(1, loss=1)
        (worker.output_dir / "sample.txt").write_text("kept")

    monkeypatch.setattr(recorder, "RecordWriter", slow_writer)
    monkeypatch.setattr(recorder.Recorder, "_is_stuck", lambda _: True)
    with start({"checkpoints": {"directory": tmp_path}}, in_process=True) as job:
        job.run(program)
    assert (tmp_path / "record/files/sample.txt").read_text() == "kept"
