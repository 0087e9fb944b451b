"""The process that a local Ray lives under, so that Ray ends with its driver however that dies.

The supervisor leads a session of its own, which a Ctrl-C at the terminal does not reach. It forks a
child to start Ray and never imports Ray itself, so nothing in Ray can block the clean-up.

systemd and Slurm send SIGTERM to every process at once. Ray must outlast the save that follows, so
the supervisor blocks that signal, and Ray's servers inherit the mask.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

STOP = signal.SIGUSR1
_POLL_SECONDS = 0.1
_SWEEP_SECONDS = 10.0
_PR_SET_CHILD_SUBREAPER = 36


def supervise(serve: Callable[[], None], driver: int, folder: Path) -> None:
    """Run `serve` in a child until it ends, `driver` dies or `STOP` comes; then end everything."""
    if sys.platform == "linux":  # adopt orphans: a container's first process may never reap them
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    child = os.fork()
    if child == 0:
        try:
            serve()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    signals: list[int] = []
    for number in (STOP, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    while not signals and os.getppid() == driver and child not in _reap():
        time.sleep(_POLL_SECONDS)
    sweep(os.getpid(), folder)
    _reap()


def sweep(session: int, folder: Path) -> None:
    """Kill every other process of `session`, wait until they are gone, and remove `folder`."""
    deadline = time.monotonic() + _SWEEP_SECONDS
    while (members := list(_members(session))) and time.monotonic() < deadline:
        for pid in members:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


def _members(session: int) -> Iterator[int]:
    for pid in _running():
        with suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == session:
                yield pid


def _running() -> Iterator[int]:
    """The ids of this machine's processes, without those that only wait to be reaped."""
    if sys.platform == "linux":
        for name in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, IndexError):
                if Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z":
                    yield int(name)
    else:
        table = subprocess.check_output(["ps", "-A", "-o", "pid=,stat="], text=True)
        for pid, state in map(str.split, table.splitlines()):
            if not state.startswith("Z"):
                yield int(pid)


def _reap() -> list[int]:
    ended = []
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.append(pid)
    return ended
