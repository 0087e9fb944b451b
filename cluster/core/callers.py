"""Tells the user's code from podslice's own, so that messages point at the user's lines."""

import os
import sys
from types import FrameType

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_OWN_FOLDERS = tuple(os.path.join(_ROOT, package, "") for package in ("cluster", "actors"))


def is_own_file(filename: str) -> bool:
    return filename.startswith(_OWN_FOLDERS)


def is_in(frame: FrameType, *modules: str) -> bool:
    """Whether it runs one of these modules or packages. A path says nothing: Ray moves code."""
    name = f"{frame.f_globals.get('__name__')}."
    return any(name.startswith(f"{module}.") for module in modules)


def is_own(frame: FrameType) -> bool:
    # Ray may unpack `actors` far from `cluster`, and contextlib wraps some of our methods.
    return is_own_file(frame.f_code.co_filename) or is_in(frame, "actors", "contextlib")


def user_line() -> str:
    """`file:line` of the innermost frame that is not podslice's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_own(frame):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
