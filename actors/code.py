"""Makes the driver's own modules importable on a worker."""

import importlib
import io
import os
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray


@dataclass(frozen=True, slots=True)
class Code:
    """The driver's import folders, as a worker needs to know them."""

    node: str  # the driver's, where the folders can be used as they are
    folders: tuple[str, ...]
    archives: dict[str, Any]  # for other nodes: a folder, and a reference to its zipped sources


class Installer:
    """Puts the driver's folders, or copies of them, on a worker's import path."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._shipped_by_ray = os.getcwd()
        self._node = ray.get_runtime_context().get_node_id()
        self.places: dict[str, str] = {}  # each of the driver's folders, as it is called here

    def install(self, code: Code) -> None:
        for folder in code.folders:
            if folder in self.places:
                continue
            if code.node == self._node:
                self.places[folder] = folder
            elif folder in code.archives:
                self.places[folder] = self._unpack(folder, ray.get(code.archives[folder]))
        here = [self.places[folder] for folder in code.folders if folder in self.places]
        if sys.path[: len(here)] != here:
            sys.path[:] = dict.fromkeys([*here, *sys.path])
        importlib.invalidate_caches()

    def _unpack(self, folder: str, archive: bytes) -> str:
        """A copy that is already here is better, if its code is the same: it may have more."""
        with zipfile.ZipFile(io.BytesIO(archive)) as files:
            code = [name for name in files.namelist() if name.endswith(".py")]
            for copy in (folder, self._shipped_by_ray):
                if os.path.isdir(copy) and all(_holds(Path(copy, n), files.read(n)) for n in code):
                    return copy
            place = tempfile.mkdtemp(prefix="podslice-code-", dir=self._scratch)
            for entry in files.infolist():  # with its mode, since a program may run a script
                os.chmod(files.extract(entry, place), entry.external_attr >> 16 & 0o777)
        return place


def _holds(file: Path, content: bytes) -> bool:
    return file.is_file() and file.read_bytes() == content
