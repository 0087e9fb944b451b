"""A job's event stream, with the listeners that every job has: console, status, goodput, record."""

import atexit
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cluster.checkpoint.directory.owner import Owner
from cluster.comm.failure import TerminatedError, host_of
from cluster.config import JobConfig
from cluster.core.errors import Error
from cluster.job.announce import Announcer
from cluster.record import events, layout, provenance
from cluster.record.bus import EventBus
from cluster.record.goodput import Ledger
from cluster.record.outputs import Collector, OutputPlan
from cluster.record.placing import Placer, Places
from cluster.record.recorder import Recorder
from cluster.record.redaction import Redactor, hidden, leaves
from cluster.record.status import Status, StatusTracker
from cluster.runtime.host_config import HostConfig
from cluster.runtime.paths import Paths
from cluster.storage.files import is_url

_SECRET_SECTIONS = ("env", "runtime_env")
_PACKAGE_KEYS = ("pip", "uv", "conda", "excludes")  # whose words every traceback may have
_PLACING_SECONDS = 5.0


class Telemetry:
    """`by_command` is for `podslice run`, where every job gets a record."""

    def __init__(self, config: JobConfig, paths: Paths, by_command: bool = False) -> None:
        started, self._config = time.time(), config
        self.id = f"{config.job_name}-{uuid.uuid4().hex[:12]}"
        self.events, self.ledger = EventBus(), Ledger()
        self.status = Status(config.name, self.id, os.getpid())
        self._ending: events.Ending = "succeeded"
        self._has_fault = self._is_closed = False
        self._redact = Redactor(_secrets(config))
        self._places = Places(
            config.output and paths.for_writing(config.output),
            paths.for_writing(config.checkpoints.directory) if config.checkpoints else None,
            paths.for_writing(os.path.join("runs", config.name)) if by_command else None,
        )
        owner = HostConfig.of(config).owner
        self._shown = Owner(owner.program, self._redact.plain(owner.args), owner.may_change)
        self._placer = Placer(self._places, owner, self._shown)
        if by_command:
            self._placer.note_program()
        self._recorder: Recorder | None = None
        for listener in (self.ledger, StatusTracker(self.status), Announcer(), self._note):
            self.events.listen(listener)
        if self._places.usual is not None:
            self._recorder = Recorder(self._placer, self._describe, self._redact)
            self.events.listen(self._recorder)
        self.events.publish(events.JobStarted(time=started))
        atexit.register(self.close)

    def note_program(self) -> None:
        self._placer.note_program()

    def note_result(self, values: Sequence[Any]) -> None:
        self._ending = "succeeded"
        if self._recorder is not None:
            self.events.publish(events.Result(self._redact.plain(values)))

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.note_failure(error)
            raise

    def note_failure(self, error: BaseException) -> None:
        """The job ends so, unless a later program returns."""
        if isinstance(error, SystemExit) and error.code in (0, None):
            return
        is_stop = isinstance(error, KeyboardInterrupt | TerminatedError)
        is_stop |= isinstance(error, SystemExit) and error.code == 143
        self._ending = "stopped" if is_stop else "failed"
        if not self._has_fault:
            kind = "error" if host_of(error) is None else "program_error"
            self.events.publish(faulted("interrupt" if is_stop else kind, error))

    def plan_outputs(self, staging: str, is_one_node: bool) -> tuple[OutputPlan, Collector]:
        """For an attempt. `is_one_node` if all of its hosts share the driver's disks."""
        if self._recorder is not None:
            self._recorder.catch_up(_PLACING_SECONDS)
        files, collector = self._files(False), Collector(staging, self._files)
        if files is not None and is_one_node and not is_url(files):
            return OutputPlan(files, is_staged=False), collector
        if files is None and (places := self._places).directory and not places.output:
            files = os.path.join(places.directory, layout.IN_CHECKPOINTS, layout.FILES)
        return OutputPlan(staging, is_staged=True, earlier=files), collector

    def close(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            atexit.unregister(self.close)
            self.events.publish(events.JobEnded(self._ending))
            if self._recorder is not None:
                self._recorder.close()
                self.status.record = self._recorder.folder

    def _files(self, must_choose: bool) -> str | None:
        if self._recorder is None:
            return None
        if must_choose:
            self._recorder.wait_for_folder()
        return self._recorder.folder and os.path.join(self._recorder.folder, layout.FILES)

    def _note(self, event: events.Event) -> None:
        if isinstance(event, events.Faulted | events.Restarted | events.ProgramStarted):
            self._has_fault = isinstance(event, events.Faulted)
        self.status.record = self._recorder.folder if self._recorder else None

    def _describe(self) -> layout.JobInfo:
        config = self._config
        apart = {"args", "custom_devices", *_SECRET_SECTIONS}
        launch = config.model_dump(exclude=apart, exclude_none=True)
        launch["args"] = self._shown.args
        launch["custom_devices"] = {k: dict(each) for k, each in config.device_configs.items()}
        launch |= {section: hidden(getattr(config, section)) for section in _SECRET_SECTIONS}
        keys = JobConfig.model_fields
        return layout.JobInfo(
            events.printable(config.name),
            self._shown.program and events.printable(self._shown.program),
            self._shown.args,
            self._redact.plain({key: launch[key] for key in keys if launch.get(key, {}) != {}}),
            provenance.versions(),
            provenance.commit_of(config.folder),
        )


def faulted(kind: str, error: BaseException) -> events.Faulted:
    cause, _, details = str(error).partition("\n")
    if isinstance(error, KeyboardInterrupt):
        cause = "the driver was interrupted"
    elif kind == "program_error" or not isinstance(error, Error):
        cause = f"{type(error).__name__}: {cause}"
    details = "\n".join([details, *getattr(error, "__notes__", ())]).strip("\n")
    return events.Faulted(kind, cause, details, host_of(error))


def _secrets(config: JobConfig) -> set[str]:
    others = {key: each for key, each in config.runtime_env.items() if key not in _PACKAGE_KEYS}
    values = {*leaves(config.env), *leaves(others)}
    parts = {each for each in config._origin.variables.values() if any(each in v for v in values)}
    return (values | parts) - {config.name}
