"""Looks at, and stops, a program that runs on another thread."""

import ctypes
import sys
import traceback

from cluster.core.callers import is_own

# Code that holds locks or files, where an exception out of nowhere could do harm.
_DELICATE = (
    "/cluster/runtime/",
    "/cluster/checkpoint/",
    "/ray/",
    "/threading.py",
    "/logging/",
    "<frozen importlib",
)


class Interrupted(BaseException):
    """Another host failed. Like KeyboardInterrupt, it passes through `except Exception`."""


def _frames(thread: int) -> list[traceback.FrameSummary]:
    """From the user's function inwards."""
    innermost = sys._current_frames().get(thread)
    frames = list(traceback.extract_stack(innermost)) if innermost else []
    entries = [i for i, f in enumerate(frames) if is_own(f.filename) and f.name == "_call_user"]
    inner = frames[entries[-1] + 1 :] if entries else []
    while inner and is_own(inner[0].filename):
        inner.pop(0)
    return inner


def stack_of(thread: int | None) -> str:
    frames = [] if thread is None else _frames(thread)
    while frames and (is_own(frames[-1].filename) or frames[-1].filename.endswith("threading.py")):
        frames.pop()
    return "".join(traceback.format_list(frames)) or "  not in the user's function\n"


def interrupt(thread: int) -> None:
    """Raise `Interrupted` there, if it is now in the user's code.

    A call into C, such as a long sleep, finishes first.
    """
    frames = _frames(thread)
    if frames and not any(part in frame.filename for frame in frames for part in _DELICATE):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread), ctypes.py_object(Interrupted)
        )
