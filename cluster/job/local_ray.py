"""A private Ray on loopback, and every use that podslice makes of Ray's internals.

Left alone, Ray listens on every interface, asks cloud metadata servers where it runs, writes a
token into HOME, and leaves processes behind when its driver is killed. So its nodes start in
another process, under a keeper (`ray_keeper.py`), with their own environment, token and temporary
folder, and the driver joins them by address. Ray is imported late, so that both processes can
import it at once.
"""

import atexit
import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from cluster.core.errors import UnavailableError
from cluster.job import ray_keeper

_START_SECONDS = 180.0
_MORE_TRIES = 2
_STOP_SECONDS = 15.0
_CONNECT_SECONDS = 5.0
_ANSWER_SECONDS = 300.0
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
_KEEPER = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from cluster.job.local_ray import _keeper_main; _keeper_main(*sys.argv[2:])"
)
# Only Ray's servers are to be deaf to SIGTERM, not the programs in its workers.
_WORKER = """if __name__ == "__main__":
    import runpy, signal

    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__")
"""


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
        # The log is unlinked, so it can still be read once the keeper has removed the folder.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [json.dumps([*map(str, sys.path)]), self._owner, theirs.fileno(), self.folder]
        with theirs:
            self._keeper = subprocess.Popen(
                [python, "-P", "-c", _KEEPER, *map(str, arguments)],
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
        if os.getpid() != self._owner or self._keeper.returncode is not None:
            return
        self._keeper.send_signal(ray_keeper.STOP)
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_STOP_SECONDS)
        if self._keeper.returncode != 0:  # the keeper died before it could clean up
            ray_keeper.sweep(self._keeper.pid, self.folder)
            self._keeper.wait()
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


def _keeper_main(driver: str, channel: str, folder: str) -> None:
    requests = socket.socket(fileno=int(channel))
    ray_keeper.keep(lambda: _serve(requests, Path(folder)), int(driver), Path(folder))


def _serve(channel: socket.socket, folder: Path) -> None:
    """Start and kill nodes as the driver asks. The first is the head."""
    nodes: dict[str, Any] = {}
    (folder / "default_worker.py").write_text(_WORKER)
    for request in map(json.loads, channel.makefile("r")):
        reply = {}
        if "kill" in request:
            nodes.pop(request["kill"]).kill_all_processes(check_alive=False, wait=True)
        else:
            # Ray works out a node's accelerators in the process that starts it.
            with _environment(request.get("env", {})):
                node = _start_patiently(folder, next(iter(nodes.values()), None), request["add"])
            nodes[node.node_id] = node
            reply = {"node": node.node_id, "address": node.address, "job_server": node.webui_url}
        channel.sendall(json.dumps(reply).encode() + b"\n")


def _start_patiently(folder: Path, head: Any, options: dict[str, Any]) -> Any:
    """Ray gives a further node a fixed time to start, which a busy machine can miss."""
    for _ in range(0 if head is None else _MORE_TRIES):
        with suppress(Exception):  # the last try says why
            return _start_node(folder, head, options)
    return _start_node(folder, head, options)


def _start_node(folder: Path, head: Any, options: dict[str, Any]) -> Any:
    from ray._private import utils
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class PrivateNode(Node):
        def start_api_server(self, **arguments: Any) -> None:
            # This is the process that asks metadata servers. Only a job server needs it, and
            # only this file in its HOME keeps it from asking.
            if arguments["include_dashboard"]:
                # Jobs look here for their head, and otherwise join any Ray on this machine.
                (folder / "ray_current_cluster").write_text(self.gcs_address)
                (folder / "ray_bootstrap_config.yaml").write_text("{}")
                with _environment({"HOME": str(folder)}):
                    super().start_api_server(**arguments)

    defaults: dict[str, Any] = {
        "temp_dir": str(folder),  # also keeps the address from where other drivers look
        "worker_path": str(folder / "default_worker.py"),
        "no_monitor": True,  # the autoscaler
        "min_worker_port": 0,  # with a range, the raylet tries each port on every interface
        "max_worker_port": 0,
        "node_manager_port": 0,
        "dashboard_agent_listen_port": 0,
    }
    if head is not None:
        defaults |= {"gcs_address": head.gcs_address, "include_log_monitor": False}
    elif options["include_dashboard"]:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            defaults["dashboard_port"] = unused.getsockname()[1]
    with ExitStack() as stack:
        if not (options.get("include_dashboard") or (head is not None and head.webui_url)):
            # Told that the dashboard's packages are missing, a node's agent loads no metrics.
            stack.enter_context(_setting(utils, "get_dashboard_dependency_error", ImportError))
            if head is None:
                defaults["_system_config"] = {"enable_metrics_collection": False}
        parameters = RayParams(**defaults | options)
        return PrivateNode(parameters, head=head is None, shutdown_at_exit=False)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def using_token(token: str | None = None) -> Iterator[None]:
    """Make this process show `token`, or else the user's own, with no lasting trace of either."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    loader = AuthenticationTokenLoader.instance()
    loader.reset_cache()
    try:
        if token is not None:
            with _environment({"RAY_AUTH_TOKEN": token}):
                loader.has_token(ignore_auth_mode=True)  # Ray keeps what it reads here
        yield
    finally:
        loader.reset_cache()


def join(address: str, *, on_loopback: bool, runtime_env: dict[str, Any] | None = None) -> None:
    """`ray.init`, quietly, leaving this process's signal handler and log level as they were."""
    import ray
    from ray._private import ray_constants

    with ExitStack() as stack:
        if on_loopback:  # or Ray swaps 127.0.0.1 for this machine's outward address
            stack.enter_context(_setting(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Under `uv run`, Ray would upload the current folder and build a new environment from it.
        stack.enter_context(_setting(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        handler = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is threading.main_thread() and handler is not None:
            stack.callback(signal.signal, signal.SIGTERM, handler)
        stack.enter_context(quiet())
        ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back Ray's progress messages."""
    logger = logging.getLogger("ray")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def draining_nodes() -> set[str]:
    """The ids of the nodes that have been told that they will go."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def free_resources() -> dict[str, Mapping[str, float]]:
    """What is free on each node, by its id. It may be a moment old."""
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())


def stored_bytes() -> int:
    """What the object stores of all nodes hold."""
    from ray._private import internal_api, worker

    node: Any = worker.global_worker.node
    reply = internal_api.get_memory_info_reply(None, node.node_ip_address, node.node_manager_port)
    return int(reply.store_stats.object_store_bytes_used)


def head_address_file() -> Path:
    """Where `ray start` records the address of this machine's head."""
    from ray._common.utils import get_ray_address_file

    return Path(get_ray_address_file(None))


def started_by_this_process() -> bool:
    """Whether the initialized Ray is one that `ray.init` started here, not one that it joined."""
    from ray._private import worker

    node: Any = worker._global_node
    return node is not None and bool(node.is_head())


def visit_shipped(folder: Path, excludes: list[str], visit: Callable[[Path], None]) -> None:
    """Call `visit` on every path that Ray's rules and `excludes` leave in a working directory."""
    from ray._private import ray_constants
    from ray._private.runtime_env import packaging

    patterns = [*ray_constants.get_runtime_env_default_excludes(), *excludes]
    use_gitignore = os.environ.get(ray_constants.RAY_RUNTIME_ENV_IGNORE_GITIGNORE) != "1"
    silent = logging.Logger("silent", logging.CRITICAL)
    excluded = packaging._get_excludes(folder, patterns)
    packaging._dir_travel(folder, [excluded], visit, use_gitignore, silent)


def job_client(url: str) -> Any:
    """Ray's job client, with deadlines, and for `url` even if the environment names another."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            answer = _CONNECT_SECONDS * 3 if endpoint == "/api/version" else _ANSWER_SECONDS
            connect = _ANSWER_SECONDS if method == "PUT" else _CONNECT_SECONDS  # covers sending too
            return super()._do_request(method, endpoint, timeout=(connect, answer), **options)

    for module in ("dashboard_sdk", "job.sdk"):  # these two set their own log level
        logging.getLogger(f"ray.dashboard.modules.{module}").setLevel(logging.ERROR)
    with _environment({"RAY_API_SERVER_ADDRESS": url}):
        return Client(url)
