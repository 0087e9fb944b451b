"""SIGTERM asks the program to stop. If it does not listen, the signal takes its usual course."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def stopping_on_sigterm(ask_to_stop: Callable[[], bool]) -> Iterator[None]:
    """`ask_to_stop` runs on a thread of its own, and says whether the program listens."""
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return
    over = threading.Event()

    def ask() -> None:
        if not ask_to_stop() and not over.is_set():
            os.kill(os.getpid(), signal.SIGTERM)

    def handle(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, previous)  # a second signal does not wait
        threading.Thread(target=ask, daemon=True).start()

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        over.set()
        signal.signal(signal.SIGTERM, previous)
