"""Mounts that cannot be made here, as lines of the mount table and their documented errors."""

import errno
import fcntl
import os

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.directory import lease
from cluster.storage import mounts
from cluster.storage.files import DISK
from cluster.storage.locks import FileLock

STATE = {"w": np.arange(3)}


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Lists a folder as a mount of the given kind, source and options."""

    def mount(description, root="/"):
        (point := tmp_path / "my bucket").mkdir(exist_ok=True)
        device, escaped = point.stat().st_dev, str(point.resolve()).replace(" ", "\\040")
        start = f"50 32 {os.major(device)}:{os.minor(device)} {root} {escaped} rw shared:1"
        (tmp_path / "table").write_text(f"odd line\n{start} - {description}\n")
        monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "table")
        monkeypatch.setattr(mounts, "_recent", (-np.inf, []))
        return point

    return mount


@pytest.mark.parametrize(
    ("description", "root", "url", "has_local_locks"),
    [
        pytest.param("fuse.gcsfuse lm rw", "/", "gs://lm/a/b", True, id="gcsfuse"),
        pytest.param("fuse lm rw", "/team", "gs://lm/team/a/b", True, id="gke-with-a-subpath"),
        pytest.param("fuse.gcsfuse gcsfuse rw", "/", "gs://a/b", True, id="every-bucket"),
        pytest.param("fuse mountpoint-s3 rw", "/", "s3://BUCKET/a/b", True, id="mountpoint-s3"),
        pytest.param("fuse.sshfs me@x: rw", "/", None, True, id="other-fuse"),
        pytest.param("nfs x:/ rw,nolock", "/", None, True, id="nfs-nolock"),
        pytest.param("nfs4 x:/ rw,local_lock=flock", "/", None, True, id="nfs-local-flock"),
        pytest.param("nfs4 x:/ rw,local_lock=none", "/", None, False, id="nfs"),
        pytest.param("lustre x:/fs rw,localflock", "/", None, True, id="lustre-localflock"),
        pytest.param("fuseblk /dev/sda1 rw", "/", None, False, id="a-local-disk"),
    ],
)
def test_a_mount_is_known_by_its_line(mount, tmp_path, description, root, url, has_local_locks):
    (tmp_path / "link").symlink_to(mount(description, root))
    found = mounts.mount_of(path := str(tmp_path / "link/a/b"))
    assert (found.url_of(path), found.has_local_locks) == (url, has_local_locks)
    assert mounts.mount_of(str(tmp_path / "my bucket 2")) == mounts.Mount()


@pytest.mark.parametrize("description", ["fuse mountpoint-s3 rw", "fuse.rclone s3:lm rw"])
def test_a_mount_that_cannot_commit_is_read_but_never_written(mount, thread_job, description):
    folder = mount("ext4 /dev/sda rw") / "run"
    with checkpoint.Checkpointer(folder) as checkpoints:
        checkpoints.save(1, STATE)
    mount(description)
    before = sorted(folder.parent.rglob("*"))
    job = thread_job(checkpoints={"directory": folder / "new", "keep": 2})
    for save in (
        lambda: job.run(lambda worker: pytest.fail("the program ran")),
        lambda: checkpoint.Checkpointer(folder, keep=2).restore(STATE),
        lambda: checkpoint.Checkpointer(folder).save(2, STATE).result(),
        lambda: checkpoint.write(folder / "m.safetensors", STATE),
        lambda: checkpoint.export(folder / "hf", STATE),
    ):
        with pytest.raises(errors.FailedPreconditionError, match="s3://BUCKET/run"):
            save()
    assert checkpoint.Checkpointer(folder).restore(STATE)[0] == 1
    assert sorted(folder.parent.rglob("*")) == before


def test_an_unknown_mount_without_renames_is_found_by_the_probe(mount, monkeypatch):
    def replace(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    folder = mount("fuse.other x rw")
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(errors.FailedPreconditionError, match=r"cannot rename .* a bucket's URL"):
        checkpoint.Checkpointer(folder / "run").restore(STATE)
    assert os.listdir(folder) == []


def test_with_local_locks_a_dead_writer_is_outwaited_and_a_live_one_is_not(mount, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    folder = mount("nfs x:/ rw,nolock")
    (folder / lease.LEASE_FILE).write_bytes(lease.Holder("dead", "a killed job" * 9).encode())
    first, second = (lease.lease_on(str(folder), lease.Holder(n, f"job {n}")) for n in "ab")
    with monkeypatch.context() as patch:
        patch.setattr(lease, "EXPIRY_SECONDS", 0.1)
        assert first.hold()
    with pytest.raises(errors.FailedPreconditionError, match="job a is running"):
        second.hold()
    assert not first.hold()
    first.release()
    assert os.listdir(folder) == []


def test_a_rename_that_copies_and_then_fails_loses_no_checkpoint(tmp_path, monkeypatch):
    def rename(source, target, real=DISK.rename):
        if not target.endswith(".index"):
            return real(source, target)
        os.link(source, f"{source}-copy")
        real(f"{source}-copy", target)
        raise errors.UnavailableError("the source cannot be removed")

    checkpoint.write(tmp_path / "c", {"w": 1})
    monkeypatch.setattr(DISK, "rename", rename)
    with pytest.raises(errors.UnavailableError):
        checkpoint.write(tmp_path / "c", {"w": 2})
    assert checkpoint.open(tmp_path / "c").read("w") == 2


@pytest.mark.parametrize(("module", "call"), [(fcntl, "flock"), (os, "fstat")])
def test_a_lock_file_that_another_nfs_node_removed_is_made_anew(
    tmp_path, monkeypatch, module, call
):
    def stale_once(*_):
        monkeypatch.undo()
        (tmp_path / "lock").unlink()
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(module, call, stale_once)
    lock = FileLock.take(str(tmp_path / "lock"))
    assert lock.enforced
    assert FileLock.take(lock.path) is None
    lock.release()


def test_a_lock_that_is_always_stale_is_an_error_and_no_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "samestat", lambda *_: False)
    with pytest.raises(errors.UnavailableError, match="never the one that was opened"):
        checkpoint.write(tmp_path / "c", STATE)


def test_another_users_lock_on_nfs_holds_until_that_user_dies(tmp_path, monkeypatch):
    def flock(file, operation, real=fcntl.flock):
        if operation & fcntl.LOCK_EX and not fcntl.fcntl(file, fcntl.F_GETFL) & os.O_RDWR:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        real(file, operation)

    def open_file(path, flags, *rest, real=os.open):
        if flags & os.O_RDWR and os.path.exists(path) and os.path.getsize(path):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real(path, flags, *rest)

    theirs = FileLock.take(str(tmp_path / "lock"))
    theirs.label(b"another user's")
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(os, "open", open_file)
    assert FileLock.take(theirs.path) is None
    theirs.release(remove=False)
    ours = FileLock.take(theirs.path)
    assert ours.keeps_others_out()
    ours.release()
