"""SIGTERM on the driver: the first asks the job to stop, and a second takes its usual course."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from urllib.parse import urlsplit

log = logging.getLogger("podslice")
TERMINATED = 128 + signal.SIGTERM
_PROBE_SECONDS = 0.5


class Stopped(SystemExit):
    """The job left early, on request. Unless it is caught, the process exits with status 143."""

    def __init__(self) -> None:
        super().__init__(TERMINATED)


@contextmanager
def on_sigterm(ask_to_stop: Callable[[], None]) -> Iterator[None]:
    """`ask_to_stop` runs in the signal handler."""
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, previous)
        ask_to_stop()

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def exit_if_head_goes(address: str, closed: threading.Event) -> None:
    """For a job that is stopping, since the same SIGTERM may have ended Ray.

    Every call to a head that has gone blocks for a minute, and Ray then ends the process anyway.
    """
    head = urlsplit(f"//{address}")

    def watch() -> None:
        while not closed.wait(_PROBE_SECONDS):
            try:
                socket.create_connection((head.hostname, head.port or 0), _PROBE_SECONDS).close()
            except ConnectionRefusedError:
                log.warning("stopped: Ray has ended too, so nothing more can be saved")
                os._exit(TERMINATED)
            except OSError:
                continue

    threading.Thread(target=watch, name="podslice-head", daemon=True).start()
