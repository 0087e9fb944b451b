"""The side of a save that owns the directory: the lease, the transaction and the commit.

It lives where the storage counts. In a job that is the system actor, on the driver's node, which is
there before a drain and has the job's credentials. Otherwise it is rank 0. No tensor comes here.
"""

import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from cluster.checkpoint.commit import transaction
from cluster.checkpoint.commit.fence import committing_under
from cluster.checkpoint.directory.lease import Holder
from cluster.checkpoint.directory.run_directory import DirectorySpec, RunDirectory
from cluster.checkpoint.formats.bundle.writer import Destination
from cluster.core.errors import FailedPreconditionError
from cluster.storage.files import is_url

GRACE_SECONDS = 60.0  # beyond a call's timeout, for a dead writer's lease to run out


class Committer:
    """One save at a time. `memory` starts the names of local files that outlast this process."""

    def __init__(self, holder: Holder, memory: str | None = None) -> None:
        self.fence: str | None = None  # under which it commits
        self._holder, self._memory = holder, memory
        self._saving: transaction.Transaction | None = None
        self._directories: dict[str, RunDirectory] = {}
        self._reached: set[str] = set()
        self._cleanup = ExitStack()

    def begin(
        self, prefix: str, parts: Sequence[str], spec: DirectorySpec | None
    ) -> list[Destination]:
        """With a `spec`, `prefix` is to be the latest step in that directory."""
        self.abort()
        self._into = None if spec is None else self._directory(spec)
        if self._into is not None:
            self._into.claim()
        self._saving = self._cleanup.enter_context(transaction.begin(prefix, parts))
        self._reached.add(_storage_of(prefix))
        return self._saving.destinations

    def commit(
        self, step: int | None, with_nans: Collection[str], metrics: Mapping[str, float]
    ) -> None:
        saving, self._saving = self._saving, None
        if saving is None:
            raise FailedPreconditionError("this save was given up, so it is dropped")
        with ExitStack() as committing:
            with self._cleanup:
                committing.enter_context(
                    nullcontext() if self.fence is None else committing_under(self.fence)
                )
                if self._into is not None:
                    self._into.claim()  # a lease can run out during a long upload
                saving.commit()
            if self._into is not None and step is not None:
                self._into.record(step, with_nans, metrics)

    def abort(self) -> None:
        """Removes what was written of a save that has not been committed."""
        self._saving = None
        self._cleanup.close()

    def has_reached(self, path: str) -> bool:
        """Whether its storage has ever answered. If not, a failure is no mere outage."""
        known = (each.path for each in self._directories.values() if each.was_reached())
        return _storage_of(path) in {*self._reached, *map(_storage_of, known)}

    def ask(self, spec: DirectorySpec, method: str, *arguments: Any) -> Any:
        """Calls a method of the `RunDirectory`."""
        return getattr(self._directory(spec), method)(*arguments)

    def close(self) -> None:
        self.abort()
        for directory in self._directories.values():
            directory.close()

    def _directory(self, spec: DirectorySpec) -> RunDirectory:
        if spec.path not in self._directories:
            tag = hashlib.sha256(os.fsencode(spec.path)).hexdigest()[:16]
            memory = None if self._memory is None else f"{self._memory}-{tag}"
            self._directories[spec.path] = RunDirectory(spec, self._holder, memory)
        self._directories[spec.path].spec = spec
        return self._directories[spec.path]


def _storage_of(path: str) -> str:
    """A URL's bucket, or nothing for this node's file systems."""
    return "/".join(path.split("/")[:3]) if is_url(path) else ""
