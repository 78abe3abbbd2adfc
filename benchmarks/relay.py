"""A TCP relay on loopback in front of a local server. It counts bytes and limits their rate."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress

_BUFFER_SIZE_BYTES = 2**18
# Enough to absorb oversleeping, and too little for an idle link to accumulate a burst.
_MAX_CREDIT_SECONDS = 0.02


class Relay:
    """A context manager that forwards connections from `url` to `server_port`.

    `mbps` limits all connections together, and `stream_mbps` each one. Both are megabytes a second; 0 is unlimited.
    """

    def __init__(self, server_port: int, mbps: float = 0, stream_mbps: float = 0) -> None:
        self.mbps = mbps
        self.stream_mbps = stream_mbps
        self.traffic: Counter[str] = Counter()  # "bytes_up" and "bytes_down".
        self._server_port = server_port
        self._link_idle_time = 0.0
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self) -> Relay:
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as connection:
                connection.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._server_port))
                self._sockets += [client, server]
                self._start_forwarding(client, server, "bytes_up")
                self._start_forwarding(server, client, "bytes_down")

    def _start_forwarding(self, source: socket.socket, sink: socket.socket, direction: str) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._forward_bytes, args=(source, sink, direction), daemon=True).start()

    def _forward_bytes(self, source: socket.socket, sink: socket.socket, direction: str) -> None:
        stream_idle_time = 0.0
        with suppress(OSError):
            while data := source.recv(_BUFFER_SIZE_BYTES):
                with self._lock:
                    self.traffic[direction] += len(data)
                    link_idle_time = _compute_idle_time(self._link_idle_time, len(data), self.mbps)
                    self._link_idle_time = link_idle_time
                stream_idle_time = _compute_idle_time(stream_idle_time, len(data), self.stream_mbps)
                delay_seconds = max(link_idle_time, stream_idle_time) - time.monotonic()
                time.sleep(max(delay_seconds, 0))
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def _compute_idle_time(previous_idle_time: float, size_bytes: int, mbps: float) -> float:
    """Return the monotonic time at which a link of `mbps` has sent `size_bytes` more."""
    if not mbps:
        return 0.0
    start_time = max(previous_idle_time, time.monotonic() - _MAX_CREDIT_SECONDS)
    return start_time + size_bytes / (mbps * 1e6)
