"""A proxy on loopback that makes a store distant: it delays each answer, and caps each connection.

It reads no HTTP. An answer is whatever the server sends after the client has sent something.
"""

import multiprocessing
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_CHUNK_BYTES = 256 << 10


@contextmanager
def slow_link(upstream: int, delay: float, bytes_per_second: float) -> Iterator[int]:
    """Gives the port that leads to the port `upstream`."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        arguments = (listener, upstream, delay, bytes_per_second)
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


def _serve(listener: socket.socket, upstream: int, delay: float, rate: float) -> None:
    while True:
        client, _ = listener.accept()
        connection = _Connection(client, socket.create_connection(("127.0.0.1", upstream)))
        threading.Thread(target=connection.run, args=(delay, rate), daemon=True).start()


class _Connection:
    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self._client, self._server, self._was_asked = client, server, False
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run(self, delay: float, rate: float) -> None:
        with self._client, self._server:
            up = threading.Thread(target=self._pump, args=(self._client, self._server, 0, rate))
            up.start()
            self._pump(self._server, self._client, delay, rate)
            up.join()

    def _pump(self, source: socket.socket, sink: socket.socket, delay: float, rate: float) -> None:
        buffer, due = memoryview(bytearray(_CHUNK_BYTES)), 0.0
        with suppress(OSError):
            while size := source.recv_into(buffer):
                now = time.monotonic()
                if source is self._client:
                    self._was_asked = True
                elif self._was_asked:
                    self._was_asked, due = False, now + delay
                # A sleep that overshot is made up for, by one chunk at most.
                due = max(due, now - _CHUNK_BYTES / rate) + size / rate
                time.sleep(max(due - now, 0))
                sink.sendall(buffer[:size])
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
