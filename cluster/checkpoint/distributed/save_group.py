"""The processes that save together, as one of them sees them."""

import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from cluster.checkpoint.directory.lease import Holder
from cluster.checkpoint.directory.owner import Owner
from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.distributed.committer import GRACE_SECONDS, Committer
from cluster.checkpoint.distributed.disks import Disks, TimedDisks
from cluster.checkpoint.distributed.observer import Observer
from cluster.checkpoint.distributed.restoring import Load, Options
from cluster.checkpoint.distributed.saver import Saver
from cluster.checkpoint.distributed.snapshot import Snapshot
from cluster.checkpoint.leaves.handler import LeafHandler
from cluster.checkpoint.leaves.registry import Handlers
from cluster.comm.group import Group, Solo
from cluster.comm.runtimes import GROUPS, find_runtime
from cluster.core.deadlines import unless_stalled, within
from cluster.core.errors import DeadlineExceededError, InvalidArgumentError
from cluster.storage.paths import PathLike, as_path

_STORAGE_SECONDS = 1800.0
_SILENCE_SECONDS = 600.0


class SaveGroup(ABC):
    """Its methods are for the program's thread, but for `commit`."""

    rank: int
    size: int
    timeout: float  # for a write, and for storage that is away
    timeout_setting = "`timeout`"
    noun = "rank"
    devices_each: int | None = None
    slices = 1  # ranks are numbered slice by slice
    owner = Owner()
    disks = Disks()
    own_handlers: Sequence[LeafHandler] = ()

    @property
    @abstractmethod
    def saver(self) -> Saver: ...

    @abstractmethod
    def commit(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the `Committer`, wherever it is."""

    @abstractmethod
    def for_call(self) -> Group:
        """The collectives of a call that is made on the program's thread."""

    @abstractmethod
    def for_save(self) -> Group:
        """The collectives of the next save, which a thread of its own will make."""

    @abstractmethod
    def join_save(self, group: Group, signature: str, snapshot: Snapshot) -> None:
        """What the ranks do together between the snapshot and the start of the save thread."""

    @abstractmethod
    def release(self, spec: DirectorySpec) -> None:
        """This group has no more saves for that directory."""

    def skip_call(self, error: BaseException) -> None:  # noqa: B027
        """This rank has raised `error` in a call, before the first collective."""

    def handlers(self) -> Handlers:
        return Handlers(self.rank, self.size, self.own_handlers)

    def path_to_save(self, path: PathLike) -> str:
        return as_path(path)

    def path_to_restore(self, path: PathLike) -> str:
        return as_path(path)

    def directory_of(self, prefix: str) -> DirectorySpec | None:
        """The group's own directory, if `prefix` is in it. A save there needs its lease."""
        return None

    def default_state(self) -> Mapping[str, Any]:
        """What is saved when no state is given."""
        return {}

    def restore_default(self, load: Load, options: Options) -> None:
        """A restore that was given no `like`."""
        raise InvalidArgumentError(
            "a restore needs `like`: a state of the same form, whose leaves give the shapes, "
            "dtypes and shardings. To read whole arrays by name, use checkpoint.open"
        )


class Standalone(SaveGroup):
    """This process alone, or the ranks of the distributed runtime that it has joined."""

    def __init__(self, name: str | None, timeout: float | None) -> None:
        self._runtime = runtime = find_runtime(name)
        self.rank, self.size = (runtime.rank, runtime.size) if runtime else (0, 1)
        self.timeout = timeout or _STORAGE_SECONDS
        self._silence = timeout or (runtime and runtime.timeout) or _SILENCE_SECONDS
        self._saver = Saver(Observer())
        self._committer = Committer(Holder.here(uuid.uuid4().hex, "another Checkpointer"))
        self._stalled: list[threading.Event] = []  # each is set once its call has ended after all
        self.disks = TimedDisks(self.rank, self.timeout)

    @property
    def saver(self) -> Saver:
        return self._saver

    def commit(self, method: str, *arguments: Any) -> Any:
        """No call follows one that has stalled until that ends: an abort could undo a commit."""
        ended = threading.Event()
        late = DeadlineExceededError(
            f"the checkpoints' storage did not answer rank {self.rank} within `timeout` "
            f"({self.timeout:g} s): check it, or allow longer"
        )

        def call() -> Any:
            try:
                return getattr(self._committer, method)(*arguments)
            finally:
                ended.set()

        if self._is_stalled():
            raise late
        try:
            return unless_stalled(self.timeout + GRACE_SECONDS, call, late)
        except DeadlineExceededError as error:
            if error is late:
                self._stalled.append(ended)
            raise

    def for_call(self) -> Group:
        return Solo() if self._runtime is None else self._runtime.group(self._silence)

    for_save = for_call

    def skip_call(self, error: BaseException) -> None:
        self.for_call().leave(error)

    def join_save(self, group: Group, signature: str, snapshot: Snapshot) -> None:
        if self._runtime is not None and (launch := self._runtime.launch_lockstep_check):
            # Every rank must be here first: else the check would meet a collective of the program.
            is_needed = any(each.spans_processes for each in snapshot.tensors.values())
            if group.broadcast(signature, all(group.gather(signature, is_needed))):
                snapshot.check_lockstep = partial(self._await_lockstep, signature, launch())

    def release(self, spec: DirectorySpec) -> None:
        self._saver.release()
        if not self._is_stalled():
            self._committer.close()

    def _is_stalled(self) -> bool:
        return not all(each.is_set() for each in self._stalled)

    def _await_lockstep(self, signature: str, check: Callable[[], None]) -> None:
        """Heartbeats go on meanwhile, so the group's own deadline would never come."""
        late = DeadlineExceededError(
            f"{signature} waited {self._silence:g} s for XLA on rank {self.rank}, so nothing was "
            "saved: every rank must run the same jitted steps, in the same order"
        )
        within(self._silence, check, late)


def as_save_group(group: Any, timeout: float | None = None) -> SaveGroup:
    """From the `group` and `timeout` that users give."""
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= 1e9):
        raise InvalidArgumentError(f"`timeout` is a positive number of seconds, not {timeout!r}")
    if group is None or isinstance(group, str):
        return Standalone(group, timeout)
    if not isinstance(found := getattr(group, "_save_group", None), SaveGroup):
        raise InvalidArgumentError(f"`group` is {GROUPS}, not {group!r}")
    if timeout is not None:
        raise InvalidArgumentError("in a job, the launch file's hang_timeout is the `timeout`")
    return found
