"""What a worker's process does before it is one: its imports, and taking another's place."""

import importlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from cluster.core.errors import UnavailableError

# Importing these starts no backend, and reads no setting that a program would make first.
_SAFE_PACKAGES = {"actors", "cluster", "numpy", "ml_dtypes", "jax", "jaxlib"}
_SAFE_PACKAGES |= {"flax", "optax", "chex", "equinox", "einops", "fsspec", "gcsfs", "s3fs"}
# What Ray sets for an actor that holds accelerators or CPUs.
_DEVICE_VARIABLES = re.compile("VISIBLE_(DEVICES|CHIPS|CORES)$|^TPU_|^OMP_NUM_THREADS$")
_LOWEST_PRIORITY = 19
_EXIT_SECONDS = 60.0


class Process(NamedTuple):
    pid: int
    born: float  # which tells it from a later process of that number


def this_process() -> Process:
    return Process(os.getpid(), psutil.Process().create_time())


def device_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _DEVICE_VARIABLES.search(name)}


def use_devices(variables: Mapping[str, str]) -> None:
    """Before any backend has started."""
    set_variables({**dict.fromkeys(device_variables()), **variables})


def set_variables(variables: Mapping[str, str | None]) -> None:
    """None unsets one. libtpu reads them when the backend starts, not when JAX is imported."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def end(processes: Iterable[Process]) -> None:
    """The job's earlier workers on this node. One that is frozen still holds its devices."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for pid, born in processes:
        with suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(pid)).create_time() != born:
                continue
            process.kill()
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                if time.monotonic() > deadline:
                    raise UnavailableError(
                        f"an earlier worker, process {pid}, does not end, and holds its devices: "
                        "restart its node"
                    )
                time.sleep(0.005)


def safe_modules() -> list[str]:
    """Those of this process that a standby may import too."""
    return [name for name in list(sys.modules) if name.partition(".")[0] in _SAFE_PACKAGES]


class Warming:
    """Imports on a thread of the lowest priority. The process's other threads keep theirs."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._lock, self._is_over = threading.Lock(), False

    def run(self, find_modules: Callable[[], Sequence[str]]) -> None:
        with self._lock:
            if self._is_over:
                return
            self._thread = threading.Thread(target=self._import, args=(find_modules,), daemon=True)
            self._thread.start()
        self._thread.join()

    def stop(self, patience: float) -> bool:
        """False if an import goes on at low priority, where it could hold up the program's own."""
        with self._lock:
            self._is_over = True
        if self._thread is not None:
            self._thread.join(patience)
        return self._thread is None or not self._thread.is_alive()

    def _import(self, find_modules: Callable[[], Sequence[str]]) -> None:
        if sys.platform == "linux":  # elsewhere a priority is the whole process's
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        tried: set[str] = set()
        # Again, for what the worker has imported meanwhile.
        while not self._is_over and (names := [n for n in find_modules() if n not in tried]):
            tried.update(names)
            for name in names:
                if not self._is_over and name not in sys.modules:
                    with suppress(Exception):  # the worker's own import will say why
                        importlib.import_module(name)
