"""Puts the hosts' output on the driver's terminal, as each host's own would have shown it."""

import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

from cluster.core.ray_internals import LOG_MARKERS

_LONGEST_LINE = 1 << 20  # a longer one is shown in pieces
_UNENDED_SECONDS = 0.5  # the rest of a line is usually on its way
# Gloo's threads print their phrases one by one, so its lines come mixed up.
LIBRARY_NOISE = re.compile(
    LOG_MARKERS + rb"|\[Gloo\] Rank "
    rb"|[0-9]*(?: is connected to [0-9]*)* (?:peer ranks\. )+Expected number of connected peer"
    rb"|[0-9]*Expected number of connected peer ranks is"
)


@dataclass(slots=True, eq=False)
class HostOutput:
    """A host's stdout or stderr."""

    host: int
    is_stderr: bool
    unended: bytes = b""
    began: float | None = None  # when the part of `unended` that is not yet shown did


class Console:
    """A line shows before it ends, as a progress bar needs. If another line cuts in, the first is
    shown again later, so that every line appears whole.
    """

    def __init__(self, shows_hosts: bool) -> None:
        self._shows_hosts = shows_hosts
        self._open: HostOutput | None = None  # whose unended line the cursor is on
        self._shown = ""  # of that line

    def write(self, stream: HostOutput, data: bytes) -> None:
        if not data:
            return
        *lines, stream.unended = (stream.unended + data).split(b"\n")
        for line in lines:
            self._line(stream, line)
        stream.began = time.monotonic() if lines or stream.began is None else stream.began
        if len(stream.unended) > _LONGEST_LINE:
            self.end(stream)
        elif (redraw := stream.unended.rfind(b"\r", 0, -1)) > 0:
            stream.unended = stream.unended[redraw:]
        self.show_unended(stream)

    def show_unended(self, stream: HostOutput) -> None:
        text, began = stream.unended, stream.began
        if not text or began is None or LIBRARY_NOISE.match(text):
            return
        if b"\r" in text or time.monotonic() - began >= _UNENDED_SECONDS:
            stream.began = None
            self._draw(stream, text)

    def end(self, stream: HostOutput) -> None:
        line, stream.unended = stream.unended, b""
        if line:
            self._line(stream, line)

    def _line(self, stream: HostOutput, line: bytes) -> None:
        if not LIBRARY_NOISE.match(line):
            self._draw(stream, line, end="\n")

    def _draw(self, stream: HostOutput, line: bytes, end: str = "") -> None:
        prefix = self._prefix(stream)
        text = re.sub("\r(?=.)|^(?!\r.)", lambda at: at[0] + prefix, line.decode(errors="replace"))
        if self._open is stream and text.startswith(self._shown):
            new = text.removeprefix(self._shown)
        else:
            # The bars of several hosts share one line, which would else scroll at each redraw.
            are_bars = "\r" in self._shown and text.startswith("\r") and not end
            if self._open is not stream and not are_bars:
                self.break_line()
            new = text if self._open is None or text.startswith("\r") else f"\r{text}"
        self._open, self._shown = (None, "") if end else (stream, text)
        _print(new + end, stream)

    def break_line(self) -> None:
        if self._open is not None:
            _print("\n", self._open)
        self._open, self._shown = None, ""

    def _prefix(self, stream: HostOutput) -> str:
        return f"[host {stream.host}] " if self._shows_hosts else ""


def _print(text: str, stream: HostOutput) -> None:
    file = sys.stderr if stream.is_stderr else sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    with suppress(OSError, ValueError):  # a closed terminal or pipe must not end the training
        file.write(text.encode(encoding, "backslashreplace").decode(encoding))
        file.flush()
