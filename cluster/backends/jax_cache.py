"""A compilation cache on each node, so that a restart need not compile again.

JAX's own is off by default, is written only by process 0, and a kill can tear its entries.
"""

import hashlib
import logging
import os
import platform
import re
import stat
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

log = logging.getLogger("podslice")
MOST_BYTES = 4 << 30
_BYTES_BETWEEN_SWEEPS = 256 << 20


class CompilationCache:
    """Files that begin with the digest of their key and the rest. A failure only costs a miss."""

    def __init__(self, folder: Path, most_bytes: int = MOST_BYTES) -> None:
        self._path, self._most_bytes = folder, most_bytes
        self._until_sweep = 0

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            content = (file := self._file(key)).read_bytes()
            digest, value = content[:32], content[32:]
            if digest == _digest(key, value):
                os.utime(file)
                return value
        return None

    def put(self, key: str, value: bytes) -> None:
        with suppress(OSError):
            descriptor, new = tempfile.mkstemp(dir=self._path)
            with open(descriptor, "wb") as file:
                file.writelines((_digest(key, value), value))
            os.replace(new, self._file(key))
        self._until_sweep -= len(value)
        if self._until_sweep < 0:
            self._until_sweep = _BYTES_BETWEEN_SWEEPS
            threading.Thread(target=self.sweep, name="podslice-cache", daemon=True).start()

    def sweep(self) -> None:
        """Keeps the most recently used."""
        files, total = [], 0
        for file in self._path.glob("*"):
            with suppress(OSError):  # another process sweeps too
                files.append(((found := file.stat()).st_mtime, found.st_size, file))
        for _, size, file in sorted(files, reverse=True):
            if (total := total + size) > self._most_bytes:
                with suppress(OSError):
                    file.unlink()

    def _file(self, key: str) -> Path:
        return self._path / hashlib.sha256(key.encode()).hexdigest()


def _digest(key: str, value: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(value)
    return digest.digest()


def private_cache() -> CompilationCache | None:
    """None if there is no place that only this user can write. An entry is code that will run."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(root, "podslice", f"jax-{_processor()}").absolute()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        log.debug("there is no compilation cache: %s", error)
        return None
    if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        log.warning("there is no compilation cache, since others can write %s: remove it", folder)
        return None
    return CompilationCache(folder)


def _processor() -> str:
    """Machines may share a home, and code for one's instructions would crash another."""
    features: list[str] = []
    with suppress(OSError):
        features = re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())
    return hashlib.sha256(f"{platform.machine()}{features[:1]}".encode()).hexdigest()[:12]
