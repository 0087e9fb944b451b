"""Where a checkpoint path points. A checkpoint never lands in a folder that Ray deletes."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from cluster.config.naming import needs_name
from cluster.core import ray_internals
from cluster.core.errors import InvalidArgumentError
from cluster.storage.files import is_url

log = logging.getLogger("podslice")

_FILE_URL = re.compile(r"\A(?:file|local)://", re.I)  # a node's own disk, like any plain path


@dataclass(frozen=True, slots=True)
class Paths:
    """Made on the driver, so that every host resolves a path alike."""

    folder: str  # what relative paths start from
    home: str
    job_name: str
    is_named: bool = True  # else other jobs may have the same name by default

    def for_saving(self, path: str | os.PathLike[str]) -> str:
        """`for_writing`, for a checkpoint: unnamed jobs must not resume from each other's."""
        if not self.is_named and self.is_moved(path):
            raise InvalidArgumentError(needs_name(path, self.job_name))
        return self.for_writing(path)

    def for_writing(self, path: str | os.PathLike[str]) -> str:
        full = self._absolute(path)
        inside = ray_internals.inside_code_copy(full)
        if inside is None:
            return full
        relative = os.path.normpath(f"/{inside}").lstrip("/")  # .. cannot leave the results
        return str(Path(self.home, "podslice_results", self.job_name, relative))

    def for_reading(self, path: str | os.PathLike[str]) -> str:
        """Where `for_writing` put it, or else the file that was shipped with the job."""
        full, written = self._absolute(path), self.for_writing(path)
        if not self.is_named:
            return full  # it has saved nothing under its results
        return full if full != written and _exists(full) and not _exists(written) else written

    def is_moved(self, path: str | os.PathLike[str]) -> bool:
        return self.for_writing(path) != self._absolute(path)

    def announce(self, path: str | os.PathLike[str]) -> None:
        if self.is_moved(path):
            written = self.for_writing(path)
            log.warning("Ray deletes this job's working folder, so %s goes to %s", path, written)

    def _absolute(self, path: str | os.PathLike[str]) -> str:
        text = _FILE_URL.sub("", os.fspath(path))
        if is_url(text):
            return text
        if text == "~" or text.startswith("~/"):
            text = self.home + text[1:]
        full = Path(self.folder, os.path.expanduser(text))
        if ".." in full.parts and ray_internals.inside_code_copy(str(full)) is None:
            full = full.parent.resolve() / full.name
        return str(full)


def _exists(path: str) -> bool:
    return os.path.exists(path) or os.path.exists(f"{path}.index")
