"""SIGTERM in an actor. Ray's own handler would leave it alive, but deaf to every later call."""

import os
import signal
from collections.abc import Callable


def on_sigterm(react: Callable[[], None] = lambda: None) -> None:
    """For an actor's constructor, the only code of ours that Ray runs on the main thread."""
    signal.signal(signal.SIGTERM, lambda *_: react())
    # A forked data loader must still end when it is terminated.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
