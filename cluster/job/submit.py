"""Running a launch file through Ray's job server."""

import asyncio
import json
import logging
import os
import secrets
import shlex
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, TextIO

from cluster.config import JobConfig, naming
from cluster.config.references import Reference
from cluster.core import ray_internals
from cluster.core.errors import InvalidArgumentError, UnavailableError
from cluster.job import submit_files
from cluster.job.connection import TOKEN_CURE
from cluster.record import provenance

_MOST_BYTES = 450 * 2**20  # Ray refuses a package of 512 MiB
_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 60.0
_ENTRY = "_podslice_entry"
_PACKAGE_KEYS = ("pip", "uv", "conda")


@dataclass(frozen=True, slots=True)
class JobEnding:
    exit_status: int
    summary: str


class SubmittedJob:
    def __init__(self, client: Any, url: str, id: str) -> None:
        self.url = url
        self.id = id
        self._client = client
        self._shown = 0
        self._showing = threading.Lock()

    def follow(self, output: TextIO) -> JobEnding:
        """Copy the job's log to `output` until the job ends."""
        ended = threading.Event()
        # A daemon thread, so that Ctrl-C never waits for the network.
        threading.Thread(target=self._stream, args=(output, ended), daemon=True).start()
        try:
            info = self._wait()
        finally:
            with self._showing:
                ended.set()
        # The stream can lag or drop its last lines, so the whole log has the last word.
        if info.driver_agent_http_address is not None:
            with _talking_to(self.url):
                log = self._client.get_job_logs(self.id)
            self._show(log, 0, output)
        return _outcome(info)

    def _wait(self) -> Any:
        answered = time.monotonic()
        while True:
            try:
                with _talking_to(self.url):
                    info = self._client.get_job_info(self.id)
                if info.status.is_terminal():
                    return info
                answered = time.monotonic()
            except UnavailableError:
                if time.monotonic() - answered > _PATIENCE_SECONDS:
                    raise
            time.sleep(_POLL_SECONDS)

    def _stream(self, output: TextIO, ended: threading.Event) -> None:
        async def copy() -> None:
            position = 0
            async for text in self._client.tail_job_logs(self.id):
                with self._showing:
                    if not ended.is_set():
                        self._show(text, position, output)
                position += len(text)

        while not ended.is_set():
            # Whatever breaks a stream, the next starts from the top and `follow` reads the rest.
            with suppress(Exception):
                asyncio.run(copy())
            ended.wait(4 * _POLL_SECONDS)

    def _show(self, text: str, position: int, output: TextIO) -> None:
        """Write what is new in `text`, which starts at `position` of the log."""
        output.write(text[self._shown - position :])
        output.flush()
        self._shown = max(self._shown, position + len(text))


def submit_job(
    config: JobConfig, file: Path, overrides: Sequence[str], address: str
) -> SubmittedJob:
    """Ship the launch file's folder and podslice, and start `podslice run` on the cluster."""
    url = _url(address)
    files = _files_to_ship(config, file)
    command = ["python", "-m", _ENTRY, "run", "--", file.name, *overrides, *_name(config, file)]
    id = f"{config.job_name[:40]}-{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory(prefix="podslice-code-") as scratch:
        staging = Path(scratch)
        runtime_env: dict[str, Any] = {
            **_users_packages(config),
            "working_dir": submit_files.pack(config.folder, files, staging),
            "py_modules": [*submit_files.stage_podslice(staging), _stage_entry(staging)],
        }
        if commit := provenance.commit_of(config.folder):
            runtime_env["env_vars"] = {provenance.COMMIT_VARIABLE: commit}
        with _talking_to(url), ray_internals.quiet():
            client = ray_internals.job_client(url)
            client.submit_job(
                entrypoint=shlex.join(command), submission_id=id, runtime_env=runtime_env
            )
    return SubmittedJob(client, url, id)


def _name(config: JobConfig, file: Path) -> list[str]:
    """The override that names the job on the cluster, where its folder is called otherwise.

    A folder's name tells projects apart. A stem such as train.yaml's does not.
    """
    if config.is_named or file.stem in naming.GENERIC_STEMS:
        return [f"name={config.name}"]
    directory = config.checkpoints.directory if config.checkpoints else None
    if directory and not directory.startswith("${") and naming.is_relative(directory):
        raise InvalidArgumentError(f"{file}: {naming.needs_name(directory, config.name)}")
    return []


def _url(address: str) -> str:
    url = address if "://" in address else f"http://{address}"
    if not url.startswith(("http://", "https://")) or address in ("auto", "local"):
        raise InvalidArgumentError(
            f"{address!r} is not a job server's URL. Give one such as http://127.0.0.1:8265."
        )
    return url.rstrip("/")


def _files_to_ship(config: JobConfig, file: Path) -> dict[Path, int]:
    folder = config.folder
    excludes = list(config.runtime_env.get("excludes") or [])
    if config.checkpoints is not None:  # the job looks for its checkpoints elsewhere
        directory = Path(
            os.path.normpath(folder / os.path.expanduser(config.checkpoints.directory))
        )
        if directory.is_relative_to(folder):
            inside = submit_files.exact_pattern(directory.relative_to(folder)).removesuffix("/.")
            excludes += [f"{inside}/{name}" for name in submit_files.CHECKPOINT_FILES]
            if (directory / "checkpoint").is_file():
                logging.getLogger("podslice").warning(
                    "The checkpoints in %s stay here: the job will not resume from them.", directory
                )
    files = submit_files.list_files(folder, excludes, _MOST_BYTES)
    files[Path(file.name)] = (folder / file.name).stat().st_size
    for text in filter(None, [config.program, *config.custom_devices.values()]):
        _check_shipped(Reference.parse(text), folder, files)
    return files


def _check_shipped(code: Reference, folder: Path, files: dict[Path, int]) -> None:
    if code.source.startswith(("/", "~")):
        return  # a path on the cluster's hosts
    stem = code.source.replace(".", "/")
    for source in [code.source] if code.is_file else [f"{stem}.py", f"{stem}/__init__.py"]:
        path = Path(os.path.normpath(source))
        if path in files or not (folder / path).is_file():
            continue
        if path.parts[0] == os.pardir:
            raise InvalidArgumentError(
                f"{source} would not reach the cluster: only {folder} is shipped. "
                "Move the launch file up to a folder that holds the code."
            )
        raise InvalidArgumentError(
            f"{folder / path} would not reach the cluster. Ray leaves out what .gitignore, "
            ".rayignore or runtime_env.excludes lists, and .git, .venv and venv. "
            "Take it off that list, or move it."
        )


def _users_packages(config: JobConfig) -> dict[str, Any]:
    """The driver runs among the same packages as the workers."""
    packages = {key: config.runtime_env[key] for key in _PACKAGE_KEYS if key in config.runtime_env}
    for key, value in packages.items():
        if isinstance(value, str) and (file := config.folder / os.path.expanduser(value)).is_file():
            packages[key] = str(file)
    return packages


def _stage_entry(staging: Path) -> str:
    from packaging.requirements import Requirement

    entry = staging / _ENTRY
    entry.mkdir()
    shutil.copyfile(Path(__file__).with_name("submit_entry.py"), entry / "__main__.py")
    needed = [
        str(requirement)
        for requirement in map(Requirement, metadata.requires("podslice") or [])
        if requirement.name != "ray" and requirement.marker is None  # a marker means an extra
    ]
    (entry / "requirements.json").write_text(json.dumps(needed))
    return str(entry)


def _outcome(info: Any) -> JobEnding:
    if info.status == "SUCCEEDED":
        return JobEnding(0, "succeeded")
    if info.status == "STOPPED":
        return JobEnding(1, "was stopped")
    if not (code := info.driver_exit_code):
        return JobEnding(1, f"failed: {_last_lines(info.message)}")
    if code < 0:
        return JobEnding(128 - code, f"was killed by signal {-code}")
    return JobEnding(code, f"failed with exit status {code}")


def _last_lines(text: object) -> str:
    return "\n".join(str(text).strip().splitlines()[-5:])


@contextmanager
def _talking_to(url: str) -> Iterator[None]:
    import requests
    from ray.exceptions import AuthenticationError

    try:
        try:
            yield
        except AuthenticationError:
            # Ray misses a token before it calls anyone, but a wrong address matters more.
            requests.get(f"{url}/api/version", timeout=5)
            raise
    except AuthenticationError:
        raise UnavailableError(
            f"cannot use the job server at {url}: its token is missing or wrong. {TOKEN_CURE}"
        ) from None
    except (OSError, KeyError):  # a KeyError: something answered, but not as Ray does
        raise UnavailableError(
            f"no Ray job server answers at {url}. Check that the head is running, and that this "
            "is its dashboard's address, whose port is usually 8265."
        ) from None
    except RuntimeError as error:
        raise UnavailableError(f"the job server at {url} said: {_last_lines(error)}") from None
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"Ray refuses this job: {_last_lines(error)}") from None
