"""Tells the user's code from podslice's own, so that messages point at the user's lines."""

import contextlib
import os
import sys
from types import FrameType

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_OWN_FOLDERS = tuple(os.path.join(_ROOT, package, "") for package in ("cluster", "actors"))


def is_own(filename: str) -> bool:
    # contextlib wraps some of our methods.
    return filename.startswith(_OWN_FOLDERS) or filename == contextlib.__file__


def user_line() -> str:
    """`file:line` of the innermost frame that is not podslice's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_own(frame.f_code.co_filename):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
