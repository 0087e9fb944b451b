"""Hears from JAX when a thread traces, lowers or compiles."""

import threading
from collections.abc import Callable
from typing import Any

import jax

_PREFIX = "/jax/core/compile/"


class _Calls(threading.local):
    begin: Callable[[], None] | None = None
    end: Callable[[], None] | None = None


calls = _Calls()


def _on_begin(event: str, value: float | int, **_: Any) -> None:
    if calls.begin is not None and event.startswith(_PREFIX):
        calls.begin()


def _on_end(event: str, duration_secs: float, **_: Any) -> None:
    if calls.end is not None and event.startswith(_PREFIX):
        calls.end()


jax.monitoring.register_scalar_listener(_on_begin)
jax.monitoring.register_event_duration_secs_listener(_on_end)
