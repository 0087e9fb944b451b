"""Spares Python's garbage collector work. Each of its full collections walks the whole heap."""

import functools
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30
_YOUNG = 50_000  # objects between collections, which most records then do not live to see
_lock = threading.Lock()
_holders = 0
_usual = gc.get_threshold()


@contextmanager
def no_full_collections() -> Iterator[None]:
    """For many short-lived records. Young cycles are still collected.

    Only while the program waits: one that runs on would pile up its old cycles, and their arrays.
    """
    global _holders, _usual
    gc.collect(0)  # the next is far off, and JAX frees its dropped arrays' memory only at one
    with _lock:
        young, middle, old = gc.get_threshold()
        if old != _NEVER:
            _usual = young, middle, old
            gc.set_threshold(young and max(young, _YOUNG), middle, _NEVER)  # 0 means off
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders and gc.get_threshold()[2] == _NEVER:  # else the program has set its own
                gc.set_threshold(*_usual)


@functools.cache
def freeze_imports() -> None:
    """For a process of our own, once: collections need not walk the modules again and again."""
    gc.freeze()
