"""Every use that podslice makes of Ray's private modules, variables and folder names.

They hold for the one minor version that pyproject.toml allows. Ray is imported inside the
functions, so the layers that run without it can still ask about a path.
"""

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # which the job server sets for a driver
PACKAGE_PREFIX = "_ray_pkg_"  # of the folder that Ray unpacks a job's code into
LOGS_PATTERN = "session_2*/logs"  # below Ray's temporary folder
LOG_MARKERS = rb":(?:actor_name|task_name|job_id):"  # lines that a worker prints for Ray's own use
_CODE_COPY = re.compile(r".*/runtime_resources/(?:working_dir|py_modules)_files/[^/]+/?(.*)", re.S)
_DEATH_NOTICE = "A worker died or was killed while executing a task"
_CONNECT_SECONDS = 5.0
_ANSWER_SECONDS = 300.0
_CHIPS_SECONDS = 60.0
# Only Ray's servers are to be deaf to SIGTERM, not the programs in its workers.
_WORKER = """if __name__ == "__main__":
    import runpy, signal

    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__")
"""


def inside_code_copy(path: str) -> str | None:
    """The part of `path` below Ray's copy of a job's code, or None if it lies elsewhere.

    That copy's name changes with every edit, and Ray deletes it later.
    """
    found = _CODE_COPY.fullmatch(path)
    return found[1] if found else None


def logs_folder(node: Mapping[str, Any]) -> Path:
    """Of a node as `ray.nodes` describes it."""
    return Path(node["ObjectStoreSocketName"]).parent.parent / "logs"


def wait_for_tpu_chips() -> None:
    """Ray frees a dead worker's chips before the kernel does, and libtpu tries them only once."""
    from ray._private.accelerators import tpu

    tpu.wait_for_tpu_vfio_ready(_CHIPS_SECONDS)


def start_node(folder: Path, head: Any, options: dict[str, Any]) -> Any:
    """A node that stays on loopback and keeps its files in `folder`. With no `head`, it is one."""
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
                with environment({"HOME": str(folder)}):
                    super().start_api_server(**arguments)

    if head is None:
        (folder / "default_worker.py").write_text(_WORKER)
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


def kill_node(node: Any) -> None:
    node.kill_all_processes(check_alive=False, wait=True)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for a call that Ray lets be configured in no other way."""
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
            with environment({"RAY_AUTH_TOKEN": token}):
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
def without_death_notices() -> Iterator[None]:
    """Ray prints a page of guesses on stdout when a worker dies. podslice tells of that itself."""
    from ray._private import worker

    def print_others(data: Any, *rest: Any, **options: Any) -> None:
        if not (data["pid"] == "raylet" and str(data["lines"][0]).startswith(_DEATH_NOTICE)):
            print_all(data, *rest, **options)

    print_all = worker.print_to_stdstream
    with _setting(worker, "print_to_stdstream", print_others):
        yield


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
    with environment({"RAY_API_SERVER_ADDRESS": url}):
        return Client(url)
