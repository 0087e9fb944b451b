"""Saves that are cut short: by a power cut, a kill, a full disk or a rival."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.commit import debris, transaction
from cluster.checkpoint.directory import recording, steps
from cluster.checkpoint.directory.retention import Retention
from cluster.checkpoint.formats.bundle.writer import Piece, write_parts
from cluster.storage import posix

pytestmark = pytest.mark.slow

CALLS = ("open", "mkdir", "pwritev", "fsync", "replace", "link", "unlink", "rmdir")
KEEP_ONE = Retention(keep=1)


def write_halves(saving, value):
    half = np.full(2, value)
    boxes = zip(saving.destinations, [((0, 2),), ((2, 4),)], strict=True)
    write_parts({part: [Piece("w", (4,), box, half)] for part, box in boxes})


def save(folder, step, value):
    with transaction.begin(f"{folder}/ckpt-{step}", ["a", "b"]) as saving:
        write_halves(saving, value)
        saving.commit()
    recording.record(str(folder), step, KEEP_ONE)


def value_at(path):
    with checkpoint.open(path) as reader:
        (value,) = set(reader.read("w").tolist())
    return value


def strays(folder):
    """Whatever is not the state file, the manifest, the lease, the record, or an index's."""
    names = set(os.listdir(folder)) - {"checkpoint", "podslice.json", "podslice.lease", "record"}
    for index in Path(folder).glob("*.index"):
        count = debris.live_count(posix.LocalDisk(), str(index.with_suffix("")))
        names -= {index.name, *(f"{index.stem}.data-{i:05}-of-{count:05}" for i in range(count))}
    return names


@pytest.fixture
def quick_sync(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


class Disk:
    """Follows the real system calls, and lists what a power cut could leave after each.

    A file has the bytes of its last fsync. Each name has, independently of the others, any
    meaning that it has had since the last fsync of the directory.
    """

    def __init__(self, folder, patch):
        self.folder, self.outcomes, self._pins = folder, set(), {}
        self._meanings = {name: {inode} for name, inode in self._names().items()}
        self._bytes = {inode: self._read(inode) for inode in self._pins}
        self._turn = threading.Lock()
        for call in CALLS:
            patch.setattr(os, call, self._follow(call, getattr(os, call)))

    def _names(self):
        names = {}
        for file in self.folder.rglob("*"):
            if file.is_file():
                inode = file.stat().st_ino
                if inode not in self._pins:  # an open file's number is not used again
                    self._pins[inode] = file.open("rb", buffering=0)
                if file.parent == self.folder and ".podslice-" not in file.name:
                    names[file.name] = inode
        return names

    def _read(self, inode):
        return os.pread(self._pins[inode].fileno(), 1 << 20, 0)

    def _follow(self, call, real):
        def followed(*args, **kwargs):
            result = real(*args, **kwargs)
            names = self._names()
            for name in {*names, *self._meanings}:
                self._meanings.setdefault(name, {None}).add(names.get(name))
            if call == "fsync":
                inode = os.fstat(args[0]).st_ino
                if inode == self.folder.stat().st_ino:
                    self._meanings = {name: {at} for name, at in names.items()}
                elif inode in self._pins:
                    self._bytes[inode] = self._read(inode)
            self.outcomes |= self.now()
            return result

        def in_turn(*args, **kwargs):
            with self._turn:
                return followed(*args, **kwargs)

        return in_turn

    def now(self):
        return {
            frozenset(
                (name, self._bytes.get(inode, b""))
                for name, inode in zip(self._meanings, choice, strict=True)
                if inode
            )
            for choice in itertools.product(*self._meanings.values())
        }

    def close(self):
        for file in self._pins.values():
            file.close()


@pytest.mark.parametrize("step", [1, 2], ids=["over-the-old", "new-prefix"])
def test_a_power_cut_after_any_call_leaves_old_or_new(tmp_path, monkeypatch, quick_sync, step):
    folder = tmp_path / "run"
    save(folder, 1, 10)
    with monkeypatch.context() as patch:
        disk = Disk(folder, patch)
        save(folder, step, 20)
    disk.close()
    seen, after_return = set(), disk.now()
    for number, outcome in enumerate(disk.outcomes):
        left = tmp_path / str(number)
        left.mkdir()
        for name, content in outcome:
            (left / name).write_bytes(content)
        assert {value_at(index) for index in left.glob("*.index")} <= {10, 20}
        latest = value_at(left)
        assert value_at(steps.history(str(left)).prefixes[0]) == latest
        assert latest == 20 or outcome not in after_return
        seen.add(latest)
    assert seen == {10, 20}


KILLER = """
    import gc, itertools, os, shutil, signal, sys, traceback
    import numpy as np
    from cluster import start

    def save(folder, step, value, fatal=None):
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        try:
            signal.alarm(60)
            calls = itertools.count()
            def deadly(real):
                def call(*args, **kwargs):
                    looks = real.__name__ == "open" and not args[1] & os.O_CREAT
                    if not looks and next(calls) == fatal:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return real(*args, **kwargs)
                return call
            keys = {"devices_per_host": 2, "checkpoints": {"directory": folder, "keep": 1}}
            with start({"name": "killed", **keys}, in_process=True) as running:
                running.put("w", np.full(4, value), ("x",))
                for name in sys.argv[1:]:
                    setattr(os, name, deadly(getattr(os, name)))
                running.run(lambda worker: worker.checkpoints.save(step).result())
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)

    os.fsync = lambda descriptor: None  # what is written outlives a process anyway
    with start({"name": "warm"}, in_process=True) as warm:  # so that no child imports anything
        warm.put("w", np.zeros(4), ("x",))
        warm.save("warm")
    gc.freeze()
    assert save("old", 1, 10) == 0
    for case, step in {"over": 1, "beside": 2}.items():
        for fatal in itertools.count():
            shutil.copytree("old", f"{case}/{fatal}")
            if (status := save(f"{case}/{fatal}", step, 20, fatal)) != -signal.SIGKILL:
                assert status == 0
                break
"""


def test_a_kill_at_every_step_leaves_old_or_new_also_for_tensorflow(
    tmp_path, run_python, quick_sync
):
    run_python(KILLER, *(call for call in CALLS if call != "fsync"))
    import tensorflow as tf

    for case in ("over", "beside"):
        seen, littered = [], 0
        for folder in sorted((tmp_path / case).iterdir(), key=lambda each: int(each.name)):
            for index in folder.glob("*.index"):
                theirs = tf.train.load_checkpoint(str(index.with_suffix(""))).get_tensor("w")
                assert theirs.tolist() == [value_at(index)] * 4
            latest = tf.train.latest_checkpoint(str(folder))
            assert latest == steps.history(str(folder)).prefixes[0]
            seen.append(value_at(latest))
            littered += bool(strays(folder))
            save(folder, 2, 30)  # the dead writer does not block it
            save(folder, 3, 40)
            assert not strays(folder)
            assert [index.name for index in folder.glob("*.index")] == ["ckpt-3.index"] or (
                case == "over" and value_at(folder / "ckpt-1") == 20  # never proved to be ours
            )
        assert seen == sorted(seen)
        assert (seen[0], seen[-1]) == (10, 20)
        assert littered > 20


@pytest.mark.parametrize("step", [1, 2], ids=["over-the-old", "new-prefix"])
def test_no_space_at_any_call_is_reported_and_loses_nothing(
    tmp_path, monkeypatch, quick_sync, step
):
    save(tmp_path / "old", 1, 10)
    refusals = 0
    for failing in itertools.count():
        folder, calls = shutil.copytree(tmp_path / "old", tmp_path / str(failing)), []

        def full(call, real, calls=calls, failing=failing):
            def refuse(*args, **kwargs):
                if call != "open" or args[1] & os.O_CREAT:
                    calls.append(call)
                    if len(calls) > failing:  # and the disk stays full
                        raise OSError(errno.ENOSPC, "No space left on device")
                return real(*args, **kwargs)

            return refuse

        with monkeypatch.context() as patch:
            for call in ("open", "mkdir", "pwritev", "fsync", "replace"):
                patch.setattr(os, call, full(call, getattr(os, call)))
            try:
                save(folder, step, 20)
                allowed = {20}
            except errors.ResourceExhaustedError:
                allowed, refusals = {10, 20}, refusals + 1
        assert value_at(folder) in allowed
        save(folder, 3, 30)
        assert not strays(folder)
        if len(calls) <= failing:
            break
    assert refusals > 20


def test_a_really_full_disk_keeps_what_was_there(tmp_path):
    script = """
        import os, numpy as np, pytest
        from cluster import checkpoint, errors
        checkpoint.write("disk/ckpt", {"w": np.arange(9)})
        before = sorted(os.listdir("disk"))
        for prefix in ("disk/ckpt", "disk/other"):
            with pytest.raises(errors.ResourceExhaustedError, match="free some space"):
                checkpoint.write(prefix, {"w": np.zeros(1 << 18)})
        assert sorted(os.listdir("disk")) == before
        assert checkpoint.open("disk/ckpt").read("w").tolist() == list(range(9))
        checkpoint.write("disk/ckpt", {"w": np.zeros(1 << 16)})  # the space came back
    """
    (tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=1m none disk && exec "$@"'
    inside = ["unshare", "-Urm", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"], cwd=tmp_path).returncode:
        pytest.skip("this machine lets no user mount a small disk")
    command = [*inside, sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)


def test_rival_processes_never_mix(tmp_path, run_python):
    run_python("""
        import os
        from cluster import checkpoint
        rivals = []
        for rival in range(3):
            if not (pid := os.fork()):
                for turn in range(15):
                    checkpoint.write("run/c", dict.fromkeys("ab", rival * 100 + turn))
                raise SystemExit
            rivals.append(pid)
        assert [os.waitpid(pid, 0)[1] for pid in rivals] == [0, 0, 0]
    """)
    reader = checkpoint.open(tmp_path / "run/c")
    assert reader.read("a") == reader.read("b") in (14, 114, 214)
    assert not strays(tmp_path / "run")


def test_an_error_from_close_is_a_failed_write(tmp_path, monkeypatch):
    """So it is on a mounted bucket, which leaves an empty file."""
    save(tmp_path, 1, 10)
    close = os.close
    for failing in itertools.count():
        written = itertools.count()

        def lose(descriptor, failing=failing, written=written):
            is_new = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
            has_bytes = os.fstat(descriptor).st_size > 0  # a marker has none to lose
            if is_lost := is_new and has_bytes and next(written) == failing:
                os.ftruncate(descriptor, 0)
            close(descriptor)
            if is_lost:
                raise OSError(errno.EIO, "Input/output error")

        with monkeypatch.context() as patch:
            patch.setattr(os, "close", lose)
            try:
                save(tmp_path, 1, 20)
            except errors.UnavailableError:
                assert value_at(tmp_path) in (10, 20)
                continue
        break
    assert failing == next(written) > 4  # each file's failure was raised
    assert value_at(tmp_path) == 20


def test_a_running_save_is_not_debris_however_old(tmp_path, monkeypatch):
    with transaction.begin(f"{tmp_path}/ckpt-1", ["a", "b"]) as slow:
        write_halves(slow, 10)
        now = time.time()
        monkeypatch.setattr(time, "time", lambda: now + 1e7)
        save(tmp_path, 1, 20)
        slow.commit()
    assert value_at(tmp_path) == 10
    assert not strays(tmp_path)


def test_another_machines_debris_needs_age_as_well_as_a_free_lock(tmp_path, monkeypatch):
    with transaction.begin(f"{tmp_path}/here/ckpt-1", ["a", "b"]) as saving:
        write_halves(saving, 10)
        copy = shutil.copytree(tmp_path / "here", tmp_path / "there")
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    save(copy, 1, 20)
    assert strays(copy)
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 3700)
    save(copy, 2, 30)
    assert not strays(copy)


def test_a_stuck_writer_is_waited_for_only_so_long_and_a_dead_one_not_at_all(tmp_path, monkeypatch):
    script = """
        import os, sys
        from cluster.storage.posix import LocalDisk
        with LocalDisk().lock(sys.argv[1]):
            if not os.fork():  # a data loader, which outlives its parent
                print(flush=True)
            sys.stdin.read()
    """
    monkeypatch.setattr(posix, "LOCK_SECONDS", 0.05)
    save(tmp_path, 1, 10)
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path / "ckpt-1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(errors.DeadlineExceededError, match="another process"):
            save(tmp_path, 1, 20)
        assert value_at(tmp_path) == 10
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        save(tmp_path, 1, 30)
    assert value_at(tmp_path) == 30


@pytest.mark.parametrize("file", ["data", "index"])
@pytest.mark.parametrize(
    ("harm", "error"),
    [
        pytest.param(lambda path: os.truncate(path, 15), errors.DataLossError, id="short"),
        pytest.param(os.unlink, errors.NotFoundError, id="missing"),
    ],
)
def test_a_part_that_is_not_whole_is_refused(tmp_path, file, harm, error):
    save(tmp_path, 1, 10)
    with transaction.begin(f"{tmp_path}/ckpt-1", ["a", "b"]) as saving:
        write_halves(saving, 20)
        harm(getattr(saving.destinations[1], file))
        with pytest.raises(error):
            saving.commit()
    assert value_at(tmp_path) == 10
    assert not strays(tmp_path)
