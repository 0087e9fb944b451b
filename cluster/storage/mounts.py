"""What kind of mount holds a path, and what that kind cannot do. Only Linux tells.

/proc/self/mountinfo is read here, since psutil leaves out a mount's device and the folder that a
bind mount starts from, as Kubernetes' `subPath` makes.
"""

import os
import posixpath
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cluster.core.errors import FailedPreconditionError

MOUNT_TABLE = "/proc/self/mountinfo"
_TABLE_SECONDS = 1.0
_LINE = re.compile(r"\d+ \d+ (\d+):(\d+) (\S+) (\S+) (\S+) (?:\S+ )*?- (\S+) (\S*) (\S+)", re.ASCII)
_LOCAL_LOCK_KINDS = {"9p", "virtiofs"}
_LOCAL_LOCK_OPTIONS = {
    *("nolock", "local_lock=all", "local_lock=flock"),  # NFS
    *("localflock", "noflock"),  # Lustre
    "nobrl",  # SMB
}
# By program: the start of a URL for the mount's root, and why nothing is saved through it.
_PROGRAMS: dict[str, tuple[str, str | None]] = {
    "gcsfuse": ("gs://{source}", None),
    "mountpoint-s3": ("s3://BUCKET", "which cannot rename files"),
    "rclone": ("s3://BUCKET", "which may upload a file only after it is closed"),
    "s3fs": ("s3://BUCKET", None),
    "goofys": ("s3://{source}", None),
}


@dataclass(frozen=True, slots=True)
class Mount:
    point: str = "/"
    root: str = "/"  # the folder of its file system that is at `point`
    kind: str = ""
    source: str = ""
    options: frozenset[str] = frozenset()

    @property
    def is_fuse(self) -> bool:
        return self.kind.partition(".")[0] == "fuse"

    @property
    def program(self) -> str:
        """That serves a FUSE mount. GKE's driver names none, and gives the bucket as the source."""
        if self.kind == "fuse":
            return self.source if self.source in _PROGRAMS else "gcsfuse"
        return self.kind.removeprefix("fuse.") if self.is_fuse else ""

    @property
    def has_local_locks(self) -> bool:
        """Whether a lock may be unseen by other nodes. FUSE does not say, so it counts as that."""
        is_local_kind = self.is_fuse or self.kind in _LOCAL_LOCK_KINDS
        return is_local_kind or not _LOCAL_LOCK_OPTIONS.isdisjoint(self.options)

    def url_of(self, path: str) -> str | None:
        """For a path in a mounted bucket. Not every program shows the bucket's name."""
        if self.program not in _PROGRAMS:
            return None
        below = os.path.relpath(os.path.realpath(path), self.point)
        key = posixpath.normpath(posixpath.join(self.root, below))
        if self.program == "gcsfuse" and self.source in ("gcsfuse", "_"):  # it holds every bucket
            return f"gs:/{key}"
        return _PROGRAMS[self.program][0].format(source=self.source) + key.rstrip("/")

    def cure(self, path: str) -> str | None:
        if (url := self.url_of(path)) is None:
            return None
        notes = [f"BUCKET is the one at {self.point}"] if "BUCKET" in url else []
        notes.append("if only a folder of the bucket is mounted, add it after the bucket")
        return f"{url} ({'; '.join(notes)})"


_ORDINARY = Mount()
_recent: tuple[float, list[tuple[int, Mount]]] = (-_TABLE_SECONDS, [])


def mount_of(path: str, max_age: float = 0.0) -> Mount:
    """The one that holds `path`, or would once that is made."""
    table = _table(max_age)
    path = nearest_existing(os.path.realpath(path))
    with suppress(OSError):
        device = os.stat(path).st_dev
        found = [m for at, m in table if at == device and Path(path).is_relative_to(m.point)]
        return max(reversed(found), key=lambda mount: len(mount.point), default=_ORDINARY)
    return _ORDINARY


def fuse_mount_of(path: str) -> Mount | None:
    """For each file that is opened: it costs next to nothing where FUSE is not in use."""
    if not any(mount.is_fuse for _, mount in _table(_TABLE_SECONDS)):
        return None
    mount = mount_of(path, _TABLE_SECONDS)
    return mount if mount.is_fuse else None


def nearest_existing(path: str) -> str:
    while not os.path.exists(path) and path != (parent := os.path.dirname(path)):
        path = parent
    return path


def check_savable(path: str) -> None:
    """Refuses a mount on which no save could be both atomic and durable."""
    mount = mount_of(path)
    if obstacle := _PROGRAMS.get(mount.program, ("", None))[1]:
        raise FailedPreconditionError(
            f"{path} is in a bucket mounted with {mount.program}, {obstacle}, so it is not safe to "
            f"save there: use its URL, such as {mount.cure(path)}"
        )


def _table(max_age: float) -> list[tuple[int, Mount]]:
    """Only the mounts that are not ordinary, each with its device."""
    global _recent
    if (now := time.monotonic()) - _recent[0] >= max_age:
        text = ""
        with suppress(OSError):
            text = os.fsdecode(Path(MOUNT_TABLE).read_bytes())
        mounts = (_parse(line) for line in map(_LINE.fullmatch, text.split("\n")) if line)
        _recent = now, [each for each in mounts if each[1].has_local_locks]
    return _recent[1]


def _parse(line: re.Match[str]) -> tuple[int, Mount]:
    major, minor, root, point, options, kind, source, more = map(_unescaped, line.groups())
    mount = Mount(point, root, kind, source, frozenset(f"{options},{more}".split(",")))
    return os.makedev(int(major), int(minor)), mount


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
