"""Looks at, and stops, a program that runs on another thread."""

import ctypes
import sys
import traceback
from types import FrameType

from cluster.core.callers import is_in, is_own

# Code that holds locks or files, where an exception out of nowhere could do harm.
_DELICATE = (
    "cluster.runtime",
    "cluster.checkpoint",
    "cluster.comm",
    "cluster.storage",
    "ray",
    "threading",
    "logging",
    "importlib",
)


class Interrupted(BaseException):
    """Another host failed. Like KeyboardInterrupt, it passes through `except Exception`."""


def frames_of(thread: int | None) -> list[FrameType]:
    """From the user's function inwards. Empty if the thread is not in it."""
    frame = None if thread is None else sys._current_frames().get(thread)
    frames = []
    while frame is not None and not (frame.f_code.co_name == "_call_user" and is_own(frame)):
        frames.append(frame)
        frame = frame.f_back
    while frames and (frame is None or is_own(frames[-1])):
        frames.pop()
    return frames[::-1]


def stack_of(thread: int | None) -> str:
    frames = frames_of(thread)
    while frames and (is_own(frames[-1]) or is_in(frames[-1], "threading", "concurrent.futures")):
        frames.pop()
    stack = traceback.StackSummary.extract((frame, frame.f_lineno or 0) for frame in frames)
    return "".join(stack.format()) or "  not in the user's function\n"


def interrupt(thread: int) -> None:
    """Raise `Interrupted` there, if it is now in the user's code.

    A call into C, such as a long sleep, finishes first.
    """
    frames = frames_of(thread)
    if frames and not any(is_in(frame, *_DELICATE) for frame in frames):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread), ctypes.py_object(Interrupted)
        )
