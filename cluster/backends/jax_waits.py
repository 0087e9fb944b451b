"""Finds out, from another thread, whether a program is waiting for XLA."""

import dis
import inspect
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import jax

from cluster.core.callers import is_in

_MOST_PLACES = 10_000
_places: dict[object, bool] = {}


class XlaWatch:
    """A program that gets anywhere makes new arrays, and that tells one wait from the next."""

    def __init__(self, is_on_cpu: bool) -> None:
        self._is_on_cpu = is_on_cpu
        self._arrays: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._changes = 0
        self._place: object = None

    def look(self, frames: Sequence[FrameType], uses_cpu: bool) -> tuple[bool, int | None]:
        """Whether the program may be working, and the number of the wait that it is in, if any."""
        if not frames or (uses_cpu and self._is_on_cpu):
            return uses_cpu, None
        live = {id(array): array for array in jax.live_arrays()}  # type: ignore[no-untyped-call]
        has_moved = not all(key in self._arrays for key in live)
        self._arrays = WeakValueDictionary(live)
        place, self._place = self._place, (frames[-1].f_code, frames[-1].f_lasti)
        if has_moved or is_in(frames[-1], "jax._src.compiler"):
            self._changes += 1
            return True, None
        if place != self._place:  # `is_ready` can crash beside a `delete` on the program's thread
            return uses_cpu, None
        # The CPU runs a small computation inside the call, before it has any results.
        if any(map(_is_pending, live.values())) or (self._is_on_cpu and _calls_jax(frames[-1])):
            return not self._is_on_cpu, self._changes  # an accelerator's work cannot be seen
        return uses_cpu, None


def is_in_jax(frame: FrameType) -> bool:
    """`_calls_jax`, which is slow, remembered for each place in the code."""
    if (place := (frame.f_code, frame.f_lasti)) not in _places:
        if len(_places) > _MOST_PLACES:
            _places.clear()
        _places[place] = _calls_jax(frame)
    return _places.get(place, False)


def _is_pending(array: Any) -> bool:
    with suppress(RuntimeError):  # it has just been donated, or its computation failed
        return not array.is_ready()
    return False


def _calls_jax(frame: FrameType) -> bool:
    """Whether the expression that `frame` is evaluating names a function or array of JAX's."""
    if is_in(frame, "jax"):
        return True
    instructions = list(dis.get_instructions(frame.f_code))
    begun = [each for each in instructions if each.offset <= frame.f_lasti]
    start = _start_of(begun[-1])
    names = [
        name
        for each in begun
        if each.opname.startswith("LOAD_") and _start_of(each) >= start
        for name in (each.argval if isinstance(each.argval, tuple) else [each.argval])
        if isinstance(name, str)
    ]
    scope, value = frame.f_globals | dict(frame.f_locals), None
    for name in names:  # an attribute of the last value, as in `self.step`, or else a variable
        value = inspect.getattr_static(value, name, scope.get(name))
        if type(value).__module__.partition(".")[0] in ("jax", "jaxlib"):
            return True
    return False


def _start_of(instruction: dis.Instruction) -> tuple[int, int]:
    at = instruction.positions
    return (at.lineno or 0, at.col_offset or 0) if at else (0, 0)
