"""A private Ray on loopback.

Left alone, Ray listens on every interface, asks cloud metadata servers where it runs, writes a
token into HOME, and leaves processes behind when its driver is killed. So its nodes start in
another process, under a supervisor (`ray_supervisor.py`), with their own environment, token and
temporary folder, and the driver joins them by address. Ray is imported late, so that both
processes can import it at once.
"""

import atexit
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from cluster.core import ray_internals
from cluster.core.errors import UnavailableError
from cluster.job import ray_supervisor

_START_SECONDS = 180.0
_MORE_TRIES = 2
_STOP_SECONDS = 15.0
# Ray's sockets lie about 70 bytes below its folder, and a socket's path is limited to 103.
_LONGEST_TEMP_ROOT = 16
_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, "stay on loopback" everywhere
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # a head reports once even with statistics off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_NODE_DEFAULTS = {
    # At Ray's usual niceness of 15, any other busy program on a laptop would starve the job.
    "RAY_worker_niceness": "0",
    # With Ray's one for each CPU, the system actor would start alone after the workers.
    "RAY_worker_maximum_startup_concurrency": str((os.cpu_count() or 1) + 1),
}
# These would tie the new Ray to another one.
_NOT_INHERITED = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_REDIS_ADDRESS")
_SUPERVISOR = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from cluster.job.local_ray import _supervisor_main; _supervisor_main(*sys.argv[2:])"
)


class LocalRay:
    """A Ray head on loopback that ends with `stop`, or with this process.

    `node` takes Ray's node options, such as `num_cpus` and `resources`. `python` and `env` are
    the nodes' interpreter and extra variables.
    """

    def __init__(
        self,
        *,
        job_server: bool = False,
        python: str = sys.executable,
        env: Mapping[str, str] | None = None,
        **node: Any,
    ) -> None:
        root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
        if len(os.fsencode(root)) > _LONGEST_TEMP_ROOT:
            root = "/tmp"
        os.makedirs(root, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="podslice-", dir=root)).absolute()
        self.token = secrets.token_hex(32)
        self._owner = os.getpid()
        self._head: dict[str, Any] | None = None
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_START_SECONDS)
        self._replies = self._socket.makefile("r")
        inherited = {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
        # The log is unlinked, so it can still be read once the supervisor has removed the folder.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [json.dumps([*map(str, sys.path)]), self._owner, theirs.fileno(), self.folder]
        with theirs:
            self._supervisor = subprocess.Popen(
                [python, "-P", "-c", _SUPERVISOR, *map(str, arguments)],
                env={
                    **_NODE_DEFAULTS,
                    **inherited,
                    **_SETTINGS,
                    "RAY_AUTH_TOKEN": self.token,
                    **(env or {}),
                },
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(self.stop)
        self._send(add={"include_dashboard": job_server, **node})

    @property
    def address(self) -> str:
        """Where drivers join. Waits until the head is up."""
        return str(self._wait_for_head()["address"])

    @property
    def job_server(self) -> str:
        """The job server's URL, for a head that was asked to have one."""
        return f"http://{self._wait_for_head()['job_server']}"

    @property
    def env(self) -> dict[str, str]:
        """The variables with which another process joins this Ray."""
        return {**_SETTINGS, "RAY_AUTH_TOKEN": self.token, "RAY_ADDRESS": self.address}

    def add_node(self, *, env: Mapping[str, str] | None = None, **node: Any) -> str:
        """Start one more node on this machine, with these extra variables, and return its id."""
        self._wait_for_head()
        self._send(add=node, env=dict(env or {}))
        return str(self._receive()["node"])

    def kill_node(self, node: str) -> None:
        """End a node without warning, as a power cut would."""
        self._send(kill=node)
        self._receive()

    def stop(self) -> None:
        """End every process of this Ray and remove its folder. A repeat does nothing."""
        if os.getpid() != self._owner or self._supervisor.returncode is not None:
            return
        self._supervisor.send_signal(ray_supervisor.STOP)
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(_STOP_SECONDS)
        if self._supervisor.returncode != 0:  # the supervisor died before it could clean up
            ray_supervisor.sweep(self._supervisor.pid, self.folder)
            self._supervisor.wait()
        for resource in (self._replies, self._socket, self._log):
            resource.close()
        atexit.unregister(self.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _wait_for_head(self) -> dict[str, Any]:
        if self._head is None:
            self._head = self._receive()
        return self._head

    def _send(self, **request: Any) -> None:
        with suppress(ConnectionError):  # `_receive` says why
            self._socket.sendall(json.dumps(request).encode() + b"\n")

    def _receive(self) -> dict[str, Any]:
        cause = "it stopped"
        try:
            if line := self._replies.readline():
                return dict(json.loads(line))
        except TimeoutError:
            cause = f"it did not answer in {_START_SECONDS:.0f} s"
        except ConnectionError:
            pass
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-5:]
        raise UnavailableError("\n".join([f"cannot start a local Ray: {cause}", *last_words]))


def _supervisor_main(driver: str, channel: str, folder: str) -> None:
    requests = socket.socket(fileno=int(channel))
    ray_supervisor.supervise(lambda: _serve(requests, Path(folder)), int(driver), Path(folder))


def _serve(channel: socket.socket, folder: Path) -> None:
    """Start and kill nodes as the driver asks. The first is the head."""
    nodes: dict[str, Any] = {}
    for request in map(json.loads, channel.makefile("r")):
        reply = {}
        if "kill" in request:
            ray_internals.kill_node(nodes.pop(request["kill"]))
        else:
            # Ray works out a node's accelerators in the process that starts it.
            with ray_internals.environment(request.get("env", {})):
                node = _start_patiently(folder, next(iter(nodes.values()), None), request["add"])
            nodes[node.node_id] = node
            reply = {"node": node.node_id, "address": node.address, "job_server": node.webui_url}
        channel.sendall(json.dumps(reply).encode() + b"\n")


def _start_patiently(folder: Path, head: Any, options: dict[str, Any]) -> Any:
    """Ray gives a further node a fixed time to start, which a busy machine can miss."""
    for _ in range(0 if head is None else _MORE_TRIES):
        with suppress(Exception):  # the last try says why
            return ray_internals.start_node(folder, head, options)
    return ray_internals.start_node(folder, head, options)
